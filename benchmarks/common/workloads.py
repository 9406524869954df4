"""The elementwise workloads that several parts measure, and each contender's way to run them."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fused_act as fa
from benchmarks.common.closed_forms import REAL_ACTIVATIONS
from benchmarks.common.timing import Step, Times, gpu_times

Function = Callable[..., Tensor]

SHAPE = (8192, 14336)  # of Llama 3 8B's activation


def randn(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def real_activations(device: str = "cuda") -> list[Tensor]:
    """SmolLM2-135M-Instruct's gate, up and incoming gradient."""
    real = torch.load(REAL_ACTIVATIONS)
    return [real[key].to(device) for key in ("gate", "up", "grad")]


def training_step(function: Function, tensors: Sequence[Tensor], grad: Tensor) -> Step:
    """A forward and a backward, with a gradient for every tensor."""
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    return lambda: torch.autograd.grad(function(*leaves), leaves, grad)


def _swiglu_oai(gate: Tensor, up: Tensor, limit: float) -> Tensor:
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


# As a model's author would write each of them.
_ONE_INPUT: dict[str, Function] = {"relu": torch.relu, "gelu": F.gelu, "mish": F.mish}
_UNFUSED: dict[str, Function] = _ONE_INPUT | {
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "swiglu_oai": _swiglu_oai,
    "geglu": lambda gate, up: F.gelu(gate, approximate="tanh") * up,
}


@dataclass(frozen=True)
class Workload:
    op: str
    shape: tuple[int, ...] = SHAPE  # of the output
    layout: str | None = None  # None unless the input is packed
    parameters: tuple[tuple[str, Any], ...] = ()

    def __str__(self) -> str:
        return self.label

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
    def tensors_moved(self) -> dict[str, float]:
        """The least that each direction must read and write, in tensors of the output's size."""
        return {"forward": self.inputs + 1, "backward": 2 * self.inputs + 1}

    @property
    def buffer_sets(self) -> int:
        """Buffers rotate until a pass over them is several times any L2 cache."""
        return math.ceil(400e6 / (2 * math.prod(self.shape) * self.tensors_moved["forward"]))

    def fill(self, shape: tuple[int, ...], position: int) -> Tensor:
        """The input at this position, or the incoming gradient at position -1."""
        return randn(*shape)

    def ours(self) -> Function:
        layout = {"layout": self.layout} if self.layout else {}
        return functools.partial(getattr(fa, self.op), **dict(self.parameters), **layout)

    def formula(self) -> Function:
        """``eager`` for separate inputs, without a wrapper whose time a small call would show."""
        return functools.partial(_UNFUSED[self.op], **dict(self.parameters))

    def eager(self) -> Function:
        formula, parameters, layout = _UNFUSED[self.op], dict(self.parameters), self.layout

        def unfused(*inputs: Tensor) -> Tensor:
            return formula(*(_halves(inputs[0], layout) if layout else inputs), **parameters)

        return unfused

    def with_compile(self) -> dict[str, Function]:
        torch.compiler.reset()  # every workload shares `unfused`, and would hit its recompile limit
        compiled = torch.compile(self.eager(), fullgraph=True, dynamic=False)
        return {"fused_act": self.ours(), "torch.compile": compiled}

    def contenders(self) -> dict[str, Function]:
        from liger_kernel.ops import geglu, swiglu

        liger = {
            "swiglu": swiglu.LigerSiLUMulFunction,
            "swiglu (gate_up)": swiglu.LigerFusedGateUpSiLUMulFunction,
            "geglu": geglu.LigerGELUMulFunction,
        }.get(self.label)
        contenders = self.with_compile() | {"eager": self.eager()}
        return contenders | ({"Liger": liger.apply} if liger else {})

    def steps(self, contenders: dict[str, Function]) -> dict[tuple[str, str], Step]:
        """Each contender's forward and backward on new buffers. Either can be repeated alone."""
        inputs = [self.fill(shape, position) for position, shape in enumerate(self.input_shapes)]
        grad = self.fill(self.shape, -1)
        steps = {("limit", "add"): functools.partial(torch.add, grad, self.fill(self.shape, 0))}
        for name, function in contenders.items():
            # Each step has its own copies, because Liger's backward overwrites its inputs.
            first, second = ([x.clone().requires_grad_() for x in inputs] for _ in range(2))
            steps["forward", name] = functools.partial(function, *first)
            steps["backward", name] = functools.partial(
                torch.autograd.grad, function(*second), second, grad, retain_graph=True
            )
        return steps

    def precompile(self) -> None:
        for step in self.steps(self.contenders()).values():
            step()

    def measure(self) -> dict[str, Times]:
        """For each direction, each contender's GPU time and then the bandwidth limit."""
        contenders = self.contenders()
        times = gpu_times([self.steps(contenders) for _ in range(self.buffer_sets)], turns=9)
        return {
            direction: {name: times[direction, name] for name in contenders}
            | {"limit": times["limit", "add"] * count / 3}
            for direction, count in self.tensors_moved.items()
        }


def _halves(packed: Tensor, layout: str) -> tuple[Tensor, ...]:
    if layout == "interleaved":
        return packed[..., 0::2], packed[..., 1::2]
    # chunk, unlike two slices, has a single concatenation for its backward.
    return packed.chunk(2, -1)
