"""The GEMM and the decode kernel: every tile, the choice between them, and how they launch."""

import gc

import pytest
import torch

import fused_act as fa
from fused_act.backends.cute.gemm import tiles
from tests.mlp.dense.mlps import FORMS, GELU, SWIGLU, Network, check_every_element, last_half, step
from tests.support.environment import skip_without_memory
from tests.support.oracle import Case
from tests.support.plans import own_plans

decode = pytest.importorskip("fused_act.backends.triton.decode", reason="needs Triton")

KINDS = [(SWIGLU, form) for form in FORMS] + [(GELU, "pair"), (Case("relu"), "pair")]
each_kind = pytest.mark.parametrize(("case", "form"), KINDS, ids=str)


@pytest.fixture
def force(monkeypatch):
    with own_plans():
        yield lambda rules, tile: monkeypatch.setattr(rules, "choose", lambda problem: tile)


def kernels_of(function):
    function()
    with torch.profiler.profile() as profile:
        function()
        torch.cuda.synchronize()
    return [e.name for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]


@pytest.mark.awkward
@each_kind
@pytest.mark.parametrize("tile", decode.TILES, ids=str)
def test_every_decode_tile(case, form, tile, on_triton, force, device):
    force(decode, tile)
    for tokens, dtype in ((1, torch.bfloat16), (33, torch.float16), (130, torch.bfloat16)):
        check_every_element(case, form, (tokens, 200, 75), device, dtype, bias=tokens > 1)


@pytest.mark.hopper
@pytest.mark.awkward
@each_kind
@pytest.mark.parametrize("tile", tiles.TILES, ids=str)
def test_every_gemm_tile(case, form, tile, cute_runs, force, device):
    force(tiles, tile)
    # One step; a ragged few; and more tiles than blocks, each with more steps than stages.
    for sizes in ((1, 8, 8), (300, 200, 392), (5003, 584, 2056), (4100, 64, 3080)):
        with fa.backend("cute"):
            check_every_element(case, form, sizes, device, bias=form != "up_gate")


@pytest.mark.hopper
@pytest.mark.parametrize("tile", tiles.TILES, ids=str)
def test_every_gemm_tile_on_transposed_float16_weights(tile, cute_runs, force, device):
    force(tiles, tile)
    with fa.backend("cute"):
        check_every_element(
            SWIGLU, "gate_up", (700, 328, 520), device, torch.float16, lambda t: t.T.contiguous().T
        )


@pytest.mark.hopper
def test_a_large_mlp_is_right_and_repeats_bit_for_bit(cute_runs, device):
    network = Network()
    tensors = network.tensors(device, sizes=(2, 4099, 1024, 3072))
    grad = torch.randn_like(network.check(tensors)["value"])
    first = step(network.ours, tensors, grad)
    for _ in range(20):
        torch.testing.assert_close(step(network.ours, tensors, grad), first, rtol=0, atol=0)


@pytest.mark.hopper
def test_outputs_of_more_than_two_billion_elements(cute_runs, device):
    skip_without_memory(35)
    m, n = 65537, 32768
    x, w, w_out = Network(form="gate_up").tensors(device, sizes=(m, 64, n), bias=False).values()
    ends = [0, m // 2, m - 2, m - 1]

    def run(x):
        options = {"activation": "swiglu", "backend": "cute"}
        saved, value = torch.ops.fused_act._linear_act_for_backward(x, w, **options)
        given = {"grad_y": x, "w_out": w_out[:64], "pre_in": saved}
        return saved, value, *last_half(given, **options)

    torch.testing.assert_close([t[ends] for t in run(x)], run(x[ends]), rtol=0, atol=0)
    torch.cuda.empty_cache()


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("tokens", "dtype", "n", "expected"),
    [
        (4, torch.bfloat16, 8192, "fused_act_swiglu_forward_decode"),
        (128, torch.bfloat16, 2048, "fused_act_swiglu_forward_decode"),
        (4096, torch.bfloat16, 8192, "fused_act_swiglu_forward_gemm"),
        (4096, torch.float16, 8192, "fused_act_swiglu_forward_gemm"),
        (4096, torch.float32, 8192, None),
        (4096, torch.bfloat16, 8191, None),
    ],
    ids=str,
)
@pytest.mark.parametrize("form", ["pair", "interleaved"])
def test_one_named_kernel_and_no_memory_but_the_value(
    tokens, dtype, n, expected, form, cute_runs, device
):
    network = Network(form=form)
    tensors = network.tensors(device, dtype, (tokens, 1024, n), last=False)
    kernels = kernels_of(lambda: network.ours(tensors))
    if expected is None:
        assert kernels[-1] == "fused_act_swiglu_forward"
        return
    assert [kernel[: len(expected)] for kernel in kernels] == [expected]
    before = torch.cuda.memory_stats()["requested_bytes.all.allocated"]
    value = network.ours(tensors)
    assert torch.cuda.memory_stats()["requested_bytes.all.allocated"] - before == value.nbytes


