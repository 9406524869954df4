"""Says where a fused call would save neither time nor memory, beside Inductor's own code."""

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fused_act.backends import select
from fused_act.backends.problems import VECTOR
from fused_act.compiler import dynamo_nodes as dn
from fused_act.compiler.dynamo_nodes import call_name, example, readers
from fused_act.compiler.matmuls import MATMULS
from fused_act.compiler.regions import Region
from fused_act.internals import pytorch
from fused_act.matching import LeftAlone, host_time

_NORMS = ("layer_norm", "rms_norm")
_SEARCH_DEPTH = 12


def check_gain(region: Region, cuda_graphs: bool) -> None:
    result, first = example(region.result), region.projections[0]
    if region.last is None and not _is_hidden_layer(region.result):
        raise LeftAlone("no matmul follows, and Inductor fuses the activation with what does")
    sizes = example(region.x).shape[-1], example(region.activation.end).shape[-1]
    is_odd = any(statically_known_true(size % VECTOR != 0) for size in sizes)
    has_kernel = not is_odd and select.has_fused_gemms(result.device, first.dtype)
    if not (result.requires_grad or has_kernel):
        raise LeftAlone(
            "it needs no gradient, and has no fused kernel for its sizes and dtype here"
        )
    if not select.has_kernels(result.device):
        raise LeftAlone(f"fused_act has no kernels for {result.device}")
    if host_time.is_launched(result) and not cuda_graphs and select.ambient_backend() == "auto":
        _check_host_time(region)


def _check_host_time(region: Region) -> None:
    activation, grad = region.activation, example(region.result).requires_grad
    has_two_firsts = len(activation.projections) == 2
    if not (limit := host_time.compiled_limit(grad, bool(activation.tensors), has_two_firsts)):
        return
    work = example(region.x).numel() * example(activation.end).shape[-1]
    if (known := pytorch.size_in_this_call(work)) is not None and known < limit:
        raise LeftAlone("it is small, and our op would cost the host more than it saves")


def _is_hidden_layer(value: Node) -> bool:
    """Whether a matmul follows, here or in a later graph."""
    return _leads_to_matmul(value, {value}, _SEARCH_DEPTH) or _only_leaves(value)


def _passes_on(node: Node) -> bool:
    return dn.keeps_rows(node) or call_name(node) in ("dropout", *_NORMS)


def _only_leaves(node: Node) -> bool:
    return all(
        user.op == "output" or (_passes_on(user) and _only_leaves(user)) for user in readers(node)
    )


def _leads_to_matmul(node: Node, seen: set[Node], depth: int) -> bool:
    """A product with another large tensor is a gate, whose halves Inductor fuses better."""
    for user in readers(node) if depth else ():
        if call_name(user) in MATMULS:
            return True
        others = (x for x in user.all_input_nodes if x not in seen and dn.is_float(x))
        scales = dn.is_arithmetic(user) and all(map(_is_small, others))
        if user not in seen and (scales or _passes_on(user) or call_name(user) == "cat"):
            seen.add(user)
            if _leads_to_matmul(user, seen, depth - 1):
                return True
    return False


def _is_small(node: Node) -> bool:
    tensor = example(node)
    return tensor.ndim <= 1 or dn.equal(tensor.shape[-1], 1)
