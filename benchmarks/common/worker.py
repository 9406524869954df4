"""A process that runs functions on request, with the registry or without it."""

import contextlib
import gc
import importlib
import multiprocessing
import os
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

import torch


def _synchronize() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def _start(variables: Mapping[str, str], imports: Sequence[str]) -> None:
    os.environ.update(variables)
    for module in imports:
        with contextlib.suppress(Exception):  # whatever needs the module reports it
            importlib.import_module(module)
    _synchronize()
    gc.freeze()  # or each collection would walk all of those modules


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        traceback.print_exc()
        # Not every exception survives pickling.
        raise RuntimeError(f"{type(error).__name__}: {error}") from None


class Worker:
    """It starts its imports at once. They must not include fused_act if the registry is unbuilt."""

    def __init__(self, native: bool, imports: Sequence[str], **variables: str) -> None:
        self.native, self._imports = native, imports
        self._variables = variables | {"FUSED_ACT_NATIVE": str(int(native))}
        self._launch()

    def _launch(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pool = ProcessPoolExecutor(1, context, _start, (self._variables, self._imports))
        self.submit(int)  # a pool starts its process for its first job

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        return self._pool.submit(_call, function, *arguments)

    def recover(self) -> None:
        """Replaces the process if it has died, or if a CUDA error has left it unusable."""
        try:
            self.submit(_synchronize).result()
        except RuntimeError:
            self.restart()

    def restart(self) -> None:
        self.close()
        self._launch()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
