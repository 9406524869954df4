"""moe and grouped_mlp: values and gradients for every activation, form, dtype and stride."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import fused_act as fa
from tests.mlp.dense.mlps import FORMS, saved_for_backward, shifted
from tests.mlp.experts.cases import (
    BIASES,
    KINDS,
    OPS,
    Mixture,
    assert_same_bits,
    each_op,
    gradient_for,
    on_each_backend,
    step,
    trainable,
    transposed,
)
from tests.support.environment import HAS_GPU
from tests.support.oracle import packed


@each_op
@pytest.mark.parametrize("kind", ["clamped", "learnable"])
def test_the_reference_agrees_with_autograd(op, kind):
    mixture = Mixture(op, kind, "interleaved")
    tensors = mixture.tensors("cpu", torch.float64, unused=3)
    tensors |= {name: tensors[name].double() for name in KINDS[kind].learnable}
    mixture.check(tensors, mixture.eager)


@pytest.mark.parametrize("mistake", ["row", "b", "b_out"])
def test_the_reference_sees_one_dropped_row_of_thousands_and_a_missing_bias(mistake):
    mixture = Mixture()
    tensors = mixture.tensors("cpu", counts=[4000])
    grad, wrong = gradient_for(tensors), {name: t.clone() for name, t in tensors.items()}
    if mistake == "row":
        wrong["routing"][0, 0] = -1
    else:
        wrong[mistake].zero_()
    right, wrong = (mixture.exact(each, grad, torch.bfloat16) for each in (tensors, wrong))
    for name in {"row": ["value", "x", "scale", "w", "w_out"]}.get(mistake, ["value", "scale"]):
        assert not right[name].admits(wrong[name].value.bfloat16(), torch.bfloat16).all(), name


@each_op
@pytest.mark.parametrize("recompute", [False, True], ids=["save", "recompute"])
@pytest.mark.parametrize("kind", KINDS)
def test_any_activation(op, kind, recompute, device):
    mixture = Mixture(op, kind, recompute=recompute)
    tensors = mixture.tensors(device, unused=2)
    with fa.backend("torch"):
        mixture.check(tensors)
        mixture.check_inference(tensors)


@on_each_backend(kind=["ungated", "saves output", "own", "learnable"], interpreted=4, in_aten=False)
def test_any_activation_in_the_kernels(kind, backend, device):
    mixture = Mixture(kind=kind)
    mixture.check(mixture.tensors(device))


@on_each_backend(op=OPS[::-1], interpreted=1)
def test_recompute_changes_no_bit(op, backend, device):
    tensors = Mixture(op).tensors(device)
    grad = gradient_for(tensors)
    recomputed = Mixture(op, recompute=True).check(tensors, grad=grad)
    assert_same_bits(recomputed, step(Mixture(op).ours, tensors, grad))


@on_each_backend(op=OPS, interpreted=1)
def test_every_path_rounds_in_the_same_places(op, backend, device):
    mixture = Mixture(op)
    tensors = mixture.tensors(device)
    grad = gradient_for(tensors)
    results = step(mixture.ours, tensors, grad)
    exact = mixture.exact(tensors, grad, torch.bfloat16, every_rounding=True)
    for name in ("value", "x", "w", "w_out"):
        # One rounding more or fewer changes a third of the elements.
        assert (results[name] == exact[name].value.bfloat16()).float().mean() > 0.9, name


@on_each_backend(form=FORMS, stored=[transposed, dict], interpreted=1)
def test_every_form_stored_either_way(form, stored, backend, device):
    mixture = Mixture(form=form)
    tensors = stored(mixture.tensors(device))
    results = mixture.check(tensors)
    # Or autograd would copy each gradient into its parameter's orientation.
    for name in {"w", "w_up", "w_out"} & set(tensors):
        assert results[name].stride() == tensors[name].stride(), name


@on_each_backend(op=OPS, interpreted=1)
def test_gpt_oss(op, backend, device):
    mixture = Mixture(op, "clamped", "interleaved")
    mixture.check(transposed(mixture.tensors(device, top_k=4)))


@on_each_backend(names=[("w",), ("w_out",), ("w", "w_out"), ()], interpreted=0)
def test_square_weights_stored_either_way(names, backend, device):
    mixture = Mixture(kind="ungated")
    mixture.check(transposed(mixture.tensors(device, sizes=(24, 24, 24)), names))


@on_each_backend(biases=[(), ("b",), ("b_out",)], interpreted=1)
def test_each_bias_is_optional(biases, backend, device):
    mixture = Mixture()
    mixture.check(mixture.tensors(device, biases=biases))


def test_rows_need_no_scale(backend, device):
    mixture = Mixture("grouped_mlp")
    tensors = mixture.tensors(device, unused=3)
    del tensors["scale"]
    mixture.check(tensors)


@pytest.mark.parametrize("layout", FORMS[1:])
def test_a_bias_need_not_have_the_weights_form(layout, device):
    mixture = Mixture(form="pair")
    t = mixture.tensors(device, torch.float32)
    both = packed(t["w"].mT, t["w_up"].mT, layout).mT

    def run(w_in, b_in):
        routed = t["x"], t["routing"], t["scale"], w_in, t["w_out"], b_in, t["b_out"]
        return fa.moe(*routed, activation="swiglu", layout=layout)

    pair = t["w"], t["w_up"]
    mixture.check_inference(t, lambda _: run(pair, packed(t["b"], t["b_up"], layout)))
    mixture.check_inference(t, lambda _: run(both, [t["b"], t["b_up"]]))
    mixture.check_inference(t | {"b": 0 * t["b"]}, lambda _: run(pair, (None, t["b_up"])))


@on_each_backend(op=OPS, interpreted=0)
def test_zero_weights_leave_the_output_bias(op, backend, device):
    mixture = Mixture(op)
    t = mixture.tensors(device)
    t |= {"w": 0 * t["w"], "w_out": 0 * t["w_out"], "b_out": 1000 * t["b_out"]}
    assert mixture.check(t)["scale"].abs().mean() > 1000


@on_each_backend(dtype=[torch.float32, torch.float16, torch.float64], interpreted=1)
def test_every_dtype(dtype, backend, device):
    mixture = Mixture()
    tensors = mixture.tensors(device, dtype, unused=2)
    mixture.check(tensors | {"scale": tensors["scale"].bfloat16()})


@on_each_backend(scales=[torch.float32, torch.float16, torch.float64], op=OPS, interpreted=1)
def test_the_routers_weights_have_any_float_dtype(op, scales, backend, device):
    mixture = Mixture(op)
    tensors = mixture.tensors(device)
    tensors["scale"] = torch.randn_like(tensors["scale"], dtype=scales)
    mixture.check(tensors)


@pytest.mark.parametrize("leading", [(), (3, 3), (1, 9, 1), (2, 0)], ids=str)
def test_tokens_of_any_rank(leading, device):
    mixture, count = Mixture(), torch.Size(leading).numel()
    t = mixture.tensors(device)
    t |= {k: t[k][:count].view(*leading, t[k].shape[1]) for k in ("x", "routing", "scale")}
    mixture.check(t)
    mixture.check_inference(t)


def _filler(t):
    return torch.nan if t.is_floating_point() else 1


STRIDES = {
    "reversed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "shifted": shifted,
    "padded": lambda t: F.pad(t, (8, 8), value=_filler(t))[..., 8:-8],
    "oddly padded": lambda t: F.pad(t, (0, 1), value=_filler(t))[..., :-1],
    "every other": lambda t: torch.stack([t, torch.full_like(t, _filler(t))], -1)[..., 0],
    "every other row": lambda t: torch.stack([t, torch.full_like(t, _filler(t))], 1)[:, 0],
    "expanded": lambda t: t[-1:].expand_as(t),
}


@pytest.mark.awkward
@on_each_backend(strides=STRIDES, interpreted=2)
def test_any_strides(strides, backend, device):
    mixture, arrange = Mixture(OPS[[*STRIDES].index(strides) % 2]), STRIDES[strides]
    tensors = mixture.tensors(device)
    grad = gradient_for(tensors)
    if HAS_GPU or backend == "torch":
        step(mixture.ours, tensors, grad)  # whose plans must not serve the next call
    mixture.check({name: arrange(t) for name, t in tensors.items()}, grad=arrange(grad))


@pytest.mark.parametrize(("strides", "op"), [*zip(STRIDES, itertools.cycle(OPS))])
def test_any_strides_of_one_tensor(strides, op, device):
    mixture = Mixture(op, form="pair")
    tensors = mixture.tensors(device)
    with fa.backend("torch"):
        for name, tensor in tensors.items():
            mixture.check(tensors | {name: STRIDES[strides](tensor)})


@pytest.fixture
def exact_split_k():
    """By default cuBLAS rounds the parts of a long K, and the pre-activation is no longer exact."""
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    yield
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = True


@pytest.mark.awkward
@on_each_backend(sizes=[(9, 65, 17), (1025, 7, 9), (1, 1, 1)], interpreted=1)
def test_odd_sizes(sizes, backend, device, exact_split_k):
    mixture = Mixture()
    mixture.check(mixture.tensors(device, counts=(3, 17), sizes=sizes))


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(9, 65, 17), (10, 66, 18), (12, 68, 20), (8, 67, 16)], ids=str)
@pytest.mark.parametrize(
    ("mixture", "dtype"),
    [
        (Mixture("moe", "swiglu", "interleaved"), torch.bfloat16),
        (Mixture("grouped_mlp", "learnable", "pair"), torch.float16),
        (Mixture("moe", "ungated"), torch.float32),
    ],
    ids=str,
)
def test_every_width_of_tritons_vectors(mixture, dtype, sizes, on_triton, device):
    """Each gives its masks and sums another layout, which only the compiled kernel has."""
    tensors = mixture.tensors(device, dtype, counts=(3, 150), sizes=sizes, unused=2)
    mixture.check(tensors)
    mixture.check_inference(mixture.tensors(device, dtype, counts=(3, 9), sizes=sizes))


@pytest.mark.gpu
@pytest.mark.awkward
@pytest.mark.parametrize(
    "sizes",
    [(8, 8, 8), (64, 64, 128), (72, 136, 200), (192, 96, 384), (264, 392, 520), (1032, 248, 776)],
    ids=str,
)
@each_op
def test_sizes_around_the_tiles(op, sizes, kernel_backend, device):
    mixture = Mixture(op)
    mixture.check(mixture.tensors(device, counts=(129, 0, 63, 300), sizes=sizes, unused=5))


@on_each_backend(sizes=[(0, 8, 8), (8, 0, 8), (8, 8, 0)], op=OPS, interpreted=3)
def test_empty_sizes(op, sizes, backend, device):
    mixture = Mixture(op)
    tensors = mixture.tensors(device, sizes=sizes)
    mixture.check(tensors)
    mixture.check_inference(tensors)


@pytest.mark.parametrize(("op", "recompute"), [("moe", False), ("grouped_mlp", True)])
def test_every_subset_of_frozen_tensors(op, recompute, device):
    mixture = Mixture(op, recompute=recompute)
    tensors = mixture.tensors(device, unused=2)
    names = [name for name in tensors if name != "routing"]
    with fa.backend("torch"):
        for mask in itertools.product([False, True], repeat=len(names)):
            mixture.check(tensors, frozen=[*itertools.compress(names, mask)])


@on_each_backend(
    trained=[("scale",), ("w_out",), ("x",), ("w",), ("x", "scale"), BIASES],
    interpreted=2,
    in_aten=False,
)
def test_frozen_tensors_in_the_kernels(trained, backend, device):
    mixture = Mixture()
    tensors = mixture.tensors(device, unused=2)
    mixture.check(tensors, frozen=set(tensors) - set(trained))


@pytest.mark.parametrize("trained", ["w", "w_up", "b_up", "alpha", "beta"])
def test_one_of_a_pair_or_of_the_activations_tensors_learns_alone(trained, device):
    mixture = Mixture(kind="learnable", form="pair")
    tensors = mixture.tensors(device)
    with fa.backend("torch"):
        mixture.check(tensors, frozen=set(tensors) - {trained})


@each_op
@pytest.mark.parametrize(
    ("kind", "recompute", "frozen", "columns"),
    [
        ("swiglu", False, (), 2),
        ("swiglu", True, (), 0),
        ("swiglu", False, ("w", "w_out"), 2),
        ("swiglu", True, ("w", "w_out"), 0),
        ("ungated", False, (), 1),
        ("saves output", False, (), 1),
        ("learnable", True, (), 0),
    ],
    ids=str,
)
def test_what_is_saved_for_backward(op, kind, recompute, frozen, columns, device):
    mixture, slots = Mixture(op, kind, recompute=recompute), 120
    tensors = trainable(mixture.tensors(device, counts=(70, 50)), frozen)
    expected = tensors["x"].numel() + columns * slots * 40
    routing = sum(saved_for_backward(mixture.ours, tensors)) - expected
    assert 0 <= routing <= 6 * slots


@each_op
def test_in_place_use_of_the_result_sum_and_a_second_backward(op, device):
    mixture = Mixture(op)
    tensors = trainable(mixture.tensors(device, unused=4))
    originals = {name: t.clone() for name, t in tensors.items()}
    leaves = {name: t for name, t in tensors.items() if t.requires_grad}
    total = mixture.ours(tensors).add_(1).sum()
    runs = [torch.autograd.grad(total, [*leaves.values()], retain_graph=True) for _ in range(2)]
    mixture.judge(dict(zip(leaves, runs[0])), tensors, torch.ones_like(gradient_for(tensors)))
    assert_same_bits(*runs)
    assert_same_bits(tensors, originals)


@given(
    mixture=st.builds(
        Mixture, *map(st.sampled_from, (OPS, [*KINDS], FORMS)), recompute=st.booleans()
    ),
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    counts=st.lists(st.sampled_from([0, 1, 2, 7, 16, 33]), min_size=1, max_size=6),
    sizes=st.tuples(*[st.sampled_from([1, 5, 8, 16, 24])] * 3),
    options=st.fixed_dictionaries(
        {
            "unused": st.integers(0, 9),
            "top_k": st.integers(1, 5),
            "biases": st.sets(st.sampled_from(BIASES)),
        }
    ),
    flipped=st.sets(st.sampled_from(["w", "w_up", "w_out"])),
    frozen=st.sets(st.sampled_from(["x", "scale", "w", "w_up", "b", "w_out", "b_out", "alpha"])),
)
@settings(max_examples=60)
def test_any_combination(mixture, dtype, counts, sizes, options, flipped, frozen):
    torch.manual_seed(0)
    tensors = mixture.tensors("cuda" if HAS_GPU else "cpu", dtype, counts, sizes, **options)
    with fa.backend("torch"):  # on which a combination costs no compiling
        mixture.check(transposed(tensors, flipped), frozen=frozen)


@pytest.mark.parametrize("form", ["gate_up", "interleaved"])
def test_float32_weights_on_both_sides_of_their_copy(form, on_triton, device):
    """From 32 rows an expert the kernels get them transposed. Nearby counts share those kernels."""
    mixture = Mixture("grouped_mlp", form=form)
    for rows in (55, 57, 63, 64) if form == "gate_up" else (64,):
        tensors = mixture.tensors(device, torch.float32, counts=(rows - 3, 3), sizes=(8, 12, 8))
        mixture.check(tensors if form == "gate_up" else transposed(tensors, ["w_out"]))
