"""Ordinary weights with ``fp8=``: the reference against the recipe, and kernels against that."""

import functools

import pytest
import torch
import torch.nn.functional as F

import fused_act as fa
from fused_act.backends import select
from fused_act.backends.architectures import H200, Fp8Step
from fused_act.backends.fp8_weights import Fp8CopyProblem
from fused_act.backends.problems import GemmProblem, QuantizeProblem
from fused_act.ops.mlp import token_tiles
from tests.mlp.experts.cases import poisoned_memory  # noqa: F401
from tests.mlp.fp8.cases import BLOCK, expanded, through_fp8
from tests.mlp.observing import CHECKPOINTS, assert_near, error_of, saved_sizes
from tests.support import learnable
from tests.support.environment import HAS_GPU
from tests.support.plans import own_plans

pytestmark = pytest.mark.usefixtures("poisoned_memory")
BF16, SAVED, FINE_WGRAD = torch.bfloat16, fa.FP8Recipe(saved=True), fa.FP8Recipe(False)
# Two paths that follow the recipe differ where a 16-bit rounding tips an FP8 one. FP8 itself is 6%.
SAME_RECIPE = 0.035


def draw(*shape, device, scale=None):
    scale = shape[-1] ** -0.5 if scale is None else scale
    return (torch.randn(shape, device=device) * scale).to(BF16).requires_grad_()


def make_case(device, tokens=130, hidden=144, width=128, pair=True, biased=False, **more):
    """Returns the leaves, and a function of them and of further options."""
    new, counts = functools.partial(draw, device=device), more.pop("counts", None)
    stack, rows = [len(counts)] if counts else [], width * (2 if "layout" in more else 1)
    t = {"x": new(sum(counts) if counts else tokens, hidden, scale=1.0)}
    t |= {f"w_{name}": new(*stack, rows, hidden) for name in ("in", "up")[: 1 + pair]}
    t |= {"w_out": new(*stack, hidden, width)}
    if biased:
        t |= {f"b{name[1:]}": new(*t[name].shape[:-1]) for name in t if name != "x"}
    if more.pop("lora", False):
        t |= {"a": new(*stack, 8, width), "b": new(*stack, hidden, 8)}
        t |= {"a_in": new(*stack, 8, hidden), "b_of_in": new(*stack, rows, 8)}
    if more.pop("learnable", False):
        t |= {"alpha": (new(width) + 1).detach().requires_grad_(), "beta": new(1)}
    if counts:
        ids = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
        ids, t["scale"] = ids[torch.randperm(len(ids)), None].to(device), new(len(ids), 1)
    for name in more.pop("frozen", ()):
        t[name].requires_grad_(False)

    def call(x, t=t, **options):
        options = {"activation": "swiglu", "fp8": True, **more, **options}
        firsts = [(t.get(f"{p}_in"), t.get(f"{p}_up")) if pair else t.get(f"{p}_in") for p in "wb"]
        if "a" in t:
            options |= {
                "lora_in": fa.LoRA(t["a_in"], t["b_of_in"]),
                "lora_out": fa.LoRA(t["a"], t["b"]),
            }
        if "alpha" in t:
            options["activation"] = learnable.mixed.bind(alpha=t["alpha"], beta=t["beta"])
        function = (
            functools.partial(fa.moe, x, ids, t["scale"])
            if counts
            else functools.partial(fa.mlp, x)
        )
        return function(firsts[0], t["w_out"], firsts[1], t.get("b_out"), **options)

    return t, call


def results_of(tensors, call, wrap=lambda function: function, **options):
    """y and each gradient, from one of about 1e-4."""
    y = wrap(functools.partial(call, **options))(tensors["x"])
    grad = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y) * 1e-4
    y.backward(grad)
    found = {name: each.grad for name, each in tensors.items() if each.requires_grad}
    for each in tensors.values():
        each.grad = None
    return found | {"y": y.detach()}


def by_the_recipe(tensors, call, **options):
    with fa.backend("torch"):
        return results_of(tensors, call, **options)


def in_float32(tensors, call):
    wide = {name: t.detach().float().requires_grad_(t.requires_grad) for name, t in tensors.items()}
    return results_of(wide, call, t=wide, fp8=False)


def product(a, b):
    """``a @ b.T``, with a scale for each 128 numbers of a and each block of b."""
    return (through_fp8(a, 128) @ expanded(fa.QuantizedWeight.quantize(b, BLOCK)).T).to(BF16)


@pytest.mark.parametrize("recipe", [fa.FP8Recipe(), SAVED, FINE_WGRAD], ids=str)
def test_the_reference_follows_the_recipe_in_all_six_gemms(recipe, device):
    t, call = make_case(device, 300, 144, 200, pair=False, activation="relu_sq", fp8=recipe)
    found, (x, w_in, w_out) = by_the_recipe(t, call), (each.detach() for each in t.values())
    dy = torch.randn(x.shape, generator=torch.Generator().manual_seed(1)).to(x) * 1e-4
    pre = product(x, w_in).float()
    y = product(F.relu(pre).square(), w_out)
    pre = F.relu(through_fp8(pre, 128).to(BF16).float() if recipe.saved else pre)
    value, grad = pre.square().to(BF16), (2 * pre * product(dy, w_out.T)).to(BF16)
    wgrad = product if recipe.weight_gradients else lambda a, b: a @ b.T
    expected = {
        "x": product(grad, w_in.T),
        "w_in": wgrad(grad.T, x.T),
        "w_out": wgrad(dy.T, value.T),
    }
    assert_near(found, expected | {"y": y}, 0.015)


