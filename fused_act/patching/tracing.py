"""Traces a module's forward in the sandbox, once for each of its branches."""

import inspect
from collections.abc import Callable
from typing import NamedTuple

from torch import nn
from torch.fx import Graph

from fused_act.internals import nn_modules
from fused_act.matching import LeftAlone, first_line
from fused_act.matching.nodes import is_cast, is_elementwise, name_of, spelling
from fused_act.patching import guards, rules, survey
from fused_act.patching.branches import Rejection, refuse_branch
from fused_act.patching.capture import Recorder, TensorProxy, call_child
from fused_act.patching.guards import Guards, Path, fetch, path_of
from fused_act.patching.rules import Untraceable, refuse
from fused_act.patching.sandbox import Inlines, Sandbox

Forward = Callable[..., object]
_MOST_BRANCHES = 64


class Trace(NamedTuple):
    function: Forward
    graph: Graph
    guards: Guards
    rejections: list[Rejection]

    def spelling(self) -> tuple[object, ...]:
        tests = ([(spelling(test), outcome) for test, outcome in way] for way in self.rejections)
        return spelling(self.graph), *tests

    def leaves(self) -> list[Path]:
        """The children that the graph calls."""
        return [path_of(node) for node in self.graph.nodes if node.target is call_child]


def required_arguments(function: Forward) -> tuple[str, ...]:
    """A method's required arguments after ``self``. A call with any other skips the graph."""
    declared = list(inspect.signature(function).parameters.values())[1:]
    positional = (p for p in declared if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
    return tuple(p.name for p in positional if p.default is p.empty)


def trace(module: nn.Module, function: Forward, training: bool, inlines: Inlines) -> Trace:
    scripts: list[list[bool]] = [[]]
    found, required, rejections = None, Guards(), []
    for count, script in enumerate(scripts):
        if count == _MOST_BRANCHES:
            refuse_branch()
        recorder = Recorder(module, required, script)
        rejection = _run(Sandbox(module, recorder, training, inlines), function)
        scripts += recorder.branch.other_scripts()
        if rejection:
            rejections.append(rejection)
        elif spelling(found := found or recorder.graph) != spelling(recorder.graph):
            recorder.branch.erase_idle_casts()
            if spelling(found) != spelling(recorder.graph):
                refuse_branch()
    return Trace(function, found or refuse("raises on any input"), required, rejections)


def _run(sandbox: Sandbox, function: Forward) -> Rejection | None:
    """Completes the graph, or says for which inputs the forward raises instead."""
    recorder = sandbox.recorder
    try:
        result = sandbox.run(
            function, [recorder.placeholder() for _ in required_arguments(function)]
        )
        if type(result) not in (TensorProxy, tuple):
            refuse(f"returns a {type(result).__name__}")
        recorder.graph.output(recorder.argument(result))
    except LeftAlone:
        raise
    except Exception as error:  # a forward can raise anything on what is not a tensor
        if isinstance(error, rules.ERRORS) and (rejection := recorder.branch.rejection()):
            return rejection
        raise Untraceable(f"its forward cannot be traced ({first_line(error)})") from None
    if recorder.has_printed:
        refuse("makes a string of a tensor or its shape")
    recorder.branch.erase_tests()
    if sandbox.may_test_for_none:
        _require_tensors_from_children(sandbox.module, recorder)
    return None


def _require_tensors_from_children(module: nn.Module, recorder: Recorder) -> None:
    """A proxy is never None, but a child's real result, or a part of it, may be."""
    for node in recorder.graph.find_nodes(op="call_function", target=call_child):
        child, path = fetch(module, path_of(node)), path_of(node)
        indices = (user.args[1] for user in node.users if name_of(user) == "getitem")
        is_known = survey.is_projection(child) or survey.is_torch_layer(child)
        if not is_known or any(type(index) in (int, str) for index in indices):
            refuse(f"tests for None, which {'.'.join(path)} might return")
        if not survey.is_projection(child):
            recorder.guards.require(path[:-1], guards.has_object, path[-1], type(child))


def has_usual_call(child: nn.Module) -> bool:
    return type(child).__call__ is nn.Module.__call__


def is_activation(child: nn.Module) -> bool:
    """Whether it is the same elementwise function in training and in evaluation."""
    if nn_modules.children_of(child) or survey.is_projection(child) or not has_usual_call(child):
        return False
    try:
        traces = [trace(child, type(child).forward, mode, is_activation) for mode in (False, True)]
    except LeftAlone:
        return False
    same = traces[0].spelling() == traces[1].spelling() and not traces[0].rejections
    return same and all(
        node.target is fetch or is_elementwise(node) or is_cast(node) or name_of(node) == "dtype"
        for node in traces[0].graph.nodes
        if node.op.startswith("call")
    )
