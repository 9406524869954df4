"""Which calls Inductor gets, that they stay as exact there, CUDA graphs and AOTInductor."""

import functools
import math
import re
import uuid

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fused_act as fa
from tests.formula.formulas import FORMULAS
from tests.mlp.dense.mlps import saved_for_backward
from tests.support.compilation import compiled_step
from tests.support.gradients import derivatives, step
from tests.support.oracle import CASES, Case, every_finite_value, random

pytestmark = pytest.mark.usefixtures("no_compiled_graphs")
ops = torch.ops.fused_act


def test_split_and_plain_input_fuse_with_their_neighbours(device):
    def region(gate, up, scale):
        return ops.softcap(ops.swiglu(gate * 2, up + 1, limit=3.0) * scale, cap=5.0) - 1

    inputs = random((3, 64, 256), device, torch.float32).clone().unbind()
    results, calls, kernels = compiled_step(region, inputs)
    assert (calls, kernels) == ([[], []], [1, 1])
    torch.testing.assert_close(results, step(region, inputs), rtol=1e-4, atol=1e-4)


NOT_INLINED = {
    "packed": (lambda x: ops.swiglu(x), torch.float32, "swiglu"),
    "forced": (lambda x: ops.swiglu(x, x, backend="torch"), torch.float32, "swiglu"),
    "float64": (lambda x: ops.silu(x), torch.float64, "silu"),
}


@pytest.mark.parametrize(("function", "dtype", "name"), NOT_INLINED.values(), ids=NOT_INLINED)
@pytest.mark.dispatch
def test_other_forms_keep_our_kernels(function, dtype, name, device):
    inputs = [random((8, 8), device, dtype)]
    results, calls, _ = compiled_step(function, inputs)
    assert calls == [[name], [f"_{name}_backward"]]
    torch.testing.assert_close(results, step(function, inputs), rtol=0, atol=0)


def test_a_backend_block_keeps_our_kernels(on_triton, device):
    assert compiled_step(lambda x: ops.silu(x), [random(8, device)])[1] == [
        ["silu"],
        ["_silu_backward"],
    ]


