"""Compiles the kernels for each architecture, which needs no GPU, and reads the assembly."""

import re

import pytest
import torch

import fused_act as fa
from tests.oracle import OPS, Case
from tests.products import Network, own_plans
from tests.test_define import FORMULAS

interpreter = pytest.importorskip("tests.interpreter", reason="needs Triton")
driver, GPUTarget = interpreter.driver, interpreter.GPUTarget

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
each_target = pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)


@pytest.fixture
def assemble(monkeypatch):
    """The assembly of an op's forward and backward kernels, for tensors of these shapes."""

    def run(op, target, *shapes, dtype=torch.bfloat16, **options):
        kernels = []

        def launcher(arguments, build, grid, device):
            kernels.append(driver.compile_kernel(arguments, build, target))
            assert kernels[-1].metadata.num_warps * target.warp_size <= 1024
            return lambda *pointers: None

        interpreter.pretend_gpu(monkeypatch, target, launcher)
        inputs = [torch.empty(shape, dtype=dtype, requires_grad=True) for shape in shapes]
        with interpreter.own_plans(op):
            value = op(*inputs, backend="triton", **options)
            torch.autograd.grad(value, inputs, torch.empty_like(value))
        assert [k.name for k in kernels] == [
            f"fused_act_{op.__name__}_{direction}" for direction in ("forward", "backward")
        ]
        return [k.asm["ptx" if target.backend == "cuda" else "amdgcn"] for k in kernels]

    return run


def accesses(assembly):
    """Each kind of global load and store, as its width in bytes."""
    found = set()
    for kind, count, bits in re.findall(r"\b(ld|st)\.global\S*?(?:\.v(\d))?\.b(\d+)\s", assembly):
        found.add(("load" if kind == "ld" else "store", int(count or 1) * int(bits) // 8))
    for kind, unit in re.findall(r"\b(?:global|buffer|flat)_(load|store)_(\w+)", assembly):
        found.add((kind, {"dwordx4": 16, "dwordx2": 8, "dword": 4}.get(unit, 2)))
    return found


VECTORS_ONLY = {("load", 16), ("store", 16)}


@each_target
@pytest.mark.parametrize("case", [*OPS, Case("gelu", approximate="tanh")], ids=repr)
def test_every_op_moves_16_bytes_at_a_time(case, target, assemble):
    shapes = [(4096, 1024)] * case.arity
    for assembly in assemble(getattr(fa, case.name), target, *shapes, **case.parameters):
        assert accesses(assembly) == VECTORS_ONLY


@each_target
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((4096, 2 * 768), {"layout": "gate_up"}),
        ((512, 2 * 1000), {"layout": "up_gate", "dtype": torch.float16}),
        ((4096, 2 * 768), {"layout": "interleaved", "limit": 7.0}),
        ((512, 2 * 1004), {"layout": "gate_up", "dtype": torch.float32}),
    ],
    ids=str,
)
def test_every_layout_moves_16_bytes_at_a_time(shape, options, target, assemble):
    for assembly in assemble(fa.swiglu, target, shape, **options):
        assert accesses(assembly) == VECTORS_ONLY


@each_target
def test_an_odd_size_is_scalar_only_in_its_last_tile(target, assemble):
    for assembly in assemble(fa.silu, target, (333, 1001)):
        assert accesses(assembly) > VECTORS_ONLY


@pytest.mark.parametrize(
    ("target", "has_it"),
    [(GPUTarget("cuda", 75, 32), True), (TARGETS["sm_90"], True), (TARGETS["gfx942"], False)],
    ids=str,
)
def test_only_fast_precision_uses_the_approximate_tanh(target, has_it, assemble):
    accurate, fast = (assemble(fa.silu, target, 2**19, precision=p) for p in ("accurate", "fast"))
    assert ["tanh.approx" in assembly for assembly in accurate + fast] == [0, 0, has_it, has_it]
    assert all(("store", 16) in accesses(assembly) for assembly in fast)


@pytest.mark.parametrize("target", [TARGETS["sm_90"], TARGETS["gfx942"]], ids=["sm_90", "gfx942"])
def test_every_primitive_compiles(target, assemble):
    op = fa.define(lambda x: sum(f(x) for f in FORMULAS.values()), name="everything")
    for assembly in assemble(op, target, 2**19):
        assert accesses(assembly) >= VECTORS_ONLY


@each_target
@pytest.mark.parametrize("tokens", [1, 64])
def test_the_decode_kernel_uses_matrix_instructions(target, tokens, monkeypatch):
    kernels = []

    def launcher(arguments, build, grid, device):
        kernels.append(driver.compile_kernel(arguments, build, target))
        return lambda *pointers: None

    interpreter.pretend_gpu(monkeypatch, target, launcher)
    network = Network()
    with own_plans(), fa.backend("triton"):
        network.ours(network.tensors("cpu", sizes=(tokens, 512, 1024), last=False))
    (kernel,) = kernels
    assert kernel.name == "fused_act_swiglu_forward_decode"
    assert kernel.metadata.shared <= 2**16
    if target.backend == "cuda":
        assert re.search(r"mma.*cp\.async\S+ .*(0x10|16)\b", kernel.asm["ptx"], re.S)
    else:
        assert "v_mfma" in kernel.asm["amdgcn"]
