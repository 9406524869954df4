"""Runs an MLP whose projections have LoRA's terms, at the level that ``fusion.py`` chose.

It draws the masks that PEFT's dropout would draw, and leaves the generator as that would.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_act.internals.nn_modules import may_draw
from fused_act.nn.fusion import ALONE, BOTH, is_plain_float
from fused_act.nn.lora_layers import LoraTerm, Terms, factors_of, with_factors
from fused_act.ops.checkpoints import recomputed
from fused_act.ops.definition import Bound
from fused_act.ops.mlp import entry
from fused_act.ops.mlp.operands import OPERANDS, Adapter, Mlp, Projection, mlp_in
from fused_act.ops.mlp.reference import STOCK

_Adapters = list[Adapter[Tensor] | None]
# In elements: the part of a mask that is drawn at once, and the most that a thread takes of it.
_PART, _VECTOR = 2**25, 16


class LoraBlock(NamedTuple):
    bases: Sequence[Any]
    terms: Terms
    bound: Bound
    layout: str
    # For base layers whose results the op would treat differently: a test, and the activation.
    op_takes: Callable[[Sequence[Tensor]], bool]
    as_written: Callable[..., Tensor]
    up_comes_first: bool = False

    def run(self, x: Tensor, level: int, operands: Mlp[Tensor], recompute: bool) -> Tensor:
        has_dropout = any(term is not None and term.p > 0 for term in self.terms)
        if not recompute or (level == BOTH and not has_dropout):
            return self._at(level, x, operands, recompute)
        # The masks are drawn again too. The function that repeats it must hold no tensor.
        block, count = self._replace(terms=with_factors(self.terms)), 2 * len(self.terms)
        blocks, recipe = (operands.fp8_blocks, operands.recipe) if level != ALONE else ([], None)

        def of_tensors(x: Tensor, *flat: Any) -> Tensor:
            whole = block._replace(terms=with_factors(block.terms, flat[:count]))
            named = {name: t for name, t in zip(OPERANDS, (x, *flat[count:])) if t is not None}
            return whole._at(level, x, mlp_in(named, (), False, blocks, recipe), level == BOTH)

        weights = operands.flat()[1:] if level != ALONE else ()
        return recomputed(of_tensors, x, *factors_of(self.terms), *weights)

    def _at(self, level: int, x: Tensor, operands: Mlp[Tensor], recompute: bool) -> Tensor:
        if level == ALONE:
            return self._over_bases(x)
        adapters = self._first_adapters(x)
        gate, up = _adapted(operands.gate, adapters[0]), _adapted(operands.up, adapters[-1])
        mlp = Mlp(x, gate, up, _adapted(operands.down, _last_adapter(self.terms[-1], x)))
        mlp.recipe = operands.recipe
        value: Tensor = entry.run(mlp, self.bound, self.layout, recompute)
        return value if level == BOTH or self.bases[-1] is None else self.bases[-1](value)

    def _in_order(self, function: Callable[[int], Any]) -> list[Any]:
        """A result for each first projection, the gate's first, computed in the model's order."""
        order = -1 if self.up_comes_first else 1
        return [function(i) for i in list(range(len(self.bases) - 1))[::order]][::order]

    def _first_adapters(self, x: Tensor) -> _Adapters:
        return self._in_order(lambda i: _first_adapter(self.terms[i], x))

    def _over_bases(self, x: Tensor) -> Tensor:
        bases, terms, last, out = self.bases, self.terms, self.terms[-1], None
        # A draw needs two temporaries of its input's size. They are best gone before the results.
        if last is not None and last.p and last.dtype and not any(map(may_draw, bases[:-1])):
            firsts, out = self._first_adapters(x), _last_adapter(last, x)
            projected = self._in_order(lambda i: bases[i](x))
        else:
            pairs = self._in_order(lambda i: (bases[i](x), _first_adapter(terms[i], x)))
            projected, firsts = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        results = [Projection(None, None, lora, base) for lora, base in zip(firsts, projected)]
        if _are_alike(projected, x) and self.op_takes(projected):
            out = out or _last_adapter(last, projected[0])
            return entry.run_over_bases(x, results, bases[-1], out, self.bound, self.layout)
        # It is too late to call PEFT's layers.
        value = self.as_written(*(STOCK.project(each, x) for each in results))
        if bases[-1] is None:
            return value
        result = bases[-1](value)
        return STOCK.project(
            Projection(None, None, out or _last_adapter(last, value), result), value
        )


def keep_mask(like: Tensor, p: float) -> Tensor:
    """Where ``F.dropout(like, p)`` keeps an element. That depends on its dtype and layout too."""
    if like.is_cuda or like.is_cpu:
        return torch.native_dropout(like, p, True)[1].bool()  # an empty one has like's dtype
    return F.dropout(torch.ones_like(like), p) != 0


def new_keep_mask(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, p: float
) -> Tensor:
    """That of a contiguous tensor. A draw takes up to 9 bytes an element, so a long one has parts.

    CUDA's threads stride over the elements, and so go on with the same numbers after whole strides.
    """
    may_split = device.type == "cuda" and not torch.compiler.is_compiling()
    # An odd size makes the kernel take narrower vectors than a part of it would.
    if not may_split or (size := math.prod(shape)) <= _PART or size % _VECTOR:
        return keep_mask(torch.empty(shape, dtype=dtype, device=device), p)
    gpu = torch.cuda.get_device_properties(device)
    stride = gpu.multi_processor_count * gpu.max_threads_per_multi_processor * _VECTOR
    keep = torch.empty(shape, dtype=torch.bool, device=device)
    for part in keep.view(-1).split(_PART - _PART % stride):
        part.copy_(keep_mask(torch.empty_like(part, dtype=dtype), p))
    return keep


def _adapter(term: LoraTerm | None, draw: Callable[[LoraTerm], Tensor]) -> Adapter[Tensor] | None:
    if term is None or not term.p:
        return None if term is None else Adapter(term.a, term.b, term.scale)
    return Adapter(term.a, term.b, term.scale / (1 - term.p), draw(term))


def _first_adapter(term: LoraTerm | None, x: Tensor) -> Adapter[Tensor] | None:
    def draw(term: LoraTerm) -> Tensor:
        is_cast = term.dtype is not None and term.dtype != x.dtype
        return keep_mask(torch.empty_like(x, dtype=term.dtype) if is_cast else x.detach(), term.p)

    return _adapter(term, draw)


def _last_adapter(term: LoraTerm | None, like: Tensor) -> Adapter[Tensor] | None:
    """``like`` has the value's rows, and its dtype if PEFT does not cast that."""

    def draw(term: LoraTerm) -> Tensor:
        shape = *like.shape[:-1], term.a.shape[1]
        return new_keep_mask(shape, term.dtype or like.dtype, like.device, term.p)

    return _adapter(term, draw)


def _adapted(projection: Projection[Tensor] | None, lora: Adapter[Tensor] | None) -> Any:
    return projection and Projection(projection.weight, projection.bias, lora, None, projection.fp8)


def _are_alike(projected: Sequence[Any], x: Tensor) -> bool:
    first = projected[0]
    return all(
        is_plain_float(y)
        and (y.dtype, y.device) == (first.dtype, x.device)
        and y.shape == (*x.shape[:-1], first.shape[-1])
        for y in projected
    )
