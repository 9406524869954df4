"""bias and row_scale on the elementwise ops."""

import pytest
import torch
from torch.func import grad, jacfwd, jacrev, vmap

import fused_act as fa
from fused_act.backends.problems import LAYOUTS, split
from tests.support.compilation import compiled_step
from tests.support.gradients import check_numerically, doubles, step
from tests.support.oracle import OPS, Case, Exact, assert_accurate, packed, random

SWIGLU = Case("swiglu")
NAMES = ("x", "up", "bias", "row_scale")


def tensors_for(case, shape, device, form="gate_up", given=("bias", "row_scale")):
    """For an output of that shape. The scales are float32, as a router's weights are."""
    width = shape[-1] * (2 if case.gated and form != "split" else 1)
    tensors = {"x": random((*shape[:-1], width), device)}
    if case.arity == 2 and width == shape[-1] and (form == "split" or not case.gated):
        tensors["up"] = random(shape, device)
    elif "bias" in given:
        tensors["bias"] = random(width, device, scale=1.0)
    if "row_scale" in given:
        tensors["row_scale"] = random(shape[:-1], device, torch.float32, scale=1.0)
    return tensors


def run(case, tensors, incoming, form="gate_up", frozen=()):
    """The value, and the gradient of each tensor that is not frozen."""
    leaves = {name: t.detach().requires_grad_(name not in frozen) for name, t in tensors.items()}
    options = {"layout": form} if case.gated and form != "split" else {}
    value = case(**leaves, **options)
    trainable = {name: t for name, t in leaves.items() if t.requires_grad}
    gradients = torch.autograd.grad(value, list(trainable.values()), incoming)
    return {"value": value.detach(), **dict(zip(trainable, gradients))}


def check(case, tensors, incoming, form="gate_up", frozen=(), results=None):
    results = results or run(case, tensors, incoming, form, frozen)
    x, up, bias, scales = (tensors[n].double() if n in tensors else None for n in NAMES)
    is_packed = case.arity == 2 and up is None
    x = x if bias is None else x + bias
    inputs = split(x, form) if is_packed else [x, up][: case.arity]
    column = 1.0 if scales is None else scales.view(*incoming.shape[:-1], 1)
    # With scales, no rounded output is saved for a gradient to be taken from.
    output = results["value"] if scales is None else case.exact(inputs, x.new_ones(()), x)[0].value
    value, *slopes = case.exact(inputs, incoming.double() * column, output)
    if is_packed:
        slopes = [Exact(*(packed(*pair, form) for pair in zip(*map(_fields, slopes))))]
    # The float32 sum of x and a bias is rounded, which a steep function magnifies.
    free = value.free + 1e-5 * value.value.abs() * (bias is not None)
    exact = {"value": Exact(value.value * column, free * abs(column)), **dict(zip(NAMES, slopes))}
    if bias is not None:
        exact["bias"] = _summed(*_fields(slopes[0]), lambda t: t.sum_to_size(bias.shape))
    if scales is not None:
        terms = incoming.double() * value.value, free * incoming.abs()
        exact["row_scale"] = _summed(*terms, lambda t: t.sum(-1).view(scales.shape))
    for name, result in results.items():
        assert result.dtype == (incoming if name == "value" else tensors[name]).dtype
        if result.dtype == torch.float32 and name in ("bias", "row_scale"):
            assert ((result - exact[name].value).abs() <= exact[name].free).all()
        else:
            assert_accurate(result, exact[name])
    return results


def _fields(exact):
    return exact.value, exact.free


def _summed(terms, free, total):
    """A float32 sum may be off by a few ulps of its terms, and a 16-bit one by far more."""
    return Exact(total(terms), total(free + 5e-6 * terms.abs()))


@pytest.mark.parametrize("case", [*OPS, Case("swiglu_oai", limit=7.0)], ids=repr)
def test_every_op(case, backend, device):
    check(case, tensors_for(case, (2, 5, 72), device), random((2, 5, 72), device))


@pytest.mark.dispatch
@pytest.mark.parametrize("name", ["relu", "tanh"])
def test_the_output_is_saved_unless_it_is_scaled(name, backend, device):
    case, incoming = Case(name), random((5, 24), device)
    for given in (["bias"], ["row_scale"]):
        tensors, saved = tensors_for(case, (5, 24), device, given=given), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):  # noqa: B023
            value = check(case, tensors, incoming)["value"]
        first = value if "bias" in given else tensors["x"]
        assert [t.data_ptr() for t in saved] == [first.data_ptr(), tensors[given[0]].data_ptr()]


@pytest.mark.awkward
@pytest.mark.parametrize("form", ["split", *LAYOUTS])
@pytest.mark.parametrize("shape", [(0, 64), (4, 0), (1,), (3, 1), (37, 259), (70, 512)], ids=str)
def test_layouts_and_awkward_shapes(form, shape, backend, device):
    check(SWIGLU, tensors_for(SWIGLU, shape, device, form), random(shape, device), form)


