"""The MLP in plain PyTorch, for autograd, torch.func, tensor subclasses and exporters."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_act.backends.fp8_weights import dequantize
from fused_act.internals import pytorch
from fused_act.ops.checks import any_dtensor
from fused_act.ops.mlp.checks import check_offsets, check_shape
from fused_act.ops.mlp.operands import Adapter, BlockScale, ExpertChoice, Mlp, Projection

Activate = Callable[[Sequence[Tensor]], Tensor]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """F.linear below any override, as an op's kernels run."""
    # With a strided bias, it takes another path on CUDA, which rounds differently.
    return pytorch.aten_linear(x, weight, None if bias is None else bias.contiguous())


def as_matrix(tensor: Tensor) -> Tensor:
    if tensor.ndim == 2:
        return tensor
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


class Matmuls(NamedTuple):
    """By default it is a stock layer's: F.linear itself, and an adapter's own dtype."""

    is_op: bool = False
    rank_dtype: torch.dtype | None = None

    def linear(self, x: Tensor, weight: Tensor, *bias: Tensor | None) -> Tensor:
        # By position, which is where a subclass looks for its weight.
        return linear(x, weight, *bias) if self.is_op else F.linear(x, weight, *bias)

    def rank_activation(self, x: Tensor, lora: Adapter[Tensor]) -> Tensor:
        a = lora.a if self.rank_dtype is None else lora.a.to(self.rank_dtype)
        return self.linear((x if lora.keep is None else x * lora.keep).to(a.dtype), a)

    def plus_term(self, base: Tensor, ranks: Tensor, lora: Adapter[Tensor]) -> Tensor:
        """The scale comes last, as in PEFT, so that float16 overflows no sooner."""
        b = lora.b if self.rank_dtype is None else lora.b.to(self.rank_dtype)
        # Autocast's dtype stays, as in PEFT.
        ranks = ranks if lora.a.dtype == lora.b.dtype else ranks.to(b.dtype)
        check_adapter_fits(base, lora)
        return (base + self.linear(ranks, b) * lora.scale).to(base.dtype)

    def base(self, projection: Projection[Tensor], x: Tensor) -> Tensor:
        if projection.weight is None:
            assert projection.base is not None
            return projection.base
        weight, fp8 = projection.weight, projection.fp8
        weight = weight if fp8 is None else dequantize(weight, fp8.values, fp8.block, x.dtype)
        return self.linear(x, weight, projection.bias)

    def project(self, projection: Projection[Tensor], x: Tensor) -> Tensor:
        base, lora = self.base(projection, x), projection.lora
        return base if lora is None else self.plus_term(base, self.rank_activation(x, lora), lora)


STOCK = Matmuls()


def check_adapter_fits(base: Tensor, lora: Adapter[Tensor]) -> None:
    """No op has seen the base's width, and a term of one column would broadcast."""
    if not pytorch.is_tracing():
        shape = base.shape[-1], lora.a.shape[0]
        check_shape("LoRA", "a LoRA's b", lora.b, shape, "its projection")


def forward(
    mlp: Mlp[Tensor], activate: Activate, first: Matmuls = STOCK, last: Matmuls = STOCK
) -> Tensor:
    if mlp.routing is not None:
        return _experts(mlp, mlp.routing, activate, first, last)
    value = activate([first.project(each, mlp.x) for each in mlp.firsts])
    return value if mlp.down is None else last.project(mlp.down, value)


