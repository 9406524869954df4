"""The values and gradients of ``linear_act`` and ``mlp`` with LoRA, on each path."""

import pytest
import torch

import fused_act as fa
from tests.mlp.dense.mlps import shifted
from tests.mlp.experts.cases import assert_same_bits, poisoned_memory  # noqa: F401
from tests.mlp.lora.cases import (
    BASES,
    BF16,
    FP16,
    FP32,
    FP64,
    PLACES,
    SIZES,
    SMALL,
    Adapted,
    assert_near,
    each_path,
    in_float64,
    off_hopper,  # noqa: F401
    path,  # noqa: F401
    step,
    trainable,
)
from tests.support.environment import HAS_GPU

pytestmark = pytest.mark.usefixtures("poisoned_memory")

# On a GPU each of these compiles kernels of its own, so each varies several things.
IN_KERNELS = [
    Adapted(),
    Adapted(ranks=(5, 33, 1), bias=True, recompute=True),
    Adapted(ranks=(0, 16, 0)),
    Adapted(ranks=(0, 0, 64)),
    Adapted(ranks=(256, 8, 130)),
    Adapted(form="gate_up", ranks=(64, 0, 64)),
    Adapted(form="up_gate", ranks=(12, 0, 0), last=False),
    Adapted(form="interleaved", bias=True),
    Adapted("torch's", bias=True),
    Adapted("saves output", ranks=(8, 0, 8)),
    Adapted("learnable"),
    Adapted(dropout=PLACES),
    Adapted(opaque=True),
    Adapted("saves output", opaque=True, dropout=PLACES),
]
KINDS = [
    *(Adapted(form=form) for form in ("pair", "gate_up", "up_gate", "interleaved")),
    *(Adapted(kind) for kind in ("clamped", "own", "ungated", "relu", "saves output", "identity")),
    *(Adapted("learnable"), Adapted("learnable", "interleaved"), Adapted("snake")),
]
WAYS = [
    Adapted(),
    Adapted(recompute=True),
    Adapted(last=False),
    Adapted(opaque=True),
    Adapted(opaque=True, last=False),
    Adapted(dropout=PLACES),
    Adapted(dropout=("up", "out"), recompute=True),
    Adapted(dropout=("in",), last=False),
    Adapted(dropout=PLACES, opaque=True),
]
each_way = pytest.mark.parametrize("way", WAYS, ids=str)


@pytest.mark.awkward
@pytest.mark.parametrize("mlp", IN_KERNELS, ids=str)
@each_path
def test_values_and_gradients(mlp, device):
    mlp.check(mlp.tensors(device))


@pytest.mark.parametrize("mlp", [Adapted(), Adapted(dropout=PLACES, opaque=True)], ids=str)
@each_path
def test_frozen_bases(mlp, device):
    tensors = mlp.tensors(device)
    mlp.check(tensors, frozen=BASES)
    mlp.check(tensors, frozen=tensors)


def test_the_default_back_end_repeats_its_bits(device):
    mlp = Adapted()
    tensors = mlp.tensors(device)
    mlp.check(tensors, frozen=BASES)
    grad = mlp.gradient_for(tensors)
    assert_same_bits(*(step(mlp.ours, tensors, grad, BASES) for _ in range(2)))


@each_way
def test_every_kind_of_activation_in_float64(way, device):
    for each in KINDS:
        for bias in (False, True):
            mlp = way.but(kind=each.kind, form=each.form, bias=bias, ranks=(3, 9, 2))
            mlp.check(mlp.tensors(device, FP64, SMALL))


@each_way
def test_some_projections_have_no_lora(way, device):
    for ranks in (1, 0, 0), (0, 2, 0), (0, 0, 3), (8, 1, 0), (2, 0, 8), (0, 256, 255), (0, 0, 0):
        for kind in ("swiglu", "saves output"):
            mlp = way.but(kind=kind, ranks=ranks)
            mlp.check(mlp.tensors(device, FP64, SMALL))