COUNTS = (0, 1, 44, 129, 300) if HAS_GPU else (0, 1, 129)
PACKED = {"pair": False, "layout": "gate_up"}
CASES = {
    "pair": {},
    "packed": {**PACKED, "layout": "up_gate", "biased": True, "tokens": 17},
    "interleaved": {**PACKED, "layout": "interleaved", "activation": "swiglu_oai"},
    "partial-blocks": {"width": 176, "tokens": 15},
    "saves-output": {"pair": False, "activation": "relu", "tokens": 1},
    "learnable": {"learnable": True},
    "lora": {**PACKED, "lora": True, "frozen": ("w_in", "w_out")},
    "lora-and-weights": {**PACKED, "lora": True},
    "first-layer": {"frozen": ("x",)},
    "frozen-first": {"frozen": ("w_in", "w_up"), "fp8": SAVED},
    "saved": {**PACKED, "fp8": SAVED},
    "fine-wgrad": {"fp8": FINE_WGRAD},
    "recompute": {"recompute": True},
    "experts": {**PACKED, "counts": COUNTS},
    "experts-biased": {"counts": COUNTS, "biased": True, "width": 176, "fp8": SAVED},
    "experts-recompute": {**PACKED, "counts": COUNTS, "recompute": True, "lora": True},
}
if HAS_GPU:
    CASES["long"] = {"tokens": 5743, "hidden": 576, "width": 1152}


@pytest.mark.awkward
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_kernels_follow_the_reference(case, on_hoppers_gemm, device):
    tensors, call = make_case(device, **case)
    found, reference = results_of(tensors, call), by_the_recipe(tensors, call)
    assert_near(found, reference, SAME_RECIPE)
    if "counts" in case:
        assert not found["w_in"][0].any()


def test_the_error_against_float32_is_fp8s(on_hoppers_gemm, device):
    tensors, call = make_case(device, 256, 128)
    found, exact = results_of(tensors, call), in_float32(tensors, call)
    assert all(0.04 < error_of(found[name], exact[name]) < 0.07 for name in exact)


def test_no_block_spans_two_experts(on_hoppers_gemm, device):
    """Their rows are 10⁴ apart in size, and the last ones have no expert."""
    counts = torch.tensor([0, 1, 44, 129], device=device)
    sizes = F.pad((1e4 ** -(torch.arange(4, device=device) % 2)).repeat_interleave(counts), (0, 6))
    t, _ = make_case(device, 180, 128, pair=False, counts=[45] * 4)
    t["x"].detach().mul_(sizes[:, None])
    del t["scale"]

    def call(x, t=t, fp8=True):
        offsets = counts.cumsum(0)
        return fa.grouped_mlp(x, offsets, t["w_in"], t["w_out"], activation="silu", fp8=fp8)

    found, exact = results_of(t, call), in_float32(t, call)
    for name in ("w_in", "w_out"):
        assert max(map(error_of, found[name], exact[name])) < 0.09


def test_a_default_step_casts_each_matrix_once_in_a_pass(on_hoppers_gemm, monkeypatch, device):
    """No intermediate is among them, and all eight GEMMs of a gated MLP's step are FP8."""
    chosen, choose, cast_for = [], select.choose, select.cast_for
    monkeypatch.setattr(select, "choose", lambda *own: chosen.append(own[1]) or choose(*own))
    monkeypatch.setattr(select, "cast_for", lambda *own: chosen.append(own[1]) or cast_for(*own))
    results_of(*make_case(device))
    copied = [(p.source.name, len(p.targets)) for p in chosen if isinstance(p, Fp8CopyProblem)]
    weights = [(name, 1) for name in ("w_in", "w_up", "w_out")]
    assert sorted(copied) == sorted([*weights, *weights, ("grad_y", 2), ("x", 1)])
    assert sum(isinstance(each, QuantizeProblem) for each in chosen) == 1
    gemms = [each for each in chosen if isinstance(each, GemmProblem)]
    assert [bool(each.segments[0].a_scale) for each in gemms] == [True] * 7


