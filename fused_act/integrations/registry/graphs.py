"""An MLP's graph as ``read_graph`` in csrc_registry/graph.h takes it: with slots for names."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from fused_act.internals import dynamo
from fused_act.ops.mlp.autograd import pass_options
from fused_act.ops.mlp.graph import NODES_OWN_THEMSELVES, Graph, Node, Pass, Placeholder
from fused_act.ops.mlp.passes import BACKWARD, MlpOp


class _NativePass(NamedTuple):
    op: str
    constants: dict[str, object]
    slots: dict[str, int]  # by the names of the op's other arguments
    outputs: list[int]


class _NativePlaceholder(NamedTuple):
    slot: int
    parts: list[tuple[int | None, int, int | None]]


class _NativeNode(NamedTuple):
    inputs: list[int]
    outputs: list[int]
    incoming: list[int]
    saved: list[int]
    gradients: list[int]
    shortcuts: list[int]
    edge: int | None


class NativeGraph:
    def __init__(self, op: MlpOp, graph: Graph) -> None:
        self.names = [*op.fields, *["learnable"] * op.takes_learnable]
        self.operands = len(self.names)
        self.names += op.keywords
        self.arguments, self._op = len(self.names), op
        self.steps = [self._step(step) for step in graph.steps]
        self.results, (self.wanted,) = self._slots(graph.results), self._slots(["wanted"])
        self.backward = self._pass(BACKWARD, self.names, {}, ())
        self.saves_owner = not NODES_OWN_THEMSELVES
        self.check_formula: Callable[[], None] = dynamo.hidden_from_dynamo(
            lambda: graph.check_formula()
        )

    def _slots(self, names: Sequence[str]) -> list[int]:
        self.names += [name for name in dict.fromkeys(names) if name not in self.names]
        return [self.names.index(name) for name in names]

    def _pass(
        self, op: MlpOp, inputs: Sequence[str], constants: dict[str, object], outputs: Sequence[str]
    ) -> _NativePass:
        taken = {name: field for name, field in zip(op.schema_names, op.fields) if field in inputs}
        taken |= {
            name: name for name in op.keywords if name in self.names and name not in constants
        }
        constants = {"presorted": self._op.presorted({}), **constants, "learnable": []}
        slots = dict(zip(taken, self._slots([*taken.values()])))
        return _NativePass(op.overloads[0].name(), constants, slots, self._slots(outputs))

    def _step(self, step: Pass | Placeholder | Node) -> object:
        if isinstance(step, Pass):
            return self._pass(step.op, step.inputs, pass_options(step), step.outputs)
        if isinstance(step, Node):
            edge = self._slots(["pre"])[0] if step.inputs[0] == "pre" else None
            return _NativeNode(*map(self._slots, step), edge)  # type: ignore[call-arg, arg-type]
        parts = [
            (None, part, None) if isinstance(part, int) else (self._slots(part[:1])[0], *part[1:])
            for part in step.sizes
        ]
        return _NativePlaceholder(self._slots([step.name])[0], parts)  # type: ignore[arg-type]
