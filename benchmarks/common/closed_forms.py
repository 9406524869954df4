"""Every op's value and derivative in float64, and the errors against them.

The formulas are closed forms, written apart from the library's and without autograd. The tests and
the benchmarks both judge accuracy by them.
"""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import fused_act as fa

REAL_ACTIVATIONS = Path(__file__).parents[2] / "tests" / "data" / "real_activations.pt"

Device = torch.device | str
ValueAndSlope = tuple[Tensor, Tensor]  # f(x) and f'(x)


@torch.inference_mode(False)
def _clamp_passes_at_bound() -> bool:
    """Versions of torch differ, and a limit follows the installed one."""
    x = torch.ones((), requires_grad=True)
    return bool(torch.autograd.grad(x.clamp(-1, 1), x)[0])


def _sigmoid(x: Tensor) -> ValueAndSlope:
    return 1 / (1 + torch.exp(-x)), 0.25 / torch.cosh(x / 2) ** 2


def _tanh(x: Tensor) -> ValueAndSlope:
    return torch.tanh(x), torch.cosh(x) ** -2


def _relu(x: Tensor) -> ValueAndSlope:
    return x.clamp(min=0), (x > 0).double()


def _relu_sq(x: Tensor) -> ValueAndSlope:
    return x.clamp(min=0) * x, 2 * x.clamp(min=0)


def _swish(x: Tensor, alpha: float = 1.0) -> ValueAndSlope:
    value, slope = _sigmoid(alpha * x)
    return x * value, value + alpha * x * slope


def _gelu(x: Tensor, approximate: str) -> ValueAndSlope:
    if approximate == "none":
        cdf = 0.5 * torch.special.erfc(-x / math.sqrt(2))
        return x * cdf, cdf + x * torch.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    scale = 2 * math.sqrt(2 / math.pi)
    value, slope = _sigmoid(scale * (x + 0.044715 * x**3))
    return x * value, value + x * slope * scale * (1 + 3 * 0.044715 * x**2)


def _softplus(x: Tensor, beta: float = 1.0, threshold: float = 20.0) -> ValueAndSlope:
    linear = beta * x > threshold
    smooth = torch.logaddexp(beta * x, torch.zeros_like(x)) / beta
    return torch.where(linear, x, smooth), torch.where(linear, 1.0, _sigmoid(beta * x)[0])


def _mish(x: Tensor) -> ValueAndSlope:
    inner, inner_slope = _softplus(x, threshold=math.inf)
    outer, outer_slope = _tanh(inner)
    return x * outer, outer + x * outer_slope * inner_slope


def _softcap(x: Tensor, cap: float) -> ValueAndSlope:
    value, slope = _tanh(x / cap)
    return cap * value, slope


_ONE_INPUT = {
    "sigmoid": _sigmoid,
    "tanh": _tanh,
    "relu": _relu,
    "relu_sq": _relu_sq,
    "silu": _swish,
    "gelu": lambda x, approximate="none": _gelu(x, approximate),
    "quick_gelu": lambda x: _swish(x, 1.702),
    "softplus": _softplus,
    "mish": _mish,
    "softcap": _softcap,
}
_GATES = {
    "swiglu": _swish,
    "swiglu_oai": lambda x, alpha=1.702: _swish(x, alpha),
    "geglu": lambda x, approximate="tanh": _gelu(x, approximate),
    "reglu": _relu,
    "glu": _sigmoid,
}
_SLOPE_FROM_OUTPUT = {"sigmoid": lambda y: y * (1 - y), "tanh": lambda y: 1 - y * y}


@dataclasses.dataclass
class Exact:
    """A float64 result, and the absolute error that the accuracy promise lets off."""

    value: Tensor
    free: Tensor | float


