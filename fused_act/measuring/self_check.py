"""``python -m fused_act``: checks and times each trial, and prints what a bug report needs."""

import collections
import importlib.metadata
import logging
import multiprocessing
import os
import platform
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from fused_act.backends import registry, select
from fused_act.measuring import trials
from fused_act.measuring.trials import Trial
from fused_act.measuring.turns import Pace, best_device, take_turns

_PACKAGES = ("triton", "nvidia-cutlass-dsl", "apache-tvm-ffi")
_PATIENCE = 300  # seconds for one row, most of which compile
_ROW = "{:27}{:7}{:>8}{:>8}{:>9}{:>9}  {:30}{}"
_HEADINGS = _ROW.format("", "", "error", "limit", "ms", "PyTorch", "sizes", "kernels first used")
_MOST_COMPILERS = 4  # processes, which share the GPU's memory


class Finding(NamedTuple):
    text: str
    passed: bool = True
    raised: bool = False


def check_everything(version: str) -> bool:
    device, start, failed = best_device(), time.perf_counter(), []
    print(f"fused_act {version}, Python {platform.python_version()}, {platform.platform()}")
    rows, jobs = rows_for(device), min(_MOST_COMPILERS, (os.cpu_count() or 1) // 2)
    if device.type == "cuda" and jobs > 1:
        print("Compiling the kernels, which takes about a minute the first time.", flush=True)
        rehearse(rows, jobs)
    for name, finding in findings(rows):
        if finding.text:
            print(finding.text, flush=True)
        failed += [name] * (not finding.passed)
    print(f"\nIt took {time.perf_counter() - start:.0f} s.")
    print(f"FAILED: {'; '.join(failed)}" if failed else "OK")
    return not failed


def rows_for(device: torch.device) -> dict[str, Callable[[], Finding]]:
    rows: dict[str, Callable[[], Finding]] = {"setup": partial(_describe, device)}
    for backend in select.BACKEND_NAMES[1:-1]:
        name = f"SwiGLU on {backend}, training"
        rows[name] = partial(_if_available, name, backend, device)
    has_fp8 = device.type in ("cpu", "cuda")
    chosen = trials.TRIALS | (trials.FP8_TRIALS if has_fp8 else {})
    rows |= {name: partial(judge, name, make, device) for name, make in chosen.items()}
    training = trials.FP8_TRAINING_TRIALS.items()
    return rows | {name: partial(_if_in_fp8, name, make, device) for name, make in training}


def rehearse(rows: Mapping[str, Callable[[], Finding]], jobs: int) -> None:
    """Fills the compilers' caches on disk. Whatever fails here is reported when it fails again."""
    shares = [dict(list(rows.items())[i::jobs]) for i in range(jobs)]
    with ThreadPoolExecutor(jobs) as threads:
        list(threads.map(lambda share: list(findings(share)), shares))


def findings(rows: Mapping[str, Callable[[], Finding]]) -> Iterator[tuple[str, Finding]]:
    """The rows run in another process, which is replaced after an error.

    A kernel may hang or crash, and after an illegal access every later call of CUDA fails.
    """
    context, pending = multiprocessing.get_context("spawn"), dict(rows)
    while pending:
        receiver, sender = context.Pipe(duplex=False)
        process = context.Process(target=_serve, args=(pending, sender), daemon=True)
        with sender:
            process.start()
        try:
            for name in list(pending):
                del pending[name]
                yield name, (finding := _receive(name, receiver, process))
                if finding.raised:
                    break
        finally:
            process.kill()
            process.join()
            receiver.close()


def _serve(rows: Mapping[str, Callable[[], Finding]], sender: Connection) -> None:
    # So Ctrl-C prints one traceback, the parent's.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which a killed process would leak.
    for name, row in rows.items():
        try:
            sender.send(row())
        except Exception:
            sender.send(_failure(name, f"it raised\n{traceback.format_exc()}"))
            return


def _receive(name: str, receiver: Connection, process: Any) -> Finding:
    if not receiver.poll(_PATIENCE):
        return _failure(name, f"it had not ended after {_PATIENCE} s")
    try:
        finding: Finding = receiver.recv()
    except EOFError:
        process.join()
        if process.exitcode == -signal.SIGINT:  # Python tells only the main thread of Ctrl-C.
            raise KeyboardInterrupt from None
        return _failure(name, f"its process died with status {process.exitcode}")
    return finding


def _failure(name: str, cause: str) -> Finding:
    return Finding(f"{name:27}FAILED {cause}", passed=False, raised=True)


def _describe(device: torch.device) -> Finding:
    found = (each for name in _PACKAGES for each in importlib.metadata.distributions(name=name))
    versions = [f"torch {torch.__version__}", *(f"{each.name} {each.version}" for each in found)]
    lines = [", ".join(versions), f"Device: {device.type}"]
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        lines[-1] += (
            f", {gpu.name}, compute capability {gpu.major}.{gpu.minor}, "
            f"{gpu.multi_processor_count} SMs, {gpu.total_memory / 2**30:.0f} GiB"
        )
    lines.append(f"\nBackends (selected: {select.ambient_backend()})")
    for backend in select.BACKEND_NAMES[1:]:
        reason = select.why_unavailable(backend, device)
        lines.append(f"  {backend:7}{f'missing: {reason}' if reason else 'available'}")
    reason = registry.load().why_inactive
    lines.append(f"\nNative registry: {f'inactive, because {reason}' if reason else 'active'}")
    if not select.has_kernels(device):
        lines.append(
            f"Without a kernel on {device.type}, the ops run unfused: exact, but not fast."
        )
    lines.append(
        "\nThe error is that of the worst row or element among the result and the gradients,\n"
        "relative to a wider dtype. The times are wall times, ours and that of eager PyTorch,\n"
        "which has no FP8 GEMMs here and loops over the experts.\n"
    )
    return Finding("\n".join([*lines, _HEADINGS]))


def _if_available(name: str, backend: str, device: torch.device) -> Finding:
    if select.why_unavailable(backend, device):
        return Finding("")
    return judge(name, partial(trials.pointwise, backend), device)


def _if_in_fp8(name: str, make: Callable[[torch.device], Trial], device: torch.device) -> Finding:
    """The call would stay in 16 bits, and pass."""
    if reason := select.why_not_fp8(select.ambient_backend(), torch.bfloat16, (), device):
        return Finding(f"{name:27}skipped, since {reason}")
    return judge(name, make, device)


def judge(name: str, make: Callable[[torch.device], Trial], device: torch.device) -> Finding:
    torch.manual_seed(0)
    trial = make(device)
    wider = torch.float64 if device.type == "cpu" else torch.float32
    widened = [x.detach().to(wider).requires_grad_(x.requires_grad) for x in trial.inputs]
    y = (trial.unquantized or trial.plain)(*widened)
    grad = torch.randn_like(y, dtype=trial.inputs[0].dtype)
    expected = _with_gradients(y, widened, grad.to(wider))

    def step(function: Callable[..., Any]) -> list[Any]:
        return _with_gradients(function(*trial.inputs), trial.inputs, grad)

    with _KernelLog() as kernels:
        actual = step(trial.ours)
    if trial.unquantized:
        data, scale = actual[0]
        actual = [
            (data.float().unflatten(-1, (scale.shape[-1], -1)) * scale[..., None]).flatten(-2)
        ]
    errors = [_error(*pair, trial.by_element) for pair in zip(actual, expected, strict=True)]
    error = float(torch.stack(errors).max())  # which keeps a NaN
    del y, widened, expected, actual
    step(trial.plain)
    # A CPU runs few kernels of ours, so their times are not worth a wait.
    pace = Pace(seconds=0.3) if device.type != "cpu" else Pace(seconds=0.05, calls=1)
    timing = take_turns(
        lambda ours: partial(step, trial.ours if ours else trial.plain), [device], pace
    )
    passed = error <= trial.limit
    times = (f"{1e3 * timing.stock * ratio:.3f}" for ratio in (timing.ratio, 1))
    cells = f"{error:.1e}", f"{trial.limit:.1e}", *times, trial.sizes, kernels
    return Finding(_ROW.format(name, "ok" if passed else "FAILED", *cells).rstrip(), passed)


def _with_gradients(y: Any, inputs: Sequence[Tensor], grad: Tensor) -> list[Any]:
    leaves = [x for x in inputs if x.requires_grad]
    return [y.detach(), *torch.autograd.grad(y, leaves, grad)] if leaves else [y]


def _error(actual: Tensor, expected: Tensor, by_element: bool) -> Tensor:
    """One wrong tile would vanish in a whole tensor's norm."""
    if actual.shape != expected.shape:
        raise ValueError(f"A result is {tuple(actual.shape)}, not {tuple(expected.shape)}.")
    distances, sizes = (actual - expected).abs(), expected.abs()
    if not by_element:
        # A router's gradient has too few numbers in a row for their errors to average out.
        dim = -1 if expected.shape[-1] >= 16 else 0
        distances, sizes = distances.norm(dim=dim), sizes.norm(dim=dim)
    # What is small by cancellation has the rounding errors of a typical value.
    floor = sizes.square().mean().sqrt() * (0.01 if by_element else 1)
    return (distances / sizes.maximum(floor)).max()


class _KernelLog(logging.Handler):
    """Notes the kinds of problem for which a kernel of ours is chosen."""

    def __enter__(self) -> "_KernelLog":
        self._kinds, self._level = collections.defaultdict[str, set[str]](set), select.log.level
        select.log.setLevel(logging.DEBUG)
        select.log.addHandler(self)
        return self

    def __exit__(self, *_: object) -> None:
        select.log.removeHandler(self)
        select.log.setLevel(self._level)

    def emit(self, record: logging.LogRecord) -> None:
        backend, *_, problem = record.getMessage().split()
        if backend != "torch":
            self._kinds[backend].add(problem.removesuffix("Problem"))

    def __str__(self) -> str:
        texts = (f"{backend}: {' '.join(sorted(kinds))}" for backend, kinds in self._kinds.items())
        return "; ".join(sorted(texts))
