"""opcheck, torch.compile and torch.export."""

import pytest
import torch
from torch.autograd import forward_ad

import fused_act as fa
from fused_act.internals import pytorch
from tests.support.compilation import Recorder
from tests.support.oracle import OPS, Case, random

pytestmark = pytest.mark.usefixtures("no_compiled_graphs")


@pytest.mark.parametrize("case", OPS, ids=repr)
def test_opcheck(case, device):
    inputs = [random((6, 4), device, torch.float32).T.requires_grad_() for _ in range(case.arity)]
    op = getattr(torch.ops.fused_act, case.name).default
    assert set(torch.library.opcheck(op, inputs, case.parameters).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(3, 4, 8)], {"layout": "interleaved", "limit": 2.0}),
        ([(3, 4, 8)], {"layout": "up_gate", "precision": "fast"}),
        ([(1, 3), (3, 4, 5)], {}),
    ],
    ids=str,
)
@pytest.mark.dispatch
def test_opcheck_packed_broadcast_and_backward(shapes, options, device):
    inputs = [random(shape, device).transpose(0, 1) for shape in shapes]
    grad = torch.randn_like(fa.swiglu(*inputs, **options))
    backward = torch.ops.fused_act._swiglu_backward.default
    reports = [
        torch.library.opcheck(backward, (grad, *inputs), options | {"return_value": True}),
        torch.library.opcheck(
            torch.ops.fused_act.swiglu.default, [x.requires_grad_() for x in inputs], options
        ),
    ]
    assert {outcome for report in reports for outcome in report.values()} == {"SUCCESS"}


@pytest.mark.parametrize("case", OPS, ids=repr)
def test_one_dynamic_graph_with_the_op_in_it(case, device):
    recorder = Recorder()
    op, parameters = getattr(fa, case.name), case.parameters
    compiled = recorder.compile(lambda *inputs: op(*inputs, **parameters), dynamic=True)
    for shape in [(4, 6), (9, 32)]:
        inputs = [random(shape, device).requires_grad_() for _ in range(case.arity)]
        value, grad = compiled(*inputs), random(shape, device)
        case.check(inputs, grad, [value.detach(), *torch.autograd.grad(value, inputs, grad)])
    assert [[str(node.target) for node in graph] for graph in recorder.graphs] == [
        [f"fused_act.{case.name}.default"],
        [f"fused_act._{case.name}_backward.default"],
    ]


def test_inductor_with_layers(device):
    model = torch.nn.Sequential(
        torch.nn.Linear(6, 32),
        fa.nn.SwiGLUOAI(layout="interleaved", limit=0.5),
        fa.nn.SiLU(inplace=True),
        fa.nn.GLU(dim=0),
        fa.nn.Tanh(),
    ).to(device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for rows in (4, 10):
        x = random((rows, 6), device, torch.float32).requires_grad_()
        results = [(y, *torch.autograd.grad(y.sum(), x)) for y in (compiled(x), model(x))]
        torch.testing.assert_close(*results)


def test_a_changed_float_is_never_ignored(device):
    compiled = Recorder().compile(lambda x, cap: fa.softcap(x, cap=cap), dynamic=True)
    x = random(9, device)
    for cap in (1.0, 2.5, 0.3):
        assert torch.equal(compiled(x, cap), fa.softcap(x, cap=cap))


def test_a_row_count_that_depends_on_data(device):
    def routed(x):
        chosen = x[x[:, 0] > 0]
        return fa.swiglu(chosen) + fa.swiglu(*chosen.chunk(2, -1))

    x = random((9, 8), device)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert torch.equal(Recorder().compile(routed)(x), routed(x))


@pytest.mark.parametrize("silu", [fa.silu, torch.ops.fused_act.silu], ids=["fa", "torch.ops"])
def test_a_graph_guards_on_the_back_end(silu, monkeypatch):
    recorder, x = Recorder(), random(8, "cpu")
    compiled = recorder.compile(lambda x: silu(x))
    compiled(x)
    with fa.backend("torch"):
        compiled(x)
    compiled(x)
    assert recorder.backends() == ["auto", "torch"]
    monkeypatch.setenv("FUSED_ACT_BACKEND", "cute")
    with pytest.raises(RuntimeError, match="'cute' cannot serve"):
        compiled(x)


def test_a_backend_block_inside_a_compiled_function(device):
    def function(x):
        with fa.backend("torch"):
            x = fa.silu(x)
        return fa.silu(x)

    recorder = Recorder()
    recorder.compile(function)(random(8, device))
    assert recorder.backends() == ["torch", "auto"]


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
@pytest.mark.dispatch
def test_compiled_transforms(compiler, on_triton, monkeypatch, device):
    monkeypatch.setattr(pytorch, "_compiled_forward_mode", False)

    def derivatives(x):
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(fa.silu(forward_ad.make_dual(x, x))).tangent
        by_jvp = torch.func.jvp(fa.silu, (x,), (x,))[1]
        return tangent, by_jvp, x * torch.func.grad(lambda x: fa.silu(x).sum())(x)

    x = random(8, device, torch.float32)
    expected = Case("silu").run([x], x)[1]
    for result in torch.compile(derivatives, backend=compiler, fullgraph=True)(x):
        torch.testing.assert_close(result, expected)


@pytest.mark.dispatch
def test_dynamo_leaves_the_kernels_alone(device):
    graphs = []

    def function(x):
        return torch.compiler.disable(lambda x: torch.ops.fused_act.mish(x), recursive=False)(x)

    x = random(37, device).requires_grad_()
    result = torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph)(x)
    assert torch.equal(result, fa.mish(x))
    assert not graphs


@pytest.mark.dispatch
def test_compiled_autograd(device):
    compiler = torch.compile(backend="aot_eager", fullgraph=True)
    for limit in (1.0, 2.0):
        gate, up, grad = (x.requires_grad_() for x in random((3, 8), device))
        value = fa.swiglu(gate, up, limit=limit)
        with torch._dynamo.compiled_autograd._enable(compiler):
            value.backward(grad.detach())
        Case("swiglu", limit=limit).check([gate, up], grad, [value.detach(), gate.grad, up.grad])


@pytest.mark.dispatch
def test_an_exported_program_loads_in_a_new_process(python, tmp_path):
    model = torch.nn.Sequential(fa.nn.SwiGLU(limit=1.5, layout="up_gate"), fa.nn.GELU("tanh"))
    x = random((4, 8), "cpu")
    program = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    assert "fused_act.swiglu" in program.graph_module.code
    torch.export.save(program, tmp_path / "model.pt2")
    printed = python(f"""
        import torch, fused_act
        model = torch.export.load({str(tmp_path / "model.pt2")!r}).module()
        print(model(torch.tensor({x[:3].tolist()}).bfloat16()).tolist())
    """)
    assert printed == str(model(x[:3]).tolist())
