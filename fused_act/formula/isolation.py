"""Runs a function away from its caller's state.

An op's first call, or ``fa.patch``, may come under inference mode, fake tensors, a torch.func
transform, autocast, a default device or saved-tensor hooks, or from below autograd. All of those
are thread-local.
"""

import functools
import importlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

_Result = TypeVar("_Result")


class _Turn(threading.local):
    """Threads share this lock. One of ours has its own, so that it can call for another."""

    lock = threading.Lock()


_turn = _Turn()
# A fork takes a turn too. Its child would inherit half an import, or a compiler's open pipes.
os.register_at_fork(
    before=lambda: _turn.lock.acquire(),
    after_in_parent=lambda: _turn.lock.release(),
    after_in_child=lambda: _turn.lock.release(),
)


def in_clean_state(function: Callable[[], _Result]) -> _Result:
    """Calls it on a new thread. Calls take turns, since the CuTe DSL's state is global."""
    lock, future = _turn.lock, Future[_Result]()

    def run() -> None:
        _turn.lock = threading.Lock()
        with lock:
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

    # An executor would refuse work once the main thread has ended.
    thread = threading.Thread(target=run, name="fused_act", daemon=True)
    thread.start()
    thread.join()
    return future.result()


@functools.cache
def import_apart(module: str) -> Any:
    """The CuTe DSL's decorators leave cycles that hold every frame above the import.

    A caller's tensors would then outlive its call, which Inductor's CUDA graphs take for an error.
    """
    return in_clean_state(lambda: importlib.import_module(module))
