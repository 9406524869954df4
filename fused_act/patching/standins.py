"""Copies of a module on which its forward can be tried, without its weights, hooks or state."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

Path = tuple[str, ...]

SIMPLE = (bool, int, float, str, type(None))
_EMPTY_STATE = vars(nn.Module())
# accelerate keeps a hooked module's own forward under the second name.
FORWARDS = ("forward", "_old_forward")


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


class _Spy:
    """Notes the settings that are read from an object such as a config."""

    def __init__(self, target: Any, path: Path, settings: dict[Path, Any]) -> None:
        vars(self).update(_spied=(target, path, settings))

    def __getattr__(self, name: str) -> Any:
        target, path, settings = self._spied
        value = getattr(target, name)
        if isinstance(value, SIMPLE):
            settings[(*path, name)] = value
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        raise LeftAlone("its forward changes its state")

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for isinstance
        return type(self._spied[0])


@dataclass
class StandIns:
    """Makes the copies. A child that is not ``inlined`` runs what ``leaf`` gives for it."""

    leaf: Callable[[Path, nn.Module], Callable[..., Any]]
    tensor: Callable[[Path, torch.Tensor], Any]
    inlined: Collection[Path]
    training: bool
    # What a forward may have read from the module and its inlined children.
    settings: dict[Path, Any] = field(default_factory=dict)
    _states: list[tuple[dict[str, Any], dict[str, Any]]] = field(default_factory=list)

    def copy(self, module: nn.Module, path: Path = ()) -> nn.Module:
        twin = object.__new__(type(module))
        opened = not path or path in self.inlined
        state = {key: _shallow(value) for key, value in _EMPTY_STATE.items()}
        for key, value in vars(module).items():
            if key not in _EMPTY_STATE and key not in (*FORWARDS, "_compiled_call_impl"):
                state[key] = self._attribute(value, (*path, key), module, twin, opened)
        for kind in ("_parameters", "_buffers"):
            own = vars(module)[kind].items()
            state[kind] = {k: t if t is None else self.tensor((*path, k), t) for k, t in own}
        children = module._modules.items()
        state["_modules"] = {k: m if m is None else self.copy(m, (*path, k)) for k, m in children}
        state["training"] = self.training
        if not opened:
            state["forward"] = self.leaf(path, module)
        vars(twin).update(state)
        self._states.append((vars(twin), {key: _shallow(value) for key, value in state.items()}))
        return twin

    def _attribute(self, value: Any, path: Path, owner: Any, twin: Any, opened: bool) -> Any:
        if isinstance(value, torch.Tensor):
            return self.tensor(path, value)
        if opened and (isinstance(value, SIMPLE) or callable(value)):
            self.settings[path] = value
        if getattr(value, "__self__", None) is owner:
            return value.__func__.__get__(twin)
        if opened and hasattr(value, "__dict__") and not callable(value):
            return _Spy(value, path, self.settings)
        return _shallow(value)

    def check_unchanged(self) -> None:
        for now, before in self._states:
            if now.keys() != before.keys() or any(map(_differs, now.values(), before.values())):
                raise LeftAlone("its forward changes its state")


def _shallow(value: Any) -> Any:
    return value.copy() if isinstance(value, (list, dict, set)) else value


def _differs(now: Any, before: Any) -> bool:
    if isinstance(before, dict) and isinstance(now, dict):
        return _differs([*now, *now.values()], [*before, *before.values()])
    if isinstance(before, (list, set)) and isinstance(now, (list, set)):
        return sorted(map(id, now)) != sorted(map(id, before))
    return now is not before
