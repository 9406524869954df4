"""The cases, each contender's way to compute them, and their timing."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import fused_act as fa
from benchmarks import timing
from benchmarks.cases import Case
from benchmarks.workloads import SHAPES, Function

WIDE_AND_NARROW = SHAPES[0], SHAPES[2]


@dataclass(frozen=True)
class Routed(Case):
    """With a bias and float32 row scales, which both get gradients."""

    @property
    def input_shapes(self) -> list[tuple[int, ...]]:
        (x,) = super().input_shapes
        return [x, x[1:], x[:1]]

    def fill(self, shape: tuple[int, ...], position: int) -> Tensor:
        values = timing.random_fill(shape, position)
        return values.float() if position == 2 else values

    def ours(self) -> Function:
        op = super().ours()
        return lambda x, bias, scales: op(x, bias=bias, row_scale=scales)

    def eager(self) -> Function:
        plain = super().eager()
        return lambda x, bias, scales: (plain(x + bias) * scales[:, None]).to(x.dtype)


@dataclass(frozen=True)
class Quantized(Case):
    options: tuple[tuple[str, Any], ...] = ()

    @property
    def label(self) -> str:
        notes = [name if value is True else f"{name}={value}" for name, value in self.options]
        return ", ".join([super().label, *(notes or ["a scale a row"])])

    @property
    def group(self) -> int:
        return dict(self.options).get("group_size", self.shape[1])

    def ours(self) -> Function:
        activation = getattr(fa, self.op).bind(**dict(self.parameters))
        options = dict(self.options, layout=self.layout or "gate_up")
        return functools.partial(fa.act_quant, activation=activation, **options)

    def eager(self) -> Any:
        plain, group, options = super().eager(), self.group, dict(self.options)

        def unfused(*inputs: Tensor) -> tuple[Tensor, Tensor]:
            groups = plain(*(x.float() for x in inputs)).unflatten(-1, (-1, group))
            scale = groups.abs().amax(-1).clamp(min=1e-10) / 448
            if "power_of_two" in options:
                scale = scale.log2().ceil().exp2()
            q = (groups / scale[..., None]).clamp(-448, 448).to(torch.float8_e4m3fn).flatten(-2)
            return q, scale.T.contiguous().T if "column_major_scales" in options else scale

        return unfused

    def steps(self) -> dict[str, timing.Step]:
        inputs = [timing.random_fill(shape, 0) for shape in self.input_shapes]
        return {name: functools.partial(f, *inputs) for name, f in self.contenders().items()}

    def precompile(self) -> None:
        for step in self.steps().values():
            step()

    def measure(self) -> dict[str, dict[str, float]]:
        """Every input is several times the L2 cache, so none needs to rotate."""
        add = functools.partial(torch.add, *(timing.random_fill(self.shape, i) for i in (0, 1)))
        steps = self.steps() | {"limit": add}
        times = timing.medians({n: timing.graph_timer([s]) for n, s in steps.items()}, timing.TURNS)
        read = 2 * (self.tensors_moved["forward"] - 1)
        times["limit"] *= (read + 1 + 4 / self.group) / 6
        return {"forward": times}


_BLOCKS, _MX = (("group_size", 128),), (("group_size", 32), ("power_of_two", True))
QUANTIZED = [
    case
    for shape in WIDE_AND_NARROW
    for case in (
        Quantized("swiglu", shape, options=_BLOCKS),
        Quantized("swiglu", shape, "gate_up", options=(*_BLOCKS, ("column_major_scales", True))),
        Quantized("swiglu", shape, options=_MX),
        Quantized("swiglu", shape),
    )
]
ROUTED = [
    case
    for shape in WIDE_AND_NARROW
    for case in (
        Routed("swiglu", shape, "gate_up"),
        Routed("swiglu_oai", shape, "interleaved", (("limit", 7.0),)),
        Routed("gelu", shape, None, (("approximate", "tanh"),)),
    )
]
