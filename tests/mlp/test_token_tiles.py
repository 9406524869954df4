"""Long inputs run in tiles of tokens: with recompute=True, and in a forward without gradients."""

import copy
import weakref

import pytest
import torch

import fused_act as fa
from fused_act.nn import lora_block
from fused_act.ops.mlp import token_tiles
from tests.mlp.experts.cases import Mixture, poisoned_memory, transposed  # noqa: F401
from tests.mlp.forms import having, over, weights_of
from tests.mlp.modules import HIDDEN, WIDTH
from tests.mlp.observing import (
    assert_alike,
    assert_near,
    checkpointed,
    error_of,
    flops_of,
    seeded,
    step,
    trainable,
)
from tests.support import learnable
from tests.support.compilation import Recorder
from tests.support.environment import HAS_GPU
from tests.support.plans import own_plans

TILE = 32
TILED = having("recompute", but=["opaque"])


@pytest.fixture
def tiles(monkeypatch):
    """Makes them small. Yields a list that gets each one's tokens."""
    sizes, real, usual = [], token_tiles._TokenTiles.tiles, token_tiles.tokens_of_a_tile

    def noting(*arguments):
        for rows, inputs in real(*arguments):
            sizes.append(rows.stop - rows.start)
            yield rows, inputs

    def small(call):
        is_long = call.is_self_contained and call.sizes.rows > TILE * (*call.sizes.top_k, 1)[0]
        return TILE if is_long else usual(call)

    monkeypatch.setattr(token_tiles._TokenTiles, "tiles", noting)
    monkeypatch.setattr(token_tiles, "tokens_of_a_tile", small)
    with own_plans():
        yield sizes


def with_recompute(twins):
    if not twins.form.has("recompute"):
        twins.ours.options = {"recompute": True}
    return twins


@over(TILED)
@pytest.mark.usefixtures("poisoned_memory")
def test_every_gradient_is_stocks_at_any_length(twins, tiles):
    def strided(module, x):
        return step(module, x, lambda x: module(x.transpose(0, 1)))

    for leading in [(0,), (1,), (TILE - 1,), (TILE,), (TILE + 1,), (3, 43)]:
        assert_alike(twins, step, x=twins.input(*leading))
    assert_alike(twins, strided, x=twins.input(3, 43))
    assert set(tiles) == {TILE, 1}


@over(having(but=["first_only", "opaque", "recompute"]))
def test_a_forward_without_gradients_takes_tiles(twins, tiles):
    assert_alike(twins, torch.no_grad()(lambda module, x: module(x)), x=twins.input(2, 35))
    assert set(tiles) == {TILE, 6}


@over(["pair", "lora", "moe_transposed", "moe_lora", "grouped_mlp"])
@pytest.mark.parametrize("kernels", ["on_triton", "on_hoppers_gemm"])
def test_our_kernels_add_up_the_tiles(twins, kernels, tiles, request):
    request.getfixturevalue(kernels)
    twins = with_recompute(twins).to(torch.bfloat16)
    assert_alike(twins, step, 0.06, twins.input(2 * TILE))
    assert tiles


@pytest.mark.gpu
@pytest.mark.parametrize("stored", [dict, transposed])
def test_the_experts_totals_take_each_part_once(stored, tiles, device):
    """Each gradient has an odd number of the GEMM's tiles, whose CTAs work in pairs."""
    mixture = Mixture(recompute=True)
    mixture.check(stored(mixture.tensors(device, counts=(90, 0, 60, 42), sizes=(328, 168, 328))))


@over(["pair", "learnable", "lora", "moe_pair", "moe_lora", "grouped_mlp"])
def test_gradients_are_rounded_once_and_reach_each_hook_once(twins, request):
    twins = with_recompute(twins).to(torch.bfloat16)
    x, wide = twins.input(64 * TILE).abs(), copy.deepcopy(twins.stock).double()
    if twins.form.has("lora") and HAS_GPU:  # whose kernels differ with the number of rows
        request.getfixturevalue("on_triton")
    exact, whole = seeded(step, wide, x.double()), seeded(step, twins.ours, x)
    tiles, calls = request.getfixturevalue("tiles"), []
    for name, parameter in trainable(twins.ours).items():
        parameter.register_hook(lambda _, name=name: calls.append(name))
    tiled = seeded(step, twins.ours, x)
    assert sorted(calls) == sorted(trainable(twins.ours))
    assert len(tiles) >= 2 * 64
    # A sum in bfloat16 would be about 1% from the whole one, and rounded shares 0.1%.
    for name in trainable(twins.ours):
        assert error_of(tiled[name], whole[name]) < (2e-3 if HAS_GPU else 6e-4), name
        assert error_of(tiled[name], exact[name]) < 1.1 * error_of(whole[name], exact[name]) + 2e-4


@over(["recompute", "moe_recompute", "lora_recompute"])
def test_each_tensor_may_learn_alone(twins, tiles):
    def observe(module, x, name):
        module.requires_grad_(False).get_parameter(name).requires_grad_()
        return step(module, x.detach())

    for name in weights_of(twins.ours):
        assert_alike(twins, lambda *each, name=name: observe(*each, name), x=twins.input(70))
    assert tiles