class Case:
    """An op with its own parameters."""

    def __init__(self, name: str, **parameters: Any) -> None:
        self.name, self.parameters = name, parameters
        self.gated = name in _GATES
        self.arity = 1 if name in _ONE_INPUT else 2

    def __repr__(self) -> str:
        return "-".join([self.name, *(f"{k}={v}" for k, v in self.parameters.items())])

    def __call__(self, *inputs: Tensor, **options: Any) -> Tensor:
        return getattr(fa, self.name)(*inputs, **self.parameters, **options)

    def run(self, inputs: Sequence[Tensor], grad: Tensor, **options: Any) -> list[Tensor]:
        """The library's value, then its gradient for each input."""
        inputs = [x.detach().requires_grad_() for x in inputs]
        value = self(*inputs, **options)
        return [value.detach(), *torch.autograd.grad(value, inputs, grad)]

    def exact(self, inputs: Sequence[Tensor], grad: Tensor, output: Tensor) -> list[Exact]:
        """The same in float64. `output` is the rounded value, for gradients taken from it."""
        grad, x, *rest = torch.broadcast_tensors(*(t.detach().double() for t in (grad, *inputs)))
        free, factors = 1e-30, [1.0, 1.0]
        if self.arity == 1:
            value, *slopes = _ONE_INPUT[self.name](x, **self.parameters)
            if self.name in _SLOPE_FROM_OUTPUT:
                slopes = [_SLOPE_FROM_OUTPUT[self.name](output.double())]
        elif self.gated:
            parameters = dict(self.parameters)
            limit, up = parameters.pop("limit", math.inf), rest[0]
            gate, slope = _GATES[self.name](x.clamp(max=limit), **parameters)
            other = up.clamp(-limit, limit) + (self.name == "swiglu_oai")
            inside = torch.le if limit == math.inf or _clamp_passes_at_bound() else torch.lt
            value = gate * other
            slopes = [slope * other * inside(x, limit), gate * inside(up.abs(), limit)]
            free, factors = 1e-30 * other.abs().clamp(min=1), [other, gate]
        else:
            value = torch.logaddexp(x, rest[0])
            slopes = [_sigmoid(x - rest[0])[0], _sigmoid(rest[0] - x)[0]]
        gradients = [
            Exact(
                (grad * slope).sum_to_size(source.shape),
                (1e-6 * (grad * factor).abs() + free * grad.abs().clamp(min=1)).sum_to_size(
                    source.shape
                ),
            )
            for source, slope, factor in zip(inputs, slopes, factors)
        ]
        return [Exact(value, 1e-6 if self.name == "logaddexp" else free), *gradients]

    def check(
        self, inputs: Sequence[Tensor], grad: Tensor, results: Sequence[Tensor] | None = None
    ) -> Sequence[Tensor]:
        results = results or self.run(inputs, grad)
        for result, exact in zip(results, self.exact(inputs, grad, results[0]), strict=True):
            assert_accurate(result, exact)
        return results


# One case for each op, then the parameters' other values.
OPS = [Case(name, cap=50.0) if name == "softcap" else Case(name) for name in _ONE_INPUT]
OPS += [Case("logaddexp"), *map(Case, _GATES)]
CASES = [
    *OPS,
    Case("gelu", approximate="tanh"),
    Case("softplus", beta=-2.5, threshold=3.0),
    Case("softplus", beta=0.5, threshold=200.0),
    Case("softcap", cap=0.3),
    Case("swiglu", limit=10.0),
    Case("swiglu_oai", limit=7.0),
    Case("swiglu_oai", alpha=0.6, limit=2.7),
    Case("geglu", approximate="none"),
]


def ulps(result: Tensor, exact: Exact) -> Tensor:
    """Each element's error beyond the free allowance, in units in the last place."""
    info = torch.finfo(result.dtype)
    # Infinity is the neighbour of the largest finite value.
    beyond = 2.0 ** math.ceil(math.log2(info.max))
    actual, expected = (t.double().clamp(-beyond, beyond) for t in (result, exact.value))
    exponent = torch.frexp(expected.abs().clamp(info.tiny, info.max)).exponent
    ulp = info.eps * torch.exp2(exponent.double() - 1)
    return ((actual - expected).abs() - exact.free).clamp(min=0) / ulp


def assert_accurate(result: Tensor, exact: Exact) -> None:
    """The accuracy promise. For 16 bits it is tighter: rounding twice would pass at 1 ulp."""
    assert result.shape == exact.value.shape
    if result.dtype == torch.float64:
        right = (result - exact.value).abs() <= 1e-11 * exact.value.abs() + 1e-8 * exact.free
    elif result.dtype == torch.float32:
        error, size = (result - exact.value).abs(), exact.value.abs()
        right = (error <= 1e-5 + 1.3e-6 * size) & (error <= 5e-5 * size + exact.free)
    else:
        right = ulps(result, exact) <= 0.55
    assert right.all(), (
        f"{int((~right).sum())} of {right.numel()} are wrong, first at {(~right).nonzero()[0]}: "
        f"{result[~right][:3].tolist()} should be {exact.value[~right][:3].tolist()}"
    )


def fast_errors(case: Case, device: Device, step: int) -> list[float]:
    """The worst float32 errors of precision="fast", value and gradient, over max(1, |x|)·|up|."""
    x = every_finite_value(torch.float16, device)[::step].float()
    inputs = [x, random(x.shape, device, x.dtype)][: case.arity]
    results = case.run(inputs, torch.ones_like(x), precision="fast")
    other = inputs[1].abs() + (case.name == "swiglu_oai") if case.gated else 1
    scale = (other * x.abs().clamp(min=1)).clamp(min=1e-30)
    return [
        float(((result - exact.value).abs() / scale.maximum(exact.value.abs())).max())
        for result, exact in zip(results[:2], case.exact(inputs, torch.ones_like(x), results[0]))
    ]


def every_bit_pattern(dtype: torch.dtype, device: Device) -> Tensor:
    return torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(dtype)


def every_finite_value(dtype: torch.dtype, device: Device) -> Tensor:
    values = every_bit_pattern(dtype, device)
    return values[values.isfinite()]


def random(
    shape: Sequence[int], device: Device, dtype: torch.dtype = torch.bfloat16, scale: float = 4.0
) -> Tensor:
    return (scale * torch.randn(shape, device=device)).to(dtype)
