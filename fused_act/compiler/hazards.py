"""Shows that no write, hook or layout tells a fused call from the region that it replaces.

Dynamo's graph keeps in-place ops, and the fused call reads all its operands where the region ends.
"""

from collections.abc import Iterable

from torch.fx import Graph, Node
from torch.multiprocessing.reductions import StorageWeakRef

from fused_act.compiler import dynamo_nodes as dn
from fused_act.compiler.dynamo_nodes import example
from fused_act.compiler.projections import MATMULS
from fused_act.compiler.regions import Region
from fused_act.internals import dynamo, pytorch
from fused_act.matching import LeftAlone, nodes
from fused_act.matching.columns import memory_of
from fused_act.matching.nodes import first_operand, is_elementwise, is_in_place, name_of

# After one of these in place, the example values of earlier nodes show the new shape or memory.
_CHANGES_METADATA = {"t", "transpose", "squeeze", "unsqueeze", "swapdims", "swapaxes"}
_CHANGES_METADATA |= {"resize", "resize_as", "as_strided", "set"}
_READS = {*MATMULS, *nodes.REDUCTIONS, "item", "dropout", "cat", "layer_norm", "rms_norm"}


class Hazards:
    def __init__(self, graph: Graph) -> None:
        self._inputs = _memories(graph.find_nodes(op="placeholder"))
        reshapes = (node for node in graph.nodes if name_of(node) in _CHANGES_METADATA)
        self._reshaped = _memories(map(first_operand, filter(is_in_place, reshapes)))
        self.harmless: set[Node] = set()

    def check(self, region: Region) -> None:
        inside = region.steps | region.bypassed
        if self._reshaped & _memories([*inside, *region.operands]):
            raise LeftAlone("one of its tensors is reshaped in place")
        if own := region.steps.intersection(region.operands):
            raise LeftAlone(f"{min(own).name} is also a weight")
        if any(step.meta.get("custom") != region.result.meta.get("custom") for step in inside):
            raise LeftAlone("its steps have different streams or annotations")
        if not dynamo.is_known_contiguous(example(region.result)):
            raise LeftAlone("its result is not contiguous, and our op's would be")
        for copy in sorted(region.bypassed):  # a hook on it would miss the call's gradient
            others = [user for user in copy.users if user not in inside and not _only_reads(user)]
            if others and example(copy) is not example(region.x):
                raise LeftAlone(f"{copy.name} also goes to {others[0].name}")
        for write in filter(is_in_place, region.steps):
            # Another reader of the same memory would be taken to read the old numbers.
            shared = (n for n in region.steps if n < write and len(dn.readers(n)) > 1)
            if alias := next((n for n in shared if _memories([n]) & _memories([write])), None):
                raise LeftAlone(f"{write.name} also writes to {alias.name}")
        node, operands = min(inside), _memories([*region.bypassed, *region.operands])
        while (node := node.next) is not region.result:
            if node not in inside and node not in self.harmless and self._matters(node, operands):
                raise LeftAlone(f"{node.name} comes in between, and may change an operand or mode")

    def _matters(self, node: Node, operands: set[StorageWeakRef]) -> bool:
        if not node.op.startswith("call") or _only_reads(node):
            return False
        tensors = [t for operand in node.all_input_nodes for t in dn.tensors_in(operand)]
        if not tensors and any(isinstance(example(x), dn.SYMBOLIC) for x in node.all_input_nodes):
            return False  # arithmetic on sizes, or a check of them
        if example(node) is None:  # autocast, grad mode, a stream, a hook or a user's kernel
            return True
        # Inputs that are apart in this call may overlap in the next.
        return any(
            memory_of(t) in operands or (memory_of(t) in self._inputs and pytorch.version_of(t) > 0)
            for t in filter(dynamo.is_plain_fake, tensors)
        )


def _memories(nodes: Iterable[Node]) -> set[StorageWeakRef]:
    tensors = (tensor for node in nodes for tensor in dn.tensors_in(node))
    return set(map(memory_of, filter(dynamo.is_plain_fake, tensors)))


def _only_reads(node: Node) -> bool:
    if is_in_place(node):
        return False
    if isinstance(node.target, pytorch.OpOverload) and node.target.namespace != "aten":
        return example(node) is not None and not pytorch.writes_an_argument(node.target)
    tests = is_elementwise, nodes.is_cast, dn.is_view, dn.keeps_rows
    is_known = name_of(node) in _READS or any(test(node) for test in tests)
    return is_known or dn.reads_only_metadata(node, first_operand(node))
