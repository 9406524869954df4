"""Shows that no write, hook or layout tells a fused call from the region that it replaces.

Dynamo's graph keeps in-place ops, and the fused call reads all its operands where the region ends.
"""

from collections.abc import Collection, Iterator
from typing import Any

from torch.fx import Graph, Node

from fused_act.compiler import dynamo_nodes as dn
from fused_act.compiler.dynamo_nodes import call_name, example, memory_of, tensor_of, tensors_in
from fused_act.compiler.matmuls import MATMULS
from fused_act.compiler.regions import Region
from fused_act.formula.listing import ancestors
from fused_act.internals import pytorch
from fused_act.matching import LeftAlone

# After one of these, the example values of earlier nodes show the new shape or memory.
_RESHAPES_IN_PLACE = ("t", "transpose", "squeeze", "unsqueeze", "swapdims", "swapaxes")
_CHANGES_METADATA = (*_RESHAPES_IN_PLACE, "resize", "resize_as", "as_strided", "set")


def follow_writes(graph: Graph) -> None:
    """Makes what reads a tensor after an in-place step read that step, which returns the tensor."""
    for node in graph.nodes:
        if dn.writes_first_operand(node) and (dn.is_arithmetic(node) or dn.keeps_rows(node)):
            operand = dn.first_operand(node)
            if tensor_of(node) is not None and tensor_of(node) is tensor_of(operand):
                for user in [user for user in operand.users if user > node]:
                    user.replace_input_with(operand, node)


class Hazards:
    def __init__(self, graph: Graph) -> None:
        self._inputs = _memories(graph.find_nodes(op="placeholder"))
        self._reshaped = _memories(
            [
                dn.first_operand(node)
                for node in graph.nodes
                if call_name(node) in _CHANGES_METADATA and dn.writes_first_operand(node)
            ]
        )
        self.harmless: set[Node] = set()

    def check(self, region: Region) -> None:
        inside = region.steps | region.bypassed
        if self._reshaped & _memories([*inside, *region.operands]):
            raise LeftAlone("one of its tensors is reshaped in place")
        if own := region.steps.intersection(region.operands):
            raise LeftAlone(f"{min(own).name} is also a weight")
        if any(step.meta.get("custom") != region.result.meta.get("custom") for step in inside):
            raise LeftAlone("its steps have different streams or annotations")
        if not pytorch.is_known_contiguous(example(region.result)):
            raise LeftAlone("its result is not contiguous, and our op's would be")
        for copy in sorted(region.bypassed):  # a hook on it would miss the call's gradient
            others = [user for user in copy.users if user not in inside and not _only_reads(user)]
            if others and example(copy) is not example(region.x):
                raise LeftAlone(f"{copy.name} also goes to {others[0].name}")
        for step in region.steps:
            if dn.writes_first_operand(step) and (alias := _stale_alias(step, region)):
                raise LeftAlone(f"{step.name} also writes to {alias.name}")
        operands = _memories([*region.bypassed, *region.operands])
        for node in _between(min(inside), region.result):
            if (
                node not in inside
                and node not in self.harmless
                and self._may_matter(node, operands)
            ):
                raise LeftAlone(
                    f"{node.name} comes in between, and may change an operand or a mode"
                )

    def _may_matter(self, node: Node, operands: Collection[Any]) -> bool:
        if not node.op.startswith("call") or _only_reads(node):
            return False
        tensors = [t for operand in node.all_input_nodes for t in tensors_in(operand)]
        if not tensors and any(isinstance(example(x), dn.SYMBOLIC) for x in node.all_input_nodes):
            return False  # arithmetic on sizes, or a check of them
        if example(node) is None:  # autocast, grad mode, a stream, a hook or a user's kernel
            return True
        # Inputs that are apart in this call may overlap in the next.
        return any(
            memory in operands or (memory in self._inputs and pytorch.version_of(t) > 0)
            for t in tensors
            if pytorch.is_plain_fake(t)
            for memory in [memory_of(t)]
        )


def _memories(nodes: Collection[Node]) -> set[Any]:
    return {memory_of(tensor) for node in nodes if (tensor := tensor_of(node)) is not None}


def _between(first: Node, last: Node) -> Iterator[Node]:
    while (first := first.next) is not last:
        yield first


def _only_reads(node: Node) -> bool:
    if dn.writes_first_operand(node):
        return False
    if isinstance(node.target, pytorch.OpOverload) and node.target.namespace != "aten":
        return example(node) is not None and not pytorch.writes_an_argument(node.target)
    name = call_name(node)
    is_known = name in (*MATMULS, "item", "dropout", "cat", "sum", "mean", "layer_norm", "rms_norm")
    return (
        is_known
        or dn.is_arithmetic(node)
        or dn.is_view(node)
        or dn.is_cast(node)
        or dn.keeps_rows(node)
        or dn.reads_only_metadata(node, dn.first_operand(node))
    )


def _stale_alias(write: Node, region: Region) -> Node | None:
    """A step that shares the written memory, and is read afterwards as if it had not changed."""
    written = example(write)
    for node in region.steps:
        tensor = tensor_of(node)
        if tensor is None or memory_of(tensor) != memory_of(written):
            continue
        is_read_later = any(user > write and user in region.steps for user in dn.readers(node))
        if not is_read_later or write in ancestors(node, within=region.steps):
            continue
        if not _are_halves(tensor, written, region):
            return node
    return None


def _are_halves(a: Any, b: Any, region: Region) -> bool:
    """Whether they are the two disjoint halves of a packed projection."""
    width = region.activation.projections[0].weight.outputs
    gap = a.storage_offset() - b.storage_offset()
    apart = a.shape[-1] if dn.equal(a.stride(-1), 1) else 1
    return (
        dn.same_shape((*a.shape, *a.stride()), (*b.shape, *b.stride()))
        and dn.equal(2 * a.shape[-1], width)
        and (dn.equal(a.stride(-1), 1) or dn.equal(a.stride(-1), 2))
        and (dn.equal(gap, apart) or dn.equal(-gap, apart))
    )
