"""Chooses the kernel for a problem, among the candidates that the back ends offer."""

import contextlib
import functools
import importlib.util
import logging
import os
import threading
import warnings
from collections.abc import Iterator, Sequence

import torch

from fused_act.backends import devices, grouping
from fused_act.backends.architectures import Architecture, Fp8Step, architecture_of
from fused_act.backends.aten_grouped import AtenRouter
from fused_act.backends.fp8_weights import Fp8CopyProblem
from fused_act.backends.grouping import GroupedGemmProblem, Router
from fused_act.backends.launches import largest
from fused_act.backends.low_rank import FactorCopiesProblem, LowRankProblem
from fused_act.backends.operands import VECTOR_BYTES
from fused_act.backends.problems import (
    Candidate,
    GemmProblem,
    PointwiseProblem,
    Problem,
    QuantizeProblem,
)
from fused_act.backends.program import ProgramWriter
from fused_act.formula.isolation import import_apart
from fused_act.internals.cpython import environment_test

# In the order of preference. The GPU's two pointwise kernels are equally fast, and Triton's also
# keeps that speed at odd sizes. Each module has a function ``candidates(problem)``.
_MODULES = {"triton": "triton", "cute": "cute", "cpp": "cpp", "torch": "aten"}
_TITLES = {"triton": "Triton", "cute": "the CuTe DSL", "cpp": "its C++ kernels"}
_DRIVERS = {"triton": "triton.driver", "cute": "cute.dsl", "cpp": "cpp.toolchain"}
_GPU_BACKENDS = ("triton", "cute")
BACKEND_NAMES = ("auto", *_MODULES)
VARIABLE = "FUSED_ACT_BACKEND"
_variable_is_set = environment_test(VARIABLE)
_warned: set[tuple[str, torch.device]] = set()
# What an A100's tensor cores do while the host launches one GEMM. Without them it is a sixteenth.
_FLOPS_OF_A_LAUNCH = 2**31
_FEW_FP8_TOKENS = 32
log = logging.getLogger(__name__)  # from which `python -m fused_act` names the kernels

AnyProblem = Problem | LowRankProblem | FactorCopiesProblem | Fp8CopyProblem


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

    ``name`` is ``"auto"``, ``"triton"``, ``"cute"``, ``"cpp"`` or ``"torch"``. Any but ``"auto"``
    raises on a call that it cannot serve.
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
    if not _variable_is_set():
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
    if name == "cpp" and device.type != "cpu":
        return f"it needs the CPU, and the device is {device}"
    if name == "cute":
        if not architecture_of(device).has_cute:
            return f"it needs an NVIDIA GPU of compute capability 8.0 or newer, and {device} is not"
        if not importlib.util.find_spec("cutlass"):
            return "the CuTe DSL is not installed (pip install 'fused-act[cute]')"
    try:
        import_apart(f"{__package__}.{_DRIVERS[name]}").check(device)
    except Exception as error:  # a broken install, or no C compiler, can raise anything
        reason = f"{type(error).__name__}: {error}"
        _warn_once(name, device, reason)
        return reason
    return None


def _warn_once(name: str, device: torch.device, reason: str) -> None:
    if (name, device) not in _warned:
        _warned.add((name, device))
        warnings.warn(
            f"fused_act cannot use {_TITLES[name]} on {device}, and so is slower ({reason})",
            RuntimeWarning,
            stacklevel=4,
        )


def _refusal(op: str, requested: str, reason: str) -> RuntimeError:
    return RuntimeError(
        f"{op}: backend {requested!r} cannot serve this call: {reason}. Use backend='auto'."
    )


def has_kernels(device: torch.device) -> bool:
    """False where "auto" would leave every op to ATen, which is slower than PyTorch's own code."""
    kind = device.type
    for name in ("cpp",) if kind == "cpu" else _GPU_BACKENDS:
        if not why_unavailable(name, device):
            return True
    return kind == "meta" or ambient_backend() != "auto"


def _why_not(name: str, problem: PointwiseProblem) -> str | None:
    reason = why_unavailable(name, problem.device)
    if not reason and name in _GPU_BACKENDS and (function := problem.math.lacking(name)):
        return f"{_TITLES[name]} has no {function}"
    return reason


def _needs_aten(problem: PointwiseProblem) -> bool:
    return problem.dtype == torch.float64 or problem.device.type == "meta"


