"""The choice of back end, a missing one, and the cache on disk."""

import concurrent.futures
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fused_act as fa
from fused_act.backends import registry
from fused_act.formula import cache
from fused_act.formula.listing import Listing
from tests.support.environment import ROOT
from tests.support.oracle import Case, random


class Backends(TorchDispatchMode):
    """The back ends that fused_act's ops are given."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args, kwargs):
        if function.namespace == "fused_act":
            self.seen.append(kwargs["backend"])
        return function(*args, **kwargs)


@pytest.mark.dispatch
def test_argument_then_block_then_environment(monkeypatch, device):
    x = random(4, device, torch.float64)
    with Backends() as backends:
        torch.ops.fused_act.silu(x)
        monkeypatch.setenv("FUSED_ACT_BACKEND", "cute")
        torch.ops.fused_act.silu(x)
        with fa.backend("torch"):
            with fa.backend("auto"):
                fa.silu(x)
            torch.ops.fused_act.silu(x)
            fa.silu(x, backend="triton")
    assert backends.seen == ["auto", "cute", "auto", "torch", "triton"]


@pytest.mark.dispatch
def test_the_backward_follows_the_forward(device):
    x = random(4, device).requires_grad_()
    with fa.backend("torch"):
        output = torch.ops.fused_act.silu(x)
    with fa.backend("cute"), Backends() as backends:
        output.sum().backward()
    assert backends.seen == ["torch"]


@pytest.mark.dispatch
def test_a_block_ends_on_an_error_and_stays_in_its_thread():
    x = random(4, "cpu")
    with pytest.raises(RuntimeError, match="'cute' cannot serve"), fa.backend("cute"):
        fa.silu(x)
    expected = fa.silu(x)
    with fa.backend("cute"), concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(fa.silu, x).result(), expected)


@pytest.mark.dispatch
def test_unknown_names(monkeypatch):
    with pytest.raises(ValueError, match=r"must be one of .* not 'cuda'"), fa.backend("cuda"):
        pass
    monkeypatch.setenv("FUSED_ACT_BACKEND", "trition")
    with pytest.raises(ValueError, match=r"FUSED_ACT_BACKEND must be .* not 'trition'"):
        fa.silu(torch.ones(2))


def test_import_is_light(python):
    printed = python(
        """
        import sys, torch, fused_act
        heavy = {"triton", "torch._dynamo", "torch._inductor", "sympy", "cutlass"}
        print(heavy & set(sys.modules), torch.cuda.is_initialized())
    """,
        fresh=True,
    )
    assert printed == "set() False"


def test_a_lost_triton_is_warned_of_once(python, device):
    printed = python(f"""
        import sys, warnings, torch
        sys.modules["triton"] = None
        import fused_act as fa
        from fused_act.backends.select import why_unavailable
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for size in (1, 2):
                value = fa.relu_sq(torch.full((size,), 3.0, device="{device}"))
                why_unavailable("triton", torch.device("cuda", 0))
        print(value.tolist(), sum("cannot use Triton" in str(w.message) for w in caught))
    """)
    assert printed == "[9.0, 9.0] 1"


def test_everything_runs_without_triton(python):
    printed = python(
        """
        import sys, warnings
        sys.modules["triton"] = None
        import torch, fused_act as fa
        warnings.filterwarnings("error", "fused_act")
        x, weight = torch.full((1, 2), 3.0, requires_grad=True), torch.ones(1, 2)
        wave = fa.define(lambda x: torch.cos(x - 3), name="wave")
        value = torch.compile(lambda x: fa.reglu(x, wave(x)), fullgraph=True)(x)
        fa.mlp(value, weight, weight.T, activation="relu_sq").sum().backward()
        print(x.grad.tolist(), fa.act_quant(x.detach(), activation="relu")[0].float().tolist())
        """,
        fresh=True,  # so that torch is imported without it too
        CUDA_VISIBLE_DEVICES="",
    )
    assert printed == "[[24.0, 24.0]] [[448.0, 448.0]]"


@pytest.mark.gpu
def test_a_device_without_an_index_is_the_current_one(kernel_backend, python):
    printed = python(f"""
        import torch
        from fused_act.backends.select import why_unavailable
        print(why_unavailable("{kernel_backend}", torch.device("cuda")))
    """)
    assert printed == "None"


@pytest.mark.parametrize("lost", ["cutlass", "tvm_ffi"])
def test_a_missing_dsl_is_silent_and_a_broken_one_is_warned_of_once(
    lost, cute_runs, python, device
):
    printed = python(f"""
        import sys, warnings, torch
        sys.modules["{lost}"] = None
        import fused_act as fa
        from fused_act.backends import devices
        devices.capability_of, devices.processors_of = lambda _: 90, lambda _: 132
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for rows in (4096, 4097):
                x = torch.full((rows, 64), 0.25, device="{device}", dtype=torch.bfloat16)
                value = fa.linear_act(x, x[:1024], activation="reglu")
        print(value.unique().item(), sum("use the CuTe DSL" in str(w.message) for w in caught))
    """)
    assert printed == f"16.0 {int(lost == 'tvm_ffi')}"


def test_a_warm_cache_spares_the_tracing(python, tmp_path, device):
    program = f"""
        import sys, torch, fused_act as fa
        x = torch.tensor([1.0, 2.0], device="{device}", requires_grad=True)
        fa.reglu(x).sum().backward()
        print(x.grad.tolist(), "torch._dynamo" in sys.modules)
    """
    outputs = [python(program, FUSED_ACT_CACHE_DIR=tmp_path) for _ in range(2)]
    assert outputs == ["[2.0, 1.0] True", "[2.0, 1.0] False"]


def test_a_stale_damaged_or_unwritable_cache_is_traced_again(tmp_path, monkeypatch):
    def load(result):
        return cache.load_or_trace("key", lambda: Listing(1, [], [result])).results[0]

    monkeypatch.setenv("FUSED_ACT_CACHE_DIR", str(tmp_path))
    assert [load(1), load(2)] == [1, 1]
    (path,) = tmp_path.iterdir()
    stored = path.read_bytes()
    for damaged in (b"", stored[:-3], stored[:14] + bytes([stored[14] ^ 1]) + stored[15:]):
        path.write_bytes(damaged)
        assert load(3) == 3
    monkeypatch.setattr(cache, "source_digest", lambda: "after an upgrade")
    assert load(4) == 4
    monkeypatch.setenv("FUSED_ACT_CACHE_DIR", str(path / "not a directory"))
    assert [load(5), load(6)] == [5, 6]


@pytest.mark.parametrize("error", [OSError("No space left on device"), KeyboardInterrupt()])
def test_a_failed_or_interrupted_write_leaves_nothing(error, tmp_path, monkeypatch):
    def write_half(path, content):
        with path.open("wb") as file:
            file.write(content[:5])
        raise error

    monkeypatch.setenv("FUSED_ACT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(Path, "write_bytes", write_half)
    if isinstance(error, OSError):
        assert cache.load_or_make("key", lambda: b"content") == b"content"
    else:
        with pytest.raises(KeyboardInterrupt):
            cache.load_or_make("key", lambda: b"content")
    assert not list(tmp_path.iterdir())


def test_a_later_write_removes_what_a_killed_process_left(python, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSED_ACT_CACHE_DIR", str(tmp_path))
    python("""
        import os, pathlib
        from fused_act.formula import cache
        pathlib.Path.replace = lambda *_: os._exit(0)
        cache.load_or_make("key", lambda: b"content")
    """)
    (leftover,), foreign = tmp_path.iterdir(), tmp_path / "download.partial"
    foreign.mkdir()
    cache.load_or_make(1, lambda: b"content")
    assert leftover.exists()  # its process might still be at work
    for path in (leftover, foreign):
        os.utime(path, (0, 0))
    cache.load_or_make(2, lambda: b"content")
    assert (leftover.exists(), foreign.exists()) == (False, True)


@pytest.mark.parametrize(
    ("ending", "status"),
    [("raise RuntimeError('no compiler')", 1), ("signal.raise_signal(signal.SIGTERM)", 143)],
)
def test_a_failed_or_terminated_build_leaves_nothing(ending, status, tmp_path):
    program = f"""
        import pathlib, runpy, signal
        from torch.utils import cpp_extension
        def load(*_, build_directory):
            pathlib.Path(build_directory, "registry.o").write_text("half")
            {ending}
        cpp_extension.load = load
        runpy.run_module("fused_act", run_name="__main__")
    """
    command = [sys.executable, "-c", textwrap.dedent(program), "build"]
    variables = os.environ | {"FUSED_ACT_CACHE_DIR": str(tmp_path / "cache")}
    result = subprocess.run(command, env=variables, cwd=ROOT, capture_output=True)
    assert (result.returncode, os.listdir(tmp_path / "cache")) == (status, [])


def test_a_build_deletes_no_library_that_is_in_use(python, tmp_path):
    """NFS would keep torch's under another name, and another machine's process would crash."""
    program = """
        import os, pathlib
        from torch.utils import cpp_extension
        from fused_act.backends import registry
        from fused_act.formula import cache

        def load(*_, build_directory):
            library = pathlib.Path(build_directory, "registry.so")
            library.write_bytes(b"ours")
            cpp_extension.__file__, load.opened = str(library), library.open("rb")
            if {raced}:
                (theirs := pathlib.Path(build_directory, "theirs")).write_bytes(b"theirs")
                cache.publish(theirs, registry._path())
            return cpp_extension

        cpp_extension.load = load
        print(cache.read(registry.build()), os.fstat(load.opened.fileno()).st_nlink)
    """
    # The second finds a whole file that cannot be loaded.
    for _ in range(2):
        assert python(program.format(raced=False), FUSED_ACT_CACHE_DIR=tmp_path) == "b'ours' 1"
    raced = python(program.format(raced=True), FUSED_ACT_CACHE_DIR=tmp_path / "raced")
    assert raced.startswith("b'theirs'")


def test_plans_are_bounded(monkeypatch):
    monkeypatch.setattr("fused_act.ops.plans.MAX_PLANS", 4)
    for size in range(1, 10):
        x = random(size, "cpu")
        with fa.backend("torch"):  # which the registry leaves to Python's plans
            Case("quick_gelu").check([x], x)
    assert len(fa.quick_gelu._registration._plans) <= 4


FIRST_CALL = """
    import warnings, torch, fused_act as fa
    warnings.filterwarnings("error", "fused_act")
    x = torch.tensor([1.0, 2.0], device="{device}", requires_grad=True)
    fa.reglu(x).sum().backward()
    print(x.grad.tolist())
