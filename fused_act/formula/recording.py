"""Records the ATen ops that a function runs, as ``make_fx`` does, but only in this thread.

``make_fx`` replaces nn.Module's methods for the whole process. In torch 2.11 it also sets a flag
that makes every thread's compiled functions raise.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate

from fused_act.internals.pytorch import TorchDispatchMode

Decompositions = Mapping[Any, Callable[..., Any]]


class LocalMode(TorchDispatchMode):
    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise Dynamo compiles nothing, in any thread, while the mode is on."""
        return True


class _GraphRecorder(LocalMode):
    def __init__(self, decompositions: Decompositions) -> None:
        super().__init__()
        self.graph, self.constants = Graph(), dict[str, Tensor]()
        self._decompositions = decompositions
        self._nodes: dict[int, Node] = {}  # by the id of a tensor, which its node keeps alive

    def note(self, node: Node, value: object) -> Node:
        node.meta["val"] = value
        if isinstance(value, Tensor):
            self._nodes[id(value)] = node
        elif isinstance(value, (tuple, list)):
            for index, item in enumerate(value):
                self.note(self.graph.call_function(operator.getitem, (node, index)), item)
        return node

    def argument(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._nodes:
            name = f"constant_{len(self.constants)}"
            self.constants[name] = value
            self.note(self.graph.get_attr(name), value)
        return self._nodes[id(value)]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self:
            for decompose in filter(None, (self._decompositions.get(func), func.decompose)):
                if (result := decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if func is torch.ops.aten.lift_fresh.default:  # or a later op could write to the constant
            func = torch.ops.aten.lift_fresh_copy.default
        node = self.graph.call_function(func, *map_aggregate((args, kwargs), self.argument))
        self.note(node, result := func(*args, **kwargs))
        return result


def record(
    function: Callable[..., Sequence[Tensor]],
    examples: Sequence[Tensor],
    decompositions: Decompositions,
) -> GraphModule:
    """Each node has its value as ``meta["val"]``. Any other tensor is a ``get_attr``."""
    recorder = _GraphRecorder(decompositions)
    for index, example in enumerate(examples):
        recorder.note(recorder.graph.placeholder(f"argument_{index}"), example)
    with recorder:
        results = function(*examples)
    recorder.graph.output(tuple(map(recorder.argument, results)))
    return GraphModule(recorder.constants, recorder.graph)
