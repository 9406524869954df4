"""Which back end serves a call."""

import contextlib
import functools
import os
import threading
import warnings
from collections.abc import Iterator

import torch

from fused_act.backends import reference
from fused_act.backends.job import Job, Runner

BACKEND_NAMES = ("auto", "triton", "cute", "torch")
_VARIABLE = "FUSED_ACT_BACKEND"


# Dynamo can guard on a thread-local, but not on a ContextVar.
class _Scope(threading.local):
    def __init__(self) -> None:
        self.backend: str | None = None


scope = _Scope()


def _check_name(name: str, source: str) -> None:
    if name not in BACKEND_NAMES:
        raise ValueError(f"{source} must be one of {BACKEND_NAMES}, not {name!r}.")


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Selects the back end of this thread's calls that name none, and of their backward passes.

    ``name`` is ``"auto"``, ``"triton"``, ``"cute"`` or ``"torch"``. Any but ``"auto"`` raises on a
    call that it cannot serve.
    """
    _check_name(name, "fused_act.backend: the name")
    previous, scope.backend = scope.backend, name
    try:
        yield
    finally:
        scope.backend = previous


def ambient_backend() -> str:
    """What ``backend=None`` means here and now."""
    if scope.backend:
        return scope.backend
    name = os.environ.get(_VARIABLE)
    if not name:
        return "auto"
    _check_name(name, _VARIABLE)
    return name


@functools.cache
def why_unavailable(name: str, device: torch.device) -> str | None:
    """None if that back end can run on the device."""
    if name == "torch":
        return None
    if name == "cute":
        return "this release has no CuTe kernels"
    if device.type != "cuda":
        return f"it needs a CUDA or ROCm GPU, and the device is {device}"
    try:
        from fused_act.backends.triton import driver

        driver.target_of(device)
    except Exception as error:  # a broken install, or no C compiler, can raise anything
        reason = f"{type(error).__name__}: {error}"
        warnings.warn(
            f"fused_act cannot use Triton on {device}, and is much slower without it ({reason})",
            RuntimeWarning,
            stacklevel=2,
        )
        return reason
    return None


def serving_backend(requested: str, job: Job) -> str:
    if job.dtype == torch.float64 or job.device.type == "meta":
        return "torch"
    if requested == "auto":
        return "torch" if why_unavailable("triton", job.device) else "triton"
    if reason := why_unavailable(requested, job.device):
        raise RuntimeError(
            f"{job.math.variant.formula.name}: backend {requested!r} cannot serve this call: "
            f"{reason}. Use backend='auto'."
        )
    return requested


def prepare(requested: str, job: Job) -> Runner:
    if serving_backend(requested, job) == "torch" or 0 in job.shape:
        return reference.prepare(job)
    from fused_act.backends.triton import launch

    return launch.prepare(job)
