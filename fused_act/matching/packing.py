"""Recognises two views of a tensor as its gate and up halves, from how the graph takes them."""

import enum
import operator
from typing import Any, NamedTuple

from torch.fx import Node

from fused_act.formula.listing import ancestors
from fused_act.matching.nodes import name_of


class _Size(enum.Enum):
    HALF = enum.auto()
    UNKNOWN = enum.auto()


# The start, stop and step along the last dimension.
_Columns = tuple[Any, Any, Any]
_FIRST, _SECOND = (0, _Size.HALF, 1), (_Size.HALF, None, 1)
_LAYOUTS = {
    (_FIRST, _SECOND): "gate_up",
    (_SECOND, _FIRST): "up_gate",
    ((0, None, 2), (1, None, 2)): "interleaved",
}


class Packing(NamedTuple):
    layout: str
    width: int | None  # the only width for which the layout holds, or None for any even width
    steps: set[Node]  # the nodes that split the tensor


def packing_of(packed: Node, gate: Node, up: Node) -> Packing | None:
    gate_part, up_part = _columns(gate, packed), _columns(up, packed)
    if gate_part is None or up_part is None:
        return None
    columns, width = (gate_part, up_part), None
    if half := max(map(_fixed_half, columns)):
        width, sizes = 2 * half, {half: _Size.HALF, 2 * half: None}
        first, second = ((sizes.get(a, a), sizes.get(b, b), step) for a, b, step in columns)
        columns = first, second
    layout = _LAYOUTS.get(columns)
    return Packing(layout, width, ancestors(gate, up) - ancestors(packed)) if layout else None


def _fixed_half(columns: _Columns) -> int:
    """Half of the width that the columns imply, or 0."""
    start, stop, step = columns
    if step == 2 and type(stop) is int:
        return stop // 2
    return start if step == 1 and type(start) is int else 0


def _columns(part: Node, packed: Node) -> _Columns | None:
    """None unless ``part`` slices the last dimension of ``packed`` and no other."""
    if part.target is operator.getitem and part.args[0] is packed:
        subscript: Any = part.args[1]
        match subscript:
            case (rest, slice() as last) if rest is Ellipsis:
                bounds = last.start or 0, last.stop, last.step or 1
                start, stop, step = (_size(bound, packed) for bound in bounds)
                return start, stop, step
        return None
    index: Any = None
    if part.target is operator.getitem and isinstance(part.args[0], Node):
        part, index = part.args[0], part.args[1]
    if part.op not in ("call_function", "call_method"):
        return None
    if name_of(part) == "unbind":
        return _unbound_columns(part, index, packed)
    if part.args[:1] != (packed,):
        return None
    operands: list[Any] = [*part.args[1:], *part.kwargs.values()]
    if list(part.kwargs) not in ([], ["dim"], ["chunks", "dim"]):
        return None
    match name_of(part), operands, index:
        case "chunk" | "tensor_split", [2, -1], 0 | 1:
            return _SECOND if index else _FIRST
        case "split", [[first, second], -1], 0 | 1 if first == second:
            return _half(_size(first, packed), index == 1)
        case "split", [size, -1], 0 | 1:
            return _half(_size(size, packed), index == 1)
        case "narrow", [-1, start, length], None if start in (0, length):
            return _half(_size(length, packed), start != 0)
    return None


def _unbound_columns(unbind: Node, index: Any, packed: Node) -> _Columns | None:
    """For ``packed.unflatten(-1, sizes).unbind(dim)[index]``."""
    view, *dim = *unbind.args, *unbind.kwargs.values()
    if not isinstance(view, Node) or name_of(view) != "unflatten" or view.args[:1] != (packed,):
        return None
    if list(view.kwargs) not in ([], ["sizes"], ["dim", "sizes"]):
        return None
    operands: list[Any] = [*view.args[1:], *view.kwargs.values()]
    match operands, dim, index:
        case [-1, [2, size]], [-2], 0 | 1:
            return _half(_Size.HALF if size == -1 else _size(size, packed), index == 1)
        case [-1, [size, 2]], [-1], 0 | 1:
            half = _Size.HALF if size == -1 else _size(size, packed)
            stop = 2 * half if type(half) is int else None if half is _Size.HALF else half
            return index, stop, 2
    return None


def _half(size: Any, second: bool) -> _Columns:
    return (size, 2 * size if type(size) is int else None, 1) if second else (0, size, 1)


def _size(value: Any, packed: Node) -> Any:
    if value is None or type(value) is int:
        return value
    if isinstance(value, Node) and value.target is operator.floordiv and value.args[1] == 2:
        return _Size.HALF if _is_width(value.args[0], packed) else _Size.UNKNOWN
    return _Size.UNKNOWN


def _is_width(node: Any, packed: Node) -> bool:
    """Whether it is ``packed.size(-1)``, ``packed.size()[-1]`` or ``packed.shape[-1]``."""
    if not isinstance(node, Node):
        return False
    if node.target is operator.getitem and isinstance(shape := node.args[0], Node):
        whole = (shape.target, shape.args) in ((getattr, (packed, "shape")), ("size", (packed,)))
        return whole and not shape.kwargs and node.args[1:] == (-1,)
    return (node.target, node.args) == ("size", (packed, -1))