@each_way
@pytest.mark.parametrize("kind", ["learnable", "saves output"])
def test_any_tensor_may_learn_alone_or_be_frozen_alone(way, kind, device):
    mlp = way.but(kind=kind, bias=True, ranks=(3, 9, 2))
    tensors = mlp.tensors(device, FP64, SMALL)
    for name in tensors:
        mlp.check(tensors, frozen=[name])
        mlp.check(tensors, frozen=tensors.keys() - {name})


@pytest.mark.parametrize("learns", ["x", "B_up", "A_out"])
@each_path
def test_one_gradient_from_the_kernels(learns, device):
    mlp = Adapted()
    tensors = mlp.tensors(device)
    mlp.check(tensors, frozen=tensors.keys() - {learns})


@pytest.mark.parametrize(
    ("dtype", "adapters"), [(BF16, BF16), (FP16, FP16), (FP16, FP32), (FP32, FP32)], ids=str
)
@each_path
def test_dtypes(dtype, adapters, device):
    mlp = Adapted()
    mlp.check(mlp.tensors(device, dtype, adapters=adapters), frozen=BASES)


@each_way
def test_adapters_in_any_float_dtype(way, device):
    for dtype, adapters in (FP32, BF16), (FP32, FP64), (BF16, FP16), (FP16, BF16), (FP16, FP32):
        with fa.backend("torch"):
            way.check(way.tensors(device, dtype, (40, 24, 32), adapters))


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@each_path
def test_float32_adapters_under_autocast(dtype, device):
    mlp = Adapted()
    under_autocast = torch.autocast(device.type, BF16)(mlp.ours)
    mlp.check(mlp.tensors(device, dtype), under_autocast, BASES, BF16)


@each_way
@pytest.mark.parametrize(("dtype", "cast"), [(FP32, BF16), (BF16, FP16), (FP64, BF16)], ids=str)
def test_autocast_gives_pefts_dtypes(way, dtype, cast, device):
    tensors, autocast = way.tensors(device, dtype, (40, 24, 32)), torch.autocast(device.type, cast)
    with fa.backend("torch"):
        way.check(tensors, autocast(way.ours), dtype=autocast(way.eager)(tensors).dtype)


def test_float32_adapters_gradients_do_not_underflow_a_float16_base(device):
    mlp = Adapted(last=False, kind="identity")
    tensors = mlp.tensors(device, FP16, SMALL)
    tensors["B_in"] *= 1e-6  # as just after its initialisation to zero
    grad = mlp.gradient_for(tensors).mul(1e-2).half()
    exact = step(mlp.eager, in_float64(tensors), grad)
    assert_near("A_in", step(mlp.ours, tensors, grad)["A_in"], exact["A_in"], 1e-3)


@pytest.mark.parametrize("place", PLACES)
@each_path
def test_an_update_below_the_base_weights_last_bit(place, device):
    mlp = Adapted(scales=(1.0, 1.0, 1.0))
    tensors = {name: torch.zeros_like(t) for name, t in mlp.tensors(device).items()}
    # Every weight is ±1. Those of the place cancel, and leave its update of 2**-12 for each.
    for name, own in zip(("w", "w_up", "w_out"), PLACES):
        tensors[name] += 1
        tensors[name][:, ::2] -= 2 * (own == place)
    tensors["x"] += 2**-5
    tensors[f"A_{place}"][0], tensors[f"B_{place}"][:, 0] = 2**-6, 2**-6
    assert torch.tensor(1 + 2**-12).to(BF16) == 1
    exact = mlp.eager(in_float64(tensors))
    assert exact.min() > 0
    assert_near("value", mlp.ours(tensors), exact, 0.012)


@each_path
def test_a_zero_b_adds_nothing_and_learns(device):
    mlp = Adapted()
    tensors = mlp.tensors(device)
    for place in PLACES:
        tensors[f"B_{place}"].zero_()
    results = mlp.check(tensors, frozen=BASES)
    assert all(results[f"B_{p}"].any() and not results[f"A_{p}"].any() for p in PLACES)


