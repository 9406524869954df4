"""Compiles the kernels for each architecture, which needs no GPU, and reads the assembly."""

import re

import pytest
import torch

import fused_act as fa
from tests.formula import vocabulary
from tests.kernels.assembly import LOAD, STORE, VECTORS_ONLY, accesses, by_operand
from tests.mlp.dense.mlps import GELU, Network
from tests.support import learnable
from tests.support.environment import spread
from tests.support.oracle import OPS, Case
from tests.support.plans import own_plans

interpreter = pytest.importorskip("tests.kernels.interpreter", reason="needs Triton")
driver, GPUTarget = interpreter.driver, interpreter.GPUTarget

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
each_target = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)


def on_both_vendors(name, values, ids=None):
    """Each value for AMD, and for NVIDIA's architectures in turn. With a GPU, for all of them."""
    pairs = spread(range(len(values)), ["sm_80", "sm_90", "sm_100"])
    pairs += [(i, "gfx942") for i in range(len(values))]
    ids = ids or [str(value) for value in values]
    return pytest.mark.parametrize(
        (name, "target"),
        [pytest.param(values[i], TARGETS[t], id=f"{ids[i]}-{t}") for i, t in pairs],
    )


@pytest.fixture
def compiled(monkeypatch):
    """From then on, calls compile their kernels for that target into a list, and launch nothing."""

    def start(target):
        kernels, seen = [], set()

        def launcher(arguments, build, grid, device):
            if (arguments, build) not in seen:  # the registry asks first, and then Python
                seen.add((arguments, build))
                kernels.append(driver.compile_kernel(arguments, build, target))
                kernels[-1].pointers = len(arguments[0]) + len(arguments[1])
                assert kernels[-1].metadata.num_warps * target.warp_size <= 1024
            return lambda *pointers: None

        interpreter.pretend_gpu(monkeypatch, target, launcher)
        monkeypatch.setattr(driver, "raw_kernel", lambda *_: None)  # or the registry would launch
        return kernels

    return start


@pytest.fixture
def assemble(compiled):
    """An op's forward and backward kernels, for tensors of these shapes."""

    def run(op, target, *shapes, dtype=torch.bfloat16, **options):
        kernels = compiled(target)
        inputs = [torch.empty(shape, dtype=dtype, requires_grad=True) for shape in shapes]
        with own_plans(op):
            value = op(*inputs, backend="triton", **options)
            torch.autograd.grad(value, inputs, torch.empty_like(value))
        kernels = [k for k in kernels if not k.name.endswith("_totals")]
        assert [k.name.removesuffix("_sums") for k in kernels] == [
            f"fused_act_{op.__name__}_{direction}" for direction in ("forward", "backward")
        ]
        return kernels

    return run


def text(kernel):
    return kernel.asm.get("ptx") or kernel.asm["amdgcn"]


def operands(kernel):
    """The accesses to each input, and then to each output."""
    code = kernel.asm.get("ptx") or kernel.asm["llir"]
    return by_operand(code, kernel.pointers)


ATOMIC = re.compile(r"\b(atom|red)\.global|_atomic_")


def assert_vectors_only(kernel):
    assert accesses(text(kernel)) == VECTORS_ONLY
    assert all(operand in (LOAD, STORE) for operand in operands(kernel))


def streamed(kernel):
    """As ``operands``, for a loop that may or may not load ahead."""
    return [
        {(kind.replace("copy", "load"), size) for kind, size in each} for each in operands(kernel)
    ]


@on_both_vendors("case", [*OPS, Case("gelu", approximate="tanh")])
def test_every_op_moves_16_bytes_at_a_time(case, target, assemble):
    shapes = [(4096, 1024)] * case.arity
    for kernel in assemble(getattr(fa, case.name), target, *shapes, **case.parameters):
        assert_vectors_only(kernel)


@on_both_vendors(
    "call",
    [
        ((4096, 2 * 768), {"layout": "gate_up"}),
        ((512, 2 * 1000), {"layout": "up_gate", "dtype": torch.float16}),
        ((4096, 2 * 768), {"layout": "interleaved", "limit": 7.0}),
        ((512, 2 * 1004), {"layout": "gate_up", "dtype": torch.float32}),
    ],
)
def test_every_layout_moves_16_bytes_at_a_time(call, target, assemble):
    shape, options = call
    for kernel in assemble(fa.swiglu, target, shape, **options):
        assert_vectors_only(kernel)


