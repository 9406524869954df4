"""Says where a fused call would save neither time nor memory, beside Inductor's own code."""

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fused_act.backends import select
from fused_act.backends.problems import VECTOR
from fused_act.compiler import dynamo_nodes as dn
from fused_act.compiler.dynamo_nodes import example, readers
from fused_act.compiler.projections import MATMULS
from fused_act.compiler.regions import Region
from fused_act.internals import dynamo
from fused_act.matching import LeftAlone, host_time
from fused_act.matching.nodes import is_elementwise, name_of

_NORMS = ("layer_norm", "rms_norm")
_SEARCH_DEPTH = 12


def check_gain(region: Region, cuda_graphs: bool) -> None:
    value, activation, result = region.result, region.activation, example(region.result)
    # A value that only leaves the graph may go to a matmul in a later one.
    if not (region.last or _leads_to_matmul(value, {value}, _SEARCH_DEPTH) or _only_leaves(value)):
        raise LeftAlone("no plain matmul follows, so Inductor fuses the activation instead")
    sizes = example(region.x).shape[-1], example(activation.end).shape[-1]
    is_odd = any(statically_known_true(size % VECTOR != 0) for size in sizes)
    has_kernel = not is_odd and select.has_fused_gemms(result.device, region.projections[0].dtype)
    if not (result.requires_grad or has_kernel):
        raise LeftAlone(
            "it needs no gradient, and has no fused kernel for its sizes and dtype here"
        )
    if not select.has_kernels(result.device):
        raise LeftAlone(f"fused_act has no kernels for {result.device}")
    if cuda_graphs or not host_time.is_launched(result) or select.ambient_backend() != "auto":
        return
    has_two_firsts = len(activation.projections) == 2
    limit = host_time.compiled_limit(result.requires_grad, bool(activation.tensors), has_two_firsts)
    work = dynamo.size_in_this_call(example(region.x).numel() * sizes[1])
    if work is not None and work < limit:
        raise LeftAlone("it is small, and our op would cost the host more than it saves")


def _passes_on(node: Node) -> bool:
    return dn.keeps_rows(node) or name_of(node) in ("dropout", *_NORMS)


def _only_leaves(node: Node) -> bool:
    return all(
        user.op == "output" or (_passes_on(user) and _only_leaves(user)) for user in readers(node)
    )


def _leads_to_matmul(node: Node, seen: set[Node], depth: int) -> bool:
    """A product with another large tensor is a gate, whose halves Inductor fuses better."""
    for user in readers(node) if depth else ():
        if name_of(user) in MATMULS:
            return True
        others = (x for x in user.all_input_nodes if x not in seen and dn.is_float(x))
        scales = is_elementwise(user) and all(map(_is_small, others))
        if user not in seen and (scales or _passes_on(user) or name_of(user) == "cat"):
            seen.add(user)
            if _leads_to_matmul(user, seen, depth - 1):
                return True
    return False


def _is_small(node: Node) -> bool:
    tensor = example(node)
    return tensor.ndim <= 1 or dn.equal(tensor.shape[-1], 1)
