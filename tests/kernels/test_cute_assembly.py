"""Compiles the CuTe kernels for each architecture, which needs no GPU, and reads the assembly."""

import concurrent.futures
import re

import pytest
import torch

import fused_act as fa
from fused_act.backends import devices, select
from fused_act.backends.cute import dsl, ffi
from fused_act.backends.cute.gemm import tiles
from fused_act.backends.launches import Step
from fused_act.ops.mlp.passes import BACKWARD
from fused_act.ops.mlp.whole import LINEAR_ACT
from tests.formula import vocabulary
from tests.kernels.assembly import LOAD, STORE, VECTORS_ONLY, accesses, by_operand
from tests.mlp.dense import mlps
from tests.mlp.dense.mlps import GELU, SWIGLU, Network
from tests.support import learnable
from tests.support.environment import spread
from tests.support.oracle import OPS, Case
from tests.support.plans import own_plans

compilation = pytest.importorskip("fused_act.backends.cute.compilation", reason="needs the DSL")
interpreter = pytest.importorskip("tests.kernels.interpreter", reason="needs Triton")

each_capability = pytest.mark.parametrize("capability", [80, 90, 100])


@pytest.fixture
def assemble(monkeypatch, tmp_path):
    """The PTX of each kernel that a function would launch on such a GPU."""

    def run(function, op, capability=90):
        found, seen = [], set()

        def launcher(kernel, addresses, integers, scalars, device):
            # The registry asks first, and then Python. test_gemm_segments.py has x's gradient.
            if repr(kernel) in seen or len(seen) == 2:
                return lambda *addresses: None
            seen.add(repr(kernel))
            directory = tmp_path / f"{capability}-{len(found)}"
            directory.mkdir(exist_ok=True)
            counts = dsl.Counts(addresses, len(integers), len(scalars) + 1)
            compilation.compile_kernel(
                kernel, counts, capability, f"--keep-ptx --dump-dir {directory}"
            )
            found.extend(path.read_text() for path in directory.glob("*.ptx"))
            return lambda *addresses: None

        target = interpreter.GPUTarget("cuda", capability, 32)
        interpreter.pretend_gpu(monkeypatch, target, lambda *_: lambda *pointers: None)
        monkeypatch.setattr(interpreter.driver, "raw_kernel", lambda *_: None)
        monkeypatch.setattr(select, "why_unavailable", lambda name, device: None)
        monkeypatch.setattr(devices, "capability_of", lambda device: capability)
        monkeypatch.setattr(dsl, "launcher", launcher)
        # Without a native launch, or the registry would run it.
        monkeypatch.setattr(dsl, "Step", lambda *step: Step(*step[:3], resized=step[4]))
        with own_plans(op), fa.backend("cute"):
            function()
        for assembly in found:
            assert f".target sm_{capability}{'a' * (capability >= 90)}" in assembly
            assert f".entry fused_act_{op.__name__}_" in assembly
        assert len(found) == 2
        return found

    return run


def both_directions(op, *shapes, dtype=torch.bfloat16, **options):
    def run():
        inputs = [torch.empty(shape, dtype=dtype, requires_grad=True) for shape in shapes]
        value = op(*inputs, **options)
        torch.autograd.grad(value, inputs, torch.empty_like(value))

    return run, op


# Only sm_100 has arithmetic of its own.
@pytest.mark.parametrize(
    ("case", "capability"), [*spread(OPS, [80, 90]), *((case, 100) for case in OPS)], ids=repr
)
def test_every_op_moves_16_bytes_at_a_time(case, capability, assemble):
    call = both_directions(getattr(fa, case.name), *[(512, 1024)] * case.arity, **case.parameters)
    forward, backward = assemble(*call, capability)
    assert accesses(forward) == accesses(backward) == VECTORS_ONLY
    n = case.arity
    assert by_operand(forward, n + 1) == [LOAD] * n + [STORE]
    assert by_operand(backward, 2 * n + 1) == [LOAD] * (n + 1) + [STORE] * n


@each_capability
@pytest.mark.parametrize(
    "options",
    [
        {"layout": "gate_up", "dtype": torch.float32},
        {"layout": "up_gate", "dtype": torch.float16},
        {"layout": "interleaved", "limit": 7.0, "precision": "fast"},
    ],
    ids=str,
)
def test_every_layout_and_packed_arithmetic_on_sm_100(options, capability, assemble):
    forward, backward = assemble(*both_directions(fa.swiglu, (512, 2000), **options), capability)
    # Four interleaved columns fill a vector, and their incoming gradient half of one.
    grad = {("load", 8)} if options["layout"] == "interleaved" else LOAD
    assert by_operand(forward, 2) == [LOAD, STORE]
    assert by_operand(backward, 3) == [LOAD, grad, STORE]
    for assembly in (forward, backward):
        assert ("f32x2" in assembly) == (capability == 100)
        assert ("tanh.approx" in assembly) == ("precision" in options)


