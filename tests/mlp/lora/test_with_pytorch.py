"""What holds for LoRA alone: what it saves, its scales and ranks, and tensor subclasses."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor

import fused_act as fa
from tests.mlp.dense.mlps import saved_for_backward
from tests.mlp.lora.cases import (
    BASES,
    FP64,
    PLACES,
    SIZES,
    SMALL,
    Adapted,
    each_path,
    off_hopper,  # noqa: F401
    path,  # noqa: F401
    step,
    trainable,
)
from tests.support.compilation import Recorder
from tests.support.dtensors import close

RANKS = 3, 8, 2


@each_path
@pytest.mark.parametrize("frozen", [(), BASES], ids=["learning", "frozen"])
def test_it_saves_x_the_preactivations_and_the_thin_tensors(frozen, device):
    *rows, k, n = SIZES
    for mlp, widths in {
        Adapted(): (k, n, n, 32, 16),
        Adapted(recompute=True): (k,),
        Adapted(dropout=PLACES, recompute=True): (k,),  # and the masks, which the caller made
        Adapted(last=False): (k, n, n, 32),
        Adapted("saves output", ranks=(8, 0, 8)): (k, n, 8, 8),
        # A base layer that learns saves its own input.
        Adapted(opaque=True): (k, n, n, 32, 16, *[n] * (not frozen)),
    }.items():
        tensors = trainable(mlp.tensors(device), frozen)
        expected = [math.prod(rows) * width for width in widths]
        expected += [tensors["B_out"].numel()] if mlp.opaque else []  # in the base's dtype
        assert saved_for_backward(mlp.ours, tensors) == sorted(expected), mlp


def test_after_a_frozen_first_half_it_saves_the_value_and_a_thin_tensor(device):
    mlp = Adapted()
    tensors = trainable(
        mlp.tensors(device, FP64, SMALL), ["x", *BASES, "A_in", "B_in", "A_up", "B_up"]
    )
    assert saved_for_backward(mlp.ours, tensors) == [6 * 16, 6 * 24]


@pytest.mark.usefixtures("no_compiled_graphs")
def test_a_compiled_graph_follows_the_scale_and_the_rank(device):
    def function(x, w, a, b, scale):
        return fa.linear_act(x, w, activation="gelu", lora=fa.LoRA(a, b, scale))

    compiled = Recorder().compile(function, dynamic=True)
    for rank, scale in (4, 1.0), (4, 2.5), (16, 0.3), (9, 2), (9, 3):
        tensors = Adapted("torch's", ranks=(rank, 0, 0), last=False).tensors(device, FP64, SMALL)
        assert torch.equal(compiled(*tensors.values(), scale), function(*tensors.values(), scale))


class Quantised(torch.Tensor):
    """Only F.linear knows what its numbers mean: twice as much."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            if function is F.linear:
                args = args[0], 2 * args[1], *args[2:]
            return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", ["w", "w_up", "w_out"])
@pytest.mark.parametrize("recompute", [False, True])
def test_a_weight_of_a_subclass_is_left_to_f_linear(name, recompute, device):
    mlp = Adapted(bias=True, recompute=recompute)

    def quantised(t):
        return mlp.ours(t | {name: (t[name] / 2).as_subclass(Quantised)})

    tensors = mlp.tensors(device, FP64, SMALL)
    mlp.check(tensors, quantised, BASES)
    if recompute:
        assert saved_for_backward(quantised, trainable(tensors, BASES)) == [tensors["x"].numel()]


@pytest.mark.parametrize("name", ["A_in", "B_in", "A_out", "B_out"])
@pytest.mark.parametrize("form", ["pair", "interleaved"])
def test_a_factor_of_a_subclass_is_left_to_f_linear(name, form, device):
    mlp = Adapted(form=form, ranks=RANKS, dropout=PLACES)
    tensors = mlp.tensors(device, FP64, SMALL)
    mlp.check(tensors, lambda t: mlp.ours(t | {name: (t[name] / 2).as_subclass(Quantised)}), [name])


@pytest.mark.parametrize("names", [["x"], ["w"], ["A_in", "B_out"]], ids=str)
def test_a_subclass_below_autograd(names, device):
    mlp = Adapted(ranks=RANKS)
    tensors = mlp.tensors(device, FP64, SMALL)
    tensors |= {name: TwoTensor(tensors[name], 2 * tensors[name]) for name in names}
    grad = mlp.gradient_for(tensors)
    results, expected = (
        step(each, tensors, TwoTensor(grad, grad)) for each in (mlp.ours, mlp.eager)
    )
    for name, result in results.items():
        close((result.a, result.b), (expected[name].a, expected[name].b))


def test_a_mode_that_replaces_f_linear_sees_every_matmul(device):
    class Doubles(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            return 2 * result if function is F.linear else result

    mlp = Adapted(ranks=RANKS)
    tensors = mlp.tensors(device, FP64, SMALL)
    with Doubles():
        value = mlp.ours(tensors)
    close(value, mlp.eager({name: t if name == "x" else 2 * t for name, t in tensors.items()}))
