"""MLPs to test with, and the two comparisons that judge the linear ops."""

import dataclasses

import torch
import torch.nn.functional as F

import fused_act as fa
from fused_act.backends.problems import split
from fused_act.ops.encoding import encode
from fused_act.ops.mlp.passes import BACKWARD
from fused_act.ops.plans import settle
from tests.support.oracle import Case, assert_accurate, packed, random

FORMS = ["pair", "gate_up", "up_gate", "interleaved"]
SWIGLU, GELU = Case("swiglu"), Case("gelu")


def _swiglu(gate, up, alpha=1.0, limit=torch.inf, shift=0):
    if limit < torch.inf:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return (F.silu(gate) if alpha == 1 else gate * torch.sigmoid(alpha * gate)) * (up + shift)


# As a model's author would write them. The others are PyTorch's functions of the same name.
_EAGER = {
    "relu_sq": lambda x: F.relu(x).square(),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "softcap": lambda x, cap: cap * torch.tanh(x / cap),
    "logaddexp": torch.logaddexp,
    "swiglu": _swiglu,
    "swiglu_oai": lambda gate, up, alpha=1.702, **limit: _swiglu(gate, up, alpha, shift=1, **limit),
    "geglu": lambda gate, up, approximate="tanh": F.gelu(gate, approximate=approximate) * up,
    "reglu": lambda gate, up: F.relu(gate) * up,
    "glu": lambda gate, up: torch.sigmoid(gate) * up,
}


def bound(case):
    return getattr(fa, case.name).bind(**case.parameters)


def shifted(tensor):
    """A copy that starts one element past an aligned address."""
    return torch.empty(tensor.numel() + 1).to(tensor)[1:].view_as(tensor).copy_(tensor)


@dataclasses.dataclass
class Network:
    """An MLP as a function of a dict of tensors. Without w_out, it is the first layer alone."""

    case: Case = SWIGLU
    form: str = "pair"
    recompute: bool = False

    @property
    def suffixes(self):
        return ["", "_up"] if self.case.arity == 2 and self.form == "pair" else [""]

    @property
    def layout(self):
        return "gate_up" if self.form == "pair" else self.form

    def tensors(self, device, dtype=torch.bfloat16, sizes=(37, 40, 72), *, last=True, bias=True):
        """Pre-activations come out with a spread of about 4, and so reach every limit and tail."""
        *leading, k, n = sizes
        rows = n * self.case.arity // len(self.suffixes)
        shapes = {"x": ((*leading, k), 1)}
        for suffix in self.suffixes:
            shapes["w" + suffix] = (rows, k), 4 / max(k, 1) ** 0.5
            shapes |= {"b" + suffix: ((rows,), 1)} if bias else {}
        shapes |= {"w_out": ((k + 8, n), 1 / max(n, 1) ** 0.5)} if last else {}
        shapes |= {"b_out": ((k + 8,), 1)} if last and bias else {}
        return {
            name: random(shape, device, dtype, scale) for name, (shape, scale) in shapes.items()
        }

    def ours(self, t):
        weight, bias = ([t.get(kind + suffix) for suffix in self.suffixes] for kind in "wb")
        if len(weight) == 1:
            weight, bias = weight[0], bias[0]
        options = {"activation": bound(self.case), "layout": self.layout}
        if "w_out" not in t:
            return fa.linear_act(t["x"], weight, bias, **options)
        options["recompute"] = self.recompute
        return fa.mlp(t["x"], weight, t["w_out"], bias, t.get("b_out"), **options)

    def eager(self, t):
        inputs = [F.linear(t["x"], t["w" + s], t.get("b" + s)) for s in self.suffixes]
        inputs = split(inputs[0], self.layout) if len(inputs) < self.case.arity else inputs
        function = _EAGER.get(self.case.name) or getattr(F, self.case.name)
        value = function(*inputs, **self.case.parameters)
        return F.linear(value, t["w_out"], t.get("b_out")) if "w_out" in t else value

    def check(self, tensors, function=None, frozen=()):
        """The value and every gradient are at most twice as far from float64 as eager's are."""
        wide = {name: tensor.double() for name, tensor in tensors.items()}
        grad = torch.randn_like(self.eager(wide)).mul(1e-2).to(tensors["x"].dtype)
        exact, eager = step(self.eager, wide, grad, frozen), step(self.eager, tensors, grad, frozen)
        results = step(function or self.ours, tensors, grad, frozen)
        for name, result in results.items():
            assert (result.shape, result.dtype) == (eager[name].shape, eager[name].dtype), name
            error, allowed = ((t - exact[name]).norm() for t in (result, eager[name]))
            # A float32 result may be right to the last bit by luck.
            assert error <= 2 * allowed + 1e-7 * exact[name].norm(), f"{name}: {error} > {allowed}"
        return results


