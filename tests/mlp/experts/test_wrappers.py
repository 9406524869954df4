"""The experts where the kernels cannot serve: wrapped weights, DTensors and second derivatives."""

import pytest
import torch
from torch.distributed import _functional_collectives as collectives
from torch.distributed.tensor import Replicate, Shard
from torch.utils.flop_counter import FlopCounterMode

import fused_act as fa
from tests.mlp.experts.cases import OPS, Mixture, gradient_for, trainable
from tests.support.calls import Calls
from tests.support.dtensors import spread, whole
from tests.support.ranks import mesh, on_ranks, pools  # noqa: F401

each_op = pytest.mark.parametrize("op", OPS)


class Wrapped(torch.Tensor):
    """Its results are plain tensors, as a quantised weight's are."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))


def wrapped(tensors):
    return tensors | {"w": tensors["w"].as_subclass(Wrapped)}


def flops(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


@each_op
def test_wrapped_weights_meet_only_their_own_rows(op, device):
    mixture = Mixture(op)
    tensors = mixture.tensors(device, torch.float64, counts=(4, 0, 6, 2))
    torch.testing.assert_close(mixture.ours(wrapped(tensors)), mixture.ours(tensors))
    assert flops(lambda: mixture.ours(wrapped(tensors))) == flops(lambda: mixture.ours(tensors))


def test_wrapped_weights_follow_autocast_and_recompute(device):
    mixture = Mixture(recompute=True)
    tensors = trainable(mixture.tensors(device, torch.float32))
    with torch.autocast(device.type, torch.bfloat16):
        assert mixture.ours(wrapped(tensors)).dtype == torch.bfloat16
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        mixture.ours(wrapped(tensors))
    given = {t.untyped_storage().data_ptr() for t in tensors.values()}
    assert {t.untyped_storage().data_ptr() for t in saved if t.numel()} <= given


@each_op
def test_a_gradient_with_a_graph_costs_what_the_routed_rows_do(op, device):
    mixture = Mixture(op)
    tensors = trainable(mixture.tensors(device, torch.float64, counts=(2,) * 12))
    y, forward = mixture.ours(tensors), flops(lambda: mixture.ours(tensors))

    def gradient():
        torch.autograd.grad(y, tensors["x"], gradient_for(tensors), create_graph=True)

    assert forward < flops(gradient) <= 2 * forward


def test_offsets_are_checked_under_a_transform():
    mixture = Mixture("grouped_mlp")
    tensors = mixture.tensors("cpu", torch.float32, counts=(1, 1, 1))
    tensors["routing"] = torch.tensor([3, 1, 2], dtype=torch.int32)
    with pytest.raises(ValueError, match="cumulative ends"):
        torch.func.grad(lambda x: mixture.ours(tensors | {"x": x}).sum())(tensors["x"])


def test_a_layer_with_a_hooked_activation_checks_its_routing():
    layer = fa.nn.Experts(3, 4, 6, fa.nn.SwiGLU())
    layer.activation.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match=r"expert_weights must be \(5, 2\)"):
        layer(torch.ones(5, 4), torch.zeros(5, 2).long(), torch.ones(5, 4))


@each_op
@on_ranks(2)
def test_dtensors_and_pending_collectives(op):
    torch.manual_seed(0)
    mixture = Mixture(op)
    tensors = mixture.tensors("cpu", torch.float64, counts=(3, 0, 5, 2), unused=2)
    expected = mixture.ours(tensors)
    replicated = {name: spread(tensor, Replicate()) for name, tensor in tensors.items()}
    torch.testing.assert_close(whole(mixture.ours(replicated)), expected)

    by_expert = spread(tensors["w"], Shard(0))
    for others in (tensors, replicated):
        with pytest.raises(ValueError, match=r"w_in\.to_local\(\)"):
            mixture.ours(others | {"w": by_expert})

    data, scale, block = fa.QuantizedWeight.quantize(tensors["w"])
    with pytest.raises(TypeError, match="may cut a block"):
        mixture.ours(tensors | {"w": fa.QuantizedWeight(data, spread(scale, Replicate()), block)})

    pending = collectives.all_gather_tensor(by_expert.to_local(), 0, mesh(2))
    with Calls() as calls:
        torch.testing.assert_close(mixture.ours(tensors | {"w": pending}), expected)
    assert calls.ours == [op]
