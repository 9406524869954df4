"""Tensor parameters: their values, their gradients, and the layers that hold them."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode

import fused_act as fa
from fused_act.backends.problems import LAYOUTS, split
from tests.mlp.dense import mlps
from tests.mlp.dense.mlps import step
from tests.support.learnable import mixed, prelu, snake, swish, unfused, xielu
from tests.support.oracle import Exact, assert_accurate, random


def positive(shape, device, dtype=torch.float32):
    return (0.5 + torch.rand(shape, device=device)).to(dtype)


def applied(function):
    return lambda tensors: function(tensors["x"], **{k: v for k, v in tensors.items() if k != "x"})


def check(function, reference, tensors, frozen=()):
    """Each result is float64's, rounded once. A sum may also lose float32's share of its terms."""
    wide = {name: tensor.double() for name, tensor in tensors.items()}
    grad = random(reference(wide).shape, tensors["x"].device, tensors["x"].dtype, 1.0)
    results, exact = step(function, tensors, grad, frozen), step(reference, wide, grad, frozen)
    for name, result in results.items():
        assert result.dtype == tensors.get(name, tensors["x"]).dtype
        terms = grad.numel() / max(1, result.numel())
        free = 2e-5 * max(1, terms) ** 0.5 * (1 if name == "value" else 4)
        if result.dtype.itemsize == 2:
            assert_accurate(result, Exact(exact[name], free))
        else:
            torch.testing.assert_close(result.double(), exact[name], rtol=2e-5, atol=free)
    return results


SHAPES = [
    ((3, 5, 300), (5, 1)),
    ((3, 5, 264), (1, 5, 1)),
    ((2, 3, 1496), (3, 1)),
    ((3, 5, 300), (300,)),
    ((3, 5, 72), (1, 1, 72)),
    ((3, 5, 7), (3, 1, 1)),
    ((2, 3, 4, 9), (3, 1, 1)),
    ((3, 5, 300), ()),
    ((37, 1), (37, 1)),
    ((37, 1), (1,)),
    ((600,), (600,)),
    ((600,), (1,)),
    ((), (1,)),
    ((0, 5, 8), (5, 1)),
    ((4, 0), (0,)),
]


@pytest.mark.awkward
@pytest.mark.dispatch
@pytest.mark.parametrize(("shape", "own"), SHAPES, ids=str)
def test_a_scalar_or_a_vector_along_any_dimension(shape, own, backend, device):
    tensors = {"x": random(shape, device, scale=2.0), "alpha": positive(own, device)}
    check(applied(snake), lambda t: applied(unfused(snake))(t).view(shape), tensors)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("frozen", [(), ("x",), ("alpha_p",), ("alpha_p", "alpha_n")], ids=str)
def test_xielu(frozen, dtype, backend, device):
    tensors = {"x": random((5, 136), device, dtype, 2.0)}
    tensors |= {name: positive(1, device, dtype) for name in ("alpha_p", "alpha_n")}
    check(applied(xielu), applied(unfused(xielu)), tensors, frozen)


@pytest.mark.parametrize("shape", [(6,), (4, 6), (4, 6, 6), (2, 6, 3, 6)], ids=str)
def test_prelus_weight_lies_along_dimension_1_as_in_pytorch(shape, backend, device):
    weight = positive(6 if len(shape) > 1 else 1, device)
    check(applied(prelu), applied(F.prelu), {"x": random(shape, device), "weight": weight})


@pytest.mark.awkward
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shapes", [[(40,), ()], [(5, 1), (40,)]], ids=str)
def test_with_packed_input_a_bias_and_row_scales(shapes, layout, backend, device):
    tensors = {"x": random((3, 5, 80), device, scale=2.0), "bias": random(80, device, scale=1.0)}
    tensors |= dict(zip(("alpha", "beta"), (positive(shape, device) for shape in shapes)))
    tensors["row_scale"] = positive((3, 5), device)

    def reference(x, bias, row_scale, **own):
        return unfused(mixed)(*split(x + bias, layout), gain=0.5, **own) * row_scale[..., None]

    check(
        applied(mixed.bind(layout=layout, gain=0.5, alpha=tensors["alpha"])),
        applied(reference),
        tensors,
    )


def test_none_selects_a_variant_beside_a_broadcast_input(backend, device):
    tensors = {
        "x": random((4, 24), device),
        "up": random(24, device),
        "alpha": positive(24, device),
    }
    check(applied(mixed), applied(unfused(mixed)), tensors)


@pytest.mark.parametrize("own", [(), (8, 1, 1), (24, 1), (40,)], ids=str)
def test_strides_and_repeats_change_no_bit(own, backend, device):
    x, grad, alpha = *random((2, 2, 8, 24, 40), device), positive(own, device)
    expected = step(applied(swish), {"x": x, "alpha": alpha}, grad)
    for arrange in (
        torch.clone,
        lambda t: t.contiguous(memory_format=torch.channels_last) if t.ndim == 4 else t,
        lambda t: t.mT.contiguous().mT if t.ndim > 1 else t,
        lambda t: torch.stack([t, t], -1)[..., 1],
    ):
        results = step(applied(swish), {"x": arrange(x), "alpha": arrange(alpha)}, arrange(grad))
        torch.testing.assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("own", [(), (3, 1), (9, 1, 1), (2056,)], ids=str)
def test_long_sums(own, device):
    tensors = {"x": random((70, 9, 3, 2056), device), "alpha": positive(own, device)}
    check(applied(swish), applied(unfused(swish)), tensors)


@pytest.mark.parametrize("shape", [(40000, 1), (17000, 3), (9000, 20)], ids=str)
def test_tall_partial_sums_are_added_in_segments(shape, on_triton, device):
    from fused_act.backends.program import runner_of
    from fused_act.backends.triton import totals
    from fused_act.ops.pointwise.calls import forward_call

    partial = torch.randint(-9, 10, shape, device=device).float()
    problem = forward_call(fa.relu._signature, [partial], {}).problem
    result = torch.empty(shape[1], device=device)
    recipe = totals.recipe(problem, [totals.Partials("partial", *shape, "result", result.dtype)])
    later = {name: size for name, size in recipe.scratch.items() if name != "partial"}
    runner_of(recipe._replace(scratch=later), ["partial", "result"], device)([partial, result])
    assert torch.equal(result, partial.sum(0))


@pytest.mark.gpu
def test_a_0d_parameter_may_stay_on_the_cpu(backend, device):
    tensors = {"x": random((4, 24), device), "alpha": positive((), "cpu")}
    assert check(applied(swish), applied(unfused(swish)), tensors)["alpha"].is_cpu


def _exponential(x, *, rate: Tensor):
    return torch.exp(rate * x)


def _from_output(grad, y, *, rate):
    return grad * y * rate, grad * y * y.log() / rate


OWN_DERIVATIVES = {
    "of_the_input": {"backward": lambda grad, x, *, rate: grad * rate * torch.exp(rate * x)},
    "from_the_output": {"backward": _from_output, "saves": "output"},
}


@pytest.mark.parametrize("name", OWN_DERIVATIVES)
def test_an_authors_derivative(name, backend, device):
    op = fa.define(_exponential, name=name, **OWN_DERIVATIVES[name])
    tensors = {"x": random((4, 24), device, torch.float32, 0.5), "rate": positive(24, device)}
    check(applied(op), applied(_exponential), tensors)


def test_a_missing_gradient_is_never_zero():
    op = fa.define(_exponential, name="partial", saves="output", backward=lambda g, y, *, rate: g)
    value = op(torch.ones(2), rate=torch.ones((), requires_grad=True))
    with pytest.raises(NotImplementedError, match="must also return rate's gradient"):
        value.sum().backward()


@pytest.mark.dispatch
@pytest.mark.parametrize("own", [(), (3, 1), (4,)], ids=str)
def test_every_kind_of_derivative_and_opcheck(own, device):
    x = random((2, 3, 4), device, torch.float64, 1.0).requires_grad_()
    alpha = positive(own, device, torch.float64).requires_grad_()

    def function(x, alpha):
        return swish(x, alpha=alpha)

    checks = {"check_forward_ad": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(function, (x, alpha), **checks)
    assert torch.autograd.gradgradcheck(function, (x, alpha))
    each = torch.vmap(torch.func.grad(lambda a, x: function(x, a).sum()), (None, 0))(alpha, x)
    torch.testing.assert_close(each.sum(0), torch.autograd.grad(function(x, alpha).sum(), alpha)[0])
    torch.library.opcheck(torch.ops.fused_act_user.swish.default, (x.float(), alpha.float()))


@pytest.mark.usefixtures("no_compiled_graphs")
def test_a_compiled_schedule_is_one_graph(device):
    layer = mixed.module(alpha=positive((6, 1), device), beta=nn.Buffer(positive((), device)))
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for batch in (2, 3, 4):
        layer.beta.fill_(batch)
        x, up = random((2, batch, 6, 16), device, torch.float32).clone().unbind()
        x, up = x.clone().requires_grad_(), up.clone()
        with torch.compiler.set_stance("default" if batch == 2 else "fail_on_recompile"):
            values = compiled(x, up), layer(x, up)
        results, expected = ((v, *torch.autograd.grad(v.sum(), (x, layer.alpha))) for v in values)
        torch.testing.assert_close(results, expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("fake", [False, True])
@pytest.mark.parametrize(
    ("alpha", "message"),
    [
        (lambda: {}, "alpha is required"),
        (lambda: {"alpha": None}, "alpha must be a tensor, not NoneType"),
        (lambda: {"alpha": 1.0}, "alpha must be a tensor.*torch.tensor"),
        (lambda: {"alpha": torch.ones(3)}, r"alpha must be one number, or a vector.*\(3,\)"),
        (lambda: {"alpha": torch.ones(3, 4)}, "along one dimension"),
        (lambda: {"alpha": torch.ones(1, 1, 1, 4)}, "along one dimension"),
        (lambda: {"alpha": torch.ones(4, dtype=torch.int64)}, r"alpha\.float\(\)"),
        (lambda: {"alpha": torch.ones(4, device="meta")}, "alpha is on meta"),
    ],
)
def test_bad_parameters(alpha, message, fake):
    with FakeTensorMode() if fake else torch.no_grad():
        x, weight = torch.ones(2, 3, 4), torch.ones(4, 4)
        for call in (
            lambda: swish(x, **alpha()),
            lambda: fa.linear_act(x, weight, activation=swish.bind(**alpha())),
            lambda: fa.act_quant(x, activation=swish.bind(**alpha())),
        ):
            with pytest.raises((TypeError, ValueError), match=message):
                call()


def test_a_module_owns_its_tensors():
    first, shared = torch.ones(8), nn.Parameter(torch.ones(()))
    layer = mixed.module(alpha=first, beta=shared, layout="interleaved")
    assert list(layer.state_dict()) == ["alpha", "beta"]
    assert layer.beta is shared
    assert repr(layer) == "mixed(layout='interleaved', alpha=(8,), beta=())"
    x = torch.randn(4, 16)
    layer(x).sum().backward()
    torch.optim.SGD(layer.parameters(), 0.1).step()
    assert (first == 1).all()
    assert (layer.alpha != 1).all()
    before, layer.gain = layer(x), 2.0
    assert torch.equal(layer(x), 2 * before)
    assert not list(swish.module(alpha=nn.Buffer(first)).parameters())
    assert torch.equal(fa.swiglu.module(limit=1.0)(x), fa.swiglu(x, limit=1.0))


def test_a_module_copies_pickles_and_exports(python, tmp_path):
    layer = fa.nn.GatedMLP(8, 16, mixed.module(alpha=positive(16, "cpu"), gain=0.5))
    x = torch.randn(3, 8)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert twin.activation.alpha is not layer.activation.alpha
        assert torch.equal(twin(x), layer(x))
    program = io.BytesIO()
    torch.export.save(torch.export.export(layer, (x,)), program)
    torch.save((layer, program.getvalue(), x, layer(x)), tmp_path / "saved")
    printed = python(f"""
        import io, torch, tests.support.learnable
        layer, program, x, y = torch.load({str(tmp_path / "saved")!r}, weights_only=False)
        exported = torch.export.load(io.BytesIO(program)).module()
        print([torch.equal(f(x), y) for f in (layer, exported)])
    """)
    assert printed == "[True, True]"


def test_what_a_module_refuses():
    with pytest.raises(TypeError, match="alpha is required"):
        swish.module()
    with pytest.raises(TypeError, match="no option 'bias'"):
        swish.module(alpha=torch.ones(()), bias=torch.ones(2))
    with pytest.raises(ValueError, match="attribute 'training'"):
        fa.define(lambda x, *, training=False: x, name="clashing").module()
    with pytest.raises(TypeError, match=r"would not train.*op\.module"):
        fa.nn.MLP(4, 4, swish.bind(alpha=nn.Parameter(torch.ones(()))))


def gated_mlp(recompute=False, last=True):
    def ours(t):
        activation = mixed.bind(alpha=t["alpha"], beta=t["beta"], gain=0.5)
        layer = t["x"], (t["w"], t["w_up"])
        if not last:
            return fa.linear_act(*layer, activation=activation)
        return fa.mlp(*layer, t["w_out"], activation=activation, recompute=recompute)

    def eager(t):
        inputs = [F.linear(t["x"], t[name]) for name in ("w", "w_up")]
        value = unfused(mixed)(*inputs, alpha=t["alpha"], beta=t["beta"], gain=0.5)
        return F.linear(value.to(t["x"].dtype), t["w_out"]) if last else value.to(t["x"].dtype)

    network = mlps.Network()
    network.ours, network.eager = ours, eager
    return network


def mlp_tensors(device, dtype, sizes, shapes, last=True):
    tensors = mlps.Network().tensors(device, dtype, sizes, last=last, bias=False)
    return tensors | dict(zip(("alpha", "beta"), (positive(s, device, dtype) for s in shapes)))


@pytest.mark.parametrize("shapes", [[(72,), (72,)], [(72,), (19, 1)]], ids=str)
@pytest.mark.parametrize("frozen", [(), ("alpha", "beta"), ("x", "w", "w_up", "alpha")], ids=str)
@pytest.mark.parametrize("form", ["mlp", "recompute", "linear_act"])
def test_inside_the_linear_ops(form, frozen, shapes, backend, device):
    last = form != "linear_act"
    tensors = mlp_tensors(device, torch.bfloat16, (2, 19, 40, 72), shapes, last)
    gated_mlp(form == "recompute", last).check(tensors, frozen=frozen)


@pytest.mark.hopper
@pytest.mark.awkward
@pytest.mark.parametrize("sizes", [(300, 64, 328), (5, 64, 72)], ids=str)
@pytest.mark.parametrize("gated", [False, True])
def test_the_epilogues_give_each_column_its_own_value(gated, sizes, kernel_backend, device):
    m, k, n = sizes
    x, *weights, w_out = (
        torch.randint(-4, 5, shape, device=device).div(8).bfloat16()
        for shape in [(m, k), *[(n, k)] * (1 + gated), (k, n)]
    )
    own = {"alpha": positive(2 * n, device)[::2]}
    own |= {"beta": positive((), device, torch.float16)} if gated else {}
    op, inputs = (
        mixed if gated else swish,
        [(x.double() @ w.double().T).bfloat16() for w in weights],
    )
    value = fa.linear_act(x, weights if gated else weights[0], activation=op.bind(**own))
    gradients = torch.ops.fused_act._mlp_backward_learnable(
        *(x, w_out, *(*inputs, None)[:2], list(own.values())),
        activation=f"fused_act_user.{op.__name__}({', '.join(own)})",
    )
    wide = [t.double().requires_grad_() for t in inputs]
    exact = unfused(op)(*wide, **{name: t.double() for name, t in own.items()})
    grad = (x.double() @ w_out.double()).bfloat16().double()
    for result, expected in zip(
        (value, *gradients), (exact, *torch.autograd.grad(exact, wide, grad))
    ):
        assert_accurate(result, Exact(expected, 1e-5))


@pytest.mark.parametrize("saves", ["input", "output"])
@pytest.mark.parametrize("recompute", [False, True])
def test_an_mlps_second_derivatives(recompute, saves, device):
    options = OWN_DERIVATIVES["from_the_output"] if saves == "output" else {}
    op = fa.define(_exponential, name=f"exponential_{saves}", **options)
    tensors = [random(s, device, torch.float64, 0.5) for s in [(2, 3), (4, 3), (2, 4)]]
    tensors = [t.requires_grad_() for t in (*tensors, positive(4, device, torch.float64))]

    def mlp(x, w_in, w_out, rate):
        return fa.mlp(x, w_in, w_out, activation=op.bind(rate=rate), recompute=recompute)

    assert torch.autograd.gradcheck(mlp, tensors, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(mlp, tensors)


@pytest.mark.usefixtures("no_compiled_graphs")
def test_an_mlp_compiles_and_autocast_leaves_its_activations_tensors_alone(device):
    layer = fa.nn.MLP(16, 24, swish.module(alpha=positive(24, device)), device=device)
    x = random((5, 16), device, torch.float32)
    with torch.autocast(device.type, torch.bfloat16):
        values = layer(x), torch.compile(layer, fullgraph=True)(x)
        values += (layer.fc2(layer.activation(layer.fc1(x))),)
    results = [(v, *torch.autograd.grad(v.sum(), layer.activation.alpha)) for v in values]
    for result in results[:2]:
        torch.testing.assert_close(result, results[2], rtol=1e-2, atol=1e-4)


@pytest.mark.parametrize("own", [(), (5, 1), (128,)], ids=str)
@pytest.mark.parametrize("name", ["torch", "triton"])
def test_fp8_output(name, own, triton_runs, device):
    x, bias = random((3, 5, 256), device), random(256, device)
    layer = mixed.module(alpha=positive(own, device), beta=positive(128, device), backend=name)
    with pytest.raises(RuntimeError, match="no derivative"):
        fa.act_quant(x, activation=layer)
    with torch.no_grad():
        q, scale = fa.act_quant(x, activation=layer, bias=bias)
        exact = unfused(mixed)(*(x.float() + bias).chunk(2, -1), alpha=layer.alpha, beta=layer.beta)
    torch.testing.assert_close(scale, exact.abs().amax(-1, keepdim=True) / 448)
    torch.testing.assert_close(q.float(), exact / scale, rtol=2**-4 + 1e-4, atol=2**-9)
