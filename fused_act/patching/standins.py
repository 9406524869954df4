"""Stand-ins on which a module's forward can be tried, without its weights, hooks or state."""

import copy
import enum
import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import nn

Path = tuple[str, ...]


class Seen(enum.Enum):
    """What a forward found under a name, where the value itself is not fixed by a trace."""

    NOTHING = enum.auto()
    SOMETHING = enum.auto()


class LeftAlone(Exception):
    """Says why a module is not patched."""


def first_line(error: Exception) -> str:
    return str(error).partition("\n")[0][:100] or type(error).__name__


def fetch(module: Any, path: Path) -> Any:
    for name in path:
        module = getattr(module, name)
    return module


def features_of(module: nn.Module) -> tuple[int, int] | None:
    """In and out, of nn.Linear, of its LoRA and quantised kin, and of GPT-2's Conv1D."""
    for names in (("in_features", "out_features"), ("nx", "nf")):
        inputs, outputs = (getattr(module, name, None) for name in names)
        if isinstance(inputs, int) and isinstance(outputs, int):
            return inputs, outputs
    return None


def is_projection(module: nn.Module) -> bool:
    return features_of(module) is not None


def is_data(value: Any) -> bool:
    if type(value) is dict:
        return is_data([*value.items()])
    if type(value) in (tuple, list, torch.Size):
        return all(map(is_data, value))
    return value is None or isinstance(value, (int, float, str, enum.Enum, torch.dtype))


@dataclass
class StandIns:
    """A child that is not ``inlined`` runs what ``leaf`` gives for it."""

    leaf: Callable[[Path, nn.Module], Callable[..., Any]]
    tensor: Callable[[Path, torch.Tensor], Any]
    inlined: Collection[Path]
    training: bool
    watches_configs: bool = True
    # All that the forward has read. The names of a container's children are under "_modules".
    settings: dict[Path, Any] = field(default_factory=dict)
    _lent: list[tuple[Any, Any]] = field(default_factory=list)

    def of(self, target: Any, path: Path = ()) -> Any:
        return _StandIn(self, target, path)

    def read(self, owner: Any, target: Any, path: Path) -> Any:
        name = path[-1]
        value: Any = self.training if name == "training" else getattr(target, name, Seen.NOTHING)
        if name == "_modules":
            self.settings[path] = [*value]
            return {key: getattr(owner, key) for key in value}
        if name == "forward" and path[:-1] and path[:-1] not in self.inlined:
            raise LeftAlone("it calls a child's forward directly")
        if inspect.ismethod(value) and value.__self__ is target:
            return value.__func__.__get__(owner)
        if is_data(value):
            self.settings[path] = copy.deepcopy(value)
            if value is Seen.NOTHING:
                raise AttributeError(name)
            self._lent.append((copy.deepcopy(value), value))
            return self._lent[-1][0]
        if callable(value) and not isinstance(value, nn.Module):
            self.settings[path] = value
            return value
        self.settings[path] = Seen.SOMETHING
        if isinstance(value, torch.Tensor):
            return self.tensor(path, value)
        if isinstance(value, nn.Module):
            return self.of(value, path)
        if isinstance(value, Collection) and not hasattr(value, "to_dict"):
            raise LeftAlone(f"its forward uses a collection of objects, {name}")
        return self.of(value, path) if self.watches_configs else value

    def check_unchanged(self) -> None:
        if any(lent != real for lent, real in self._lent):
            _changes_state()


def _changes_state(*_: Any) -> NoReturn:
    raise LeftAlone("its forward changes its state")


def _containers(method: str) -> Callable[..., Any]:
    def forwarded(self: "_StandIn", *args: Any) -> Any:
        return getattr(self.__class__, method)(self, *args)

    return forwarded


class _StandIn:
    """For a module or a config. It passes for one in isinstance and super()."""

    def __init__(self, stand_ins: StandIns, target: Any, path: Path) -> None:
        object.__setattr__(self, "_stands_for", (stand_ins, target, path))

    def __getattr__(self, name: str) -> Any:
        stand_ins, target, path = self._stands_for
        return stand_ins.read(self, target, (*path, name))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        stand_ins, target, path = self._stands_for
        if path in stand_ins.inlined:
            return type(target).forward(self, *args, **kwargs)
        return stand_ins.leaf(path, target)(*args, **kwargs)

    def __bool__(self) -> bool:
        return bool(self._stands_for[1])

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._stands_for[1])

    __setattr__ = __delattr__ = __setitem__ = _changes_state
    __iter__, __len__ = _containers("__iter__"), _containers("__len__")
    __getitem__, __contains__ = _containers("__getitem__"), _containers("__contains__")
