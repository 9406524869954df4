"""Records the ATen ops that a function runs, as ``make_fx`` does, but only in this thread.

``make_fx`` replaces nn.Module's methods for the whole process. In torch 2.11 it also sets a flag
that makes every thread's compiled functions raise.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate

from fused_act.formula.mistakes import Examiner, Mistake
from fused_act.internals import pytorch
from fused_act.internals.decompositions import decompositions

MAX_NODES = 2000


class _GraphRecorder(pytorch.TorchDispatchMode):
    def __init__(self, examiner: Examiner, limit: int) -> None:
        super().__init__()
        self.graph, self.constants = Graph(), dict[str, Tensor]()
        self._examiner, self._limit = examiner, limit
        self._nodes: dict[int, Node] = {}  # by the id of a tensor, which its node keeps alive

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise Dynamo compiles nothing, in any thread, while the mode is on."""
        return True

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
        with self:  # inside a decomposition, ops such as `to` arrive whole
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
            self._examiner.examine(func)
            decompose = _decompositions().get(func)
            if decompose and (result := decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if len(self.graph.nodes) > self._limit:
            raise Mistake(
                f"its graph has more than {MAX_NODES} nodes, too many for one kernel. Shorten its "
                "loops, or split it into several ops."
            )
        if func is torch.ops.aten.lift_fresh.default:  # or a later op could write to the constant
            func = torch.ops.aten.lift_fresh_copy.default
        node = self.graph.call_function(func, *map_aggregate((args, kwargs), self.argument))
        self.note(node, result := func(*args, **kwargs))
        return result


def record(
    function: Callable[..., Sequence[Tensor]], examples: Sequence[Tensor], examiner: Examiner
) -> GraphModule:
    """Each node has its value as ``meta["val"]``. Any other tensor is a ``get_attr``."""
    # A derivative is several times as large as its function, whose own size has been checked.
    recorder = _GraphRecorder(examiner, MAX_NODES * (50 if examples[0].requires_grad else 1))
    for index, example in enumerate(examples):
        recorder.note(recorder.graph.placeholder(f"argument_{index}"), example)
    with recorder:
        results = function(*examples)
    for result in results:
        if not isinstance(result, Tensor):
            raise Mistake(f"it must return a tensor, not {type(result).__name__}.")
    recorder.graph.output(tuple(map(recorder.argument, results)))
    return GraphModule(recorder.constants, recorder.graph)


@functools.cache  # torch takes 0.1 s to build the table
def _decompositions() -> dict[Any, Callable[..., Any]]:
    aten = torch.ops.aten
    extra = [aten.clamp, aten.elu, aten.gelu, aten.hardtanh, aten.leaky_relu, aten.relu]
    table = decompositions(extra)
    for shrink in (aten.softshrink_backward, aten.hardshrink_backward):
        table[shrink.default] = lambda grad, x, lambd: torch.where(x.abs() <= lambd, 0.0, grad)
    # `translate` has its own rule for each of these.
    for name in ("detach", "sigmoid_backward", "ones_like", "zeros_like", "_prelu_kernel"):
        table.pop(getattr(aten, name).default, None)
    # An op that writes in place waits until it has been rewritten as one that does not.
    return {op: each for op, each in table.items() if "_." not in op.__name__}
