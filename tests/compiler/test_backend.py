"""``backend="fused_act"`` is Inductor after our pass, and leaves other compilations alone."""

import functools
import importlib.metadata
import logging
import re

import pytest
import torch
import torch._inductor.config
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code
from torch.utils import checkpoint

import fused_act as fa
from tests.compiler.cases import Pass, assert_same, compare, results, tensors
from tests.support.environment import ON_HOPPER
from tests.support.small_calls import IN_PYTHON, SHIPPED, use_limits

pytestmark = pytest.mark.usefixtures("no_compiled_graphs")
H, N = 16, 32


def block(x, w_in, w_out):
    return x + F.linear(F.gelu(F.linear(x * 2, w_in)), w_out)


def block_inputs(device, dtype=torch.float32, rows=(3, 5)):
    return tensors((*rows, H), (N, H), (H, N), dtype=dtype, device=device)


def generated(function, inputs, **options):
    """Our ops and the number of Inductor's own matmuls, for each direction."""
    compiled = torch.compile(function, fullgraph=True, **{"backend": "fused_act", **options})
    actual, modules = run_and_get_code(results, compiled, inputs)
    assert_same(actual, results(function, inputs))
    ops = [re.findall(r"= torch\.ops\.fused_act\.(\w+)", code) for code in modules]
    return ops, [len(re.findall(r"extern_kernels\.\w*mm\(", code)) for code in modules]


def test_it_fuses_both_directions_and_logs_it(device, caplog):
    with caplog.at_level(logging.INFO, "fused_act.compiler"):
        ops, matmuls = generated(block, block_inputs(device))
    assert (ops, matmuls) == ([["_linear_act_for_backward"], ["_mlp_backward_pass"]], [1, 3])
    (line,) = [r.getMessage() for r in caplog.records if r.name == "fused_act.compiler"]
    assert re.fullmatch(r"fused .*test_backend.py:\d+: gelu, with both projections", line)


def test_a_module_is_logged_by_its_name(device):
    model = torch.nn.ModuleDict({"mlp": fa.nn.MLP(H, N)}).to(device, torch.float64)
    layers = model["mlp"]
    model.forward = lambda x: layers.fc2(F.silu(layers.fc1(x)))
    outcome = compare(model.forward, tensors((5, H), device=device))
    assert re.fullmatch(r"fused \S*fc1: silu, with both projections", outcome.log)


def test_other_compilations_are_untouched(device):
    before = torch._inductor.config.get_config_copy()
    compiled = torch.compile(block, backend="fused_act", options={"epilogue_fusion": False})
    with torch.no_grad(), fa.backend("torch"):
        compiled(*block_inputs(device))
    compiled(*block_inputs(device))
    assert torch._inductor.config.get_config_copy() == before
    assert generated(block, block_inputs(device), backend="inductor") == ([[], []], [2, 4])


def test_options_reach_inductor_in_both_directions(device):
    compiled = torch.compile(block, backend="fused_act", options={"size_asserts": False})
    _, modules = run_and_get_code(results, compiled, block_inputs(device))
    assert [bool(re.search(r"assert_size_stride\(", code)) for code in modules] == [False, False]


@pytest.mark.parametrize(
    ("keywords", "error"),
    [({"options": {"no_such": 1}}, "option no_such"), ({"mode": "quick"}, "mode=quick")],
)
def test_bad_options_raise_as_inductors_do(keywords, error):
    with pytest.raises(RuntimeError, match=error):
        torch.compile(block, backend="fused_act", **keywords)(*block_inputs("cpu"))


def test_reduce_overhead(device):
    compiled = torch.compile(block, backend="fused_act", mode="reduce-overhead")
    for _ in range(4):  # a CUDA graph is replayed from the third call on
        inputs = block_inputs(device, torch.bfloat16, (4, 256))
        torch.compiler.cudagraph_mark_step_begin()
        assert_same(results(compiled, inputs), results(block, inputs))