"""


def test_processes_share_a_cache_and_survive_its_damage(python, tmp_path, device):
    def run(directory):
        variables = {"FUSED_ACT_CACHE_DIR": directory, "TRITON_CACHE_DIR": directory / "triton"}
        return python(FIRST_CALL.format(device=device), **variables)

    count = min(8, os.cpu_count())
    with concurrent.futures.ThreadPoolExecutor(count) as pool:
        assert list(pool.map(run, [tmp_path] * count)) == ["[2.0, 1.0]"] * count
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    # Each direction's trace. The CPU adds their kernels and the traversal, and a GPU Triton's key.
    assert len(list(tmp_path.glob("*.*"))) == (5 if device.type == "cpu" else 3)
    for path in files:
        path.write_bytes(b"damaged")
    # Permissions do not stop root, but nobody can write below a file.
    assert [run(tmp_path), run(files[0] / "unwritable")] == ["[2.0, 1.0]"] * 2


def test_eight_writers_at_once(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSED_ACT_CACHE_DIR", str(tmp_path))
    content = os.urandom(2**18)

    def fill(_):
        return all(cache.load_or_make(key, lambda: content) == content for key in range(10))

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert all(pool.map(fill, range(8)))
    assert [path.suffix for path in tmp_path.iterdir()] == [".bin"] * 10


def test_a_registry_that_is_built_is_active():
    """Or every test of it would be skipped."""
    if os.environ.get("FUSED_ACT_NATIVE") == "0" or not registry._path().exists():
        pytest.skip("needs a build of the registry")
    assert registry.load().why_inactive is None