@over(["recompute", "peft_recompute", "grouped_mlp_lora_recompute"])
@pytest.mark.usefixtures("no_compiled_graphs", "eagers_dropout")
def test_one_compiled_graph_takes_any_number_of_tiles(twins, tiles):
    compiled = (recorder := Recorder()).compile(twins.ours, dynamic=True)
    for tokens in (11, 70, 129):
        x = twins.input(tokens)
        ours = seeded(lambda module, x: step(module, x, compiled), twins.ours, x)
        assert_near(ours, seeded(step, twins.stock, x), 2e-5)
    assert len(recorder.graphs) == 2
    assert set(tiles) == {TILE, 6, 1}


@over(TILED)
def test_a_checkpoint_that_ends_with_the_mlp_costs_no_further_gemm(twins):
    def flops(function):
        return flops_of(step, twins.ours, twins.input().requires_grad_(), function)

    assert flops(checkpointed(twins.ours)) == flops(twins.ours)


@over(["recompute", "moe_recompute"])
def test_a_tiled_step_holds_no_tensor_afterwards(twins, tiles):
    twins, x = twins.to("cpu"), torch.randn(70, HIDDEN)
    found = seeded(step, twins.ours, x)
    storages = [weakref.ref(each.untyped_storage()) for each in found.values()]
    del found
    assert tiles
    assert all(storage() is None for storage in storages)


def peak_of(function, device):
    """In bytes, above what was allocated before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before, _ = torch.cuda.memory_stats()["requested_bytes.all.current"], function()
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())


@pytest.mark.parametrize("form", ["dense", "lora", "experts", "inference", "compiled"])
@pytest.mark.usefixtures("no_compiled_graphs")
def test_only_x_y_and_their_gradients_grow(form, device, monkeypatch):
    """With the real rule for a tile's size, at a smaller budget."""
    for name in "BYTES_ON_A_GPU", "BYTES_ELSEWHERE":
        monkeypatch.setattr(token_tiles, name, 2**22)
    stack, width, options = (2,) * (form == "experts"), 256, {"activation": "swiglu"}
    shapes = [(2 * width, HIDDEN), (HIDDEN, width), (4, HIDDEN), (2 * width, 4)]
    w_in, w_out, a, b = (torch.randn(*stack, *s, device=device).requires_grad_() for s in shapes)
    options |= {
        "recompute": form != "inference",
        "lora_in": fa.LoRA(a, b) if form == "lora" else None,
    }

    def forward(x):
        if form != "experts":
            return fa.mlp(x, w_in, w_out, **options)
        ids = (x[:, :1] > 0).int()
        return fa.moe(x, ids, torch.ones_like(x[:, :1]), w_in, w_out, **options)

    function = Recorder().compile(forward, dynamic=True) if form == "compiled" else forward

    def run(x):
        with torch.set_grad_enabled(form != "inference"):
            y = function(x)
        return y.requires_grad and torch.autograd.grad(y, (x, w_in, w_out), x.detach())

    inputs = [torch.randn(n, HIDDEN, device=device, requires_grad=True) for n in (8192, 16384)]
    # Autograd's own thread lets go of a step's gradients only some time after it returns them.
    with own_plans(), torch.autograd.set_multithreading_enabled(False):
        short, long = (run(x) is None or peak_of(lambda x=x: run(x), device) for x in inputs)
    # Untiled, a token would hold 256 numbers at least.
    assert 0 < long - short <= 8192 * 4 * (2 * HIDDEN + 3)


def test_a_parameter_for_each_position_is_not_cut(device, monkeypatch):
    for name in "BYTES_ON_A_GPU", "BYTES_ELSEWHERE", "LEAST_ROWS_OF_A_WEIGHT":
        monkeypatch.setattr(token_tiles, name, 1)
    slopes = torch.randn(150, device=device)
    x, w_in, w_out = (torch.randn(s, device=device) for s in [(2, 150, 8), (WIDTH, 8), (8, WIDTH)])
    with own_plans(), torch.no_grad():
        value = fa.mlp(x, w_in, w_out, activation=learnable.prelu.bind(weight=slopes))
        assert_near(value, torch.prelu(x @ w_in.T, slopes) @ w_out.T, 2e-5)


@over(["grouped_mlp_recompute"])
def test_offsets_that_pass_the_rows_raise_in_tiles_too(twins, tiles):
    module = twins.ours.cpu()
    module.routing[-1] = 11
    with pytest.raises(ValueError, match="pass x's 70 rows"):
        module(torch.randn(70, HIDDEN))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(3, 2999, 7168), (5001, 7167)], ids=str)
def test_a_long_mask_is_drawn_in_parts_as_dropout_draws_it(shape, dtype):
    def draws(function):
        torch.manual_seed(1)
        return function(), torch.rand(8, device="cuda")

    like = torch.ones(shape, dtype=dtype, device="cuda")
    expected = draws(lambda: torch.nn.functional.dropout(like, 0.3) != 0)
    found = draws(lambda: lora_block.new_keep_mask(shape, dtype, like.device, 0.3))
    assert all(map(torch.equal, found, expected))
