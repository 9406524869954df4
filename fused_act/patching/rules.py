"""What a forward may do while it is traced, and the reasons for refusing the rest."""

import builtins
import itertools
import math
import operator
import types
from collections.abc import Mapping
from typing import NoReturn

import torch
import torch.nn.functional as F

from fused_act.internals import cpython, pytorch
from fused_act.matching import LeftAlone

# With one of these, a forward rejects its input.
ERRORS = AssertionError, ValueError, RuntimeError, NotImplementedError
_PURE_BUILTINS = (
    *("abs", "all", "any", "bool", "dict", "divmod", "enumerate", "float", "int", "iter"),
    *("list", "map", "max", "min", "next", "pow", "range", "reversed", "round", "slice", "sorted"),
    *("str", "sum", "tuple", "zip"),
)
_PURE = (
    *(getattr(builtins, name) for name in _PURE_BUILTINS),
    *(value for name, value in vars(math).items() if callable(value) and name[0] != "_"),
    *(operator.index, itertools.islice, *ERRORS),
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


class HasOwnBackward(Untraceable):
    """It calls an autograd.Function, into which the compiler does not look either."""


def refuse(reason: str) -> NoReturn:
    raise Untraceable(f"its forward {reason}")


def refuse_call(function: object, otherwise: str | None = None) -> NoReturn:
    owner = getattr(function, "__self__", None)
    if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
        raise HasOwnBackward(f"its forward calls {owner.__name__}, an autograd.Function")
    name = getattr(function, "__name__", type(function).__name__)
    reason = next((reason for names, reason in _REASONS.items() if name in names), otherwise)
    refuse(reason or f"calls {name}, whose effect a trace cannot know")


def vet(function: types.FunctionType) -> bool:
    """Refuses the Python that a proxy cannot intercept. Returns whether it tests for None."""
    found = set(cpython.scan(function))
    for reason in sorted(found - {cpython.TESTS_FOR_NONE}):
        refuse(reason)
    return bool(found)


def is_numpy_float(value: object) -> bool:
    return type(value).__module__ == "numpy" and isinstance(value, float)


def is_pure(function: object) -> bool:
    """Whether its result depends only on its arguments, and a proxy sees every use of them."""
    return any(function is each for each in _PURE) or type(function).__name__ == "ufunc"


def is_operation(function: object) -> bool:
    """Whether it is one of PyTorch's own functions of tensors, and not an override of one."""
    if isinstance(function, types.FunctionType):
        return any(function.__globals__ is vars(space) for space in (F, torch.functional))
    return pytorch.is_aten_binding(function)


def is_idle_dropout(keywords: Mapping[str, object]) -> bool:
    """Whether a dropout with these arguments returns its input."""
    p = keywords.get("p", 0.5)
    return type(p) in (int, float) and (p == 0 or keywords.get("training") is False)


def is_random(name: str) -> bool:
    overloads = pytorch.aten_overloads(name)
    seeded = any(torch.Tag.nondeterministic_seeded in op.tags for op in overloads)
    return seeded or name in _RANDOM_IN_PYTHON
