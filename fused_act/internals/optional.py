"""Optional connections to PyTorch's other parts, which step aside if those have changed."""

import contextlib
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

import wrapt

_Result = TypeVar("_Result")


class Integration:
    """Its first failure undoes what it has registered, warns, and turns it off for good.

    A release of torch may drop any private name. An error from a post-import hook would then make
    that import fail for everyone, and so break torch.compile of code that never calls us.
    """

    def __init__(self, name: str, consequence: str) -> None:
        """They complete "fused_act cannot work with <name>, so <consequence>"."""
        self.active = True
        self._message = f"fused_act cannot work with {name}, so {consequence}"
        self._undo: list[Callable[[], object]] = []

    def attempt(self, function: Callable[..., _Result], *arguments: Any) -> _Result | None:
        """The function's result, or None if it or an earlier one failed."""
        if self.active:
            try:
                return function(*arguments)
            except Exception as error:  # a changed private API can raise anything
                self._step_aside(error)
        return None

    def when_imported(self, module: str, register: Callable[[ModuleType], object]) -> None:
        """Attempts ``register`` as soon as anyone has imported the module, which may be now."""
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
        warnings.warn(f"{self._message} ({reason})", RuntimeWarning, stacklevel=3)
