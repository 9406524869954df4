"""Answers a forward's tests of shapes and dtypes, so that each of its branches is traced in turn.

A forward may branch only if every branch that does not raise comes to the same graph.
"""

import operator
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch.fx import Graph, Node

from fused_act.formula.listing import ancestors
from fused_act.matching.nodes import METADATA, attribute_owner, name_of
from fused_act.patching import guards
from fused_act.patching.guards import Guards, fetch
from fused_act.patching.rejections import Rejection
from fused_act.patching.rules import refuse

_MOST_TESTS = 16  # in one run, which also ends a loop
_SIZE_METHODS = ("size", "dim", "ndimension", "numel")
_ON_SIZES = (
    *(operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge, len),
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.pow),
    *(operator.and_, operator.or_, operator.getitem),
)


class Rejected(Exception):
    """Ends a branch whose inputs are left to the module's own forward."""


def refuse_branch(*_: Any) -> NoReturn:
    refuse("branches or loops on tensors or their shapes")


def describes_inputs(node: Node) -> bool:
    """Whether its value follows from the shapes, dtypes and devices of the forward's inputs."""
    operands = node.all_input_nodes
    if node.target is getattr:
        reads = node.args[1] in METADATA
    else:
        reads = node.op == "call_method" and node.target in _SIZE_METHODS
    if reads and [each.op for each in operands] == ["placeholder"]:
        return not any(name_of(user).endswith("_") for user in operands[0].users)
    is_pure = reads or node.target in _ON_SIZES or attribute_owner(node, "type") is not None
    return is_pure and all(map(describes_inputs, operands))


class Branch:
    """One run of the forward. Its first tests have the outcomes in ``script``."""

    def __init__(
        self, module: torch.nn.Module, graph: Graph, required: Guards, script: Sequence[bool]
    ) -> None:
        self._module, self._graph, self._guards, self._script = module, graph, required, script
        self._tests: list[tuple[Node, bool]] = []
        self._read: set[Node] = set()  # for the sake of tests
        # Maps a tensor that is known to have a dtype to its cast to that dtype, which does nothing.
        # With those casts, `if x.dtype != dtype: x = x.to(dtype)` is one graph.
        self.idle_casts: dict[Node, Node] = {}

    def decide(self, test: Node) -> bool:
        if test.target in (operator.eq, operator.ne) and (equal := self._equal(test)) is not None:
            self._read |= {test, *ancestors(*test.all_input_nodes, within=self._attributes())}
            return equal == (test.target is operator.eq)
        if not describes_inputs(test):
            refuse_branch()
        return self._answer(test, True)

    def require(self, test: Node, *results: Node) -> None:
        """The ``results`` cannot fail if the test of the inputs holds."""
        self._read.update(results)
        if not self._answer(test, True):
            raise Rejected

    def _attributes(self) -> set[Node]:
        return set(self._graph.find_nodes(op="call_function", target=getattr))

    def _answer(self, test: Node, default: bool) -> bool:
        if (position := len(self._tests)) == _MOST_TESTS:
            refuse_branch()
        outcome = self._script[position] if position < len(self._script) else default
        self._tests.append((test, outcome))
        self._read |= set(filter(describes_inputs, ancestors(test)))
        return outcome

    def _equal(self, test: Node) -> bool | None:
        """Whether two dtypes or types of device are equal. None for any other comparison."""
        left: Any
        right: Any
        left, right = test.args
        if attribute_owner(left, "type") and type(right) is str and right not in ("cpu", "cuda"):
            self._exclude_device(right)
            return False
        if self._is_later_dtype(right, left):
            left, right = right, left
        tensor = attribute_owner(left, "dtype")
        if tensor is None or not (type(right) is torch.dtype or attribute_owner(right, "dtype")):
            return None
        if tensor.target is fetch and type(right) is torch.dtype:
            path: Any = tensor.args[1]
            equal = bool(fetch(self._module, path).dtype == right)
            self._guards.require(path[:-1], guards.has_dtype, path[-1], right, equal)
            return equal
        is_eq = test.target is operator.eq
        if equal := self._answer(test, not is_eq) == is_eq:
            self.idle_casts[tensor] = self._graph.call_method("to", (tensor, right))
        return equal

    @staticmethod
    def _is_later_dtype(dtype: Any, other: Any) -> bool:
        """Guesses which of two tensors the forward would cast: not a weight, and else the later."""
        tensor, rival = attribute_owner(dtype, "dtype"), attribute_owner(other, "dtype")
        if tensor is None or rival is None or tensor.target is fetch:
            return False
        return rival.target is fetch or tensor > rival

    def _exclude_device(self, device_type: str) -> None:
        """A workaround for another type of device is left to the module's own forward."""
        call, x = self._graph.call_function, self._graph.find_nodes(op="placeholder")[1]
        actual = call(getattr, (call(getattr, (x, "device")), "type"))
        self.require(call(operator.ne, (actual, device_type)))

    def other_scripts(self) -> list[list[bool]]:
        """For the branches that part from this one after its own script has ended."""
        outcomes = [outcome for _, outcome in self._tests]
        return [[*outcomes[:i], not outcomes[i]] for i in range(len(self._script), len(outcomes))]

    def rejection(self) -> Rejection | None:
        """For a branch that raises. None unless the inputs alone tell that it will."""
        if not self._tests or not describes_inputs(self._tests[-1][0]):
            return None
        return [(_alone(test), outcome) for test, outcome in self._tests if describes_inputs(test)]

    def erase_tests(self) -> None:
        """With them go the module's tensors that nothing uses."""
        for node in reversed(self._graph.nodes):
            if not node.users and (node in self._read or node.target is fetch):
                self._graph.erase_node(node)

    def erase_idle_casts(self) -> None:
        for cast in reversed(self.idle_casts.values()):
            cast.replace_all_uses_with(cast.all_input_nodes[0])
            self._graph.erase_node(cast)
        self.erase_tests()


def _alone(test: Node) -> Graph:
    """From the forward's inputs to the test's outcome."""
    graph, copies = Graph(), dict[Node, Node]()
    inputs = test.graph.find_nodes(op="placeholder")[1:]
    for node in sorted({*inputs, *ancestors(test)}):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(copies[test])
    return graph
