"""One suite for the CPU and the GPU. Without a GPU, Triton kernels run in the interpreter."""

import gc
import os
import subprocess
import sys
import textwrap

import hypothesis
import pytest
import torch

import fused_act as fa
from fused_act.backends import registry
from fused_act.matching import host_time
from tests.support import forks
from tests.support.environment import HAS_GPU, KERNEL_BACKENDS, ON_HOPPER, ROOT, backend_fixture
from tests.support.plans import own_plans

# pytest rewrites the asserts of a helper module only if it is registered before its first import.
_modules = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for path in ROOT.glob("tests/**/[!_]*.py")
}
pytest.register_assert_rewrite(*_modules - sys.modules.keys())

# Or Inductor spends 10 s of every new process on trying out the compiler's vector instructions.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    # Or the collector walks the objects of torch and transformers again and again.
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_sessionfinish():
    gc.unfreeze()  # Or Triton reports its objects as leaked.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("hopper") and not ON_HOPPER:
        pytest.skip("needs a Hopper GPU")
    if item.get_closest_marker("native") and (reason := registry.load().why_inactive):
        pytest.skip(f"needs the registry, but {reason}")


@pytest.fixture(autouse=True)
def _same_start(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.delenv("FUSED_ACT_BACKEND", raising=False)
    # On a GPU, the tests' small calls would be left to a block's own forward, or to Inductor.
    monkeypatch.setattr(host_time, "LIMITS", host_time.Limits())
    torch.set_autocast_cache_enabled(True)  # which an ONNX export that raises leaves off
    # Workers share the cores, and the interpreter is single-threaded anyway.
    torch.set_num_threads(1)


@pytest.fixture
def device():
    return torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")


@pytest.fixture
def no_compiled_graphs():
    torch.compiler.reset()


@pytest.fixture
def eagers_dropout():
    # Not monkeypatch: it undoes by deleting, which hides the option from every later test.
    with torch._inductor.config.patch(fallback_random=True):
        yield


@pytest.fixture
def triton_runs(monkeypatch):
    pytest.importorskip("triton")
    from tests.kernels import interpreter

    if not HAS_GPU:
        interpreter.install(monkeypatch)
    yield
    if interpreter.swallowed_errors:
        raise interpreter.swallowed_errors.pop()


@pytest.fixture
def on_triton(triton_runs):
    with fa.backend("triton"):
        yield


@pytest.fixture
def cute_runs():
    pytest.importorskip("cutlass", reason="needs the CuTe DSL")


@pytest.fixture
def on_hoppers_gemm(triton_runs, cute_runs, monkeypatch):
    """Selects the GEMM's kernel. Without a GPU, ATen emulates it behind the same launch."""
    from tests.kernels import emulated_gemm

    if not HAS_GPU:
        emulated_gemm.install(monkeypatch)
    elif not ON_HOPPER:
        pytest.skip("needs a Hopper GPU")
    with own_plans(), fa.backend("cute"):
        yield


backend = backend_fixture("backend", "torch", *KERNEL_BACKENDS, *["cpp"] * (not HAS_GPU))
kernel_backend = backend_fixture("kernel_backend", *KERNEL_BACKENDS)


@pytest.fixture
def python():
    """Runs a program in a new process, and returns what it printed.

    That process has already imported torch, unless it is `fresh` or the machine has a GPU.
    """

    def run(program, cwd=ROOT, fresh=False, **variables):
        program = textwrap.dedent(program)
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        # Python reads its own variables only as it starts.
        fresh = fresh or any(name.startswith("PYTHON") for name in variables)
        if fresh or HAS_GPU or sys.platform != "linux":
            command = [sys.executable, "-c", program]
            result = subprocess.run(
                command, env=environment, cwd=cwd, capture_output=True, text=True
            )
        else:
            result = forks.run(program, cwd, environment)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout.strip()

    return run