def step(function, tensors, grad, frozen=()):
    """The value, and the gradient of every tensor that is not frozen."""
    tensors = {name: t.detach().requires_grad_(name not in frozen) for name, t in tensors.items()}
    leaves = {name: t for name, t in tensors.items() if t.requires_grad}
    value = function(tensors)
    gradients = (
        torch.autograd.grad(value, [*leaves.values()], grad.to(value.dtype)) if leaves else ()
    )
    return {"value": value.detach(), **dict(zip(leaves, gradients))}


def last_half(tensors, others=("value",), **options):
    """The backward's first pass: each pre-activation's gradient, and then the other outputs."""
    wanted = ",".join(["grad_pre", *others])
    gradients, *rest = BACKWARD.invoke(tensors, settle(options | {"wanted": wanted}))
    return [*gradients.unbind(-2), *rest]


def check_every_element(case, form, sizes, device, dtype=torch.bfloat16, arrange=None, bias=True):
    """Each fused GEMM, on small multiples of 1/8 that accumulate exactly in any order.

    So the pre-activations must match to the bit, and the rest meet the elementwise promise.
    """
    m, k, n = sizes
    arrange = arrange or (lambda weight: weight)

    def exact_numbers(*shape, bound=8):
        return torch.randint(-bound, bound + 1, shape, device=device).div(8).to(dtype)

    def in_form(parts, dim):
        if form == "pair" or len(parts) == 1:
            return list(parts)
        return [
            packed(*(part.movedim(dim, -1) for part in parts), form).movedim(-1, dim).contiguous()
        ]

    x = exact_numbers(m, k, bound=16)
    weights = [exact_numbers(n, k, bound=max(1, round(100 / k**0.5))) for _ in "gu"]
    biases = [exact_numbers(n) * bias for _ in "gu"]
    inputs = [(x.double() @ w.double().T + b).to(dtype) for w, b in zip(weights, biases)]
    inputs, w_out = inputs[: case.arity], exact_numbers(k, n)
    given = zip(in_form(weights[: case.arity], 0), in_form(biases[: case.arity], 0))
    layer = [x, *(t for w, b in given for t in (arrange(w), b if bias else None))]
    options = encode(getattr(fa, case.name), case.parameters)
    options |= {} if form == "pair" else {"layout": form}

    *saved, value = torch.ops.fused_act._linear_act_for_backward(*layer, **options)
    torch.testing.assert_close(saved, in_form(inputs, 1), rtol=0, atol=0)
    exact_value, *exact_gradients = case.exact(
        inputs, (x.double() @ w_out.double()).to(dtype), value
    )
    assert_accurate(value, exact_value)
    assert_accurate(torch.ops.fused_act.linear_act(*layer, **options), exact_value)

    saves_output = case.name in ("relu", "sigmoid", "tanh")
    kept = {"value": value} if saves_output else dict(zip(("pre_in", "pre_up"), saved))
    given = {"grad_y": x, "w_out": arrange(w_out), **kept}
    gradients = last_half(given, ["value"] * (not saves_output), **options)
    if not saves_output:
        assert_accurate(gradients.pop(), exact_value)
    gradients = split(gradients[0], form) if len(gradients) < case.arity else gradients
    for gradient, exact in zip(gradients, exact_gradients, strict=True):
        assert_accurate(gradient, exact)


def saved_for_backward(function, tensors):
    """The sizes of what a call saves, other than empty tensors and views of its parameters."""
    parameters = {t.untyped_storage().data_ptr() for name, t in tensors.items() if name != "x"}
    saved = {}

    def record(tensor):
        if tensor.numel() and tensor.untyped_storage().data_ptr() not in parameters:
            saved[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        function(tensors)
    return sorted(t.untyped_storage().nbytes() // t.element_size() for t in saved.values())
