"""What holds for the dense ops and their layers alone."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F

import fused_act as fa
from tests.mlp.forms import over
from tests.mlp.modules import HIDDEN, TOKENS, WIDTH, Llama
from tests.mlp.observing import flops_of, saved_sizes
from tests.support.calls import Calls
from tests.support.oracle import random

ops = torch.ops.fused_act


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
        "mlp(Tensor x, Tensor w_in, Tensor w_out, Tensor? b_in=None, Tensor? b_out=None, "
        f"Tensor? w_up=None, Tensor? b_up=None, {options}, bool recompute=False) -> Tensor",
    ):
        assert str(getattr(ops, schema.partition("(")[0]).default._schema) == f"fused_act::{schema}"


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


def observe(model, x):
    value = model(x)
    return [value, *torch.autograd.grad(value.square().sum(), [x, *model.parameters()])]


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("recompute", [False, True])
def test_a_gated_mlp_is_llamas(bias, recompute, device):
    llama, x = Llama(bias).to(device), torch.randn(2, 3, 16, device=device, requires_grad=True)
    layer = fa.nn.GatedMLP(16, 24, bias=bias, recompute=recompute, device=device)
    layer.load_state_dict(llama.state_dict())
    for same in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        with Calls() as calls:
            torch.testing.assert_close(observe(same, x), observe(llama, x))
        assert calls.ours
        assert flops_of(observe, same, x) == (9 + 2 * recompute) * 2 * 6 * HIDDEN * WIDTH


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
    llama, x = Llama(False).to(device), torch.randn(3, 16, device=device, requires_grad=True)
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


@pytest.mark.usefixtures("no_compiled_graphs")
@over(["pair", "recompute"])
def test_what_inductor_saves(twins):
    module, x = twins.ours.bfloat16(), twins.input().bfloat16().requires_grad_()
    preactivations = [] if twins.form.has("recompute") else [TOKENS * WIDTH] * 2
    compiled = torch.compile(module, fullgraph=True)
    assert saved_sizes(module, x, compiled) == [TOKENS * HIDDEN, *preactivations]
