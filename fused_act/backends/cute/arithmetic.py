"""Runs a formula on the DSL's scalars while a kernel is traced, which emits its instructions."""

import functools
import types
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Float32, cute
from torch.fx import Graph, Node

from fused_act.formula.listing import constant
from fused_act.formula.lowering import Target
from fused_act.formula.primitives import PRIMITIVES, primitive_name
from fused_act.formula.variants import Math

# One thread's elements of one tensor. Their number is even.
Lanes = list[Any]

_LIBRARY = types.SimpleNamespace(
    **vars(cute.math), where=lambda *operands: Float32(cutlass.select_(*operands))
)


@dataclass(frozen=True)
class Arithmetic:
    math: Math
    target: Target

    def __repr__(self) -> str:
        """Part of a kernel's key on disk, so it spells the formula out."""
        steps = [tuple(step) for step in self.math.steps.steps], list(self.math.steps.results)
        parameters = len(self.math.variant.tensor_names), len(self.math.variant.scalar_names)
        return repr((self.math.name, steps, parameters, self.math.output_mask, self.target))

    @functools.cached_property
    def _graph(self) -> Graph:
        return self.math.lowered(self.target)

    def __call__(self, operands: Sequence[Lanes], scalars: Sequence[Any]) -> list[Lanes]:
        count = len(operands[0])
        arguments = [*operands, *([scalar] * count for scalar in scalars)]
        values = dict(zip(self._graph.find_nodes(op="placeholder"), arguments))

        def lanes(operand: Any) -> Lanes:
            return values[operand] if isinstance(operand, Node) else [Float32(operand)] * count

        *steps, output = (node for node in self._graph.nodes if node.op != "placeholder")
        for node in steps:
            if node.target is constant:
                values[node] = lanes(node.args[0])
            else:
                values[node] = self._apply(primitive_name(node), [lanes(a) for a in node.args])
        return [values[result] for result in output.args[0]]

    def _apply(self, name: str, operands: list[Lanes]) -> Lanes:
        row = PRIMITIVES[name]
        if row.paired and self.target.capability // 10 == 10:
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