@pytest.mark.parametrize(("capability", "precision"), [(90, "accurate"), (100, "fast")])
def test_every_primitive_compiles(capability, precision, assemble):
    names = [name for name in vocabulary.ROWS if not vocabulary.lacking(name, "cute")]
    op = fa.define(vocabulary.sum_of(names), name="everything")
    forward, backward = assemble(*both_directions(op, 333, 333, precision=precision), capability)
    load, store = {("load", 2)}, {("store", 2)}
    assert by_operand(forward, 3) == [load, load, store]
    assert by_operand(backward, 5) == [load, load, load, store, store]


def test_the_gemm_takes_tensor_parameters(assemble):
    tensors = Network().tensors("cpu", bias=False)
    activation = learnable.mixed.bind(alpha=torch.ones(72), beta=torch.ones((), dtype=torch.half))

    def mlp(t):
        return fa.mlp(t["x"], (t["w"], t["w_up"]), t["w_out"], activation=activation)

    for assembly in assemble(lambda: mlps.step(mlp, tensors, torch.ones(37, 48)), learnable.mixed):
        assert "wgmma" in assembly
        assert accesses(assembly) == {("load", 2), ("load", 4)}


def first_gemm(monkeypatch, op, tensors, options):
    """The first problem for which a call would ask for a kernel."""

    def stop(backend, problem):
        raise LookupError(problem)

    with monkeypatch.context() as patch:
        patch.setattr(select, "choose", stop)
        with pytest.raises(LookupError) as stopped:
            op.make_plan([*map(tensors.get, op.fields)], {"backend": "auto", **options})
    return stopped.value.args[0]


@pytest.mark.parametrize("backend", ["auto", "cute"])
def test_a_function_that_cute_lacks_keeps_out_of_the_gemm(backend, monkeypatch):
    monkeypatch.setattr(select, "why_unavailable", lambda name, device: None)
    monkeypatch.setattr(devices, "capability_of", lambda device: 90)
    monkeypatch.setattr(devices, "processors_of", lambda device: 132)
    monkeypatch.setattr(tiles, "microseconds", lambda problem: 0)
    x, weight = torch.empty(2, 512, 128, dtype=torch.bfloat16)
    options = {"activation": f"fused_act_user.{vocabulary.op_of('hypot').__name__}"}
    problem = first_gemm(monkeypatch, LINEAR_ACT, {"x": x, "w_in": weight, "w_up": weight}, options)
    if backend == "cute":
        with pytest.raises(RuntimeError, match="the CuTe DSL has no hypot"):
            select.choose(backend, problem)
    else:
        assert select.choose(backend, problem) is None
        kernel = select.kernel_for(backend, problem.pointwise)
        assert kernel.prepare.func.__module__ == "fused_act.backends.triton.pointwise"


GEMMS = [(tile, Network(), torch.bfloat16) for tile in tiles.TILES] + [
    (tiles.TILES[0], Network(SWIGLU, "interleaved"), torch.float16),
    (tiles.TILES[0], Network(GELU), torch.bfloat16),
    (tiles.THREE_CONSUMERS, Network(GELU), torch.bfloat16),
    (tiles.TILES[-1], Network(Case("relu")), torch.bfloat16),
]


@pytest.mark.parametrize(("tile", "network", "dtype"), GEMMS, ids=range(len(GEMMS)))
def test_the_gemm_uses_hoppers_own_instructions(tile, network, dtype, assemble, monkeypatch):
    monkeypatch.setattr(tiles, "choose", lambda problem: tile)
    tensors = network.tensors("cpu", dtype, bias=network.case is GELU)

    def run():
        mlps.step(network.ours, tensors, torch.ones(37, 48))

    forward, backward = assemble(run, getattr(fa, network.case.name))
    # But for the bias and its gradient's sums, all goes through TMA.
    assert accesses(forward) == ({("load", 2)} if "b" in tensors else set())
    assert accesses(backward) == ({("store", 4)} if "b" in tensors else set())
    for assembly in (forward, backward):
        assert set(re.findall(r"wgmma\.mma_async\S*?m64n(\d+)k16", assembly)) == {str(tile.n)}
        assert "setmaxnreg" in assembly
        # The DSL must elect one thread for each load, or it would be counted 32 times.
        before_loads = re.split(r"cp\.async\.bulk\.tensor\.2d\.shared", assembly)[:-1]
        assert before_loads
        assert all("elect.sync" in code for code in before_loads)
        assert ("multicast::cluster" in assembly) == (tile.cluster > 1)


# It launches into nothing, since only the loading is tested.
PREPARES_KERNELS = """
    import sys, torch, fused_act as fa
    from fused_act.backends import devices, select
    from fused_act.backends.cute import dsl, ffi

    devices.capability_of, devices.processors_of = lambda _: 90, lambda _: 132
    devices.launch_queries = lambda: (lambda: None, lambda _: 0)
    select.why_unavailable = lambda name, device: None
    dsl.Step = lambda *step, make=dsl.Step: make(*step[:3], resized=step[4])
    ffi.caller = lambda *_: lambda *_: None
    x = torch.empty(128, 64, dtype=torch.bfloat16)
    dsl.check(x.device)
    with fa.backend("cute"):
        fa.relu_sq(x), fa.linear_act(x, x, activation="relu")
    print(len(dsl._kernels), "cutlass" in sys.modules, "tvm_ffi" in sys.modules)
"""


