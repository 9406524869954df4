"""Runs a formula away from its caller's state.

An op's first call may come under inference mode, fake tensors, a torch.func transform, autocast or
saved-tensor hooks, or from below autograd. All of those are thread-local.
"""

import functools
import importlib
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import torch

_Result = TypeVar("_Result")
_Requests = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]]
_THREAD_NAME = "fused_act tracer"

_queues: dict[int, _Requests] = {}


def _requests(process: int) -> _Requests:
    """One thread for each process, since tracing patches torch.fx's globals and must take turns.

    Unlike an executor's, it never ends: without a GPU, torch 2.11 keeps a global pointer into
    the first thread that made a fake tensor.
    """
    # setdefault is atomic. With functools.cache, two first callers would each start a thread.
    new: _Requests = queue.SimpleQueue()
    requests = _queues.setdefault(process, new)

    def serve() -> None:
        while True:
            function, future = requests.get()
            try:
                with torch.enable_grad():  # a formula that failed may have left it off
                    future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

    if requests is new:
        threading.Thread(target=serve, name=_THREAD_NAME, daemon=True).start()
    return requests


def in_clean_state(function: Callable[[], _Result]) -> _Result:
    if threading.current_thread().name == _THREAD_NAME:
        return function()
    future: Future[_Result] = Future()
    _requests(os.getpid()).put((function, future))
    return future.result()


@functools.cache
def import_apart(module: str) -> Any:
    """The CuTe DSL's decorators leave cycles that hold every frame above the import.

    A caller's tensors would then outlive its call, which Inductor's CUDA graphs take for an error.
    """
    return in_clean_state(lambda: importlib.import_module(module))
