"""Connections to PyTorch's private names and other parts, which step aside if those change."""

import contextlib
import importlib
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any, ClassVar, TypeVar

import wrapt

_Result = TypeVar("_Result")


def look_up(path: str) -> Any:
    """The object at "module" or "module:a.b". "A().b" is an attribute of a new instance."""
    module, _, attributes = path.partition(":")
    found: Any = importlib.import_module(module)
    for name in filter(None, attributes.split(".")):
        found = getattr(found, name[:-2])() if name.endswith("()") else getattr(found, name)
    return found


class Integration:
    """Its first failure undoes what it has registered, warns, and turns it off for good.

    A release of torch may drop any private name, so each is declared by one integration, and read
    through it. They are looked up together, at its first use, so it has all of them or none.
    """

    every: ClassVar[list["Integration"]] = []

    def __init__(self, name: str, consequence: str, *paths: str) -> None:
        """The first two complete "fused_act cannot work with <name>, so <consequence>"."""
        self.active, self.paths = True, paths
        self.message = f"fused_act cannot work with {name}, so {consequence}"
        self._found: dict[str, Any] | None = None
        self._undo: list[Callable[[], object]] = []
        self.every.append(self)

    def __getitem__(self, name: str) -> Any:
        """Within ``attempt``, the object whose path ends in that name."""
        assert self._found is not None
        return self._found[name]

    def get(self, name: str, stand_in: _Result) -> _Result:
        """The same object, or if the integration is off, a stand-in that costs only speed."""
        found: _Result = self[name] if self.works() else stand_in
        return found

    def works(self) -> bool:
        return bool(self.attempt(lambda: True))

    def attempt(self, function: Callable[..., _Result], *arguments: Any) -> _Result | None:
        """The function's result, or None if it or an earlier one failed."""
        if self.active:
            try:
                if self._found is None:
                    self._found = {_last_name(path): look_up(path) for path in self.paths}
                return function(*arguments)
            except Exception as error:  # a changed private API can raise anything
                self._step_aside(error)
        return None

    def when_imported(self, module: str, register: Callable[[ModuleType], object]) -> None:
        """Attempts ``register`` as soon as anyone has imported the module, which may be now.

        An error would otherwise make that import fail for everyone, even code that never calls us.
        """
        wrapt.register_post_import_hook(lambda loaded: self.attempt(register, loaded), module)

    def on_failure(self, undo: Callable[[], object]) -> None:
        """Takes a registration back if anything fails later. The last one is undone first."""
        self._undo.append(undo)

    def _step_aside(self, error: Exception) -> None:
        self.active = False
        while self._undo:
            with contextlib.suppress(Exception):
                self._undo.pop()()
        reason = f"{type(error).__name__}: {error}"
        warnings.warn(f"{self.message} ({reason})", RuntimeWarning, stacklevel=3)


def _last_name(path: str) -> str:
    return path.replace(":", ".").rpartition(".")[2]
