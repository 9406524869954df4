"""What is measured, and each contender's way to compute it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch._functorch.config
import torch._inductor.config
import torch.nn.functional as F
from torch import Tensor

import fused_act as fa
from fused_act.backends.problems import LAYOUTS, split

Function = Callable[..., Tensor]

# A backward is timed many times over, so it must leave its saved tensors alone.
torch._functorch.config.donated_buffer = False
# Inductor must pick its launch settings on a quiet GPU, not keep those from precompiling.
torch._inductor.config.autotune_local_cache = False
torch._inductor.config.compile_threads = 1

# Llama 3 8B's and Llama 2 7B's widths, and a narrow one as in a mixture of experts.
SHAPES = ((8192, 14336), (8192, 11008), (65536, 768))
ODD_SHAPE = (8191, 11007)
DECODE_SHAPE = (16, 14336)


def _swiglu(gate: Tensor, up: Tensor, limit: float | None = None) -> Tensor:
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return F.silu(gate) * up


def _swiglu_oai(gate: Tensor, up: Tensor, limit: float) -> Tensor:
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


# As a model's author would write each of them.
_ONE_INPUT: dict[str, Function] = {
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "relu": torch.relu,
    "relu_sq": lambda x: torch.relu(x).square(),
    "silu": F.silu,
    "gelu": F.gelu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "softplus": F.softplus,
    "mish": F.mish,
    "softcap": lambda x, cap: cap * torch.tanh(x / cap),
}
_GATED: dict[str, Function] = {
    "swiglu": _swiglu,
    "swiglu_oai": _swiglu_oai,
    "geglu": lambda gate, up, approximate="tanh": F.gelu(gate, approximate=approximate) * up,
    "reglu": lambda gate, up: torch.relu(gate) * up,
    "glu": lambda gate, up: torch.sigmoid(gate) * up,
}
_UNFUSED = _ONE_INPUT | _GATED | {"logaddexp": torch.logaddexp}
_PARAMETERS = {"softcap": (("cap", 50.0),), "swiglu_oai": (("limit", 7.0),)}


@dataclass(frozen=True)
class Workload:
    op: str
    shape: tuple[int, ...]  # of the output
    layout: str | None = None  # None unless the input is packed
    parameters: tuple[tuple[str, Any], ...] = ()

    @property
    def label(self) -> str:
        notes = [f"{key}={value}" for key, value in self.parameters]
        notes += [self.layout] if self.layout else []
        return f"{self.op} ({', '.join(notes)})" if notes else self.op

    @property
    def inputs(self) -> int:
        return 1 if self.op in _ONE_INPUT else 2

    @property
    def input_shapes(self) -> list[tuple[int, ...]]:
        if self.layout:
            return [(self.shape[0], 2 * self.shape[1])]
        return [self.shape] * self.inputs

    @property
    def tensors_moved(self) -> dict[str, int]:
        """The least that each direction must read and write, in tensors of the output's size."""
        return {"forward": self.inputs + 1, "backward": 2 * self.inputs + 1}

    def ours(self) -> Function:
        layout = {"layout": self.layout} if self.layout else {}
        return functools.partial(getattr(fa, self.op), **dict(self.parameters), **layout)

    def eager(self) -> Function:
        formula, parameters, layout = _UNFUSED[self.op], dict(self.parameters), self.layout

        def unfused(*inputs: Tensor) -> Tensor:
            return formula(*(_halves(inputs[0], layout) if layout else inputs), **parameters)

        return unfused

    def compiled(self) -> Function:
        torch.compiler.reset()  # every workload shares `unfused`, and would hit its recompile limit
        return torch.compile(self.eager(), fullgraph=True, dynamic=False)

    def liger(self) -> Function | None:
        from liger_kernel.ops import geglu, relu_squared, swiglu

        functions = {
            "swiglu": swiglu.LigerSiLUMulFunction,
            "swiglu (gate_up)": swiglu.LigerFusedGateUpSiLUMulFunction,
            "geglu": geglu.LigerGELUMulFunction,
            "relu_sq": relu_squared.LigerReLUSquaredFunction,
        }
        return functions[self.label].apply if self.label in functions else None

    def contenders(self) -> dict[str, Function]:
        liger = self.liger()
        peers = {"eager": self.eager(), "torch.compile": self.compiled()}
        return {"fused_act": self.ours()} | peers | ({"Liger": liger} if liger else {})


def _halves(packed: Tensor, layout: str) -> tuple[Tensor, ...]:
    if layout == "interleaved":
        return split(packed, layout)
    # chunk, unlike two slices, has a single concatenation for its backward.
    return packed.chunk(2, -1)[:: 1 if layout == "gate_up" else -1]


def all_workloads() -> list[Workload]:
    forms = [(op, None, _PARAMETERS.get(op, ())) for op in (*_ONE_INPUT, "logaddexp")]
    forms.append(("gelu", None, (("approximate", "tanh"),)))
    forms += [(op, layout, _PARAMETERS.get(op, ())) for op in _GATED for layout in (None, *LAYOUTS)]
    forms += [("swiglu", None, (("limit", 10.0),)), ("geglu", None, (("approximate", "none"),))]
    workloads = [
        Workload(op, shape, *rest) for shape in (*SHAPES, ODD_SHAPE) for op, *rest in forms
    ]
    return [*workloads, Workload("swiglu", DECODE_SHAPE)]
