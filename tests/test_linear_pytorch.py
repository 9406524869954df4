"""The linear ops and the MLP layers with the rest of PyTorch."""

import copy
import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import fused_act as fa
from fused_act.internals import pytorch
from tests.compilation import Recorder
from tests.environment import ROOT
from tests.mlps import GELU, SWIGLU, Calls, Network, saved_for_backward
from tests.oracle import Case, random

ops = torch.ops.fused_act
NETWORKS = [
    Network(),
    Network(Case("swiglu_oai", limit=7.0), "interleaved", recompute=True),
    Network(Case("gelu", approximate="tanh")),
    Network(Case("tanh")),
]
each_network = pytest.mark.parametrize("network", NETWORKS, ids=lambda n: repr(n.case))
each_fusion_level = pytest.mark.parametrize("last", [False, True], ids=["linear_act", "mlp"])

pytestmark = pytest.mark.usefixtures("no_compiled_graphs")


def test_schemas_last():
    layer = (
        "Tensor x, Tensor weight, Tensor? bias=None, Tensor? up_weight=None, Tensor? up_bias=None"
    )
    options = (
        '*, str activation, float[]? scalars=None, str layout="gate_up", str precision="accurate", '
        "str? backend=None"
    )
    for schema in (
        f"linear_act({layer}, {options}) -> Tensor",
        f"_linear_act_for_backward({layer}, Tensor? after=None, {options}) -> Tensor[]",
        "mlp(Tensor x, Tensor w_in, Tensor w_out, Tensor? b_in=None, Tensor? b_out=None, "
        f"Tensor? w_up=None, Tensor? b_up=None, {options}, bool recompute=False) -> Tensor",
        f"_mlp_backward(Tensor grad, Tensor w_out, Tensor x, Tensor? up=None, {options}, "
        "bool return_value=False) -> Tensor[]",
    ):
        assert str(getattr(ops, schema.partition("(")[0]).default._schema) == f"fused_act::{schema}"


def test_opcheck(device):
    x, w, b, w_up, b_up, w_out, b_out = Network().tensors(device, sizes=(3, 2, 16, 24)).values()
    x, options = x.transpose(0, 1), {"activation": "swiglu(limit)", "scalars": [3.0]}
    saved = ops._linear_act_for_backward(x, w, b, w_up, b_up, **options)[:2]
    calls = [
        (ops._linear_act_for_backward, (x, w, b), options),
        (ops._mlp_backward, (x, w_out[:16], *saved), options | {"return_value": True}),
        (ops.mlp, (x, w, w_out, b, b_out, w_up, b_up), options),
        (ops.linear_act, (x.clone().requires_grad_(), w, b, w_up, b_up), options),
        (ops.mlp, (x.clone().requires_grad_(), w, w_out, b, b_out, w_up, b_up), options),
    ]
    for op, *arguments in calls:
        assert set(torch.library.opcheck(op.default, *arguments).values()) == {"SUCCESS"}


@each_network
@each_fusion_level
@pytest.mark.parametrize("frozen", [(), ("w", "w_up", "w_out")], ids=["trainable", "frozen"])
def test_derivatives_of_both_orders_and_modes(network, last, frozen, device):
    tensors = network.tensors(device, torch.float64, sizes=(2, 3, 2), last=last)
    inputs = [t.div(2).requires_grad_(name not in frozen) for name, t in tensors.items()]

    def function(*values):
        return network.ours(dict(zip(tensors, values)))

    options = {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, **options)


@each_network
def test_torch_func(network, device):
    tensors = network.tensors(device, torch.float64, sizes=(2, 3, 4))
    stacked = {name: torch.stack([t, 2 * t]) for name, t in tensors.items()}

    def observe(function):
        return [
            torch.func.vmap(function)(stacked),
            torch.func.vmap(torch.func.grad(lambda t: function(t).sum()))(stacked),
            torch.func.jvp(function, (tensors,), (tensors,)),
            torch.func.jacrev(function)(tensors),
        ]

    torch.testing.assert_close(observe(network.ours), observe(network.eager))


def test_forward_mode_inside_a_compiled_function(monkeypatch, device):
    monkeypatch.setattr(pytorch, "_compiled_forward_mode", False)
    network = Network()
    tensors = network.tensors(device, torch.float32)

    def tangent(function):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(tensors["x"], tensors["x"])
            return forward_ad.unpack_dual(function({**tensors, "x": dual})).tangent

    result = torch.compile(tangent, backend="eager", fullgraph=True)(network.ours)
    torch.testing.assert_close(result, tangent(network.eager), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant, device):
    layer, x = fa.nn.GatedMLP(16, 24, device=device), random((5, 16), device, torch.float32)

    def gradients(function):
        layer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16):
            function(x.detach().requires_grad_()).sum().backward()
        return [parameter.grad for parameter in layer.parameters()]

    checkpointed = gradients(lambda x: checkpoint(layer, x, use_reentrant=reentrant))
    torch.testing.assert_close(checkpointed, gradients(layer), rtol=0, atol=0)


