"""What is particular to the CPU's kernel. The fixture ``backend`` gives it the general tests."""

import itertools
import math
import platform
import shlex
import shutil
import subprocess
import sys

import pytest
import torch

import fused_act as fa
from fused_act.backends import aten
from fused_act.backends.cpp import cpp_source, cpu_launch, toolchain
from fused_act.formula.variants import Math
from tests.formula import vocabulary
from tests.support.calls import Calls
from tests.support.oracle import (
    Case,
    assert_accurate,
    every_bit_pattern,
    every_finite_value,
    packed,
    random,
)
from tests.support.plans import own_plans

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
identity = fa.define(lambda x: x, name="unchanged")


@fa.define
def scaled_snake(x, *, alpha: torch.Tensor):
    return x + torch.sin(alpha * x) ** 2


def step(op, tensors, grad, **options):
    leaves = {name: t.detach().requires_grad_() for name, t in tensors.items()}
    value = op(**leaves, **options)
    return [value.detach(), *torch.autograd.grad(value, list(leaves.values()), grad)]


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_auto_takes_it_for_every_kind_of_op(monkeypatch):
    monkeypatch.setattr(aten, "evaluate", lambda *_: pytest.fail("ATen ran a formula"))
    shapes = (7, 24), (80, 24), (24, 40), (3, 24), (80, 3), (80,)
    x, w_in, w_out, a, b, bias = (torch.randn(shape, requires_grad=True) for shape in shapes)
    ids, stacks = torch.tensor([[0, 1]] * 7), [torch.stack([w, -w]) for w in (w_in, w_out)]
    with own_plans():
        results = [
            fa.mlp(x, w_in, w_out, bias, activation="geglu"),
            fa.mlp(x, w_in, w_out, activation="reglu", lora_in=fa.LoRA(a, b)),
            fa.moe(x, ids, x[:, :2], *stacks, activation="swiglu_oai"),
            scaled_snake(x, alpha=w_in[0], bias=w_in[1], row_scale=x[:, 0]),
        ]
        sum(result.sum() for result in results).backward()
    assert all(t.grad.isfinite().all() and t.grad.any() for t in (x, w_in, w_out, a, b, bias))


def strided_like(t):
    """The same numbers with gaps, at an odd address, and in each order of the dimensions."""
    yield t.repeat_interleave(3, -1)[..., ::3]
    yield torch.cat([t, t], -1)[..., t.shape[-1] :]
    yield torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape)
    for order in list(itertools.permutations(range(t.ndim)))[1:]:
        yield t.permute(order).contiguous().permute([order.index(d) for d in range(t.ndim)])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(3, 67, 1100), (2, 1500, 5), (1, 1, 40_001)], ids=str)
def test_the_bits_depend_on_neither_strides_nor_threads(shape, dtype):
    gate, up, grad = random((3, *shape), "cpu", dtype, scale=30.0)
    bias, scales = random(2 * shape[-1], "cpu", torch.float32), torch.rand(shape[:-1])
    both = packed(gate, up, "interleaved")

    def results(gate, both, grad):
        shared = {"x": both, "bias": bias, "row_scale": scales}
        return [
            *step(fa.geglu, {"x": gate, "up": up}, grad),
            *step(fa.geglu, shared, grad, layout="interleaved"),
            *step(scaled_snake, {"x": gate, "alpha": torch.tensor(0.7)}, grad),
            *step(scaled_snake, {"x": gate, "alpha": scales[0, :, None]}, grad),
        ]

    expected = results(gate, both, grad)
    for threads, tensors in zip(
        itertools.cycle([2, 3, 1]), zip(*map(strided_like, (gate, both, grad)))
    ):
        torch.set_num_threads(threads)
        assert_same_bits(results(*tensors), expected)