@each_target
def test_an_odd_size_is_scalar_only_in_its_last_tile(target, assemble):
    for kernel in assemble(fa.silu, target, (333, 1001)):
        *inputs, output = operands(kernel)
        assert inputs == [LOAD | {("load", 2)}] * len(inputs)
        assert output == STORE | {("store", 2)}


@pytest.mark.parametrize(
    ("target", "has_it"),
    [(GPUTarget("cuda", 75, 32), True), (TARGETS["sm_90"], True), (TARGETS["gfx942"], False)],
    ids=str,
)
def test_only_fast_precision_uses_the_approximate_tanh(target, has_it, assemble):
    accurate, fast = (assemble(fa.silu, target, 2**19, precision=p) for p in ("accurate", "fast"))
    assert ["tanh.approx" in text(kernel) for kernel in accurate + fast] == [0, 0, has_it, has_it]
    for kernel in fast:
        assert_vectors_only(kernel)


@pytest.mark.parametrize("target", [TARGETS["sm_90"], TARGETS["gfx942"]], ids=["sm_90", "gfx942"])
def test_every_primitive_compiles(target, assemble):
    names = [name for name in vocabulary.ROWS if name != "lgamma"]
    op = fa.define(vocabulary.sum_of(names), name="everything")
    forward, backward = map(operands, assemble(op, target, 512, 512, dtype=torch.float32))
    assert (forward, backward) == ([LOAD] * 2 + [STORE], [LOAD] * 3 + [STORE] * 2)


@pytest.mark.parametrize("share", range(4))
def test_the_rows_without_a_fast_form_compile_for_amd(share, compiled):
    """They may expand into rows that have one."""
    names = [name for name, row in vocabulary.ROWS.items() if not row.fast][share::4]
    kernels, x = compiled(TARGETS["gfx942"]), torch.empty(512)
    op = fa.define(vocabulary.sum_of(names), name=f"share_{share}", gated=False)
    with own_plans(op):
        op(x, x, precision="fast", backend="triton")
    assert operands(kernels[0]) == [LOAD, LOAD, STORE]


@pytest.mark.parametrize("name", [name for name, row in vocabulary.ROWS.items() if row.fast])
def test_each_row_with_a_fast_form_compiles_for_amd(name, compiled):
    """With the fast forms asked for: an instruction of NVIDIA's would leave the kernel empty."""
    kernels, op, x = compiled(TARGETS["gfx942"]), vocabulary.op_of(name), torch.empty(512)
    row = vocabulary.ROWS[name]
    with own_plans(op):
        op(x, x, precision="fast", backend="triton")
    a, b, value = operands(kernels[0])
    assert (a, value) == (LOAD, STORE)
    assert b == (LOAD if len(row.takes) > 1 or row.gives == "b" else set())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_fast_forms_go_by_dtype(dtype, assemble):
    op = fa.define(vocabulary.sum_of(["sin", "cos", "tan", "log", "pow", "div"]), name="quick")
    forward = text(assemble(op, TARGETS["sm_90"], 512, 512, dtype=dtype, precision="fast")[0])
    assert all(f"{name}.approx" in forward for name in ("sin", "cos", "lg2", "ex2", "rcp"))
    assert not re.search(r"div\.(full|rn)\.f32|\.local", forward)
    assert ("cvt.rni" in forward) == (dtype == torch.float32)


@on_both_vendors("shape", [(), (256, 1), (1024,)], ids=["scalar", "channel", "column"])
def test_learnable_tensors_keep_the_vectors_and_need_no_atomics(shape, target, assemble):
    alpha = torch.empty(shape, requires_grad=True)
    kernels = assemble(learnable.swish, target, (8, 256, 1024), alpha=alpha)
    size = 16 if shape == (1024,) else 4
    parameter, sums = {("load", size)}, {("store", size)}
    assert streamed(kernels[0]) == [LOAD, parameter, STORE]
    assert streamed(kernels[1]) == [LOAD, parameter, LOAD, STORE, sums]
    assert not any(ATOMIC.search(text(kernel)) for kernel in kernels)


