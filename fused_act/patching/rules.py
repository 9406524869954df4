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

from fused_act.internals import pytorch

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


def is_dropout(name: str) -> bool:
    return "dropout" in name


def is_random(name: str) -> bool:
    overloads = pytorch.aten_overloads(name)
    seeded = any(torch.Tag.nondeterministic_seeded in op.tags for op in overloads)
    return seeded or name in _RANDOM_IN_PYTHON