def test_dynamic_sizes_need_one_graph_and_leave_no_dead_matmul(device):
    def conv1d(x, weight):
        return (x.view(-1, x.size(-1)) @ weight.T).view(*x.size()[:-1], weight.size(0))

    def mlp(x, w_in, w_out):
        return conv1d(F.gelu(conv1d(x, w_in)), w_out)

    assert generated(mlp, block_inputs(device), dynamic=True)[1] == [1, 3]
    compiled = torch.compile(mlp, backend="fused_act", fullgraph=True, dynamic=True)
    with torch.compiler.set_stance("fail_on_recompile"):
        inputs = block_inputs(device, rows=(7, 9))
        assert_same(results(compiled, inputs), results(mlp, inputs))


def test_a_token_count_that_equals_a_width_stays_dynamic(device):
    def mlp(x, w_in, w_out):
        gate, up = F.linear(x, w_in).chunk(2, -1)
        return F.linear(F.silu(gate) * up, w_out[:, : N // 2]), gate.shape[0] * x

    inputs = block_inputs(device, rows=(N,))
    torch._dynamo.mark_dynamic(inputs[0], 0)
    backend = Pass()
    torch.compile(mlp, backend=backend, fullgraph=True)(*inputs)  # raises if it is specialised
    assert backend.outcome.ops == ["mlp"]


def test_a_token_count_that_depends_on_data(device):
    def routed(x, w_in, w_out):
        return block(x[x[:, 0] > 0], w_in, w_out)

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert compare(routed, block_inputs(device, rows=(9,))).ops == ["mlp"]


@pytest.mark.parametrize("saved", [None, "mm", "ours"])
def test_checkpoints(saved, device):
    ops = {"mm": torch.ops.aten.mm, "ours": torch.ops.fused_act._linear_act_for_backward}
    options, selective = {}, checkpoint.create_selective_checkpoint_contexts
    if saved:
        options["context_fn"] = functools.partial(selective, [ops[saved].default])

    def checkpointed(*inputs):
        return checkpoint.checkpoint(block, *inputs, use_reentrant=False, **options)

    (_, backward), (_, matmuls) = generated(checkpointed, block_inputs(device))
    assert backward == ["_linear_act_for_backward"] * (not saved) + ["_mlp_backward_pass"]
    assert matmuls == 3


def test_it_saves_less_than_inductor(device):
    def saved_elements(backend):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), id):
            torch.compile(block, backend=backend)(*block_inputs(device))
        return sum(sizes)

    assert saved_elements("inductor") - saved_elements("fused_act") == 3 * 5 * N


def test_inference_is_fused_only_where_there_is_a_kernel(device):
    with torch.no_grad():
        outcome = compare(block, block_inputs(device, torch.float32))
        assert not outcome.ops
        assert "no fused kernel" in outcome.log
        assert compare(block, block_inputs(device, torch.bfloat16)).ops == ["mlp"] * ON_HOPPER


@pytest.mark.dispatch
def test_a_small_call_on_a_gpu_is_fused_only_where_the_host_does_not_lose(device, monkeypatch):
    def gated(x, w_in, w_out):
        return F.linear(F.silu(F.linear(x, w_in)) * (x @ w_out), w_out)

    use_limits(monkeypatch, SHIPPED._replace(compiled_training=64 * H * N))
    small, large = block_inputs(device), block_inputs(device, rows=(256,))
    assert "it is small" in compare(block, small).log
    assert compare(block, large).ops == compare(block, large, dynamic=True).ops == ["mlp"]
    assert compare(gated, small).ops == ["mlp"] * (not IN_PYTHON)
    assert generated(block, small, mode="reduce-overhead")[0][0] == ["_linear_act_for_backward"]


@pytest.mark.dispatch
@pytest.mark.parametrize("op", ["lora_mlp", "grouped_mlp"])
def test_small_lora_and_experts_are_judged_as_dense_calls_are(op, device, monkeypatch):
    def lora(x, gate, up, down, a, b):
        return F.linear(F.silu(F.linear(x, gate) + x @ a.T @ b.T) * F.linear(x, up), down)

    def experts(x, *stacks):
        gate, up, down = (functools.partial(F.grouped_mm, mat_b=w.mT, offs=ends) for w in stacks)
        return down(F.silu(gate(x)) * up(x))

    use_limits(monkeypatch, SHIPPED)
    ends = torch.tensor([8, 16], dtype=torch.int32, device=device)
    function, shapes = lora, [(N, H), (N, H), (H, N), (2, H), (N, 2)]
    if op == "grouped_mlp":
        function, shapes = experts, [(2, *shape) for shape in shapes[:3]]
    backend = Pass()
    inputs = tensors((16, H), *shapes, dtype=torch.bfloat16, device=device)
    torch.compile(function, backend=backend, fullgraph=True)(*inputs)
    assert backend.outcome.ops == [op] * (not IN_PYTHON)
    assert ("it is small" in backend.outcome.log) == IN_PYTHON