@on_both_vendors("layout", ["gate_up", "interleaved"])
def test_a_bias_and_row_scales_keep_the_vectors_and_need_no_atomics(layout, target, assemble):
    bias = torch.empty(2 * 768, dtype=torch.bfloat16, requires_grad=True)
    options = {"bias": bias, "row_scale": torch.empty(4096, requires_grad=True), "layout": layout}
    kernels = assemble(fa.swiglu, target, (4096, 2 * 768), **options)
    inputs = [LOAD, LOAD, {("load", 4)}]
    assert streamed(kernels[0]) == [*inputs, STORE]
    assert streamed(kernels[1]) == [*inputs, LOAD, STORE, {("store", 4)}, STORE]
    assert not any(ATOMIC.search(text(kernel)) for kernel in kernels)


@each_target
@pytest.mark.parametrize(
    ("width", "options"),
    [
        (768, {"group_size": 32, "power_of_two": True, "column_major_scales": True}),
        (768, {"scale": torch.ones(())}),
        (768, {}),
        (40960, {}),
    ],
    ids=["groups", "static", "rows", "wide_rows"],
)
def test_fp8_is_rounded_by_the_hardware_or_the_reference(width, options, target, compiled):
    kernels, on_amd = compiled(target), target.backend == "hip"
    dtype = torch.float8_e4m3fnuz if on_amd else torch.float8_e4m3fn
    x = torch.empty(1 if target.arch == 80 else 512, width, dtype=torch.bfloat16)
    with own_plans(fa.swiglu), fa.backend("triton"):
        fa.act_quant(x, x, activation="swiglu", dtype=dtype, **options)
    assert [k.name for k in kernels] == ["fused_act_swiglu_forward_fp8"] * (target.arch != 80)
    for kernel in kernels:
        assert ("v_cvt_pk_fp8_f32" if on_amd else "cvt.rn.satfinite.e4m3x2.f32") in text(kernel)
        static = [{("load", 4)}] * ("scale" in options)
        assert streamed(kernel) == [LOAD, LOAD, *static, {("store", 8)}, {("store", 4)}]


@pytest.mark.parametrize("target", ["sm_90", "sm_100"])
@pytest.mark.parametrize(
    ("width", "options"),
    [(768, {"group_size": 32}), (768, {"scale": torch.ones(())}), (2048, {}), (40960, {})],
    ids=["groups", "static", "rows", "wide_rows"],
)
def test_fp8_of_broadcast_input_repeats_no_converted_pair(width, options, target, compiled):
    """ptxas 12.8 and 12.9 fill half of such a word from an unrelated register."""
    kernels, x = compiled(TARGETS[target]), torch.empty(3, 1).expand(3, 2 * width)
    with own_plans(fa.swiglu), fa.backend("triton"):
        fa.act_quant(x, activation="swiglu", **options)
    words = re.findall(r"mov\.b32\s+%r\d+, \{(%rs\d+), (%rs\d+)\}", text(kernels[0]))
    sources = dict(re.findall(r"e4m3x2\.f32\s+(%rs\d+), (.*?);", text(kernels[0])))
    assert words
    assert all(sources[low] != sources[high] for low, high in words)


@pytest.mark.parametrize("tokens", [1, 64])
@on_both_vendors(
    "network",
    [Network(), Network(form="interleaved"), Network(GELU)],
    ids=["pair", "packed", "plain"],
)
def test_the_decode_kernel_pipelines_x_and_every_weight(network, target, tokens, compiled):
    kernels, parts = compiled(target), network.case.arity
    with own_plans(), fa.backend("triton"):
        network.ours(network.tensors("cpu", sizes=(tokens, 512, 1024), last=False))
    (kernel,) = kernels
    assert kernel.name == f"fused_act_{network.case.name}_forward_decode"
    assert kernel.metadata.shared <= 2**16
    instruction, tile = ("mma", {("copy", 16)}) if target.backend == "cuda" else ("v_mfma", LOAD)
    assert instruction in text(kernel)
    *inputs, value = operands(kernel)
    assert inputs == [tile] * (1 + parts) + [{("load", 2)}] * parts
    assert min(size for _, size in value) >= 8
