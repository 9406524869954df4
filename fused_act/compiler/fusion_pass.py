"""The pass over Dynamo's graph. It logs what it fuses, and why it leaves the rest to Inductor."""

import logging
import re
from collections.abc import Collection
from pathlib import Path

import torch
from torch.fx import Graph, GraphModule, Node

from fused_act.backends import select
from fused_act.compiler import emission, regions
from fused_act.compiler.activation_graphs import ActivationGraph, ElementwiseFlow, find_parts
from fused_act.compiler.dynamo_nodes import example
from fused_act.compiler.gains import check_gain
from fused_act.compiler.hazards import Hazards
from fused_act.compiler.misses import find_misses
from fused_act.compiler.own_calls import LINEAR_OPS, find_own_calls
from fused_act.compiler.projections import MAY_IGNORE_AUTOCAST, find_projections
from fused_act.compiler.regions import Region
from fused_act.internals import dynamo
from fused_act.matching import LeftAlone
from fused_act.matching.nodes import name_of

_log = logging.getLogger("fused_act.compiler")
_LIBRARIES = str(Path(torch.__file__).parent), str(Path(__file__).parent.parent)


def fuse(module: GraphModule, cuda_graphs: bool = False) -> None:
    """Rewrites the graph in place, and those of its checkpoints and other regions."""
    modules = [each for each in module.modules() if isinstance(each, GraphModule)]
    nodes = [node for each in modules for node in each.graph.nodes]
    if any(map(dynamo.enters_dual_level, nodes)):
        # Its fake tensors do not show which of them have tangents.
        _log.info("left the graph as it is: it uses forward-mode AD")
        return
    autocasts = list(filter(None, map(dynamo.autocast_entered_by, nodes)))
    for each in modules:
        try:
            _GraphPass(each.graph, autocasts, cuda_graphs).run()
        finally:
            each.recompile()


class _GraphPass:
    def __init__(
        self, graph: Graph, autocasts: Collection[tuple[str, torch.dtype | None]], cuda_graphs: bool
    ) -> None:
        """``autocasts`` has the device type and dtype of each autocast block in the graph."""
        self._graph, self._autocasts, self._cuda_graphs = graph, autocasts, cuda_graphs
        self._projections, self._hazards = find_projections(graph), Hazards(graph)
        self._taken: set[Node] = set()

    def run(self) -> None:
        graph, parts = self._graph, find_parts(self._graph, self._projections)
        found = [*ElementwiseFlow(graph, parts).subgraphs(), *find_own_calls(graph, parts)]
        if found:
            dynamo.guard_on(select.ambient_backend, from_backend=True)
        seen = {step for activation in found for step in activation.steps}
        outcomes = {
            matmul: f"left {_place_of(matmul)} as it is: {reason}"
            for matmul, reason in find_misses(graph, parts, seen)
        }
        calls: list[tuple[Region, Node]] = []
        # Where MLPs share a projection, the widest has it, and among equals the last.
        for activation in sorted(found, key=_priority, reverse=True):
            place = _place_of(activation.projections[0].matmul)
            try:
                region, result, text = self._fuse(activation)
            except LeftAlone as reason:
                outcomes[activation.end] = f"left {place} as it is: {reason}"
            else:
                calls.append((region, result))
                outcomes[activation.end] = f"fused {place}: {text}"
        for end in sorted(outcomes):
            _log.info("%s", outcomes[end])
        emission.replace(graph, calls)

    def _fuse(self, activation: ActivationGraph) -> tuple[Region, Node, str]:
        first = regions.first_region(activation)
        try:
            region = self._checked(regions.with_last_projection(first, self._projections))
            why_not_both = ""
        except LeftAlone as reason:
            if activation.end.target in LINEAR_OPS or activation.projections[0].offsets:
                raise
            if (shorter := regions.rounded(first)) is None:
                raise LeftAlone(f"{reason}, in a wider dtype than its matmul's") from None
            region, why_not_both = self._checked(shorter), f" ({reason})"
        check_gain(region, self._cuda_graphs)
        match = activation.identify()
        writer = emission.CallWriter(self._graph, region)
        result = writer.write(match)
        self._taken |= region.steps
        self._hazards.harmless.update(writer.new_nodes)
        return region, result, f"{match.label}, {_extent_of(region)}{why_not_both}"

    def _checked(self, region: Region) -> Region:
        if shared := region.steps & self._taken:
            raise LeftAlone(f"{min(shared).name} is fused with another activation")
        self._hazards.check(region)
        first, device_type = region.projections[0], example(region.x).device.type
        name = name_of(first.matmul)
        if name in MAY_IGNORE_AUTOCAST and self._autocast_dtypes(device_type) - {first.dtype}:
            raise LeftAlone(f"autocast would give our op another dtype than it gives {name}")
        return region

    def _autocast_dtypes(self, device_type: str) -> set[torch.dtype]:
        dtypes = [dtype for device, dtype in self._autocasts if device == device_type]
        dtypes += [None] * torch.is_autocast_enabled(device_type)
        return {dtype or torch.get_autocast_dtype(device_type) for dtype in dtypes}


def _priority(activation: ActivationGraph) -> tuple[int, Node]:
    width = example(activation.end).shape[-1]
    return width if isinstance(width, int) else 0, activation.end


def _extent_of(region: Region) -> str:
    extent = "with both projections" if region.last else "with the first projection"
    if region.projections[0].offsets:
        return f"{extent} of grouped experts"
    return extent + " and LoRA" * any(projection.term for projection in region.projections)


def _place_of(node: Node) -> str:
    """The module that makes the call, or else its line of code."""
    for path, _ in reversed(node.meta.get("nn_module_stack", {}).values()):
        return re.sub(r"(?:^L|\.__dict__\['\w+'\])\['(\w+)'\]", r".\1", path).removeprefix(".")
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    lines = [f"{file}:{line}" for file, line in frames if not file.startswith(_LIBRARIES)]
    return lines[-1] if lines else node.name
