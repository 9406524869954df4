"""Which back end serves a call."""

import contextlib
import functools
import importlib.util
import os
import threading
import warnings
from collections.abc import Iterator

import torch

from fused_act.backends import devices, quantization, reference
from fused_act.backends.cute import tiles
from fused_act.backends.job import Job, Runner
from fused_act.backends.product import Launch, Product

BACKEND_NAMES = ("auto", "triton", "cute", "torch")
_TITLES = {"triton": "Triton", "cute": "the CuTe DSL"}
VARIABLE = "FUSED_ACT_BACKEND"
# os.environ.get raises and catches two exceptions for an unset variable, a tenth of a small call.
_ENVIRONMENT, _KEY = os.environ._data, os.environ.encodekey(VARIABLE)  # type: ignore[attr-defined]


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
    if not _ENVIRONMENT.get(_KEY):
        return "auto"
    name = os.environ[VARIABLE]
    _check_name(name, VARIABLE)
    return name


def why_unavailable(name: str, device: torch.device) -> str | None:
    """None if that back end can run on the device."""
    return _try_out(name, devices.indexed(device))


@functools.cache
def _try_out(name: str, device: torch.device) -> str | None:
    if name == "torch":
        return None
    if name == "triton" and device.type != "cuda":
        return f"it needs a CUDA or ROCm GPU, and the device is {device}"
    if name == "cute":
        if devices.capability_of(device) < 80:
            return f"it needs an NVIDIA GPU of compute capability 8.0 or newer, and {device} is not"
        if not importlib.util.find_spec("cutlass"):
            return "the CuTe DSL is not installed (pip install 'fused-act[cute]')"
    try:
        importlib.import_module(f"fused_act.backends.{name}.driver").check(device)
    except Exception as error:  # a broken install, or no C compiler, can raise anything
        reason = f"{type(error).__name__}: {error}"
        warnings.warn(
            f"fused_act cannot use {_TITLES[name]} on {device}, and so is slower ({reason})",
            RuntimeWarning,
            stacklevel=3,
        )
        return reason
    return None


def _why_not(name: str, job: Job) -> str | None:
    reason = why_unavailable(name, job.device)
    if not reason and name != "torch" and (function := job.math.lacking(name)):
        return f"{_TITLES[name]} has no {function}"
    return reason


def serving_backend(requested: str, job: Job) -> str:
    if job.dtype == torch.float64 or job.device.type == "meta":
        return "torch"
    if requested == "auto":
        # The two elementwise kernels are as fast, and Triton's also keeps that speed at odd sizes.
        return next(name for name in BACKEND_NAMES[1:] if not _why_not(name, job))
    if not (reason := _why_not(requested, job)):
        return requested
    if job.math.wanted and job.math.lacking("triton"):  # a derivative that no back end has
        return "torch"
    raise RuntimeError(
        f"{job.math.variant.formula.name}: backend {requested!r} cannot serve this call: "
        f"{reason}. Use backend='auto'."
    )


def kernel_backend(requested: str, job: Job) -> str:
    name = serving_backend(requested, job)
    return "torch" if 0 in job.shape else name


def prepare(requested: str, job: Job) -> Runner:
    name = kernel_backend(requested, job)
    if name == "torch":
        return reference.prepare(job)
    if name == "cute":
        from fused_act.backends.cute import elementwise

        return elementwise.prepare(job)
    from fused_act.backends.triton import launch, sums_launch

    has_sums = job.shape and any(role.one_per for role in job.output_roles)
    return sums_launch.prepare(job) if has_sums else launch.prepare(job)


def quantizing_backend(requested: str, job: Job, dtype: torch.dtype) -> str:
    if requested == "cute":
        raise RuntimeError(
            "act_quant: backend 'cute' cannot serve this call: it has no FP8 kernel. "
            "Use backend='auto'."
        )
    if serving_backend(requested, job) != "triton":
        return "torch"
    from fused_act.backends.triton import driver

    return "triton" if driver.converts_to(dtype, job.device) else "torch"


def prepare_quantization(requested: str, job: Job, how: quantization.Quantization) -> Runner:
    if quantizing_backend(requested, job, how.dtype) == "torch" or 0 in job.shape:
        return quantization.prepare_reference(job, how)
    from fused_act.backends.triton import quantize_launch

    return quantize_launch.prepare(job, how)


def fuses_products(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether "auto" ever does. Hopper is the only GPU for which its rules are measured."""
    return dtype.itemsize == 2 and devices.capability_of(device) == 90


def prepare_product(requested: str, product: Product) -> Launch | None:
    """A kernel for the whole of it. None leaves it to cuBLAS and an elementwise kernel.

    A forced back end uses its own kernel wherever that fits; "auto" only where it also pays.
    """
    job = product.job
    serving = serving_backend(requested, job)
    if job.dtype.itemsize != 2 or 0 in (*job.shape, product.depth):
        return None
    automatic = requested == "auto"
    if automatic and not fuses_products(job.dtype, job.device):
        return None
    if serving == "triton":
        from fused_act.backends.triton import decode_launch

        if decode_launch.fits(product) and (not automatic or decode_launch.pays(product)):
            return decode_launch.prepare(product)
    if (
        tiles.fits(product)
        and (requested == "cute" or (automatic and tiles.pays(product)))
        and not _why_not("cute", job)
    ):
        from fused_act.backends.cute import launch

        return launch.prepare(product)
    return None