def check_request(requested: str, problem: AnyProblem) -> None:
    """Raises if a back end was asked for by name and cannot serve. It looks at no size."""
    pointwise, name = problem.pointwise, "act_quant"
    if requested == "cute" and isinstance(problem, QuantizeProblem):
        reason: str | None = "it has no FP8 kernel"
    elif requested == "auto" or _needs_aten(pointwise):
        return
    else:
        name, reason = pointwise.math.variant.formula.name, _why_not(requested, pointwise)
    # ATen may compute a derivative that no back end can.
    if reason and not (pointwise.math.output_mask and pointwise.math.lacking("triton")):
        raise _refusal(name, requested, reason)


def choose(requested: str, problem: AnyProblem) -> Candidate | None:
    """None leaves a GEMM, or a part of one, to ATen.

    A backend that is asked for by name runs its kernel wherever that fits. "auto" takes a kernel
    only where it is known to be faster.
    """
    return next((offer for _, offer in _offers(requested, problem)), None)


def kernel_for(
    requested: str, problem: PointwiseProblem | QuantizeProblem, dtypes: Sequence[torch.dtype] = ()
) -> Candidate:
    """There always is one. ``dtypes`` are those of a pointwise kernel's inputs and outputs."""

    def compiles(name: str, offer: Candidate) -> bool:
        if reason := offer.why_not(dtypes):
            if requested != "auto":
                raise _refusal(problem.pointwise.math.variant.formula.name, requested, reason)
            _warn_once(name, problem.pointwise.device, reason)
        return not reason

    return next(offer for name, offer in _offers(requested, problem) if compiles(name, offer))


def _offers(requested: str, problem: AnyProblem) -> Iterator[tuple[str, Candidate]]:
    check_request(requested, problem)
    for name in _backends_for(requested, problem):
        # CuTe is tried out last, since that takes seconds and its offers do not need the DSL.
        if name == "cute" or not _why_not(name, problem.pointwise):
            for offer in import_apart(f"{__package__}.{_MODULES[name]}").candidates(problem):
                wins = requested != "auto" or _gains(name, offer, problem)
                if wins and not _why_not(name, problem.pointwise):
                    log.debug("%s takes a %s", name, type(problem).__name__)
                    yield name, offer


def _backends_for(requested: str, problem: AnyProblem) -> list[str]:
    pointwise = problem.pointwise
    if requested == "torch" or _needs_aten(pointwise) or 0 in pointwise.shape:
        return ["torch"]
    if isinstance(problem, GroupedGemmProblem):
        # CuTe's tiles are far too large for a few rows, or for a rank.
        is_tritons = requested == "triton" or problem.unsorted or problem.is_low_rank
        return [] if not problem.k else ["triton"] if is_tritons else ["cute", "triton"]
    if isinstance(problem, GemmProblem) and (
        (
            requested == "auto"
            and not (architecture_of(pointwise.device).tuning or _has_fp8_weights(problem))
        )
        or (problem.totals and _why_not("triton", pointwise))  # whose kernel adds them up
    ):
        return []
    if isinstance(problem, (LowRankProblem, FactorCopiesProblem, Fp8CopyProblem)):
        return ["triton"]  # whichever backend has the GEMMs
    return list(_MODULES) if requested == "auto" else [requested, "torch"]


def _has_fp8_weights(problem: GemmProblem) -> bool:
    return bool(problem.segments[0].b_scales)


def _gains(name: str, offer: Candidate, problem: AnyProblem) -> bool:
    """Whether the kernel has been shown to beat what stock PyTorch runs on that architecture."""
    if isinstance(
        problem, (PointwiseProblem, QuantizeProblem, FactorCopiesProblem, Fp8CopyProblem)
    ):
        return True
    architecture = architecture_of(problem.pointwise.device)
    if isinstance(problem, GemmProblem) and _has_fp8_weights(
        problem
    ):  # ATen would copy the weights.
        return architecture.has_tensor_cores
    if isinstance(problem, GroupedGemmProblem):
        if problem.unsorted or problem.is_low_rank:
            return architecture.has_tensor_cores
        return name == "cute" or _beats_grouped_mm(problem, architecture)
    if isinstance(problem, GemmProblem):
        tuning = architecture.tuning
        return tuning is not None and offer.microseconds < tuning.unfused_microseconds(problem)
    return architecture.has_tensor_cores  # with which memory bounds these kernels


