"""What is known of the functions that a forward may call, and of the nodes that they become."""

import builtins
import itertools
import math
import operator
import types
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.fx import Node

from fused_act.formula.primitives import PRIMITIVES
from fused_act.internals import pytorch
from fused_act.patching.guards import Path, fetch

LINEAR = frozenset(("add", "sub", "mul", "neg", "div", "truediv"))
_ELEMENTWISE = {
    *(name for name, row in PRIMITIVES.items() if not row.internal),
    *("truediv", "and_", "or_", "invert", "square", "clip", "clamp_min", "clamp_max", "expit"),
    *("relu", "relu6", "elu", "selu", "celu", "leaky_relu", "prelu", "gelu", "silu", "mish"),
    *("hardtanh", "hardswish", "hardsigmoid", "hardshrink", "softshrink", "tanhshrink"),
    *("softsign", "softplus", "logsigmoid", "log_sigmoid", "threshold", "_threshold"),
} - {"nextafter"}  # whose step depends on the dtype
# These neither write to an operand nor return one.
_READING = {"mean", "sum", "var", "std", "amax", "amin", "norm", "softmax", "size", "dim", "numel"}
METADATA = ("shape", "dtype", "device", "ndim")
SPLITTING = ("chunk", "split", "tensor_split", "narrow", "getitem")
CASTS_BACK = ("to", "type_as")
CASTS = ("float", *CASTS_BACK)

_PURE_BUILTINS = (
    *("abs", "all", "any", "bool", "dict", "divmod", "enumerate", "float", "int", "iter", "len"),
    *("list", "map", "max", "min", "next", "pow", "range", "reversed", "round", "slice", "sorted"),
    *("str", "sum", "tuple", "zip"),
)
_PURE = (
    *(getattr(builtins, name) for name in _PURE_BUILTINS),
    *(value for name, value in vars(math).items() if callable(value) and name[0] != "_"),
    *(operator.index, itertools.islice),
)
_RANDOM_IN_PYTHON = ("gumbel_softmax", "multi_head_attention_forward")


def is_pure(function: Any) -> bool:
    """Its result depends on its arguments alone, and a stand-in sees each use that it makes."""
    return any(function is each for each in _PURE) or type(function).__name__ == "ufunc"


def is_operation(function: Any) -> bool:
    """One of PyTorch's own functions of tensors, which an override of it is not."""
    if isinstance(function, types.FunctionType):
        return any(function.__globals__ is vars(space) for space in (F, torch.functional))
    return pytorch.is_aten_binding(function)


def is_activation_class(kind: Any) -> bool:
    """One of torch.nn's that has no state, and so may be built inside a forward."""
    is_torchs = isinstance(kind, type) and kind.__module__ == nn.ReLU.__module__
    return is_torchs and kind not in (nn.PReLU, nn.MultiheadAttention)


def is_activation_name(name: str) -> bool:
    """Also of those that are never fused: in place, or with a dimension to split."""
    return name == "glu" or name.rstrip("_") in _ELEMENTWISE - LINEAR


def is_dropout(name: str) -> bool:
    return "dropout" in name


def is_random(name: str) -> bool:
    overloads = pytorch.aten_overloads(name)
    seeded = any(torch.Tag.nondeterministic_seeded in op.tags for op in overloads)
    return seeded or name in _RANDOM_IN_PYTHON


def features_of(module: nn.Module) -> tuple[int, int] | None:
    """In and out, of nn.Linear, of its LoRA and quantised kin, and of GPT-2's Conv1D."""
    for names in (("in_features", "out_features"), ("nx", "nf")):
        inputs, outputs = (getattr(module, name, None) for name in names)
        if isinstance(inputs, int) and isinstance(outputs, int):
            return inputs, outputs
    return None


def is_projection(module: nn.Module) -> bool:
    return features_of(module) is not None


def is_torch_layer(module: nn.Module) -> bool:
    """One of torch.nn's without children, which keeps no state in Python."""
    return type(module).__module__.startswith("torch.nn.") and not module._modules


def call_child(module: nn.Module, path: Path, /, *args: Any, **kwargs: Any) -> Any:
    return fetch(module, path)(*args, **kwargs)


def path_of(node: Node) -> Path:
    """Of a node that fetches a tensor or calls a child."""
    path: Path = node.args[1]  # type: ignore[assignment]
    return path


def name_of(node: Node) -> str:
    name = node.target if isinstance(node.target, str) else node.target.__name__
    return name.removeprefix("special_")


def is_elementwise(node: Node) -> bool:
    if node.op not in ("call_function", "call_method") or "out" in node.kwargs:
        return False
    if name_of(node) in ("min", "max"):  # of two tensors, and not along a dimension
        return len(node.args) == 2 and isinstance(node.args[1], Node) and not node.kwargs
    return name_of(node) in _ELEMENTWISE


def is_in_place(node: Node) -> bool:
    return bool(node.kwargs.get("inplace"))


def may_return_operand(node: Node) -> bool:
    return name_of(node) in (*CASTS, "detach")


def only_reads(node: Node) -> bool:
    """Known neither to write to its operands, nor to hand their memory on."""
    if node.target is getattr:
        return node.args[1] in METADATA
    if is_elementwise(node):
        return not is_in_place(node) and not may_return_operand(node)
    return name_of(node) in _READING and "out" not in node.kwargs