@each_path
def test_a_plan_serves_other_numbers_and_a_new_scale(device):
    for mlp in Adapted(), Adapted(), Adapted(scales=(-1.0, 0.0, 2)):
        mlp.check(mlp.tensors(device), frozen=BASES)


@each_path
def test_gate_and_up_may_share_a_factor_and_a_mask_in_one_call_only(device):
    mlp = Adapted(dropout=PLACES)
    tensors = mlp.tensors(device)
    mlp.check(tensors | {"keep_up": tensors["keep_in"], "A_up": tensors["A_in"]})
    mlp.check(tensors)


def _transposed(t):
    return t.transpose(0, -1).contiguous().transpose(0, -1)


def _every_other(t):
    return torch.stack([t, t], -1)[..., 0]


@pytest.mark.parametrize("arrange", [_transposed, _every_other, shifted])
@pytest.mark.parametrize("mlp", [Adapted(dropout=PLACES), Adapted(opaque=True)], ids=str)
@each_path
def test_strides_change_no_bit(arrange, mlp, device):
    tensors = mlp.tensors(device, sizes=SIZES if HAS_GPU else SMALL)
    grad, bases = mlp.gradient_for(tensors).to(BF16), [*BASES, *["x"] * mlp.opaque]
    strided = {name: t if name in bases else arrange(t) for name, t in tensors.items()}
    # An opaque base's own matmuls read x and the gradient.
    results = step(mlp.ours, strided, grad if mlp.opaque else arrange(grad))
    assert_same_bits(results, step(mlp.ours, tensors, grad))


@pytest.mark.parametrize("arrange", [_transposed, _every_other, shifted])
def test_strided_bases(arrange, device):
    mlp = Adapted(bias=True)
    mlp.check({name: arrange(t) for name, t in mlp.tensors(device).items()})


@pytest.mark.awkward
@pytest.mark.parametrize("sizes", [(24, 40), (67, 21, 131)], ids=str)
@each_path
def test_a_vector_and_sizes_that_are_not_whole_vectors(sizes, device):
    mlp = Adapted(ranks=(16, 3, 16))
    mlp.check(mlp.tensors(device, FP16, sizes, FP16), frozen=BASES)


@pytest.mark.parametrize("sizes", [(0, 16, 24), (2, 0, 16, 24), (3, 0, 24), (3, 16, 0)], ids=str)
@each_path
def test_empty_tensors(sizes, device):
    for way in WAYS:
        mlp = way.but(bias=True)
        mlp.check(mlp.tensors(device, FP32, sizes))
        if not sizes[-3]:
            mlp.check(mlp.tensors(device, BF16, sizes))


@pytest.mark.parametrize("mlp", [Adapted(), Adapted(dropout=PLACES, opaque=True)], ids=str)
@each_path
def test_no_input_is_written_and_a_second_backward_agrees(mlp, device):
    tensors = trainable(mlp.tensors(device), BASES)
    grad = mlp.gradient_for(tensors).to(BF16)
    before = [t.detach().clone() for t in (grad, *tensors.values())]
    value, leaves = mlp.ours(tensors), [t for t in tensors.values() if t.requires_grad]
    assert_same_bits(*(torch.autograd.grad(value, leaves, grad, True) for _ in range(2)))
    assert_same_bits([grad, *tensors.values()], before)


@each_path
def test_a_row_that_is_not_finite_stays_in_its_row(device):
    mlp = Adapted()
    tensors = mlp.tensors(device)
    grad = mlp.gradient_for(tensors)
    clean = step(mlp.ours, tensors, grad, BASES)
    tensors["x"][0, 3, 5] = torch.inf
    results = step(mlp.ours, tensors, grad, BASES)
    for name in ("value", "x"):
        assert not results[name][0, 3].isfinite().any()
        results[name][0, 3] = clean[name][0, 3]
        assert torch.equal(results[name], clean[name])