@pytest.mark.parametrize("case", ["pair", "experts"])
def test_tiles_of_tokens_add_up_in_float32(case, on_hoppers_gemm, monkeypatch, device):
    sizes = {"counts": (0, 100, 200)} if case == "experts" else {"tokens": 300}
    tensors, call = make_case(device, **CASES[case] | sizes, recompute=True)
    whole = results_of(tensors, call)
    monkeypatch.setattr(token_tiles, "tokens_of_a_tile", lambda call: 128)
    with own_plans():
        tiled = results_of(tensors, call)
    # A tile has other blocks of an expert's rows.
    assert_near(tiled, whole, 0.06 if case == "experts" else 2**-9)


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("recipe", [True, SAVED], ids=str)
@pytest.mark.parametrize("wrap", [*CHECKPOINTS.values(), compiled], ids=[*CHECKPOINTS, "compiled"])
def test_every_way_to_call_it_gives_the_same_bits(wrap, recipe, on_hoppers_gemm, device):
    torch.compiler.reset()
    # On a GPU a checkpoint recomputes on another thread, which is outside fa.backend.
    activation = fa.swiglu.bind(backend="cute")
    tensors, call = make_case(device, 20, 128, fp8=recipe, activation=activation)
    assert_near(results_of(tensors, call, wrap), results_of(tensors, call), 0)


def test_autocast_over_float32_weights(on_hoppers_gemm, device):
    tensors, call = make_case(device, 20, 128)
    wide = {name: each.detach().float().requires_grad_() for name, each in tensors.items()}
    found = results_of(wide, call, torch.autocast(device.type, BF16), t=wide)
    assert_near({name: each.to(BF16) for name, each in found.items()}, results_of(tensors, call), 0)


def test_no_copy_of_a_weight_outlives_a_pass(on_hoppers_gemm, device):
    tensors, call = make_case(device, 20, 128)
    before = results_of(tensors, call)
    tensors["w_out"].data.mul_(2)  # which changes neither its address nor its version
    after = results_of(tensors, call)
    assert_near([after["y"], after["x"]], [2 * before["y"], 2 * before["x"]], 0)


def test_zeros_and_values_that_are_not_finite(on_hoppers_gemm, device):
    tensors, call = make_case(device, 130, 128)
    tensors["x"].detach()[:128] = 0
    found = results_of(tensors, call)
    assert not found["y"][:128].any()
    assert error_of(found["w_in"], in_float32(tensors, call)["w_in"]) < 0.09
    tensors["x"].detach()[129, 5] = torch.inf
    found = results_of(tensors, call)
    assert found["y"][:129].isfinite().all()
    assert not any(
        each.isfinite().any() for each in (found["y"][129], found["w_in"], found["w_out"])
    )


@pytest.mark.parametrize("make", [fa.nn.GatedMLP, fa.nn.MLP])
def test_what_is_saved(make, device):
    x = torch.randn(64, 128, device=device, dtype=BF16, requires_grad=True)
    plain, fp8, saved = (
        saved_sizes(make(128, 256, fp8=recipe, device=device, dtype=BF16), x)
        for recipe in (False, True, SAVED)
    )
    assert fp8 == plain
    assert saved == sorted(plain + [64 * 2] * (len(plain) - 1))


@pytest.mark.parametrize("case", ["saved", "frozen-first", "experts-biased"])
def test_pre_activations_are_saved_in_one_byte_on_any_backend(case, device):
    tensors, call = make_case(device, **CASES[case])
    dtypes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: dtypes.append(t.dtype) or t, lambda t: t
    ):
        found = results_of(tensors, call)
    assert torch.float8_e4m3fn in dtypes
    exact = in_float32(tensors, call)
    assert 0.01 < error_of(found["x"], exact["x"]) < 0.04
    (again,) = torch.autograd.grad(call(tensors["x"]).sum(), tensors["x"], create_graph=True)
    assert (
        error_of(again, *torch.autograd.grad(call(tensors["x"], fp8=False).sum(), tensors["x"]))
        < 0.04
    )


def test_a_call_that_would_not_gain_stays_in_16_bits(device):
    tensors, call = make_case(device, 64)
    assert_near(results_of(tensors, call), results_of(tensors, call, fp8=False), 0)
    gains = [H200.gains_in_fp8(Fp8Step(rows, 4096, 14336, 1, True)) for rows in (64, 8192)]
    assert gains == [False, True]


@pytest.mark.parametrize("fp8", [1, None, "rowwise", fa.FP8Recipe(saved="yes")], ids=repr)
def test_a_bad_recipe_is_named(fp8):
    x = torch.ones(2, 2)
    for call in (
        lambda: fa.linear_act(x, x, activation="relu", fp8=fp8),
        lambda: fa.nn.GatedMLP(2, 2, fp8=fp8),
        lambda: fa.nn.Experts(2, 2, 2, fp8=fp8),
        lambda: fa.patch(torch.nn.Identity(), fp8=fp8),
    ):
        with pytest.raises(TypeError, match="fp8 must be a bool or an"):
            call()


@pytest.mark.hopper
def test_a_weights_gradient_over_many_positive_tokens_loses_no_more(on_hoppers_gemm, device):
    for tokens in (128, 2**17):
        x, grad = (torch.rand(tokens, 256, device=device, dtype=BF16) for _ in range(2))
        weight = draw(256, 256, device=device)
        y = fa.linear_act(x, weight, activation=None, fp8=True)
        (found,), exact = torch.autograd.grad(y, weight, grad), grad.double().T @ x.double()
        assert 0 < error_of(found, exact) < 0.01
        assert (found / exact - 1).mean().abs() < 0.002
