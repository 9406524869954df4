"""What a forward may do while it is traced, and the reasons for refusing the rest."""

import builtins
import enum
import itertools
import math
import operator
import types
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import nn

from fused_act.internals import cpython, pytorch
from fused_act.matching import LeftAlone

_PURE_BUILTINS = (
    *("abs", "all", "any", "bool", "dict", "divmod", "enumerate", "float", "int", "iter"),
    *("list", "map", "max", "min", "next", "pow", "range", "reversed", "round", "slice", "sorted"),
    *("str", "sum", "tuple", "zip"),
)
_PURE = (
    *(getattr(builtins, name) for name in _PURE_BUILTINS),
    *(value for name, value in vars(math).items() if callable(value) and name[0] != "_"),
    *(operator.index, itertools.islice),
)
_RANDOM_IN_PYTHON = ("gumbel_softmax", "multi_head_attention_forward")
# Dynamo answers these itself, whatever their code says.
COMPILER_QUERIES = ("is_compiling", "is_dynamo_compiling", "is_exporting")
_REASONS = {
    ("no_grad", "enable_grad", "set_grad_enabled", "inference_mode", "autocast"): (
        "switches autograd or autocast"
    ),
    ("is_grad_enabled", "is_inference_mode_enabled", "is_autocast_enabled"): (
        "depends on whether autograd or autocast is on"
    ),
    COMPILER_QUERIES: "depends on whether it is being compiled",
    ("random", "rand", "randn", "randint", "uniform", "choice"): "draws random numbers in Python",
}


class Untraceable(LeftAlone):
    """The forward was not understood, and so may yet hold an MLP."""


def refuse(reason: str) -> NoReturn:
    raise Untraceable(f"its forward {reason}")


def refuse_call(function: Any, otherwise: str | None = None) -> NoReturn:
    name = getattr(function, "__name__", type(function).__name__)
    reason = next((reason for names, reason in _REASONS.items() if name in names), otherwise)
    refuse(reason or f"calls {name}, whose effect a trace cannot know")


def vet(function: types.FunctionType) -> set[str | None]:
    """Refuses the Python that a proxy cannot intercept.

    Returns the arguments that the function compares with None, and None if it compares any other
    value. An attribute does not count, since it is either guarded or one that every tensor has.
    """
    tested = set()
    for found in cpython.scan(function):
        if isinstance(found, str):
            refuse(found)
        argument, attribute, right = found
        if right is None and not attribute:
            tested.add(argument)
        if isinstance(right, torch.dtype):
            refuse("depends on a dtype")
        # `is` compares proxies, which is right only against a constant that has at most one.
        is_flag = type(right) is bool and attribute and not hasattr(torch.Tensor, attribute)
        if not (right is None or is_flag or isinstance(right, enum.Enum) or is_operation(right)):
            refuse("compares objects with `is`, where it could keep a flag")
    return tested


def is_pure(function: Any) -> bool:
    """Whether its result depends only on its arguments, and a proxy sees every use of them."""
    return any(function is each for each in _PURE) or type(function).__name__ == "ufunc"


def is_operation(function: Any) -> bool:
    """Whether it is one of PyTorch's own functions of tensors, and not an override of one."""
    if isinstance(function, types.FunctionType):
        return any(function.__globals__ is vars(space) for space in (F, torch.functional))
    return pytorch.is_aten_binding(function)


def is_activation_class(kind: Any) -> bool:
    """Whether it is a stateless activation of torch.nn, which a forward may instantiate."""
    is_torchs = isinstance(kind, type) and kind.__module__ == nn.ReLU.__module__
    return is_torchs and kind not in (nn.PReLU, nn.MultiheadAttention)


def is_dropout(name: str) -> bool:
    return "dropout" in name


def is_idle_dropout(name: str, keywords: Mapping[str, Any]) -> bool:
    """Whether a call of torch.nn.functional is a dropout that returns its input."""
    p = keywords.get("p")
    return (
        name == "dropout" and type(p) in (int, float) and (p == 0 or keywords["training"] is False)
    )


def is_random(name: str) -> bool:
    overloads = pytorch.aten_overloads(name)
    seeded = any(torch.Tag.nondeterministic_seeded in op.tags for op in overloads)
    return seeded or name in _RANDOM_IN_PYTHON
