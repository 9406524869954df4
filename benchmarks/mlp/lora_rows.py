"""The rows of the part `lora`: a Llama's MLP with PEFT's adapters on a frozen bf16 base."""

import contextlib
import copy
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor, bfloat16, nn

import fused_act as fa
from benchmarks.models.steps import PROJECTIONS, add_lora, gated_mlp


class Row(NamedTuple):
    name: str
    patched: bool = True
    compiled: bool = False
    backend: Literal["triton"] | None = None
    opaque_bases: bool = False
    dropout: float = 0.0

    def __str__(self) -> str:
        return self.name


ROWS = (
    Row("eager PEFT", patched=False),
    Row("PEFT under torch.compile", patched=False, compiled=True),
    Row("fa.patch"),
    Row("fa.patch on Triton", backend="triton"),
    Row("fa.patch over opaque bases", opaque_bases=True),
    Row("eager PEFT with dropout", patched=False, dropout=0.05),
    Row("fa.patch with dropout", dropout=0.05),
)


class Workload:
    """The base weights and the inputs that all rows of a shape share."""

    def __init__(self, shape: Sequence[int], device: str) -> None:
        tokens, hidden, intermediate = shape
        self.device = device
        self.unit_bytes = tokens * intermediate * bfloat16.itemsize
        with torch.device(device):
            self.base = gated_mlp(hidden, intermediate).bfloat16().requires_grad_(False)
            self.x = torch.randn(tokens, hidden, dtype=bfloat16, requires_grad=True)
            self.grad = torch.randn_like(self.x)

    def model(self, row: Row) -> nn.Module:
        mlp = copy.deepcopy(self.base, {id(p): p for p in self.base.parameters()})
        torch.manual_seed(0)  # so that all rows have the same adapters
        add_lora(mlp, dropout=row.dropout, opaque_bases=row.opaque_bases)
        if row.patched:
            fa.patch(mlp)
        return torch.compile(mlp, fullgraph=True, dynamic=False) if row.compiled else mlp

    def forward(self, row: Row, model: nn.Module) -> Tensor:
        """Each call has a new autocast region, and so casts the adapters again."""
        backend = fa.backend(row.backend) if row.backend else contextlib.nullcontext()
        with backend, torch.autocast(self.device, bfloat16):
            return model(self.x)

    def step(self, row: Row, model: nn.Module) -> tuple[Tensor, ...]:
        leaves = [self.x, *(p for p in model.parameters() if p.requires_grad)]
        return torch.autograd.grad(self.forward(row, model), leaves, self.grad)

    def saved(self, row: Row, model: nn.Module) -> float:
        """What a forward saves besides x and the parameters, in tokens × intermediate."""
        saved: list[Tensor] = []  # alive, so that no two share an address
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: self.x):
            self.forward(row, model)
        sizes = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in saved}
        for given in (self.x, *model.parameters()):
            sizes.pop(given.untyped_storage().data_ptr(), None)
        return sum(sizes.values()) / self.unit_bytes

    def bare(self) -> Callable[[], list[Tensor]]:
        """The four frozen GEMMs, with gate and up in one weight and nothing between them."""
        gate, up, w_out = (self.base.get_parameter(f"{name}.weight") for name in PROJECTIONS)
        x, w_in = self.x.detach(), torch.cat([gate, up])
        value, gradient = (x.new_empty(len(x), len(w)).normal_() for w in (gate, w_in))
        pairs = [(x, w_in.T), (value, w_out.T), (self.grad, w_out), (gradient, w_in)]
        return lambda: [a @ b for a, b in pairs]