def test_a_warm_cache_spares_importing_the_dsl(python, tmp_path):
    def run(_=None, **variables):
        return python(PREPARES_KERNELS, FUSED_ACT_CACHE_DIR=tmp_path, **variables)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:  # which fill the cache together
        assert "3 True True" in list(pool.map(run, range(2)))
    assert run() == "3 False False"
    for path in tmp_path.glob("__tvm_ffi_*"):
        path.write_bytes(path.read_bytes()[:-2000])
    assert [run(), run()] == ["3 True True", "3 False False"]


@pytest.mark.parametrize("compiler", ["c++", "missing"])
def test_a_kernel_runs_with_and_without_a_linker(compiler, python, tmp_path):
    """Its host code checks its arguments before it needs a GPU. No caller's tensor stays alive."""
    program = """
        import gc, weakref, torch
        from fused_act.backends.cute import dsl, ffi

        def first_call():
            x = torch.ones(1)
            return weakref.ref(x), dsl._loaded_kernel(dsl._Probe(), dsl.Counts(1, 2, 1), 90)

        gc.disable()
        x, function = first_call()
        try:
            ffi.caller(function, [1, 2, 3], [0.0])([0], 0)
        except RuntimeError as error:
            print(x(), error)
    """
    printed = python(program, FUSED_ACT_CACHE_DIR=tmp_path, CXX=compiler)
    assert re.match("None .*integers", printed)


def test_a_launch_passes_every_argument_and_raises_any_error():
    tvm_ffi, seen = pytest.importorskip("tvm_ffi"), []

    def host_code(addresses, integers, scalars, stream):
        seen.append((list(addresses), list(integers), list(scalars), stream.value or 0))
        if not stream.value:
            raise ValueError("no such stream")

    function = tvm_ffi.convert(host_code)
    run = ffi.caller(function.__chandle__(), [-3, 2**40], [0.1, 2])
    run((2**47, 16), 2**46)
    with pytest.raises(RuntimeError, match="no such stream"):
        run((32,), 0)
    fixed = [-3, 2**40], [0.1, 2.0]
    assert seen == [([2**47, 16], *fixed, 2**46), ([32], *fixed, 0)]


def test_a_kernels_key_holds_a_users_formula():
    from fused_act.formula.lowering import Target
    from fused_act.formula.variants import Math

    def key(function):
        variant, _ = fa.define(function, name="rewritten")._signature.formula.select({})
        return repr(dsl.Arithmetic(Math(variant), Target(90)))

    assert key(lambda x: 2 * x) == key(lambda x: 2 * x) != key(lambda x: 3 * x)


@pytest.mark.parametrize(
    ("sizes", "capability", "kernels"),
    [
        ((16, 4096, 14336), 90, ["decode", None]),
        ((64, 7168, 256), 90, [None, None]),
        ((128, 1024, 512), 90, ["decode", "gemm"]),  # which saves the host a launch
        ((200, 4096, 14336), 90, [None, None]),
        ((8192, 4096, 14336), 90, ["gemm", "gemm"]),
        ((32768, 1024, 3072), 90, ["gemm", "gemm"]),
        ((32768, 1024, 3071), 90, [None, None]),
        ((16, 4096, 14336), 80, [None, None]),
        ((8192, 4096, 14336), 100, [None, None]),
    ],
    ids=str,
)
def test_what_auto_chooses(sizes, capability, kernels, monkeypatch):
    monkeypatch.setattr(select, "why_unavailable", lambda name, device: None)
    monkeypatch.setattr(devices, "capability_of", lambda device: capability)
    monkeypatch.setattr(devices, "processors_of", lambda device: 132)
    monkeypatch.setattr("fused_act.backends.triton.decode.prepare", lambda _: "decode")
    monkeypatch.setattr("fused_act.backends.cute.gemm.declaration.prepare", lambda _: "gemm")
    tokens, hidden, width = sizes
    x, weight, w_out, saved = (  # never touched, so they take no memory
        torch.empty(shape, dtype=torch.bfloat16)
        for shape in ((tokens, hidden), (width, hidden), (hidden, width), (tokens, width))
    )
    forward, options = {"x": x, "w_in": weight, "w_up": weight}, {"activation": "swiglu"}
    backward = {"grad_y": x, "w_out": w_out, "pre_in": saved, "pre_up": saved}
    both = (
        first_gemm(monkeypatch, LINEAR_ACT, forward, options),
        first_gemm(monkeypatch, BACKWARD, backward, options | {"wanted": "grad_pre,value"}),
    )
    chosen = [select.choose("auto", problem) for problem in both]
    assert [each and each.prepare() for each in chosen] == kernels