def test_the_ambient_back_end_is_guarded(triton_runs, device):
    backend, inputs = Pass(), block_inputs(device, torch.float16)
    compiled = torch.compile(block, backend=backend, fullgraph=True)
    with torch.inference_mode():
        for name, ops in (("torch", []), ("triton", ["mlp"])):
            with fa.backend(name):
                assert_same([compiled(*inputs)], [block(*inputs)])
            assert backend.outcome.ops == ops


def test_a_pass_that_fails_leaves_plain_inductor(python):
    program = """
        import torch, warnings, fused_act
        from unittest import mock
        mock.patch("fused_act.compiler.fusion_pass.find_own_calls", side_effect=KeyError).start()
        x = torch.ones(1, 1, requires_grad=True)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            print(torch.compile(lambda x: (x @ x).relu() @ x, backend="fused_act")(x).item())
        print(sum("is plain Inductor" in str(warning.message) for warning in caught))
    """
    assert python(program).split() == ["1.0", "1"]


def test_importing_us_imports_no_compiler(python):
    program = """
        import sys, fused_act, torch
        print(list({"torch._dynamo", "torch._inductor", "sympy"} & set(sys.modules)))
        print(torch.compiler.list_backends().count("fused_act"))
    """
    assert python(program).splitlines() == ["[]", "1"]


STEP = """
    import sys, torch, torch.nn.functional as F
    from torch._dynamo.utils import counters
    {imports}

    def block(x, w):
        h = F.linear(x, w)
        return F.linear(h + torch.sin({factor} * h), w.T)

    x, w = (torch.rand(8, 8, requires_grad=True) for _ in range(2))
    compiled = torch.compile(block, backend="fused_act", fullgraph=True)
    actual, expected = (torch.autograd.grad(f(x, w).sum(), (x, w)) for f in (compiled, block))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    defined = [name for name in dir(torch.ops.fused_act_user) if name.startswith("patched_")]
    print(len(defined), counters["aot_autograd"]["autograd_cache_hit"])
"""


def test_a_warm_start_finds_its_graph_and_no_other(python, tmp_path):
    """An installed package is found by its entry point, without an import."""
    entries = importlib.metadata.entry_points(group="torch_dynamo_backends", name="fused_act")
    imports = "" if entries else "import fused_act"
    programs = [STEP.format(imports=imports, factor=f) for f in (2, 2, 3)]
    printed = [python(program, TORCHINDUCTOR_CACHE_DIR=tmp_path) for program in programs]
    assert printed == ["1 0", "1 1", "1 0"]


@pytest.mark.parametrize("backend", ["fused_act", "pass alone"])
def test_no_rows_are_chosen_for_lora_with_dropout(backend, device, caplog):
    def projected(x, weight, a, b):
        return F.linear(x, weight) + F.linear(F.linear(F.dropout(x, 0.25), a), b)

    def routed(x, *weights):
        chosen = x[x[:, 0] > 0]
        return projected(F.gelu(projected(chosen, *weights[:3])), *weights[3:])

    shapes = (5, H), (N, H), (4, H), (N, 4), (H, N), (4, N), (H, 4)
    x, *weights = tensors(*shapes, dtype=torch.float32, device=device)
    backend = Pass() if backend == "pass alone" else backend
    compiled = torch.compile(routed, backend=backend, fullgraph=True)
    with caplog.at_level(logging.INFO, "fused_act.compiler"):
        assert compiled(x.abs(), *weights).shape == (5, H)
    # Older versions cannot trace native_dropout on such rows, so the pass leaves the block alone.
    assert "with both projections and LoRA" in caplog.text or torch.__version__ < "2.16"
    inputs = [x.detach().abs().neg().requires_grad_(), *weights]
    assert_same(results(compiled, inputs), results(routed, inputs))
