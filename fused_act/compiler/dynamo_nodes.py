"""What a node of Dynamo's graph calls, and what its example value says of it."""

import inspect
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental import symbolic_shapes
from torch.multiprocessing.reductions import StorageWeakRef

from fused_act.internals import pytorch
from fused_act.matching.nodes import LINEAR, METADATA, is_activation_name
from fused_act.ops.checks import FLOAT_DTYPES

EXAMPLE = "example_value"  # the key of a node's meta
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_CASTS = ("to", "type", "type_as", "float", "double", "half", "bfloat16")
_RESHAPES = {"view", "reshape", "view_as", "reshape_as", "flatten", "unflatten"}
_RESHAPES |= {"squeeze", "unsqueeze"}
_COPIES = ("contiguous", "clone")
_SELECTIONS = ("chunk", "split", "tensor_split", "split_with_sizes", "unbind", "getitem", "narrow")
_TRANSPOSES = ("t", "transpose", "permute", "movedim", "swapaxes", "T", "mT", "numpy_T")
_VIEWS = frozenset((*_RESHAPES, *_SELECTIONS, *_TRANSPOSES, "select", "slice", "rearrange"))
_OPERATORS = {f"i{name}": name for name in ("add", "sub", "mul", "truediv", "pow")}
_SYNONYMS = {"multiply": "mul", "divide": "div", "true_divide": "div", "subtract": "sub"}
_SYNONYMS |= {"negative": "neg"}
CONSTANTS_LIKE = ("zeros_like", "ones_like", "full_like")


def example(node: Any) -> Any:
    return node.meta.get(EXAMPLE) if isinstance(node, Node) else node


def tensor_of(node: Any) -> Any:
    """Its fake tensor, or None unless it is a plain, dense tensor."""
    value = example(node)
    return value if isinstance(node, Node) and pytorch.is_plain_fake(value) else None


def is_float(node: Any) -> bool:
    return (tensor := tensor_of(node)) is not None and tensor.dtype in FLOAT_DTYPES


def tensors_in(node: Node) -> Iterator[Tensor]:
    value = example(node)
    values = value if isinstance(value, (tuple, list)) else [value]
    return (each for each in values if isinstance(each, Tensor))


def memory_of(tensor: Tensor) -> StorageWeakRef:
    """Equal for a plain fake tensor and its views."""
    return StorageWeakRef(tensor.untyped_storage())


def _spelled_name(node: Node) -> str:
    if node.op == "call_method":
        return str(node.target)
    if node.target is getattr:
        return str(node.args[1])
    if node.op != "call_function" or not pytorch.is_torch_function(node.target):
        return ""
    return str(getattr(node.target, "__name__", "")).partition(".")[0].removeprefix("special_")


def call_name(node: Node) -> str:
    """The out-of-place name of the torch function, method or attribute. Any other has none."""
    name = _spelled_name(node)
    if name.endswith("_") and name not in ("and_", "or_"):
        name = name[:-1]
    if name == "view" and torch.dtype in map(type, (*node.args, *node.kwargs.values())):
        return ""  # it passes no gradient, even if the dtype is the same
    return "" if "out" in node.kwargs else _OPERATORS.get(name) or _SYNONYMS.get(name, name)


def arguments(node: Node, *names: str) -> dict[str, Any]:
    """Its arguments by name. ``names`` must cover the positional ones."""
    return dict(zip(names, node.args)) | dict(node.kwargs)


def functional_arguments(node: Node) -> tuple[Sequence[Any], dict[str, Any]]:
    """Its arguments, with all but the first by keyword if it is one of F's Python functions."""
    if not (inspect.isfunction(node.target) and node.target.__module__ == F.__name__):
        return node.args, dict(node.kwargs)
    named = arguments(node, *inspect.signature(node.target).parameters)
    return [named.pop("input")] if "input" in named else [], named


def first_operand(node: Node) -> Any:
    return node.args[0] if node.args else node.kwargs.get("input")


def writes_first_operand(node: Node) -> bool:
    name = _spelled_name(node)
    by_name = name in _OPERATORS or (name.endswith("_") and name not in ("and_", "or_"))
    return by_name or bool(name and functional_arguments(node)[1].get("inplace"))


