"""Chooses the kernel for a problem, among the candidates that the back ends offer."""

import contextlib
import functools
import importlib.util
import os
import threading
import warnings
from collections.abc import Iterator, Sequence

import torch

from fused_act.backends import devices, grouping
from fused_act.backends.architectures import architecture_of
from fused_act.backends.aten_grouped import AtenRouter
from fused_act.backends.grouping import FewTokensProblem, GroupedGemmProblem, Router
from fused_act.backends.low_rank import FactorCopiesProblem, LowRankProblem
from fused_act.backends.problems import (
    Candidate,
    GemmProblem,
    PointwiseProblem,
    Problem,
    QuantizeProblem,
)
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
        if devices.capability_of(device) < 80:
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


def check_request(requested: str, problem: Problem) -> None:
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


def _candidates(requested: str, problem: Problem) -> Iterator[tuple[str, Candidate]]:
    check_request(requested, problem)
    pointwise = problem.pointwise
    names = list(_MODULES) if requested == "auto" else [requested, "torch"]
    for name in ["torch"] if _needs_aten(pointwise) or 0 in pointwise.shape else names:
        # CuTe is tried out last, since that takes seconds and its offers do not need the DSL.
        if name == "cute" or not _why_not(name, pointwise):
            module = import_apart(f"{__package__}.{_MODULES[name]}")
            yield from ((name, candidate) for candidate in module.candidates(problem))


def choose(
    requested: str, problem: PointwiseProblem | QuantizeProblem, dtypes: Sequence[torch.dtype] = ()
) -> Candidate:
    """``dtypes`` are those of a pointwise kernel's inputs and outputs."""
    pointwise = problem.pointwise

    def serves(name: str, offer: Candidate) -> bool:
        if _why_not(name, pointwise):
            return False
        if reason := offer.why_not(dtypes):
            if requested != "auto":
                raise _refusal(pointwise.math.variant.formula.name, requested, reason)
            _warn_once(name, pointwise.device, reason)
        return not reason

    return next(offer for name, offer in _candidates(requested, problem) if serves(name, offer))


def choose_gemm(requested: str, problem: GemmProblem) -> Candidate | None:
    """None leaves the problem to cuBLAS and a pointwise kernel.

    A back end that is asked for by name runs its kernel wherever that fits. "auto" takes a kernel
    only where it is expected to be faster.
    """
    pointwise, automatic = problem.pointwise, requested == "auto"
    tuning = architecture_of(pointwise.device).tuning
    if automatic and not tuning:
        return None
    if problem.totals and _why_not("triton", pointwise):  # whose kernel adds up the partial sums
        return None
    for name, offer in _candidates(requested, problem):
        wins = not automatic or (
            tuning and offer.microseconds < tuning.unfused_microseconds(problem)
        )
        if wins and not _why_not(name, pointwise):
            return offer
    return None


def has_fused_gemms(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether ``choose_gemm`` may take a kernel at some size, under the ambient back end."""
    if (requested := ambient_backend()) == "auto":
        return dtype.itemsize == 2 and devices.capability_of(device) == 90
    return requested in _GPU_BACKENDS


def _routes_in_kernels(requested: str, problem: PointwiseProblem, groups: int) -> bool:
    """The routing's kernels are Triton's, whichever back end has the GEMMs."""
    return (
        requested != "torch"
        and not _needs_aten(problem)
        and 0 not in problem.shape
        and problem.shape[0] < grouping.MAX_ROWS
        and groups <= grouping.MAX_GROUPS
        and not why_unavailable("triton", problem.device)
    )


def choose_router(requested: str, problem: PointwiseProblem, groups: int) -> Router:
    """``problem`` is the experts' activation. Only ATen's GEMMs can follow ATen's routing."""
    check_request(requested, problem)
    if not _routes_in_kernels(requested, problem, groups):
        return AtenRouter()
    router: Router = importlib.import_module(f"{__package__}.triton.routing").TritonRouter()
    return router


def _first_offer(
    names: list[str],
    problem: GroupedGemmProblem | FewTokensProblem | LowRankProblem | FactorCopiesProblem,
) -> Candidate | None:
    for name in names:
        module = importlib.import_module(f"{__package__}.{_MODULES[name]}")
        for offer in module.candidates(problem):
            if not _why_not(name, problem.pointwise):
                return offer  # type: ignore[no-any-return]
    return None


def choose_grouped(requested: str, problem: GroupedGemmProblem, in_aten: bool) -> Candidate | None:
    """None leaves the problem to a plain GEMM, or to ATen.

    ``in_aten`` says that F.grouped_mm has a kernel for it, which is faster than Triton's.
    """
    if 0 in problem.pointwise.shape or not problem.k:
        return None
    if requested == "triton":
        return _first_offer(["triton"], problem)
    return _first_offer(["cute"] if in_aten else ["cute", "triton"], problem)


def choose_few_tokens(requested: str, problem: FewTokensProblem) -> Candidate | None:
    check_request(requested, problem.pointwise)
    serves = _routes_in_kernels(requested, problem.pointwise, problem.first.groups)
    return _first_offer(["triton"], problem) if serves and requested != "cute" else None


def choose_low_rank(
    requested: str, problem: LowRankProblem | FactorCopiesProblem
) -> Candidate | None:
    """None leaves it to ATen. The kernels are Triton's, whichever back end has the GEMMs."""
    pointwise = problem.pointwise
    if requested == "torch" or _needs_aten(pointwise) or 0 in pointwise.shape:
        return None
    return None if _why_not("triton", pointwise) else _first_offer(["triton"], problem)


def adds_terms_after_gemms(device: torch.device) -> bool:
    """Whether low-rank terms are left to the activation's kernels, going forward and backward.

    A backward must know what its forward saved. So no size has a say, and neither has the back
    end, which may be another one when a checkpoint recomputes.
    """
    return device.type == "cuda" and devices.capability_of(device) != 90