def test_a_checkpoint_does_not_repeat_the_last_matmul(device):
    layer, x = fa.nn.GatedMLP(16, 24, device=device), torch.ones(5, 16, device=device)

    def matmuls(function):
        with Calls() as calls:
            function(x).sum().backward()
        return calls.names.count("mm"), calls.names.count("_linear_act_for_backward")

    assert matmuls(layer) == (4, 1)
    assert matmuls(lambda x: checkpoint(layer, x, use_reentrant=False)) == (4, 2)


def test_selective_checkpointing_can_save_the_fused_gemm(device):
    network, saved = Network(), [ops._linear_act_for_backward.default]
    policy = functools.partial(create_selective_checkpoint_contexts, saved)
    block = functools.partial(checkpoint, network.ours, use_reentrant=False, context_fn=policy)
    with Calls() as calls:
        network.check(network.tensors(device), block)
    assert calls.names.count("_linear_act_for_backward") == 1


@each_network
@each_fusion_level
@pytest.mark.parametrize("where", ["device", "meta"])
def test_flops_are_those_of_the_unfused_layers(network, last, where, device):
    tensors = network.tensors(
        device if where == "device" else where, sizes=(3, 5, 8, 16), last=last
    )

    def count(function, training):
        leaves = {name: t.detach().requires_grad_() for name, t in tensors.items()}
        with torch.inference_mode(not training), FlopCounterMode(display=False) as counter:
            value = function(leaves)
            if training:
                value.sum().backward()
        return counter.get_total_flops()

    recomputed = 2 * 15 * tensors["w"].numel() if network.recompute and last else 0
    assert count(network.ours, False) == count(network.eager, False) > 0
    assert count(network.ours, True) == count(network.eager, True) + recomputed


def test_flops_are_counted_if_the_counter_is_imported_first(python):
    printed = python("""
        import torch
        from torch.utils.flop_counter import FlopCounterMode
        import fused_act as fa
        with FlopCounterMode(display=False) as counter:
            fa.linear_act(torch.ones(3, 5), torch.ones(7, 5), activation="relu")
        print(counter.get_total_flops())
    """)
    assert printed == str(2 * 3 * 5 * 7)


@each_network
@each_fusion_level
def test_one_dynamic_graph(network, last, device):
    recorder = Recorder()
    compiled = recorder.compile(network.ours, dynamic=True)
    for rows in (37, 300):
        network.check(network.tensors(device, sizes=(rows, 40, 72), last=last), compiled)
    assert len(recorder.graphs) == 2
    assert all(recorder.graphs)


@pytest.mark.parametrize("recompute", [False, True])
def test_inductor(recompute, device):
    network = Network(recompute=recompute)
    compiled, tensors = torch.compile(network.ours, fullgraph=True), network.tensors(device)
    network.check(tensors, compiled)
    sizes = saved_for_backward(compiled, {k: t.requires_grad_() for k, t in tensors.items()})
    assert sizes == [37 * 40] + [37 * 72] * (0 if recompute else 2)


def test_a_compiled_graph_follows_floats_and_the_back_end(device):
    def function(x, limit):
        return fa.linear_act(x, x, activation=fa.swiglu.bind(limit=limit))

    recorder, x = Recorder(), random((8, 8), device)
    compiled = recorder.compile(function, dynamic=True)
    for limit in (1.0, 2.5, 0.3):
        assert torch.equal(compiled(x, limit), function(x, limit))
    with fa.backend("torch"):
        compiled(x, 0.3)
    assert recorder.backends()[-2:] == ["auto", "torch"]


def test_an_exported_and_a_pickled_layer_load_in_a_new_process(python, tmp_path):
    layer, x = fa.nn.GatedMLP(8, 16, fa.geglu.bind(approximate="none")), torch.ones(4, 8)
    model = torch.nn.Sequential(layer, fa.nn.MLP(8, 16, fa.nn.Softcap(0.1), recompute=True))
    program = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    assert program.graph_module.code.count("fused_act.mlp") == 2
    torch.export.save(program, tmp_path / "model.pt2")
    torch.save(model, tmp_path / "model.pt")
    printed = python(f"""
        import torch
        pickled = torch.load({str(tmp_path / "model.pt")!r}, weights_only=False)
        for model in pickled, torch.export.load({str(tmp_path / "model.pt2")!r}).module():
            x = torch.ones(3, 8, requires_grad=True)
            print(torch.autograd.grad(model(x).sum(), x)[0].tolist())
    """)
    x = torch.ones(3, 8, requires_grad=True)
    assert printed.splitlines() == [str(torch.autograd.grad(model(x).sum(), x)[0].tolist())] * 2