def _beats_grouped_mm(problem: GroupedGemmProblem, architecture: Architecture) -> bool:
    """Triton's grouped GEMM is slower than ATen's, but beats a loop that waits for the host."""
    if architecture.has_grouped_mm and problem.suits_grouped_mm:
        # On Hopper it makes up for that where ATen would need another pass.
        return architecture.tuning is not None and bool(problem.biases or problem.segments[1:])
    if architecture.tuning or not problem.may_wait:
        return True
    is_narrow = problem.pointwise.dtype.itemsize == 2 or problem.tf32
    limit = _FLOPS_OF_A_LAUNCH if is_narrow else _FLOPS_OF_A_LAUNCH // 16
    return architecture.has_tensor_cores and problem.flops < limit * problem.groups


def has_fused_gemms(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether ``choose`` may take a dense GEMM's kernel at some size, under the ambient backend."""
    if (requested := ambient_backend()) == "auto":
        return dtype.itemsize == 2 and architecture_of(device).tuning is not None
    return requested in _GPU_BACKENDS


def routes_in_kernels(requested: str, problem: PointwiseProblem, groups: int) -> bool:
    """The routing's kernels are Triton's, whichever backend has the GEMMs."""
    return (
        requested != "torch"
        and not _needs_aten(problem)
        and 0 not in problem.shape
        and largest(problem.shape[0]) < grouping.MAX_ROWS
        and groups <= grouping.MAX_GROUPS
        and not why_unavailable("triton", problem.device)
    )


def spares_the_sort(requested: str, problem: PointwiseProblem, groups: int) -> bool:
    """Whether a forward has so few rows that reading the weights bounds it, and has that kernel."""
    gains = requested == "auto" and architecture_of(problem.device).has_tensor_cores
    return (
        (gains or requested == "triton")
        and grouping.are_few(largest(problem.shape[0]), groups)
        and routes_in_kernels(requested, problem, groups)
        and not _why_not("triton", problem)
    )


def spares_the_cast(requested: str, tokens: int, device: torch.device) -> bool:
    """Whether a dense GEMM of FP8 weights takes its tokens in 16 bits, with no launch before it."""
    most = _FEW_FP8_TOKENS if devices.capability_of(device) >= 89 else 4 * _FEW_FP8_TOKENS
    return tokens <= most and requested != "cute"


def why_not_fp8(
    requested: str, dtype: torch.dtype, widths: Sequence[int], device: torch.device | None
) -> str | None:
    """Why ordinary weights of those widths cannot be trained in FP8. None stands for Hopper."""
    if requested not in ("auto", "cute"):
        return None if requested == "torch" else f"backend {requested!r} has no GEMM for it"
    if device is not None and not architecture_of(device).tuning:
        return "it needs a Hopper GPU"
    if dtype.itemsize != 2:
        return "it needs 16 bits"
    if any(width % VECTOR_BYTES for width in widths):
        return f"its widths are not multiples of {VECTOR_BYTES}"
    reasons = (why_unavailable(name, device) for name in _GPU_BACKENDS if device is not None)
    return next(filter(None, reasons), None)


def casts_weights(
    requested: str, dtype: torch.dtype, device: torch.device, widths: Sequence[int], step: Fp8Step
) -> bool:
    """Whether a pass that may run in FP8 does."""
    tuning = architecture_of(device).tuning
    gains = requested != "auto" or (tuning is not None and tuning.gains_in_fp8(step))
    return gains and not why_not_fp8(requested, dtype, widths, device)


def cast_for(requested: str, problem: QuantizeProblem) -> Candidate:
    """A GEMM's operand is quantised by Triton's kernel, whichever backend has the GEMM."""
    return kernel_for("auto" if requested == "cute" else requested, problem)


def router_for(program: ProgramWriter, in_kernels: bool) -> Router:
    """Only ATen's GEMMs can follow ATen's routing."""
    if not in_kernels:
        return AtenRouter(program)
    router: Router = import_apart(f"{__package__}.triton.routing").TritonRouter(program)
    return router


def adds_terms_after_gemms(device: torch.device) -> bool:
    """Whether low-rank terms are left to the activation's kernels, going forward and backward.

    A backward must know what its forward saved. So no size has a say, and neither has the
    backend, which may be another one when a checkpoint recomputes.
    """
    return device.type == "cuda" and architecture_of(device).tuning is None