@pytest.mark.parametrize("alpha", [(), (1, 1, 1), (5, 1, 1, 1), (6, 1, 1), (70, 1), (1030,)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_sums_of_every_kind_across_tiles(alpha, dtype):
    x, grad = torch.randn(2, 5, 6, 70, 1030)
    tensors = {"x": x, "alpha": torch.rand(alpha), "bias": torch.randn(1030)}
    tensors |= {"row_scale": torch.rand(5, 6, 70)}
    tensors = {name: t if name == "x" else t.to(dtype) for name, t in tensors.items()}
    torch.set_num_threads(2)
    actual = step(scaled_snake, tensors, grad)
    exact = step(scaled_snake, {name: t.double() for name, t in tensors.items()}, grad.double())
    for result, expected in zip(actual, exact):
        rtol = 2**-8 if result.dtype == torch.bfloat16 else 1e-5
        atol = 1e-5 * math.sqrt(x.numel() / result.numel())
        torch.testing.assert_close(result.double(), expected, rtol=rtol, atol=atol)


def rounding_probes(dtype):
    """Each value, each tie between two, and their neighbours in float32."""
    values = every_finite_value(dtype, "cpu").float().sort().values
    last = values[-1] + (values[-1] - values[-2]) / 2
    ties = torch.cat([values[:-1] / 2 + values[1:] / 2, torch.stack([last, -last])])
    beside = [ties.nextafter(torch.tensor(end)) for end in (-math.inf, math.inf)]
    nans = torch.tensor([0x7F800001, 0x7FFFFFFF, -1], dtype=torch.int32).view(torch.float32)
    return torch.cat([values, ties, *beside, nans, torch.tensor([math.inf, -math.inf, 3e38])])


def check_rounding_of_products(dtype):
    """With one dtype throughout, AVX2 rounds two vectors at once. The factors make ties too."""
    values = every_bit_pattern(dtype, "cpu")
    factors = torch.tensor([1.5, -1.25, 1 + 2**-7, 2 - 2**-7, 2**-5, 0, math.nan], dtype=dtype)
    # A shift moves each value to the other vector, and a narrower row ends in a partial pair.
    for row in (values, values.roll(1), values[8:], values[23:]):
        rows = row.expand(len(factors), -1)
        exact = rows.float() * factors.float()[:, None]
        assert_same_bits(identity(rows, row_scale=factors), exact.to(dtype))


def check_this_build():
    """The math, the conversions and the traversal, for whichever vectors and compiler are set."""
    with fa.backend("cpp"):
        for dtype in DTYPES[1:]:
            values, wide = every_finite_value(dtype, "cpu"), rounding_probes(dtype)
            assert torch.equal(identity(values).view(torch.int16), values.view(torch.int16))
            zeros = torch.zeros_like(wide, dtype=dtype)
            assert_same_bits(identity(zeros, bias=wide), wide.to(dtype))
            check_rounding_of_products(dtype)
            ordinary = random((2, *values.shape), "cpu", dtype)
            for case in (Case("geglu", approximate="none"), Case("mish"), Case("softplus")):
                case.check([values, ordinary[0]][: case.arity], ordinary[1])
        x = torch.tensor([-math.inf, -200, -125, -3, 0, 1, 127, 127.9, 128, math.inf, math.nan])
        torch.testing.assert_close(
            vocabulary.op_of("exp2")(x, x), x.exp2(), rtol=2e-7, atol=0, equal_nan=True
        )
        test_the_bits_depend_on_neither_strides_nor_threads((2, 20, 1100), torch.bfloat16)


def test_this_machines_vectors():
    check_this_build()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86")
@pytest.mark.parametrize(
    ("vectors", "compiler"), [("avx2", "c++"), ("default", "c++"), ("", "clang++"), ("", "g++-8")]
)
def test_other_vectors_and_compilers(vectors, compiler, python):
    if not shutil.which(compiler) or torch.backends.cpu.get_cpu_capability() == "DEFAULT":
        pytest.skip(f"needs {compiler} and AVX2")
    program = "from tests.kernels import test_cpp; test_cpp.check_this_build(); print('right')"
    variables = {"ATEN_CPU_CAPABILITY": vectors} if vectors else {}
    assert python(program, fresh=True, CXX=compiler, **variables) == "right"


FILTER = """
#include <cstdio>
int main() {{
  static short data[3][1 << 16];
  const long bytes = 2 * fused_act::kLanes;
  fused_act::Stream streams[] = {{
      {{(char*)data[0], bytes}}, {{(char*)data[1], bytes}}, {{(char*)data[2], bytes}}}};
  if (!fread(data, 2, 2 << 16, stdin)) return 1;
  fused_act::{name}(streams, nullptr, (1 << 16) / fused_act::kLanes);
  fwrite(data[2], 2, 1 << 16, stdout);
}}
"""


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_neon(dtype, tmp_path):
    compiler = "aarch64-linux-gnu-g++"
    if not shutil.which(compiler) or not shutil.which("qemu-aarch64"):
        pytest.skip("needs g++-aarch64-linux-gnu and qemu-user")
    toolchain.compile_source('#include "traversal.cpp"', [compiler], tmp_path / "traversal.so")
    math = Math(fa.swiglu._signature.formula.select({})[0])
    source = cpp_source.kernel_source(math, [dtype] * 2, [dtype]) + FILTER.format(name=math.name)
    toolchain.compile_source(source, [compiler], library := tmp_path / "filter.so")
    subprocess.run([compiler, library, "-o", tmp_path / "filter"], check=True)

    gate = every_bit_pattern(dtype, "cpu")
    up = random(gate.shape, "cpu", dtype)
    emulated = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", tmp_path / "filter"]
    data = torch.cat([gate, up]).view(torch.uint8).numpy().tobytes()
    printed = subprocess.run(emulated, input=data, capture_output=True, check=True).stdout
    value, finite = torch.frombuffer(bytearray(printed), dtype=dtype), gate.isfinite()
    assert value[gate.isnan()].isnan().all()
    assert_accurate(
        value[finite], Case("swiglu").exact([gate[finite], up[finite]], up[finite], None)[0]
    )


def test_a_cache_keeps_each_cpus_code_apart(python, tmp_path):
    program = """
        import torch, fused_act as fa
        from fused_act.backends.cpp import toolchain

        built, compile_source = [], toolchain.compile_source
        toolchain.compile_source = lambda *given: built.append(compile_source(*given))
        torch.backends.cpu.get_cpu_capability = lambda: "{}"
        print(fa.relu(torch.tensor([-1.0, 2.0])).tolist(), len(built))
    """
    names = ["DEFAULT", torch.backends.cpu.get_cpu_capability()]
    if names[1] not in toolchain.VECTOR_FLAGS:
        pytest.skip("needs AVX2")
    printed = [python(program.format(name), FUSED_ACT_CACHE_DIR=tmp_path) for name in names * 2]
    assert printed == ["[0.0, 2.0] 2"] * 2 + ["[0.0, 2.0] 0"] * 2


@pytest.mark.parametrize("compiler", ["/no/such/compiler", "false"])
def test_without_a_compiler_it_warns_once_and_uses_aten(compiler, python):
    program = """
        import warnings, torch, fused_act as fa
        x = torch.tensor([-1.0, 2.0], requires_grad=True)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            fa.reglu(x, fa.relu_sq(x)).sum().backward()
        print(x.grad.tolist(), [str(each.message)[:36] for each in caught])
        try:
            fa.relu(x, backend="cpp")
        except RuntimeError as error:
            print(str(error)[:42])
    """
    assert python(program, CXX=compiler).splitlines() == [
        "[0.0, 12.0] ['fused_act cannot use its C++ kernels']",
        "relu: backend 'cpp' cannot serve this call",
    ]


@pytest.mark.parametrize("state", ["broken", "missing"])
def test_cached_kernels_need_no_compiler_and_the_others_use_aten(state, python, tmp_path):
    compiler = tmp_path / "c++"
    compiler.write_text(f'#!/bin/sh\nexec {shlex.join(toolchain.compiler())} "$@"')
    compiler.chmod(0o755)
    variables = {"CXX": compiler, "FUSED_ACT_CACHE_DIR": tmp_path / "cache"}
    python("import torch, fused_act as fa; fa.reglu(torch.ones(4))", **variables)
    compiler.write_text("#!/bin/sh\nexit 1") if state == "broken" else compiler.unlink()
    program = """
        import warnings, torch, fused_act as fa
        x, bias = torch.tensor([[1.0, 2.0], [3.0, 4.0]]), torch.ones(2, requires_grad=True)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            print(fa.reglu(x, backend="cpp").tolist(), len(caught))
            fa.reglu(x, bias=bias).sum().backward()
            print(bias.grad.tolist(), fa.reglu(x.half()).tolist())
        print([str(each.message)[:36] for each in caught])
        try:
            fa.reglu(x.half(), backend="cpp")
        except RuntimeError as error:
            print(str(error)[:43])
    """
    assert python(program, **variables).splitlines() == [
        "[[2.0], [12.0]] 0",
        "[8.0, 6.0] [[2.0], [12.0]]",
        "['fused_act cannot use its C++ kernels']",
        "reglu: backend 'cpp' cannot serve this call",
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_it_needs_no_temporary_directory_and_deletes_no_loaded_library(python, tmp_path):
    """NFS keeps a deleted file that is in use, and then refuses to remove its directory."""
    program = """
        import os, tempfile, torch, fused_act as fa
        x = torch.tensor([-1.0, 2.0])
        fa.relu(x, backend="torch")  # torch's own imports need one
        tempfile.tempdir = os.environ["TMPDIR"] = "/no/such/directory"
        print(fa.relu(x, backend="cpp").tolist())
        mapped = {line.split(None, 5)[-1].strip() for line in open("/proc/self/maps")}
        print([os.path.exists(name) for name in mapped if "_traverse" in name or "_relu_" in name])
    """
    assert python(program, FUSED_ACT_CACHE_DIR=tmp_path) == "[0.0, 2.0]\n[True, True]"


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")
def test_it_uses_torchs_threads_and_no_others(python):
    program = """
        import os, torch, fused_act as fa
        threads = lambda: set(os.listdir("/proc/self/task"))
        torch.set_num_threads(1)
        x = torch.ones(512, 1024)
        fa.silu(x)
        counts = [threads()]
        torch.set_num_threads(3)
        for run in (int, lambda: fa.silu(x), x.exp):
            run()
            counts.append(threads())
        print(len(counts[2] - counts[1]), len(counts[3] - counts[2]))
    """
    assert python(program, fresh=True) == "2 0"


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_forked_workers_run_old_kernels_and_compile_new_ones(python):
    program = """
        import torch, fused_act as fa
        torch.set_num_threads(2)
        x = torch.randn(4, 256, 512)
        expected = fa.silu(x) + torch.nn.functional.mish(x)
        collate = lambda batch: fa.silu(batch[0]) + fa.mish(batch[0])
        options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 100}
        batches = list(torch.utils.data.DataLoader(x, collate_fn=collate, **options))
        torch.testing.assert_close(torch.stack(batches), expected)
        print(len(batches))
    """
    assert python(program, fresh=True) == "4"


def test_subnormal_numbers_do_not_depend_on_the_callers_mode_which_stays():
    x, tiny = torch.full((64, 1024), 1e-39), torch.tensor(1e-30)
    halved = fa.define(lambda x: x * torch.sigmoid(x), name="own_silu")
    torch.set_num_threads(2)
    fa.silu(x)
    assert tiny * 1e-10 > 0
    expected = [x / 2, x]
    torch.set_flush_denormal(True)
    try:
        actual = [halved(x), fa.relu(x)]
        assert tiny * 1e-10 == 0
    finally:
        torch.set_flush_denormal(False)
    assert_same_bits(actual, expected)


@pytest.mark.native
def test_the_registry_launches_it_without_python(monkeypatch):
    def results(rows, backend):
        torch.manual_seed(rows)
        tensors = {
            "x": torch.randn(rows, 76),
            "bias": torch.randn(76),
            "row_scale": torch.rand(rows),
        }
        return step(fa.swiglu, tensors, torch.randn(rows, 38), backend=backend, limit=1.25)

    results(40, "cpp")
    expected = results(48, "torch")
    monkeypatch.setattr(cpu_launch, "recipe", lambda *_: pytest.fail("Python made a recipe"))
    torch.testing.assert_close(results(48, "cpp"), expected)


@pytest.mark.native
def test_a_call_without_options_is_seen_as_torch_ops_is():
    class Names(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return function(*args, **(kwargs or {}))

    class Marked(torch.Tensor):
        pass

    x, seen = torch.tensor([-1.0, 2.0]), []
    with Names():
        fa.reglu(x, x)
    with Calls() as calls:
        assert fa.reglu(x, x).tolist() == [0, 4]
    assert (seen, calls.ours) == (["fused_act.reglu.default"], ["reglu"])
    assert type(fa.reglu(x, x.as_subclass(Marked))) is Marked


@pytest.mark.gpu
def test_it_refuses_a_gpus_tensor(device):
    with pytest.raises(RuntimeError, match="it needs the CPU"):
        fa.silu(torch.ones(1, device=device), backend="cpp")