def test_layers_saved_by_release_0_2():
    with open(ROOT / "tests" / "data" / "mlps-0.2.0.pickle", "rb") as file:
        model, x, expected = pickle.load(file)
    assert [type(layer) for layer in model] == [fa.nn.GatedMLP] * 2 + [fa.nn.MLP] * 2
    assert [layer.recompute for layer in model] == [False, True] * 2
    torch.testing.assert_close(model(x), expected)


class LlamaMLP(torch.nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.gate_proj, self.up_proj = (torch.nn.Linear(16, 24, bias) for _ in range(2))
        self.down_proj = torch.nn.Linear(24, 16, bias)

    def forward(self, x):
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


def observe(model, x):
    value = model(x)
    return [value, *torch.autograd.grad(value.square().sum(), [x, *model.parameters()])]


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("recompute", [False, True])
def test_a_gated_mlp_is_llamas(bias, recompute, device):
    llama, x = LlamaMLP(bias).to(device), torch.randn(2, 3, 16, device=device, requires_grad=True)
    layer = fa.nn.GatedMLP(16, 24, bias=bias, recompute=recompute, device=device)
    layer.load_state_dict(llama.state_dict())
    for same in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        with Calls() as calls:
            torch.testing.assert_close(observe(same, x), observe(llama, x))
        assert calls.names.count("_linear_act_for_backward") == 1
        assert calls.names.count("linear_act") == recompute


@pytest.mark.parametrize("activation", ["gelu", fa.nn.ReLU(inplace=True), None], ids=str)
def test_an_mlp_is_its_parts(activation, device):
    layer = fa.nn.MLP(16, 24, activation, device=device, dtype=torch.float64)
    middle = {"gelu": torch.nn.GELU(), None: torch.nn.Identity()}.get(activation, torch.nn.ReLU())
    x = random((5, 16), device, torch.float64).requires_grad_()
    assert list(layer.state_dict()) == ["fc1.weight", "fc1.bias", "fc2.weight", "fc2.bias"]
    parts = torch.nn.Sequential(layer.fc1, middle, layer.fc2)
    torch.testing.assert_close(observe(layer, x), observe(parts, x))


class Adapter(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) + 1


WRAPPERS = {
    "subclass": lambda m: setattr(m.up_proj, "__class__", Adapter),
    "hook": lambda m: m.gate_proj.register_forward_hook(lambda _, x, y: 2 * y),
    "pre-hook": lambda m: m.down_proj.register_forward_pre_hook(lambda _, x: -x[0]),
    "backward hook": lambda m: m.up_proj.register_full_backward_hook(lambda _, x, y: (3 * x[0],)),
    "forward": lambda m: setattr(
        m.down_proj, "forward", lambda x: -F.linear(x, m.down_proj.weight)
    ),
    "parametrised": lambda m: torch.nn.utils.parametrizations.weight_norm(m.up_proj),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("recompute", [False, True])
def test_a_wrapped_projection_is_never_bypassed(wrapper, recompute, device):
    llama, x = LlamaMLP(False).to(device), torch.randn(3, 16, device=device, requires_grad=True)
    layer = fa.nn.GatedMLP(16, 24, recompute=recompute, device=device)
    layer.load_state_dict(llama.state_dict())
    layer(x)
    for model in (llama, layer):
        WRAPPERS[wrapper](model)
    torch.testing.assert_close(observe(layer, x), observe(llama, x))


def test_torch_fx_traces_the_layers(device):
    model = torch.nn.Sequential(fa.nn.GatedMLP(4, 8), fa.nn.MLP(4, 8)).to(device)
    x = torch.ones(3, 4, device=device)
    torch.testing.assert_close(torch.fx.symbolic_trace(model)(x), model(x))


def test_a_hooked_activation_is_called(device):
    layer, x = fa.nn.MLP(4, 8, fa.nn.SiLU(), device=device), torch.ones(4, device=device)
    layer.activation.register_forward_hook(lambda _, x, y: 0 * y)
    assert torch.equal(layer(x), layer.fc2.bias)


def test_a_layer_refuses_the_other_kind_of_activation():
    with pytest.raises(ValueError, match=r"gate and up, such as 'swiglu'.*not 'silu'"):
        fa.nn.GatedMLP(4, 8, "silu")
    with pytest.raises(ValueError, match=r"one input.*not 'swiglu'"):
        fa.nn.MLP(4, 8, "swiglu")


@pytest.mark.parametrize("case", [SWIGLU, GELU], ids=repr)
def test_the_meta_device(case):
    network = Network(case)
    tensors = {name: t.requires_grad_() for name, t in network.tensors("meta").items()}
    network.ours(tensors).sum().backward()
    assert all(t.grad.shape == t.shape for t in tensors.values())
