"""What serving and MoE stacks fuse around the activation: FP8, a bias and router weights."""

import functools
from argparse import Namespace
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import fused_act as fa
from benchmarks.common.page import table, with_ratios
from benchmarks.common.timing import Step, precompile
from benchmarks.common.workloads import SHAPES, Function, Workload, measure_each, randn


class Routed(Workload):
    """With a bias and float32 row scales, which both get gradients."""

    @property
    def input_shapes(self) -> list[tuple[int, ...]]:
        (x,) = super().input_shapes
        return [x, x[1:], x[:1]]

    def fill(self, shape: tuple[int, ...], position: int) -> Tensor:
        return randn(*shape).float() if position == 2 else randn(*shape)

    def ours(self) -> Function:
        op = super().ours()
        return lambda x, bias, scales: op(x, bias=bias, row_scale=scales)

    def eager(self) -> Function:
        plain = super().eager()
        return lambda x, bias, scales: (plain(x + bias) * scales[:, None]).to(x.dtype)


@dataclass(frozen=True)
class Quantized(Workload):
    options: tuple[tuple[str, Any], ...] = ()

    @property
    def label(self) -> str:
        notes = [name if value is True else f"{name}={value}" for name, value in self.options]
        return ", ".join([super().label, *(notes or ["a scale a row"])])

    @property
    def group(self) -> int:
        return dict(self.options).get("group_size", self.shape[1])

    @property
    def tensors_moved(self) -> dict[str, float]:
        """It writes one byte for each element, and a float32 scale for each group."""
        return {"forward": self.inputs + (1 + 4 / self.group) / 2}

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

    def steps(self, contenders: dict[str, Function]) -> dict[tuple[str, str], Step]:
        inputs = [randn(*shape) for shape in self.input_shapes]
        steps = {("forward", name): functools.partial(f, *inputs) for name, f in contenders.items()}
        add = functools.partial(torch.add, randn(*self.shape), randn(*self.shape))
        return steps | {("limit", "add"): add}

    @property
    def buffer_sets(self) -> int:
        """Every input is several times the L2 cache, so none needs to rotate."""
        return 1


_BLOCKS, _MX = (("group_size", 128),), (("group_size", 32), ("power_of_two", True))
_COLUMN_MAJOR = (*_BLOCKS, ("column_major_scales", True))


def section(options: Namespace) -> list[str]:
    quantized, routed = [], []
    for shape in SHAPES[::2]:
        quantized += [
            Quantized("swiglu", shape, options=_BLOCKS),
            Quantized("swiglu", shape, "gate_up", options=_COLUMN_MAJOR),
            Quantized("swiglu", shape, options=_MX),
            Quantized("swiglu", shape),
        ]
        routed += [
            Routed("swiglu", shape, "gate_up"),
            Routed("swiglu_oai", shape, "interleaved", (("limit", 7.0),)),
            Routed("gelu", shape, None, (("approximate", "tanh"),)),
        ]
    precompile([workload.precompile for workload in (*quantized, *routed)], options.jobs)
    return [
        "### `act_quant`",
        table("µs", with_ratios(measure_each(quantized))),
        "### With a bias and row scales, and both gradients",
        table("µs", with_ratios(measure_each(routed))),
    ]