def hard_inputs(case, dtype, device):
    """The gradient and inputs: every 16-bit value in each position, then extremes together."""
    values = every_finite_value(torch.float16 if dtype == torch.float32 else dtype, device)
    values, ordinary = values.to(dtype), random(values.shape, device, dtype, scale=1.0)
    if dtype == torch.float32:  # whose tolerance has an absolute part that large factors would pass
        return [ordinary.flip(0), values, ordinary][: case.arity + 1]
    largest = values.max().item()
    sizes = torch.tensor([0, 0.5, 7, 100, largest**0.5, largest]).to(device, dtype)
    extremes = torch.cartesian_prod(*[torch.cat([sizes, -sizes])] * 3).T
    columns = [(ordinary.flip(0), ordinary), (values, ordinary), (2 * ordinary, values)]
    return [torch.cat([*pair, ends]) for pair, ends in zip(columns, extremes)][: case.arity + 1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_the_accuracy_promise(dtype, device):
    """One graph for all, since each costs seconds."""
    grads, inputs = zip(*[(g, x) for g, *x in (hard_inputs(c, dtype, device) for c in CASES)])
    inputs = [[x.requires_grad_() for x in own] for own in inputs]
    compiled = torch.compile(lambda all: [c(*x) for c, x in zip(CASES, all)], fullgraph=True)
    values = compiled(inputs)
    torch.autograd.backward(values, grads)
    for case, own, grad, value in zip(CASES, inputs, grads, values):
        case.check(own, grad, [value.detach(), *(x.grad for x in own)])

    for position in (0, -1):
        for own in inputs:
            own[position].detach().fill_(math.nan)
        assert all(value.isnan().all() for value in compiled(inputs))
        for own in inputs:
            own[position].detach().fill_(1)


def test_formulas_of_users(device):
    formulas = FORMULAS | {"extreme": lambda x: (x.abs().clamp(min=1e-40) + 1).reciprocal()}
    defined = [fa.define(function, name=name) for name, function in formulas.items()]
    x = random((len(defined), 300), device, torch.float32, scale=2.0)

    def each(functions):
        return lambda x: torch.stack(
            [function(row) for function, row in zip(functions, x.unbind())]
        )

    results = derivatives(torch.compile(each(defined), fullgraph=True), x, 1)
    expected = [t.float() for t in derivatives(each(formulas.values()), x.double(), 1)]
    torch.testing.assert_close(results, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.gpu
def test_fast_precision_reaches_inductor(device):
    x = torch.linspace(-20, 20, 4096, device=device)
    results = torch.compile(lambda x: (fa.silu(x, precision="fast"), fa.silu(x)))(x)
    assert not torch.equal(*results)
    torch.testing.assert_close(*results, rtol=0, atol=4e-4)


def test_broadcasting_promotion_strides_and_dynamic_shapes(device):
    compiled = torch.compile(lambda gate, up: ops.swiglu(gate, up), fullgraph=True, dynamic=True)
    for index, (rows, width) in enumerate([(5, 24), (9, 40)]):
        inputs = [random((width, rows), device, torch.float32).T, random(width, device)]
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            results = step(compiled, inputs)
        Case("swiglu").check(inputs, torch.ones_like(results[0]), results)
        assert [t.stride() for t in results] == [t.stride() for t in step(fa.swiglu, inputs)]


def test_nothing_more_is_saved_for_backward(device):
    cases = [Case(name) for name in ("relu", "sigmoid", "gelu", "mish", "logaddexp", "geglu")]
    tensors = {i: random(64, device).requires_grad_() for i in range(2 * len(cases))}

    def matmuls(tensors):
        values = [c(*[tensors[2 * i], tensors[2 * i + 1]][: c.arity]) for i, c in enumerate(cases)]
        return [value.view(8, 8) @ value.view(8, 8) for value in values]

    # The matmuls save each value, and the inputs are not counted.
    assert saved_for_backward(torch.compile(matmuls, fullgraph=True), tensors) == [64] * len(cases)


def test_constant_input_and_a_compiler_that_borrows_the_decompositions(device):
    def function(x):
        return x * ops.swiglu(torch.full_like(x, 2), torch.ones_like(x)) + ops.mish(x)

    x = random(8, device, torch.float32)
    for compiler in ("inductor", "aot_eager_decomp_partition"):
        compiled = torch.compile(function, backend=compiler, fullgraph=True)
        torch.testing.assert_close(step(compiled, [x]), step(function, [x]))


def test_no_dimensions_no_elements_and_a_size_that_depends_on_data(device):
    def function(x):
        chosen = x[x[:, 0] > 0]
        return ops.swiglu(chosen, chosen).sum() + ops.mish(x[0, 0]) + ops.gelu(x[:0]).sum()

    x = random((9, 8), device, torch.float32)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        results, calls, _ = compiled_step(function, [x])
    assert calls == [[], []]
    torch.testing.assert_close(results, step(function, [x]), rtol=1e-5, atol=1e-5)


def test_selective_checkpointing_and_torch_func_inside_a_graph(device):
    policy = functools.partial(create_selective_checkpoint_contexts, [ops.swiglu.default])

    def function(x):
        slopes = torch.func.vmap(torch.func.grad(lambda row: ops.silu(row).sum()))(x.detach())
        block = lambda x: ops.tanh(ops.swiglu(x, slopes))  # noqa: E731
        return checkpoint(block, x, use_reentrant=False, context_fn=policy)

    x = random((4, 8), device, torch.float32, scale=1.0)
    results, calls, _ = compiled_step(function, [x])
    assert calls == [[], []]
    torch.testing.assert_close(results, step(function, [x]))


def test_defining_again_takes_effect(device):
    x = torch.ones(2, device=device)
    compiled = torch.compile(lambda x: torch.ops.fused_act_user.recompiled(x), fullgraph=True)
    for factor in (2, 3):
        fa.define(lambda x: x * factor, name="recompiled")  # noqa: B023
        assert [t.tolist() for t in step(compiled, [x])] == [[factor] * 2] * 2


@pytest.mark.dispatch
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_defining_again_with_other_defaults_takes_effect(backend, device):
    x, op = torch.ones(2, device=device), fa.define(lambda x: x, name="tuned")
    callers = [
        torch.compile(lambda x: op(x, backend=backend), fullgraph=True),
        torch.compile(lambda x: torch.ops.fused_act_user.tuned(x, backend=backend), fullgraph=True),
    ]
    for gain in (2.0, 3.0):
        fa.define(lambda x, *, gain=gain: x * gain, name="tuned")
        for compiled in callers:
            assert [t.tolist() for t in step(compiled, [x])] == [[gain] * 2] * 2


def test_either_order_of_imports_and_a_cache_that_follows_the_formula(python, device):
    """A cached graph holds the math and what is saved, yet knows the op only by its name."""
    program = """
        import torch
        x = torch.full((8,), 3.0, device="{device}", requires_grad=True)
        {before}
        import fused_act as fa
        op = fa.define({definition}, name="{name}")
        compiled = torch.compile(lambda x: op(fa.relu(x)), fullgraph=True)
        counts = torch._dynamo.utils.counters["aot_autograd"]
        counts.clear()
        compiled(x).sum().backward()
        with torch.profiler.profile() as profile:
            value = compiled(x)
        opaque = any(event.name.startswith("fused_act") for event in profile.events())
        print(value[0].item(), x.grad[0].item(), opaque, counts["autograd_cache_hit"])
    """
    name, earlier = f"edited_{uuid.uuid4().hex}", "torch.compile(torch.sin)(x).sum().item()"
    edited = "lambda x: 4 * x * x, saves='output', backward=lambda grad, y: grad * 4 * y.sqrt()"
    outputs = [
        python(program.format(device=device, name=name, before=before, definition=definition))
        for before, definition in [("", "lambda x: x * x"), (earlier, edited), ("", edited)]
    ]
    assert outputs == ["9.0 6.0 False 0", "36.0 24.0 False 0", "36.0 24.0 False 1"]


def mixed(x, weight):
    """A call that Inductor fuses, a packed one and a GEMM."""
    hidden = ops.linear_act(ops.gelu(x), weight, activation="softcap(cap)", scalars=[9.0])
    return ops.swiglu_oai(hidden, limit=7.0, layout="interleaved")


@pytest.mark.gpu
def test_reduce_overhead(device):
    compiled = torch.compile(mixed, mode="reduce-overhead", fullgraph=True)
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for _ in range(4):
        inputs = [random(shape, device, torch.float32, 0.5) for shape in [(6, 16), (32, 16)]]
        with torch.profiler.profile() as profile:
            results = step(compiled, inputs)
        torch.testing.assert_close(results, step(mixed, inputs), rtol=1e-4, atol=1e-4)
        del results
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips
    assert sum(event.name == "cudaGraphLaunch" for event in profile.events()) == 2


class Mixed(torch.nn.Module):
    def forward(self, x, weight):
        return mixed(x, weight)


def test_an_aotinductor_package_loads_in_a_new_process(python, tmp_path, device):
    x, weight = (random(shape, device, torch.float32, 0.5) for shape in [(6, 16), (32, 16)])
    shapes = [{0: torch.export.Dim("rows")}, None]
    program = torch.export.export(Mixed(), (x, weight), dynamic_shapes=shapes)
    assert re.findall(r"fused_act\.(\w+)", program.graph_module.code) == [
        *("gelu", "linear_act", "swiglu_oai")
    ]
    torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "model.pt2"))
    torch.save([x[:3], weight, mixed(x[:3], weight)], tmp_path / "example.pt")
    check = f"""
        import torch, torch._inductor.codecache, fused_act
        *inputs, expected = torch.load("{tmp_path}/example.pt")
        model = torch._inductor.aoti_load_package("{tmp_path}/model.pt2")
        print(torch.allclose(model(*inputs), expected, rtol=1e-4, atol=1e-4))
    """
    assert [python(check, FUSED_ACT_NATIVE=on) for on in (1, 0)] == ["True"] * 2