def is_arithmetic(node: Node) -> bool:
    """Whether it is an elementwise function, which may broadcast."""
    name = call_name(node)
    if name in ("min", "max"):  # of two tensors, and not along a dimension
        return len(node.args) == 2 and is_float(node.args[1]) and not node.kwargs
    is_known = name in LINEAR or is_activation_name(name)
    return (is_known and name != "glu") or name in ("masked_fill", "rsub", "and_", "or_")


def is_view(node: Node) -> bool:
    """Whether it may be a view that passes gradients. ``reshape`` and indexing can also copy."""
    return call_name(node) in _VIEWS and not writes_first_operand(node)


def is_cast(node: Node) -> bool:
    return call_name(node) in _CASTS and node.op == "call_method"


def dropout_rate(node: Node) -> Any:
    """None unless it is a dropout. The rate is 0 outside training, and may be a node."""
    if call_name(node) != "dropout":
        return None
    named = arguments(node, "input", "p", "training", "inplace")
    return named.get("p", 0.5) if named.get("training", named.get("train", True)) else 0.0


def is_idle_dropout(node: Node) -> bool:
    rate = example(dropout_rate(node))
    return rate is not None and symbolic_shapes.statically_known_true(rate == 0)


def keeps_rows(node: Node) -> bool:
    """Whether it has its operand's numbers in the same rows and columns, but for any rounding."""
    name, operand = call_name(node), first_operand(node)
    if not (is_float(node) and is_float(operand)):
        return False
    new, old = example(node), example(operand)
    if is_cast(node):
        return bool(new.device == old.device)
    reshapes = name in _RESHAPES and not writes_first_operand(node)
    return (
        (reshapes or name in _COPIES or is_idle_dropout(node))
        and new.dtype == old.dtype
        and min(new.ndim, old.ndim) > 0
        and equal(new.shape[-1], old.shape[-1])
    )


def reads_only_metadata(user: Node, node: Node) -> bool:
    name = call_name(user)
    if name in (*METADATA, "size", "dim", "numel", "new_zeros", "new_ones", "new_empty"):
        return True
    takes_like = name in ("to", "type_as", "view_as", "reshape_as", "expand_as")
    return name in CONSTANTS_LIKE or (takes_like and first_operand(user) is not node)


def readers(node: Node) -> list[Node]:
    return [user for user in node.users if not reads_only_metadata(user, node)]


def holds(wide: torch.dtype, dtype: torch.dtype) -> bool:
    """Whether an op in ``dtype`` computes as exactly as a step in ``wide``, and rounds no less."""
    return wide == dtype or (wide == torch.float32 and dtype.itemsize == 2)


def equal(a: Any, b: Any) -> bool:
    """Whether two sizes are equal. It never ties a dynamic size to a number or to another size."""
    if symbolic_shapes.statically_known_true(a == b):
        return True
    symbols = symbolic_shapes.free_symbols(a)
    alike = symbols and set(symbols) == set(symbolic_shapes.free_symbols(b))
    return bool(alike) and symbolic_shapes.guard_or_false(a == b)


def same_shape(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(map(equal, a, b))


def is_number(value: Any) -> bool:
    """Whether it is a constant, or a Python float that Dynamo has made an input."""
    value = example(value)
    if not isinstance(value, torch.SymFloat):
        return type(value) in (bool, int, float)
    symbols = symbolic_shapes.free_symbols(value)
    depends_on_sizes = any(symbol.is_integer for symbol in symbols)
    return not depends_on_sizes and not symbolic_shapes.has_free_unbacked_symbols(value)


def is_variable(value: Any) -> bool:
    """Whether it is a number that may be another in the graph's next call."""
    value = example(value)
    # With dynamic=True, Dynamo makes an input even of math.pi.
    return isinstance(value, SYMBOLIC) and not {math.pi, math.e}.issuperset(
        pytorch.symbol_values(value)
    )


def constant(value: Any) -> Any:
    """A number's value. A variable then has a guard, so each new value compiles the graph again.

    Inductor does so too, unless it only adds a variable to a tensor, or scales one by it.
    """
    value = example(value)
    return symbolic_shapes.guard_scalar(value) if isinstance(value, SYMBOLIC) else value
