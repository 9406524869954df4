"""Runs a formula on the DSL's scalars while a kernel is traced, which emits its instructions."""

import functools
import types
from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Float32, cute

from fused_act.backends.architectures import architecture_with
from fused_act.backends.cute.dsl import Arithmetic
from fused_act.formula.listing import interpret
from fused_act.formula.primitives import PRIMITIVES

# One thread's elements of one tensor. Their number is even.
Lanes = list[Any]

_LIBRARY = types.SimpleNamespace(
    **vars(cute.math), where=lambda *operands: Float32(cutlass.select_(*operands))
)


def evaluate(
    arithmetic: Arithmetic, operands: Sequence[Lanes], scalars: Sequence[Any]
) -> list[Lanes]:
    count, in_pairs = len(operands[0]), architecture_with(arithmetic.target.capability).has_f32x2
    arguments = [*operands, *([scalar] * count for scalar in scalars)]
    apply = functools.partial(_apply, in_pairs=in_pairs)
    return interpret(arithmetic.graph, arguments, lambda number: [Float32(number)] * count, apply)


def _apply(name: str, operands: list[Lanes], in_pairs: bool) -> Lanes:
    row = PRIMITIVES[name]
    if row.paired and in_pairs:
        pairs = [zip(lanes[0::2], lanes[1::2]) for lanes in operands]
        paired = getattr(cute.arch, row.paired)
        return [lane for arguments in zip(*pairs) for lane in paired(*arguments)]
    assert row.cute
    # Lanes that share a parameter's value also share all that is computed from it alone.
    keys = [tuple(map(id, arguments)) for arguments in zip(*operands)]
    distinct = dict(zip(keys, zip(*operands)))
    results = {key: row.cute(_LIBRARY, *arguments) for key, arguments in distinct.items()}
    return [results[key] for key in keys]


def rounded(lanes: Lanes, dtype: Any) -> Any:
    """A register tensor of the DSL's ``dtype``. As a vector, two convert in one instruction."""
    wide, narrow = (cute.make_rmem_tensor(len(lanes), each) for each in (Float32, dtype))
    for i, lane in enumerate(lanes):
        wide[i] = lane
    narrow.store(wide.load().to(dtype))
    return narrow