class Groups:
    """Gives each expert its own rows, and so waits for a GPU."""

    def __init__(self, x: Tensor, routing: ExpertChoice[Tensor], experts: int) -> None:
        if routing.presorted:
            check_offsets(torch.func.debug_unwrap(routing.index), x)
        self.ids, self.weights = _ids_and_weights(x, routing)
        slots = [torch.where(self.ids.flatten() == e)[0] for e in range(experts)]
        self.order, self.counts = torch.cat(slots), [len(each) for each in slots]

    def gathered(self, x: Tensor) -> Tensor:
        return as_matrix(x)[self.order // max(self.ids.shape[-1], 1)]

    def each(
        self,
        function: Callable[[Projection[Tensor], Tensor], Tensor],
        stack: Projection[Tensor],
        rows: Tensor,
    ) -> Tensor:
        """A function of each expert's projection and rows."""
        return torch.cat([*map(function, _each_expert(stack), rows.split(self.counts))])

    def combined(self, results: Tensor) -> Tensor:
        scaled = results * self.weights.flatten()[self.order, None]
        by_slot = scaled.new_zeros(self.ids.numel(), scaled.shape[1])
        by_slot = by_slot.index_copy(0, self.order, scaled)
        return by_slot.view(*self.ids.shape, scaled.shape[1]).sum(-2).to(results.dtype)

    def sums(self, rows: Tensor) -> Tensor:
        return torch.stack([group.sum(0) for group in rows.split(self.counts)])

    def padded(self, rows: Tensor) -> Tensor:
        """With zeros for the slots that have no expert."""
        return F.pad(rows, (0, 0, 0, self.ids.numel() - len(rows)))


def _experts(
    mlp: Mlp[Tensor],
    routing: ExpertChoice[Tensor],
    activate: Activate,
    first: Matmuls,
    last: Matmuls,
) -> Tensor:
    """It calls ``activate`` once, unless the routing cannot be read."""
    assert mlp.down is not None
    assert mlp.down.weight is not None
    _check_placements(mlp)
    experts, outputs, _ = mlp.down.weight.shape
    # In this order, since under a tracer testing a size warns.
    if _is_readable(routing.index) and experts:
        groups = Groups(mlp.x, routing, experts)
        rows = groups.gathered(mlp.x)
        value = activate([groups.each(first.project, each, rows) for each in mlp.firsts])
        return groups.combined(groups.each(last.project, mlp.down, value))
    # No shape depends on the routing: each expert computes every token, and masks the others'.
    x, (ids, weights) = mlp.x, _ids_and_weights(mlp.x, routing)
    total = x.new_zeros((*x.shape[:-1], outputs), dtype=weights.dtype)
    for e, (*firsts, down) in enumerate(zip(*map(_each_expert, mlp.projections))):
        chosen = (ids == e).any(-1, keepdim=True)
        inputs = [first.project(each, torch.where(chosen, x, 0)) for each in firsts]
        value = activate([torch.where(chosen, t, 0) for t in inputs])
        result = torch.where(chosen, last.project(down, torch.where(chosen, value, 0)), 0)
        total = total + result * torch.where(ids == e, weights, 0).sum(-1, keepdim=True)
    return total.to(x.dtype)


def _is_readable(index: Tensor) -> bool:
    """Whether shapes may depend on its values: not in a trace, a CUDA graph or a batch of vmap."""
    if torch.compiler.is_compiling() or pytorch.is_tracing() or pytorch.is_proxy_tracing():
        return False
    plain = torch.func.debug_unwrap(index)
    if type(plain) is not Tensor or plain.ndim != index.ndim or plain.is_meta:
        return False
    return not (plain.is_cuda and torch.cuda.is_current_stream_capturing())


def _ids_and_weights(x: Tensor, routing: ExpertChoice[Tensor]) -> tuple[Tensor, Tensor]:
    index, scale, dtype = routing.index, routing.scale, torch.promote_types(x.dtype, torch.float32)
    if not routing.presorted:
        assert scale is not None
        return index, scale.to(dtype)
    ones = index.new_ones((x.shape[0], 1))  # a DTensor, if the offsets are one
    ids = ((ones.cumsum(0) <= index).long().cumsum(1) == 0).sum(1, keepdim=True)
    return ids, (ones if scale is None else scale.reshape(-1, 1)).to(dtype)


def _each_expert(stack: Projection[Tensor]) -> list[Projection[Tensor]]:
    """Unbound at once, since each index's backward would fill a whole stack with zeros."""
    weights, biases = (() if t is None else t.unbind() for t in (stack.weight, stack.bias))
    adapters: Sequence[Adapter[Tensor]] = ()
    if lora := stack.lora:
        adapters = [Adapter(a, b, lora.scale) for a, b in zip(lora.a.unbind(), lora.b.unbind())]
    scales = (
        [BlockScale(each, fp8.block) for each in fp8.values.unbind()] if (fp8 := stack.fp8) else ()
    )
    parts = itertools.zip_longest(weights, biases, adapters, (), scales)
    return list(itertools.starmap(Projection, parts))


def _check_placements(mlp: Mlp[Tensor]) -> None:
    for name, stack in ("w_in", mlp.gate), ("w_up", mlp.up), ("w_out", mlp.down):
        if stack is None or not any_dtensor([stack.weight]):
            continue
        placements = getattr(stack.weight, "placements", ())
        if not any_dtensor([mlp.x]) or any(each.is_shard(0) for each in placements):
            raise ValueError(
                f"{name} is a DTensor that is sharded over its experts, or x is not one. Pass "
                f"{name}.to_local(), with this rank's own ids or offsets."
            )
