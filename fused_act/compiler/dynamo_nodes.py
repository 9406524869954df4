"""What the example values in Dynamo's graph say of its nodes."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental import symbolic_shapes

from fused_act.internals import dynamo
from fused_act.matching.columns import Size
from fused_act.matching.nodes import (
    METADATA,
    SPLITTING,
    arguments,
    first_operand,
    is_cast,
    is_in_place,
    name_of,
)
from fused_act.ops.checks import FLOAT_DTYPES

EXAMPLE = "example_value"  # the key of a node's meta
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
CONSTANTS_LIKE = ("zeros_like", "ones_like", "full_like")
_RESHAPES = {"view", "reshape", "view_as", "reshape_as", "flatten", "unflatten"}
_RESHAPES |= {"squeeze", "unsqueeze"}
_TRANSPOSES = ("t", "transpose", "permute", "movedim", "swapaxes", "T", "mT", "numpy_T")
_VIEWS = {*_RESHAPES, *_TRANSPOSES, *SPLITTING, "split_with_sizes", "select", "slice", "rearrange"}


def example(node: object) -> Any:
    return node.meta.get(EXAMPLE) if isinstance(node, Node) else node


def is_tensor(node: object) -> bool:
    """Whether it is the node of a plain, dense tensor."""
    return isinstance(node, Node) and dynamo.is_plain_fake(example(node))


def is_float(node: object) -> bool:
    return is_tensor(node) and example(node).dtype in FLOAT_DTYPES


def tensors_in(node: Node) -> Iterator[Tensor]:
    value = example(node)
    values = value if isinstance(value, (tuple, list)) else [value]
    return (each for each in values if isinstance(each, Tensor))


def is_view(node: Node) -> bool:
    """Whether it may be a view that passes gradients. ``reshape`` and indexing can also copy."""
    return name_of(node) in _VIEWS and not is_in_place(node)


def dropout_rate(node: Node) -> Any:
    """None unless it is a dropout. The rate is 0 outside training, and may be a node."""
    if name_of(node) != "dropout":
        return None
    named = arguments(node, "input", "p", "training", "inplace")
    return named.get("p", 0.5) if named.get("training", named.get("train", True)) else 0.0


def keeps_rows(node: Node) -> bool:
    """Whether it has its operand's numbers in the same rows and columns, but for any rounding."""
    name, operand = name_of(node), first_operand(node)
    if not (is_float(node) and is_float(operand)):
        return False
    new, old = example(node), example(operand)
    if is_cast(node):
        return bool(new.device == old.device)
    if name == "dropout":
        return symbolic_shapes.statically_known_true(example(dropout_rate(node)) == 0)
    keeps = name in (*_RESHAPES, "contiguous", "clone") and not is_in_place(node)
    return keeps and min(new.ndim, old.ndim) > 0 and equal(new.shape[-1], old.shape[-1])


def reads_only_metadata(user: Node, node: Node) -> bool:
    if (name := name_of(user)) in ("to", "type_as", "view_as", "reshape_as", "expand_as"):
        return first_operand(user) is not node
    return name in (*METADATA, *CONSTANTS_LIKE, "new_zeros", "new_ones", "new_empty")


def readers(node: Node) -> list[Node]:
    return [user for user in node.users if not reads_only_metadata(user, node)]


def holds(wide: torch.dtype, dtype: torch.dtype) -> bool:
    """Whether an op in ``dtype`` computes as exactly as a step in ``wide``, and rounds no less."""
    return wide == dtype or (wide == torch.float32 and dtype.itemsize == 2)


def equal(a: Size, b: Size) -> bool:
    """Whether two sizes are equal. It never ties a dynamic size to a number or to another size."""
    if symbolic_shapes.statically_known_true(a == b):
        return True
    symbols = symbolic_shapes.free_symbols(a)
    alike = symbols and set(symbols) == set(symbolic_shapes.free_symbols(b))
    return bool(alike) and symbolic_shapes.guard_or_false(a == b)


def same_shape(a: Node, b: Node) -> bool:
    ours, theirs = example(a).shape, example(b).shape
    return len(ours) == len(theirs) and all(map(equal, ours, theirs))


def is_number(value: object) -> bool:
    """Whether it is a constant, or a Python float that Dynamo has made an input."""
    value = example(value)
    if not isinstance(value, torch.SymFloat):
        return type(value) in (bool, int, float)
    depends_on_sizes = any(symbol.is_integer for symbol in symbolic_shapes.free_symbols(value))
    return not depends_on_sizes and not symbolic_shapes.has_free_unbacked_symbols(value)


def is_variable(value: object) -> bool:
    """Whether it is a number that may be another in the graph's next call."""
    value, fixed = example(value), {math.pi, math.e}  # which dynamic=True makes inputs too
    return isinstance(value, SYMBOLIC) and not fixed.issuperset(dynamo.symbol_values(value))


def constant(value: object) -> Any:
    """A number's value. A variable then has a guard, so each new value compiles the graph again.

    Inductor does so too, unless it only adds a variable to a tensor, or scales one by it.
    """
    value = example(value)
    return symbolic_shapes.guard_scalar(value) if isinstance(value, SYMBOLIC) else value