@pytest.mark.awkward
def test_tall_programs_and_a_deep_grid(on_triton, monkeypatch, device):
    monkeypatch.setattr("fused_act.backends.triton.sums._PROGRAMS_PER_PROCESSOR", 1)
    monkeypatch.setattr("fused_act.backends.launches.MAX_GRID_HEIGHT", 3)
    for shape, frozen in [((211, 512), ()), ((211, 256), ["bias"]), ((1301, 24), ())]:
        check(SWIGLU, tensors_for(SWIGLU, shape, device), random(shape, device), frozen=frozen)


@pytest.mark.dispatch
@pytest.mark.parametrize(
    "frozen", [["x"], ["bias"], ["row_scale"], ["x", "bias"], ["bias", "row_scale"]], ids=str
)
def test_frozen_tensors(frozen, backend, device):
    check(SWIGLU, tensors_for(SWIGLU, (6, 40), device), random((6, 40), device), frozen=frozen)


def test_strides_change_no_bit(backend, device):
    tensors, incoming = tensors_for(SWIGLU, (3, 11, 264), device), random((3, 11, 264), device)
    tensors["bias"], tensors["row_scale"] = tensors["bias"].float(), tensors["row_scale"][..., None]
    expected = check(SWIGLU, tensors, incoming)

    def scattered(t):
        order = list(reversed(range(t.ndim)))
        return torch.stack([t.permute(order)] * 2, -1)[..., 1].permute(order)

    results = run(SWIGLU, {name: scattered(t) for name, t in tensors.items()}, scattered(incoming))
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


def test_scales_beside_a_broadcast_input_and_the_gradient_of_sum(backend, device):
    tensors = tensors_for(SWIGLU, (6, 40), device, "split") | {"up": random(40, device)}
    check(SWIGLU, tensors, random((), device).expand(6, 40), "split")


def test_the_backward_can_return_the_value(backend, device):
    tensors, incoming = tensors_for(SWIGLU, (6, 40), device), random((6, 40), device)
    *gradients, value = torch.ops.fused_act._swiglu_backward(incoming, **tensors, return_value=True)
    check(SWIGLU, tensors, incoming, results={"value": value, **dict(zip(tensors, gradients))})


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(4099, 2560), (65536, 768)], ids=str)
def test_large_sums_are_exact_and_repeat(shape, device):
    tensors, incoming = tensors_for(SWIGLU, shape, device), random(shape, device)
    first = check(SWIGLU, tensors, incoming)
    for _ in range(5):
        torch.testing.assert_close(run(SWIGLU, tensors, incoming), first, rtol=0, atol=0)


def with_both(case):
    return lambda x, bias, scales: case(x, bias=bias, row_scale=scales)


@pytest.mark.dispatch
def test_gradcheck(device):
    for name in ("swiglu", "sigmoid"):
        check_numerically(with_both(Case(name)), doubles(device, (2, 4), (4,), (2,)))
    check_numerically(lambda x, bias: fa.tanh(x, bias=bias), doubles(device, (2, 3), (3,)))


@pytest.mark.dispatch
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jacrev(f, (0, 1, 2)),
        lambda f: jacfwd(f, (0, 1, 2)),
        lambda f: lambda x, b, s: vmap(f, (None, 0, None))(x, x, s),
        lambda f: vmap(grad(lambda *inputs: f(*inputs).sum(), (0, 1, 2)), (0, None, 0)),
    ],
    ids=["jacrev", "jacfwd", "vmap", "vmap_grad"],
)
def test_torch_func(transform, device):
    inputs = [t.detach() for t in doubles(device, (3, 4), (4,), (3,))]

    def unfused(x, bias, scales):
        return fa.swiglu(x + bias) * scales[..., None]

    torch.testing.assert_close(transform(with_both(SWIGLU))(*inputs), transform(unfused)(*inputs))


def test_opcheck(device):
    tensors = {name: t.requires_grad_() for name, t in tensors_for(SWIGLU, (3, 8), device).items()}
    arguments = tensors["x"], None, tensors["bias"], tensors["row_scale"]
    report = torch.library.opcheck(torch.ops.fused_act.swiglu.default, arguments)
    assert set(report.values()) == {"SUCCESS"}


def test_inductor_takes_the_forward_and_leaves_us_the_sums(no_compiled_graphs, device):
    inputs = [random(shape, device, torch.float32, 1.0) for shape in [(2, 6, 40), 40, (2, 6)]]
    results, calls, _ = compiled_step(with_both(Case("tanh")), inputs, dynamic=True)
    assert calls == [[], ["_tanh_backward"]]
    torch.testing.assert_close(results, step(with_both(Case("tanh")), inputs))
