"""A formula's keyword-only parameters, as read from its signature."""

import inspect
import keyword
import numbers
import re
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch

REQUIRED = inspect.Parameter.empty

# Arguments that the forward and backward ops have besides a formula's own.
RESERVED_NAMES = frozenset(
    {"x", "up", "bias", "row_scale", "layout", "precision", "backend"}
    | {"grad", "output_mask", "return_value"}
)
_FOR_A_TENSOR = " Pass float(tensor). To learn it, use fa.define and annotate it as torch.Tensor."


@dataclass(frozen=True)
class Domain:
    """The values that a parameter may take: ``Annotated[float, Domain(...)]``."""

    description: str
    contains: Callable[[Any], bool]
    choices: tuple[str, ...] = ()


def one_of(*choices: str) -> Domain:
    description = f"one of {', '.join(map(repr, choices))}"
    return Domain(description, lambda value: value in choices, choices)


@dataclass(frozen=True)
class Parameter:
    """A float is a run-time value and a tensor is learnable. Anything else selects a variant."""

    name: str
    kind: type
    default: Any = REQUIRED
    optional: bool = False
    domain: Domain | None = None

    @property
    def required(self) -> bool:
        return self.default is REQUIRED

    @property
    def learnable(self) -> bool:
        return self.kind is torch.Tensor

    @property
    def annotation(self) -> Any:
        kind: Any = self.kind
        if self.domain and self.domain.choices:
            kind = Literal[self.domain.choices]
        return kind | None if self.optional else kind

    def check(self, owner: str, value: object) -> None:
        if value is None and self.optional:
            return
        if self.learnable:
            if not isinstance(value, (torch.Tensor, torch.fx.Proxy)):
                raise TypeError(
                    f"{owner}: {self.name} must be a tensor, not {type(value).__name__}. "
                    "Make one with torch.tensor."
                )
        elif not isinstance(value, (float, numbers.Real) if self.kind is float else self.kind):
            fix = _FOR_A_TENSOR if isinstance(value, torch.Tensor) else ""
            raise TypeError(
                f"{owner}: {self.name} must be a {self.kind.__name__}, "
                f"not {type(value).__name__}.{fix}"
            )
        if self.domain and not self.domain.contains(value):
            raise ValueError(
                f"{owner}: {self.name} must be {self.domain.description}, not {value!r}."
            )


def check_identifier(name: str, role: str) -> None:
    """Names reach op schemas and kernel source, so nothing else may pass for one."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise ValueError(
            f"{name!r} cannot be {role}: use ASCII letters, digits and underscores, "
            "starting with a letter."
        )
    if keyword.iskeyword(name):
        raise ValueError(f"{name!r} cannot be {role}: it is a keyword of Python.")


def read_parameter(owner: str, declared: inspect.Parameter, annotation: Any) -> Parameter:
    """The kind comes from the annotation, else from the default, else it is float."""
    name, default = declared.name, declared.default
    check_identifier(name, f"a parameter of {owner}")
    if name in RESERVED_NAMES:
        raise ValueError(f"{owner}: every op has an argument {name!r}. Rename the parameter.")
    if annotation is None:
        annotation = float if default is REQUIRED or default is None else type(default)

    optional, domain = default is None, None
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        members = set(typing.get_args(annotation))
        optional = optional or types.NoneType in members
        members.discard(types.NoneType)
        if len(members) == 1 or members == {int, float}:
            annotation = members.pop()
    if typing.get_origin(annotation) is Annotated:
        annotation, *notes = typing.get_args(annotation)
        domain = next((note for note in notes if isinstance(note, Domain)), None)
    if typing.get_origin(annotation) is Literal:
        annotation, domain = str, one_of(*typing.get_args(annotation))

    if annotation in (torch.Tensor, torch.nn.Parameter):
        if default is not REQUIRED and default is not None:
            raise TypeError(
                f"{owner}: the tensor {name} can have no default but None. Give its first value "
                f"to {owner}.module()."
            )
        return Parameter(name, torch.Tensor, default, optional)
    if annotation not in (float, int, bool, str):
        raise TypeError(
            f"{owner}: {name} must be a float, bool or str, or a torch.Tensor, not {annotation}."
        )
    parameter = Parameter(
        name, float if annotation is int else annotation, default, optional, domain
    )
    if not parameter.required:
        parameter.check(owner, default)
    return parameter
