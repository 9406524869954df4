"""linear_act and mlp: values, gradients, what they save, and what they refuse."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor

import fused_act as fa
from tests.mlp.dense.mlps import (
    FORMS,
    GELU,
    SWIGLU,
    Network,
    check_every_element,
    saved_for_backward,
    shifted,
    step,
)
from tests.support.oracle import CASES, Case, packed, random

each_form = pytest.mark.parametrize("form", FORMS)
each_fusion_level = pytest.mark.parametrize("last", [False, True], ids=["linear_act", "mlp"])
each_kind = pytest.mark.parametrize("case", [SWIGLU, GELU, Case("tanh")], ids=repr)
each_recompute = pytest.mark.parametrize("recompute", [False, True], ids=["save", "recompute"])


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_every_activation_with_its_parameters(case, backend, device):
    check_every_element(case, "pair", (37, 40, 72), device)
    # Eager rounds a limit to bfloat16, and would then clip other elements by chance.
    if "limit" in case.parameters:
        case = Case(case.name, **case.parameters | {"limit": 2.75})
    network = Network(case)
    network.check(network.tensors(device))


@each_form
@each_fusion_level
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_every_form_and_dtype(form, last, dtype, backend, device):
    network = Network(form=form)
    network.check(network.tensors(device, dtype, last=last, bias=form != "up_gate"))


@each_kind
def test_recompute_changes_no_gradient(case, backend, device):
    network = Network(case, recompute=True)
    network.check(network.tensors(device))


@pytest.mark.awkward
@pytest.mark.parametrize(
    "sizes", [(1, 8, 8), (3, 5, 7), (65, 72, 200), (17, 136, 9), (130, 44, 104)], ids=str
)
@pytest.mark.parametrize("form", ["pair", "interleaved"])
def test_ragged_sizes(sizes, form, backend, device):
    check_every_element(SWIGLU, form, sizes, device)


@pytest.mark.parametrize(
    "sizes",
    [(0, 16, 24), (2, 0, 16, 24), (4, 0, 24), (4, 16, 0), (64, 96), (2, 3, 5, 16, 24)],
    ids=str,
)
@each_fusion_level
def test_empty_sizes_and_any_rank(sizes, last, backend, device):
    network = Network(form="gate_up")
    network.check(network.tensors(device, sizes=sizes, last=last))


ARRANGEMENTS = {
    "transposed": lambda t: t.T.contiguous().T,
    "padded": lambda t: F.pad(t, (8, 8), value=torch.nan)[:, 8:-8],
    "oddly padded": lambda t: F.pad(t, (0, 1), value=torch.nan)[:, :-1],
    "every other column": lambda t: packed(t, t * torch.nan, "interleaved")[:, ::2],
    "shifted": shifted,
}


@pytest.mark.awkward
@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
@pytest.mark.parametrize("form", ["pair", "gate_up", "interleaved"])
def test_weights_with_any_strides(arrangement, form, backend, device):
    for arrange in (None, ARRANGEMENTS[arrangement]):  # a plan for one must not serve the other
        check_every_element(SWIGLU, form, (20, 40, 72), device, arrange=arrange)


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_input_and_gradient_with_any_strides(arrangement, backend, device):
    network, arrange = Network(), ARRANGEMENTS[arrangement]
    tensors = network.tensors(device)
    grad = random((37, 48), device)
    expected = step(network.ours, tensors, grad)
    results = step(network.ours, tensors | {"x": arrange(tensors["x"])}, arrange(grad))
    assert torch.equal(results["value"], expected["value"])
    torch.testing.assert_close(results, expected)


@each_fusion_level
def test_in_place_use_of_the_result_sum_and_a_second_backward(last, backend, device):
    network = Network()
    tensors = network.tensors(device, sizes=(2, 5, 16, 24), last=last)
    originals = {name: t.requires_grad_().clone() for name, t in tensors.items()}
    total = network.ours(tensors).add_(1).sum()
    runs = [torch.autograd.grad(total, [*tensors.values()], retain_graph=True) for _ in range(2)]
    expected = step(network.ours, tensors, torch.ones_like(network.eager(tensors)))
    torch.testing.assert_close(runs, [[expected[name] for name in tensors]] * 2, rtol=0, atol=0)
    torch.testing.assert_close(tensors, originals, rtol=0, atol=0)


@pytest.mark.parametrize("layout", FORMS[1:])
def test_a_bias_need_not_have_the_weights_form(layout, backend, device):
    x, w, w_up, b, b_up = (Network().tensors(device)[k] for k in ("x", "w", "w_up", "b", "b_up"))
    both = packed(w.T, w_up.T, layout).T.contiguous()

    def run(weight, bias):
        return fa.linear_act(x, weight, bias, activation="swiglu", layout=layout)

    expected = run((w, w_up), (b, b_up))
    torch.testing.assert_close(run((w, w_up), packed(b, b_up, layout)), expected)
    torch.testing.assert_close(run(both, [b, b_up]), expected)
    torch.testing.assert_close(run((w, w_up), (None, b_up)), run((w, w_up), (0 * b, b_up)))


@pytest.mark.parametrize(
    ("activation", "meaning"),
    [
        ("silu", fa.silu),
        ("swish", fa.silu),
        ("relu2", fa.relu_sq),
        ("gelu_new", lambda x: fa.gelu(x, approximate="tanh")),
        ("gelu_tanh_approx", lambda x: fa.gelu(x, approximate="tanh")),
        ("swiglu_oai-tanh", lambda x: fa.swiglu_oai(x, precision="fast")),
        ("glu", lambda x: fa.glu(x, layout="gate_up")),
        ("linear", lambda x: x),
        (None, lambda x: x),
        (fa.geglu, fa.geglu),
        (fa.swiglu.bind(limit=3).bind(limit=1), lambda x: fa.swiglu(x, limit=1.0)),
        (fa.swiglu.bind(limit=None), fa.swiglu),
        (fa.nn.Softplus(2, 1), lambda x: fa.softplus(x, beta=2.0, threshold=1.0)),
        (fa.nn.GLU(), lambda x: fa.glu(x, layout="gate_up")),
    ],
    ids=lambda value: "" if getattr(value, "__name__", "") == "<lambda>" else str(value)[:30],
)
def test_every_way_to_give_an_activation(activation, meaning, device):
    x, weight = random((2, 6, 6), device, torch.float32, scale=1.0)
    expected = meaning(F.linear(x, weight))
    w_out = random((5, expected.shape[-1]), device, torch.float32)
    for same in (activation, pickle.loads(pickle.dumps(activation))):
        assert torch.equal(fa.linear_act(x, weight, activation=same), expected)
        assert torch.equal(fa.mlp(x, weight, w_out, activation=same), F.linear(expected, w_out))


@pytest.mark.parametrize(
    "op", [torch.ops.fused_act.reglu, torch.ops.fused_act.reglu.default], ids=str
)
def test_an_op_of_torch_ops_serves_too(op, device):
    def function(x):
        return fa.linear_act(x, x, activation=op)

    x = random((8, 8), device)
    for same in (function, torch.compile(function, backend="eager", fullgraph=True)):
        assert torch.equal(same(x), fa.linear_act(x, x, activation="reglu"))


def test_a_users_activation_and_its_redefinition(backend, device):
    network = Network()
    tensors = network.tensors(device, bias=False, last=False)
    for power in (2, 3):

        def powered(gate, up, *, gain=1.0, label="", flip=False):
            return gain * len(label) * (-1 if flip else 1) * torch.tanh(gate) ** power * up  # noqa: B023

        activation = fa.define(powered).bind(gain=0.5, label="a'b\")", flip=True)
        weights = tensors["w"], tensors["w_up"]
        expected = activation(*(F.linear(tensors["x"], weight) for weight in weights))
        result = fa.linear_act(tensors["x"], weights, activation=activation)
        assert (result - expected).norm() <= 2e-3 * expected.norm()


M, K, N = 37, 40, 72
X, HIDDEN = M * K, M * N
SAVED = [
    (Network(), (), [X, HIDDEN, HIDDEN]),
    (Network(form="interleaved"), (), [X, 2 * HIDDEN]),
    (Network(GELU), (), [X, HIDDEN]),
    (Network(Case("relu")), (), [X, HIDDEN]),
    (Network(recompute=True), (), [X]),
    (Network(recompute=True), ("x",), [X]),
    (Network(Case("relu"), recompute=True), (), [X]),
    (Network(), ("w", "w_up", "w_out"), [HIDDEN, HIDDEN]),
    (Network(), ("x", "w", "w_up"), [HIDDEN]),
    (Network(recompute=True), ("x", "w", "w_up"), [X]),
]


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(("network", "frozen", "expected"), SAVED, ids=range(len(SAVED)))
def test_what_is_saved_for_backward(network, frozen, expected, compiled, device):
    torch.compiler.reset()
    function = network.ours
    if compiled:
        function = torch.compile(function, backend="aot_eager_decomp_partition", fullgraph=True)
    tensors = network.tensors(device, bias=False)
    network.check(tensors, function, frozen)
    tensors = {name: t.requires_grad_(name not in frozen) for name, t in tensors.items()}
    assert saved_for_backward(function, tensors) == expected


def test_the_identity_recomputes_too(device):
    tensors = {k: t.requires_grad_() for k, t in Network(GELU).tensors(device, bias=False).items()}

    def run(t):
        return fa.mlp(t["x"], t["w"], t["w_out"], activation=None, recompute=True)

    assert sum(saved_for_backward(run, tensors)) == X


@pytest.mark.parametrize(
    ("frozen", "matmuls"),
    [
        ((), 9),
        (("x",), 7),
        (("w", "w_up", "w_out"), 6),
        (("x", "w_up", "w_out"), 5),
        (("x", "w", "w_up"), 4),
        (("x", "w", "w_up", "w_out"), 3),
    ],
    ids=str,
)
def test_frozen_tensors_cost_no_matmul(frozen, matmuls, device):
    network = Network()
    tensors = network.tensors(device, bias=False)
    network.check(tensors, frozen=frozen)
    grad = torch.ones(M, K + 8, device=device)
    with fa.backend("torch"), torch.profiler.profile() as profile:
        step(network.ours, tensors, grad, frozen)
    names = [event.name for event in profile.events()]
    assert sum(map(names.count, ("aten::mm", "aten::addmm", "aten::addmm_"))) == matmuls


@each_fusion_level
@pytest.mark.parametrize("case", [SWIGLU, Case("softplus")], ids=repr)
@pytest.mark.parametrize("narrow", [(), ("w", "w_up", "w_out"), ("x",)], ids=str)
def test_autocast_gives_the_unfused_dtypes(case, last, narrow, device):
    network = Network(case)
    tensors = network.tensors(device, torch.float32, last=last)
    tensors |= {name: tensors[name].bfloat16() for name in narrow if name in tensors}
    with torch.autocast(device.type, torch.bfloat16):
        network.check(tensors)


def test_a_backward_under_autocast_keeps_the_forwards_dtype(device):
    network = Network()
    tensors = network.tensors(device, torch.float32)
    expected = step(network.ours, tensors, torch.ones(M, K + 8, device=device))
    total = network.ours(tensors | {"x": tensors["x"].requires_grad_()}).sum()
    with torch.autocast(device.type, torch.bfloat16):
        total.backward()
    assert torch.equal(tensors["x"].grad, expected["x"])


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return 2 * result.as_subclass(torch.Tensor) if function is F.linear else result


@each_recompute
def test_a_wrapped_weight_goes_through_its_own_linear(recompute, device):
    network = Network(form="interleaved", recompute=recompute)
    tensors = network.tensors(device, torch.float32, bias=False)
    result = network.ours(tensors | {"w": tensors["w"].as_subclass(Doubling)})
    torch.testing.assert_close(result, network.ours(tensors | {"w": 2 * tensors["w"]}))
    two = TwoTensor(tensors["w"], 2 * tensors["w"])
    torch.testing.assert_close(network.ours(tensors | {"w": two}).b, result)


class Subclassed(fa.nn.SiLU):
    def forward(self, input):
        return 2 * super().forward(input)


def ones(*shape, **options):
    return torch.ones(shape, **options)


BAD = [
    (lambda: {"w_in": ones(12, 5)}, ValueError, r"\(outputs, features\).*\(3, 4\) and \(12, 5\)"),
    (lambda: {"w_in": ones(4)}, ValueError, "w_in .outputs, features."),
    (lambda: {"x": ones()}, ValueError, r"x must be \(\.\.\., features\)"),
    (lambda: {"w_in": ones(13, 4)}, ValueError, "even number of rows, not 13"),
    (lambda: {"w_in": (ones(6, 4), ones(5, 4))}, ValueError, r"w_up must be \(6, 4\)"),
    (lambda: {"w_in": [ones(6, 4)] * 3}, ValueError, r"\(gate, up\) pair, not 3"),
    (lambda: {"w_in": torch.nn.Linear(4, 12)}, TypeError, r"not Linear\. Pass its \.weight"),
    (lambda: {"b_in": ones(6)}, ValueError, r"b_in must be \(12,\)"),
    (lambda: {"b_in": (ones(6), ones(5))}, ValueError, "12 weight rows need as many biases"),
    (lambda: {"w_out": ones(2, 12)}, ValueError, r"gives 6 features.*not \(2, 12\)"),
    (lambda: {"b_out": 0.5}, TypeError, "b_out must be a tensor, not float"),
    (lambda: {"b_out": ones(1)}, ValueError, r"b_out must be \(2,\)"),
    (
        lambda: {"w_in": ones(12, 4).half()},
        TypeError,
        "x is torch.float32 and w_in is torch.float16",
    ),
    (lambda: {"w_out": ones(2, 6).double()}, TypeError, "w_out is torch.float64"),
    (lambda: {"x": ones(3, 4).int()}, TypeError, "x must be float16"),
    (lambda: {"w_out": ones(2, 6, device="meta")}, ValueError, "w_out is on meta"),
    (lambda: {"w_in": [ones(6, 4)] * 2, "activation": "silu"}, ValueError, "such as 'swiglu'"),
    (lambda: {"w_in": [ones(6, 4)] * 2, "activation": None}, ValueError, "gated activation"),
    (lambda: {"activation": "logaddexp"}, ValueError, "Pass a pair of weights"),
    (lambda: {"activation": "swishy"}, ValueError, "Unknown activation 'swishy'.*swiglu"),
    (lambda: {"activation": "softcap"}, TypeError, "cap is required"),
    (lambda: {"activation": torch.sin}, TypeError, "fa.define makes an op"),
    (lambda: {"activation": Subclassed()}, ValueError, "its own forward"),
    (lambda: {"activation": fa.nn.GLU(dim=0)}, ValueError, "other than the last"),
    (lambda: {"activation": fa.nn.GLU(layout="up_gate")}, ValueError, "that layout too"),
    (lambda: {"activation": fa.swiglu.bind(limit=-1)}, ValueError, "at least 0"),
    (lambda: {"activation": fa.swiglu.bind(bias=ones(12))}, TypeError, "cannot be bound"),
    (lambda: {"activation": fa.swiglu.bind(backend="cute")}, RuntimeError, "cannot serve"),
    (lambda: {"layout": "halves"}, ValueError, "layout must be one of"),
]


@pytest.mark.parametrize("mode", ["inference", "training", "fake"])
@pytest.mark.parametrize(("change", "error", "message"), BAD, ids=[row[2] for row in BAD])
def test_bad_input(change, error, message, mode):
    def call():
        x = ones(3, 4, requires_grad=mode == "training")
        good = {"x": x, "w_in": ones(12, 4), "w_out": ones(2, 6), "activation": "swiglu"}
        return fa.mlp(**(good | change()))

    with (
        FakeTensorMode() if mode == "fake" else torch.enable_grad(),
        pytest.raises(error, match=message),
    ):
        call()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation": "swiglu(limit"}, "must look like"),
        ({"activation": "swiglu(limit=print())"}, "must look like"),
        ({"activation": "glu(layout='up_gate')"}, "layout is not one"),
        ({"activation": "swiglu(limit)"}, "needs 1 scalars"),
        ({"activation": "swiglu", "precision": "exact"}, "precision must be one of"),
    ],
    ids=str,
)
def test_bad_options_of_the_op_itself(options, message):
    with pytest.raises(ValueError, match=message):
        torch.ops.fused_act.linear_act(ones(3, 4), ones(12, 4), **options)
