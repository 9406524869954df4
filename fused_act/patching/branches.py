"""Answers a forward's tests of shapes and dtypes, so that each of its branches is traced in turn.

A forward may branch only if every branch that does not raise comes to the same graph.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch.fx import Graph, Node

from fused_act.backends import aten
from fused_act.formula.listing import ancestors
from fused_act.matching.nodes import METADATA, extract, is_in_place, name_of
from fused_act.patching import guards
from fused_act.patching.guards import Guards, fetch, path_of
from fused_act.patching.rules import refuse

_MOST_TESTS = 16  # in one run, which also ends a loop
_ON_SIZES = {"eq", "ne", "lt", "le", "gt", "ge", "and_", "or_", "getitem", "type"}
_ON_SIZES |= {"add", "sub", "mul", "floordiv", "mod", "pow"}
# The tests on the way to one error, in order, each with its outcome. A test takes the inputs.
Rejection = list[tuple[Graph, bool]]


def refuse_branch(*_: object) -> NoReturn:
    refuse("branches or loops on tensors or their shapes")


def attribute_owner(value: object, name: str) -> Node | None:
    """The node whose attribute of that name the value is, if it is one."""
    if isinstance(value, Node) and value.target is getattr and value.args[1] == name:
        return value.all_input_nodes[0]
    return None


def describes_inputs(node: Node) -> bool:
    """Whether its value follows from the shapes, dtypes and devices of the forward's inputs."""
    operands, reads = node.all_input_nodes, name_of(node) in METADATA
    if reads and [each.op for each in operands] == ["placeholder"]:
        return not any(map(is_in_place, operands[0].users))
    is_pure = reads or node.target is len or name_of(node) in _ON_SIZES
    return is_pure and all(map(describes_inputs, operands))


def rejection_test(rejections: Sequence[Rejection]) -> Callable[..., bool]:
    """It tells from the inputs whether the module's own forward would raise."""
    ways = [[(aten.function_of(test), outcome) for test, outcome in way] for way in rejections]

    def rejects(*inputs: object) -> bool:
        try:
            for way in ways:
                for test, outcome in way:
                    # Dynamo needs a branch to settle a symbolic outcome, and bool() is none.
                    if (not outcome) if test(*inputs) else outcome:
                        break
                else:
                    return True
        except Exception:  # as for a dimension that an input lacks
            return True
        return False

    return rejects


class Branch:
    """One run of the forward. Its first tests have the outcomes in ``script``."""

    def __init__(
        self, module: torch.nn.Module, graph: Graph, required: Guards, script: Sequence[bool]
    ) -> None:
        self._module, self._graph, self._guards, self._script = module, graph, required, script
        self._tests: list[tuple[Node, bool]] = []
        self._read: set[Node] = set()  # for the sake of tests
        # Maps a tensor that is known to have a dtype to its cast to that dtype, which does nothing.
        # With those casts, T5's `if h.dtype != weight.dtype: h = h.to(weight.dtype)` is one graph.
        self.idle_casts: dict[Node, Node] = {}

    def decide(self, test: Node) -> bool:
        if test.target in (operator.eq, operator.ne) and (equal := self._equal(test)) is not None:
            attributes = self._graph.find_nodes(op="call_function", target=getattr)
            self._read |= {test, *ancestors(*test.all_input_nodes, within=attributes)}
            return equal == (test.target is operator.eq)
        if not describes_inputs(test):
            refuse_branch()
        return self._answer(test, True)

    def require(self, test: Node, *results: Node) -> None:
        """The ``results`` cannot fail if the test of the inputs holds."""
        self._read.update(results)
        if not self._answer(test, True):
            raise AssertionError

    def _answer(self, test: Node, default: bool) -> bool:
        if (position := len(self._tests)) == _MOST_TESTS:
            refuse_branch()
        outcome = self._script[position] if position < len(self._script) else default
        self._tests.append((test, outcome))
        self._read |= set(filter(describes_inputs, ancestors(test)))
        return outcome

    def _equal(self, test: Node) -> bool | None:
        """For a comparison with a weight's dtype or with a rare device. None for any other."""
        left, right = list[Any](test.args)
        if attribute_owner(left, "type") and type(right) is str and right not in ("cpu", "cuda"):
            # A workaround for that device is left to the module's own forward.
            call, x = self._graph.call_function, self._graph.find_nodes(op="placeholder")[1]
            actual = call(getattr, (call(getattr, (x, "device")), "type"))
            self.require(call(operator.ne, (actual, right)))
            return False
        tensor, other = attribute_owner(left, "dtype"), attribute_owner(right, "dtype")
        if tensor and tensor.target is fetch and type(right) is torch.dtype:
            path = path_of(tensor)
            equal = bool(fetch(self._module, path).dtype == right)
            self._guards.require(path[:-1], guards.has_dtype, path[-1], right, equal)
            return equal
        if tensor is None or other is None or other.target is not fetch:
            return None
        is_eq = test.target is operator.eq
        if equal := self._answer(test, not is_eq) == is_eq:
            self.idle_casts[tensor] = self._graph.call_method("to", (tensor, right))
        return equal

    def other_scripts(self) -> list[list[bool]]:
        """For the branches that part from this one after its own script has ended."""
        outcomes = [outcome for _, outcome in self._tests]
        return [[*outcomes[:i], not outcomes[i]] for i in range(len(self._script), len(outcomes))]

    def rejection(self) -> Rejection | None:
        """For a branch that raises. None unless the inputs alone tell that it will."""
        if not self._tests or not describes_inputs(self._tests[-1][0]):
            return None
        inputs = self._graph.find_nodes(op="placeholder")[1:]
        return [(extract(inputs, test), way) for test, way in self._tests if describes_inputs(test)]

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
