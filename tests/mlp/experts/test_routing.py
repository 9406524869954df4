"""moe and grouped_mlp under any routing: empty, ragged, huge, out of range and repeated."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import fused_act as fa
from tests.mlp.experts.cases import (
    OPS,
    Mixture,
    assert_same_bits,
    each_op,
    gradient_for,
    on_each_backend,
    poison_unused,
    poisoned_memory,  # noqa: F401
    step,
    transposed,
)
from tests.support.environment import HAS_GPU, KERNEL_BACKENDS, skip_without_memory

on_poisoned_memory = pytest.mark.usefixtures("poisoned_memory")
GROUPS = {
    "ragged, and past a tile": (0, 1, 7, 0, 17, 33, 129, 0),
    "empty first, middle and last": (0, 0, 9, 0, 5, 0),
    "all on one": (0, 130, 0),
    "one expert": (6,),
}
LARGE_GROUPS = {
    "tile edges": (127, 128, 129, 0, 255, 256, 257, 63, 64, 65, 1, 384),
    "one tile": (0, 100),
    "three tiles": (100, 200),
    "33 tiles in a group": (3, 4100, 130),
    "more tiles than multiprocessors": [(97 * i) % 700 for i in range(131)],
    "520 experts": [(i % 3 > 0) * (i % 41) for i in range(520)],
    "2050 experts": [150 * (i % 683 == 0) for i in range(2050)],
}


@pytest.mark.awkward
@on_poisoned_memory
@on_each_backend(op=OPS, groups=GROUPS, interpreted=2)
def test_groups_of_any_size(op, groups, backend, device):
    mixture = Mixture(op)
    mixture.check(mixture.tensors(device, counts=GROUPS[groups]))


@pytest.mark.gpu
@pytest.mark.awkward
@on_poisoned_memory
@each_op
@pytest.mark.parametrize("groups", LARGE_GROUPS)
def test_large_groups(op, groups, backend, device):
    mixture, counts = Mixture(op), LARGE_GROUPS[groups]
    sizes = (264, 392, 520) if len(counts) < 500 else (72, 136, 200)
    tensors = mixture.tensors(device, counts=counts, sizes=sizes, unused=300, top_k=3)
    mixture.check(tensors)
    mixture.check_inference(tensors)


@pytest.mark.gpu
@pytest.mark.awkward
@on_poisoned_memory
@pytest.mark.parametrize("biases", [(), ("b", "b_out")], ids=["qwen", "gpt-oss"])
def test_the_forms_of_real_models_over_many_tiles(biases, device):
    mixture = Mixture("moe", "clamped", "interleaved") if biases else Mixture()
    counts = [(211 * i) % 900 for i in range(32)]
    tensors = mixture.tensors(device, counts=counts, sizes=(576, 576, 576), top_k=8, biases=biases)
    tensors = transposed(tensors) if biases else tensors
    mixture.check(tensors)
    mixture.check_inference(tensors)


@pytest.mark.gpu
@pytest.mark.awkward
@on_poisoned_memory
@given(
    op=st.sampled_from(OPS),
    counts=st.lists(st.sampled_from([0, 1, 64, 128]) | st.integers(0, 600), min_size=1, max_size=9),
    unused=st.integers(0, 200),
)
@settings(max_examples=25)
def test_any_groups(op, counts, unused, kernel_backend, device):
    torch.manual_seed(0)
    mixture = Mixture(op)
    mixture.check(mixture.tensors(device, counts=counts, sizes=(72, 136, 200), unused=unused))


@pytest.mark.awkward
@on_poisoned_memory
@on_each_backend(op=OPS, counts=[(5, 0, 11, 2), (0, 0)], interpreted=2)
def test_what_goes_to_no_expert_is_never_read(op, counts, backend, device):
    mixture = Mixture(op)
    tensors = mixture.tensors(device, counts=counts, unused=18)
    grad, routing = gradient_for(tensors), tensors["routing"].clone()
    poison_unused(mixture, tensors, grad)
    mixture.check(tensors, grad=grad)
    assert torch.equal(tensors["routing"], routing)


@on_poisoned_memory
@on_each_backend(op=OPS[::-1], interpreted=1)
def test_unused_rows_stay_out_of_a_learnable_activations_gradient(op, backend, device):
    mixture = Mixture(op, "learnable")
    tensors = mixture.tensors(device, unused=18)
    grad = gradient_for(tensors)
    poison_unused(mixture, tensors, grad)
    mixture.check(tensors, grad=grad)


@pytest.mark.awkward
@on_each_backend(op=OPS[::-1], interpreted=1)
def test_a_nan_stays_with_its_token_and_its_experts(op, backend, device):
    """Tiles reach into the next group, whose rows a zero factor would not keep out."""
    mixture = Mixture(op)
    tensors = mixture.tensors(device, counts=(5, 3, 10), top_k=1)
    grad = gradient_for(tensors)
    expected, theirs = step(mixture.ours, tensors, grad), mixture.slots(tensors)[0][:, 0] == 1
    tensors["x"][theirs] = grad[theirs] = torch.nan
    for name in ("w", "b", "w_out", "b_out"):
        tensors[name][1] = torch.nan
    for name, result in step(mixture.ours, tensors, grad).items():
        others = ~theirs if name in ("value", "x", "scale") else [0, 2]
        assert torch.equal(result[others], expected[name][others]), name


@pytest.mark.awkward
@on_each_backend(dtype=[torch.int64, torch.int32], interpreted=1)
def test_ids_far_out_of_range(dtype, backend, device):
    mixture, limits = Mixture(), torch.iinfo(dtype)
    tensors = mixture.tensors(device)
    tensors["routing"] = tensors["routing"].to(dtype)
    # Cut to fewer bits, the last three would name an expert.
    wild = [limits.min, limits.max, -2, 5, 2**8, 2**16 + 2, 2 ** (limits.bits // 2)]
    tensors["routing"][: len(wild), 0] = torch.tensor(wild)
    mixture.check(tensors)
    mixture.check_inference(tensors)


@on_each_backend(top_k=[3, 1, 10], interpreted=1)
def test_a_token_may_choose_one_expert_again(top_k, backend, device):
    mixture = Mixture()
    tensors = mixture.tensors(device, counts=(top_k, 2 * top_k), top_k=top_k)
    tensors["routing"][0] = 1
    mixture.check(tensors)


@on_poisoned_memory
@each_op
def test_no_token_gives_gradients_of_zero(op, backend, device):
    mixture = Mixture(op)
    tensors = mixture.tensors(device, counts=(0, 0, 0))
    assert not mixture.check(tensors)["w"].any()
    assert mixture.check_inference(tensors).shape == (0, 32)


@on_poisoned_memory
def test_no_choice_gives_zeros(backend, device):
    mixture = Mixture()
    t = mixture.tensors(device)
    t |= {name: t[name][:, :0] for name in ("routing", "scale")}
    assert not mixture.check(t)["value"].any()
    assert not mixture.check_inference(t).any()


BAD_OFFSETS = {
    "fall": ([9, 4, 12, 18], [9, 9, 12, 18]),
    "are negative": ([-5, 4, 12, 18], [0, 4, 12, 18]),
    "pass the rows": ([4, 12, 19, 2**31 - 1], [4, 12, 18, 18]),
    "do all three": ([7, -(2**31), 5000, 3], [7, 7, 18, 18]),
}


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("offsets", BAD_OFFSETS)
def test_the_cpu_refuses_offsets_that(offsets, training):
    mixture = Mixture("grouped_mlp")
    tensors = mixture.tensors("cpu")
    tensors["x"].requires_grad_(training)
    mixture.ours(tensors)  # whose plan must not skip the check
    with pytest.raises(ValueError, match="offsets"):
        mixture.ours(tensors | {"routing": torch.tensor(BAD_OFFSETS[offsets][0]).int()})


@pytest.mark.gpu
@pytest.mark.awkward
@pytest.mark.parametrize("offsets", BAD_OFFSETS)
def test_a_gpu_clamps_offsets_that(offsets, backend, device):
    mixture = Mixture("grouped_mlp")
    bad, clamped = torch.tensor(BAD_OFFSETS[offsets], dtype=torch.int32, device=device)
    tensors = mixture.tensors(device) | {"routing": clamped}
    for check in (mixture.check, mixture.check_inference):
        check(tensors, lambda t: mixture.ours(t | {"routing": bad}))


@each_op
@pytest.mark.parametrize("chosen", ["torch", *["triton", "cute"] * HAS_GPU])
def test_repeats_give_the_same_bits(op, chosen, device):
    mixture = Mixture(op)
    counts, sizes = ([700] * 16, (264, 392, 520)) if HAS_GPU else ([12] * 8, (24, 40, 32))
    tensors = mixture.tensors(device, counts=counts, sizes=sizes, top_k=8)
    grad = gradient_for(tensors)
    with fa.backend(chosen):
        first = mixture.check(tensors, grad=grad)
        for _ in range(40):
            assert_same_bits(step(mixture.ours, tensors, grad), first)


def _check_past_32_bits(enlarged, sizes):
    """In turn, since a few of these at once would not fit in memory."""
    torch.cuda.empty_cache()
    skip_without_memory(40)
    for mixture in map(Mixture, OPS):
        tensors = mixture.tensors("cuda", counts=(70, 130), sizes=sizes)
        for name in KERNEL_BACKENDS:
            with fa.backend(name):
                for check in (mixture.check, mixture.check_inference):
                    check(tensors, lambda t, mixture=mixture: enlarged(mixture, t))
    torch.cuda.empty_cache()


def _after_idle_experts(count, mixture, t):
    stacks = ("w", "b", "w_out", "b_out")
    t = t | {k: F.pad(t[k], (0, 0) * (t[k].ndim - 1) + (count, 0)) for k in stacks}
    ids = t["routing"]
    return t | {"routing": ids + count if mixture.op == "moe" else F.pad(ids, (count, 0))}


@pytest.mark.gpu
def test_weights_past_32_bits():
    def enlarged(mixture, t):
        return mixture.ours(_after_idle_experts(513, mixture, t))

    _check_past_32_bits(enlarged, (2048, 1024, 4096))


@pytest.mark.gpu
def test_rows_past_32_bits():
    def enlarged(mixture, t):
        """An extra expert takes 2³¹ elements of x's rows, and of the pre-activation, first."""
        t, tokens = _after_idle_experts(1, mixture, t), 2**20 // t["scale"][0].numel() + 8
        padded = ("x", "scale", "routing") if mixture.op == "moe" else ("x", "scale")
        t |= {k: F.pad(t[k], (0, 0) * (t[k].ndim - 1) + (tokens, 0)) for k in padded}
        t |= {} if mixture.op == "moe" else {"routing": t["routing"] + tokens}
        return mixture.ours(t)[tokens:].clone()

    _check_past_32_bits(enlarged, (2048, 1024, 2048))