@pytest.mark.hopper
def test_both_directions_of_an_mlp_are_fused(cute_runs, device):
    network = Network()
    tensors = network.tensors(device, sizes=(4096, 1024, 4096), bias=False)
    grad = torch.ones_like(network.ours(tensors))
    ours = [k for k in kernels_of(lambda: step(network.ours, tensors, grad)) if "fused_act" in k]
    assert [name.rpartition("_")[0] for name in ours] == [
        "fused_act_swiglu_forward_gemm",
        "fused_act_swiglu_backward_gemm",
        "fused_act_identity_forward_gemm",  # the input's gradient
    ]


@pytest.mark.gpu
@pytest.mark.parametrize(("recompute", "saved"), [(False, 2), (True, 0)])
def test_nothing_else_outlives_the_forward(recompute, saved, kernel_backend, device):
    def in_use():
        return torch.cuda.memory_stats()["requested_bytes.all.current"]

    network = Network(recompute=recompute)
    tensors = network.tensors(device, sizes=(1024, 256, 512))
    tensors = {name: tensor.requires_grad_() for name, tensor in tensors.items()}
    network.ours(tensors)  # cuBLAS takes its workspace
    gc.collect()
    before = in_use()
    result = network.ours(tensors)
    # Python's graph also holds one element, which stands for the pre-activations.
    assert in_use() - before - result.nbytes - saved * 1024 * 512 * 2 in (0, result.itemsize)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [16, 2048])
def test_cuda_graph_on_a_side_stream(tokens, kernel_backend, device):
    network = Network()
    tensors = network.tensors(device, sizes=(tokens, 256, 512))
    grad = torch.randn_like(network.eager(tensors))
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(network.ours, tensors, grad)
    with torch.cuda.graph(graph, stream=stream):
        results = step(network.ours, tensors, grad)
    for tensor in tensors.values():
        tensor.neg_()
    graph.replay()
    torch.testing.assert_close(results, step(network.ours, tensors, grad), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [16, 512])
def test_a_chain_of_launches_never_reads_early(tokens, kernel_backend, device):
    """These kernels start before the previous one has ended."""
    start, weight = torch.randn(tokens, 2048).to(device).bfloat16(), torch.eye(2048).roll(1, 0)
    weight, graph = weight.to(start), torch.cuda.CUDAGraph()
    expected = fa.linear_act(start, weight, activation="relu").roll(49, 1)
    with torch.cuda.graph(graph):
        x = start
        for _ in range(50):
            x = fa.linear_act(x, weight, activation="relu")
    graph.replay()
    assert torch.equal(x, expected)


@pytest.mark.hopper
def test_token_counts_share_kernels(cute_runs, device):
    from fused_act.backends.cute import dsl

    x, weight = (torch.ones(rows, 256, device=device).bfloat16() for rows in (4000, 2048))
    before = len(dsl._kernels)
    for tokens in range(1, 4000, 40):
        fa.linear_act(x[:tokens], weight, activation=fa.softcap.bind(cap=tokens, backend="cute"))
    assert 1 <= len(dsl._kernels) - before <= len(tiles.TILES) + 1
