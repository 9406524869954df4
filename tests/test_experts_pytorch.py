"""moe and grouped_mlp with the rest of PyTorch."""

import contextlib
import functools

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)
from torch.utils.flop_counter import FlopCounterMode

import fused_act as fa
from tests.compilation import Recorder
from tests.environment import HAS_GPU
from tests.experts import (
    OPS,
    Mixture,
    assert_same_bits,
    each_op,
    gradient_for,
    step,
    trainable,
    transposed,
)
from tests.mlps import Calls, saved_for_backward
from tests.plans import own_plans
from tests.ranks import on_ranks, pools  # noqa: F401

MIXTURES = [
    Mixture(),
    Mixture("grouped_mlp", "clamped", "interleaved", recompute=True),
    Mixture("moe", "learnable", "pair"),
]
each_mixture = pytest.mark.parametrize("mixture", MIXTURES, ids=repr)
each_mode = pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])

pytestmark = pytest.mark.usefixtures("no_compiled_graphs")


class Layer(torch.nn.Module):
    def __init__(self, mixture, tensors):
        super().__init__()
        self.mixture = mixture
        self.stacks = torch.nn.ParameterDict(
            {name: t for name, t in tensors.items() if name not in ("x", "routing", "scale")}
        )

    def forward(self, x, routing, scale):
        return self.mixture.ours({"x": x, "routing": routing, "scale": scale, **self.stacks})


def routed(tensors):
    return tensors["x"], tensors["routing"], tensors["scale"]


class OurCalls(TorchDispatchMode):
    """Each op of ours that runs, with its arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args, kwargs=None):
        if function.namespace == "fused_act":
            self.calls.append((function, args, kwargs or {}))
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("mixture", MIXTURES[1:], ids=repr)
def test_opcheck(mixture, device):
    tensors = transposed(mixture.tensors(device, unused=2))
    with OurCalls() as inference:
        mixture.ours(tensors)
    with OurCalls() as training:
        step(mixture.ours, tensors, gradient_for(tensors))
    ((op, arguments, options),) = inference.calls
    assert mixture.op in op.name()

    def fresh(arguments, learns):
        def leaf(t):
            return t.detach().requires_grad_(learns and t.is_floating_point())

        return torch.utils._pytree.tree_map_only(torch.Tensor, leaf, arguments)

    calls = [(op, fresh(arguments, learns), options) for learns in (False, True)]
    calls += [(op, fresh(arguments, False), options) for op, arguments, options in training.calls]
    for call in calls:
        assert set(torch.library.opcheck(*call).values()) == {"SUCCESS"}


def doubles(mixture, device):
    """The routing, and small float64 tensors that are clear of every kink."""
    tensors = mixture.tensors(device, torch.float64, (2, 0, 3), (3, 2, 2), unused=1)
    routing = {"routing": tensors.pop("routing")}
    return routing, {name: t.double() / 2 + 0.001 for name, t in tensors.items()}


@pytest.mark.parametrize(
    ("mixture", "frozen"), [(MIXTURES[1], ("w", "w_out")), (MIXTURES[2], ())], ids=str
)
def test_derivatives_of_both_orders_and_modes(mixture, frozen, device):
    routing, tensors = doubles(mixture, device)
    inputs = [*trainable(tensors, frozen).values()]

    def function(*values):
        return mixture.ours(dict(zip(tensors, values)) | routing)

    options = {"fast_mode": True, "check_batched_grad": True, "nondet_tol": 1e-12}
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, **options)


@each_mixture
def test_torch_func(mixture, device):
    routing, tensors = doubles(mixture, device)
    stacked = {name: torch.stack([t, 2 * t]) for name, t in tensors.items()}
    routings = torch.stack([routing["routing"], routing["routing"] // 2])

    def observe(whole):
        def function(t):
            return whole(t | routing)

        return [
            torch.func.vmap(function)(stacked),
            torch.func.vmap(torch.func.grad(lambda t: function(t).sum()))(stacked),
            torch.func.vmap(lambda each: whole(tensors | {"routing": each}))(routings),
            torch.func.jvp(function, (tensors,), (tensors,)),
            torch.func.jacrev(function)(tensors),
        ]

    torch.testing.assert_close(observe(mixture.ours), observe(mixture.eager))


@each_op
@pytest.mark.parametrize("narrow", [(), ("w", "w_out"), ("x", "scale")], ids=str)
def test_autocast(op, narrow, device):
    mixture = Mixture(op)
    tensors = mixture.tensors(device)
    grad = gradient_for(tensors)
    tensors |= {k: t.float() for k, t in tensors.items() if k not in (*narrow, "routing")}
    cast = torch.autocast(device.type, torch.bfloat16)(mixture.ours)
    results = step(cast, tensors, grad)
    mixture.judge(results, tensors, grad, torch.bfloat16)
    mixture.judge({"value": cast(tensors)}, tensors, grad, torch.bfloat16)


@each_op
def test_autocast_keeps_the_routers_precision(op, device):
    mixture = Mixture(op)
    tensors = mixture.tensors(device)
    tensors["scale"] = torch.rand_like(tensors["scale"], dtype=torch.float32)
    cast = torch.autocast(device.type, torch.bfloat16)(mixture.ours)
    assert torch.equal(cast(tensors), mixture.ours(tensors))


@each_op
def test_a_backward_under_autocast_keeps_the_forwards_dtype(op, device):
    mixture = Mixture(op, recompute=True)
    tensors = trainable(mixture.tensors(device, torch.float32))
    grad, value = gradient_for(tensors), mixture.ours(tensors)
    with torch.autocast(device.type, torch.bfloat16):
        value.backward(grad)
    mixture.judge({name: t.grad for name, t in tensors.items() if t.requires_grad}, tensors, grad)


@each_op
def test_inference_mode(op, device):
    mixture = Mixture(op)
    tensors = trainable(mixture.tensors(device))
    with torch.inference_mode():
        values = [mixture.ours(t) for t in (tensors, {k: t.clone() for k, t in tensors.items()})]
    assert all(value.is_inference() for value in values)
    assert_same_bits(values, [mixture.check_inference(tensors)] * 2)
    mixture.check(tensors)  # nothing that was cached in that mode is saved for a backward


def _selective(policy):
    context = functools.partial(create_selective_checkpoint_contexts, lambda _, *a, **k: policy)
    return {"use_reentrant": False, "context_fn": context}


CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "plain": {"use_reentrant": False},
    "selective, recomputing": _selective(CheckpointPolicy.PREFER_RECOMPUTE),
    "selective, saving": _selective(CheckpointPolicy.MUST_SAVE),
}


@each_op
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_checkpointing(op, kind, device):
    mixture = Mixture(op)
    tensors = mixture.tensors(device, unused=2)
    grad, leaves = gradient_for(tensors), trainable(tensors)

    def block(*values):
        return mixture.ours(dict(zip(leaves, values)))

    checkpoint(block, *leaves.values(), **CHECKPOINTS[kind]).backward(grad)
    gradients = {name: t.grad for name, t in leaves.items() if t.requires_grad}
    expected = mixture.check(tensors, grad=grad)
    assert_same_bits(gradients, {name: expected[name] for name in gradients})


@each_op
def test_selective_checkpointing_can_save_our_ops(op, device):
    def policy(_, function, *args, **kwargs):
        ours = function.namespace == "fused_act"
        return CheckpointPolicy.MUST_SAVE if ours else CheckpointPolicy.PREFER_RECOMPUTE

    mixture, context = Mixture(op), functools.partial(create_selective_checkpoint_contexts, policy)
    tensors = mixture.tensors(device)
    block = functools.partial(checkpoint, mixture.ours, use_reentrant=False, context_fn=context)
    with Calls() as plain:
        mixture.check(tensors)
    with Calls() as checkpointed:
        mixture.check(tensors, block)
    assert checkpointed.ours == plain.ours


@each_op
@pytest.mark.parametrize("where", ["device", "meta"])
@pytest.mark.parametrize(
    ("trained", "recompute", "firsts", "seconds"),
    [
        ((), False, 1, 1),
        (("x", "scale", "w", "w_out"), False, 3, 3),
        (("x", "scale", "w", "w_out"), True, 4, 3),
        (("x", "scale"), False, 2, 2),
        (("x", "scale"), True, 3, 2),
        (("x", "w"), False, 3, 2),
        (("x", "w_out"), False, 2, 3),
        (("w",), False, 2, 2),
        (("w_out",), False, 1, 2),
        (("scale",), False, 1, 2),
    ],
    ids=str,
)
def test_frozen_tensors_cost_no_gemm(op, where, trained, recompute, firsts, seconds, device):
    mixture = Mixture(op, recompute=recompute)
    tensors = mixture.tensors(device if where == "device" else where, biases=())
    with fa.backend("torch"), FlopCounterMode(display=False) as counter:
        step(mixture.ours, tensors, gradient_for(tensors), set(tensors) - set(trained))
    per_row = firsts * tensors["w"][0].numel() + seconds * tensors["w_out"][0].numel()
    assert counter.get_total_flops() == 2 * tensors["scale"].numel() * per_row


@each_mixture
def test_the_meta_device(mixture):
    tensors = mixture.tensors("meta")
    results = step(mixture.ours, tensors, gradient_for(tensors))
    assert results.pop("value").shape == (len(tensors["x"]), 32)
    assert all(result.shape == tensors[name].shape for name, result in results.items())


@each_mixture
@each_mode
def test_one_dynamic_graph(mixture, training, device):
    recorder = Recorder()
    compiled = recorder.compile(mixture.ours, dynamic=True)
    for rows in (11, 26, 1100):
        tensors = mixture.tensors(device, counts=(rows, 0, 8, 3, 4), unused=1)
        mixture.check(tensors, compiled, frozen=() if training else tensors)
    assert len(recorder.graphs) == 1 + training
    assert all(recorder.graphs)


def test_a_row_count_that_depends_on_data_compiles(device):
    """As after an all-to-all."""
    mixture = Mixture("grouped_mlp")

    def received(t):
        rows = t["scale"].nonzero()[:, 0]
        return mixture.ours(t | {"x": t["x"][rows], "scale": t["scale"][rows]})

    mixture.check(mixture.tensors(device), Recorder().compile(received))


@pytest.mark.parametrize("mixture", MIXTURES[:2], ids=repr)
def test_inductor(mixture, device):
    compiled = torch.compile(mixture.ours, fullgraph=True)
    tensors = transposed(mixture.tensors(device, counts=(70, 50)))
    mixture.check(tensors, compiled)
    saved = [sum(saved_for_backward(f, trainable(tensors))) for f in (compiled, mixture.ours)]
    assert saved[0] <= saved[1]


def test_a_compiled_graph_follows_floats_and_the_back_end(device):
    t, recorder = Mixture().tensors(device), Recorder()

    def function(limit):
        return fa.moe(*routed(t), t["w"], t["w_out"], activation=fa.swiglu.bind(limit=limit))

    compiled = recorder.compile(function, dynamic=True)
    for limit in (1.0, 2.5, 0.3):
        assert torch.equal(compiled(limit), function(limit))
    with fa.backend("torch"):
        compiled(0.3)
    assert recorder.backends()[-2:] == ["auto", "torch"]


def test_exported_programs_load_in_a_new_process(python, tmp_path):
    tokens, expected = {0: torch.export.Dim("tokens")}, []
    for op in OPS:
        mixture = Mixture(op, "clamped", "interleaved")
        tensors = mixture.tensors("cpu", torch.float32)
        layer, shapes = Layer(mixture, tensors), [tokens, tokens if op == "moe" else None, tokens]
        program = torch.export.export(layer, routed(tensors), dynamic_shapes=shapes)
        assert program.graph_module.code.count(f"fused_act.{op}") == 1
        torch.export.save(program, tmp_path / f"{op}.pt2")
        x, *others = routed(mixture.tensors("cpu", torch.float32, (1, 2, 0, 3)))
        torch.save((x.requires_grad_(), *others), tmp_path / f"{op}.pt")
        expected.append(str(torch.autograd.grad(layer(x, *others).sum(), x)[0].tolist()))
    printed = python(f"""
        import torch, fused_act
        for op in {OPS}:
            path = {str(tmp_path)!r} + "/" + op
            inputs, layer = torch.load(path + ".pt"), torch.export.load(path + ".pt2").module()
            print(torch.autograd.grad(layer(*inputs).sum(), inputs[0])[0].tolist())
    """)
    assert printed.splitlines() == expected


@on_ranks(2)
def test_ddp_where_a_rank_has_no_token():
    for mixture in map(Mixture, OPS):
        torch.manual_seed(0)
        tensors = mixture.tensors("cpu", torch.float64)
        grad, layer = gradient_for(tensors), Layer(mixture, tensors)
        own = mixture.tensors("cpu", torch.float64, (0,) * 4) if dist.get_rank() else tensors
        model = torch.nn.parallel.DistributedDataParallel(layer)
        for _ in range(2):  # a parameter without a gradient would fail the second step
            model(*routed(own)).backward(grad[: len(own["x"])])
        # Two steps' gradients, averaged over two ranks.
        mixture.judge({name: t.grad for name, t in layer.stacks.items()}, tensors, grad)


@pytest.fixture
def kernels(kernel_backend, monkeypatch):
    """Collects what tells compiled kernels apart."""
    from fused_act.backends.triton import driver

    places, seen = [(driver, "launcher"), (driver, "raw_kernel")], []
    if kernel_backend == "cute":
        from fused_act.backends.cute import dsl

        places.append((dsl, "_loaded_kernel"))
    for module, name in places:
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, real=real: seen.append(a[:2]) or real(*a))
    with own_plans():
        yield seen


@each_op
@each_mode
def test_a_new_token_count_compiles_nothing(op, training, kernels, device):
    """Few tokens may have tiles of their own, so each power of two comes first."""
    mixture = Mixture(op)

    def run(rows):
        counts = (1, rows - 1, *[0] * 126 * HAS_GPU)
        tensors = mixture.tensors(device, counts=counts, sizes=(8, 8, 8), top_k=1)
        mixture.check(tensors, frozen=() if training else tensors)

    for rows in [32] if training else [2**i for i in range(12)] if HAS_GPU else [4]:
        run(rows)
    compiled = [*kernels]
    for rows in (3, *(1, 24, 100, 129, 1000, 1025, 4096, 9001) * HAS_GPU):
        run(rows)
    assert compiled
    assert [str(kernel[1])[:80] for kernel in kernels if kernel not in compiled] == []


@contextlib.contextmanager
def waiting_raises():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


ON_THE_DEVICE = pytest.mark.parametrize(
    ("chosen", "dtype", "sizes"),
    [
        ("auto", torch.bfloat16, (72, 136, 200)),
        ("triton", torch.bfloat16, (72, 136, 200)),
        ("auto", torch.bfloat16, (9, 65, 17)),
        ("auto", torch.float32, (24, 40, 32)),
    ],
    ids=str,
)


@pytest.mark.gpu
@each_op
@each_mode
@ON_THE_DEVICE
def test_nothing_waits_for_the_gpu(op, training, chosen, dtype, sizes, device):
    mixture = Mixture(op)
    for call, counts in enumerate([(5, 11), (6, 12), (900, 1100)]):
        tensors = mixture.tensors(device, dtype, counts, sizes, unused=2)
        grad, frozen = gradient_for(tensors), () if training else tensors
        with fa.backend(chosen), waiting_raises() if call else contextlib.nullcontext():
            results = step(mixture.ours, tensors, grad, frozen)
        mixture.judge(results, tensors, grad)


@pytest.mark.gpu
@pytest.mark.dispatch
@each_op
@each_mode
@pytest.mark.parametrize("rows", [4, 400])
@ON_THE_DEVICE
def test_a_cuda_graph_replays_with_other_routing(op, training, rows, chosen, dtype, sizes, device):
    mixture = Mixture(op)
    tensors = mixture.tensors(device, dtype, [rows] * 4, sizes)
    grad, frozen = gradient_for(tensors), () if training else tensors
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with fa.backend(chosen):
        with torch.cuda.stream(stream):
            step(mixture.ours, tensors, grad, frozen)
        with torch.cuda.graph(graph, stream=stream):
            results = step(mixture.ours, tensors, grad, frozen)
    for counts in ([0, 4 * rows, 0, 0], [1, 0, rows, 2], [rows] * 4):
        others = mixture.tensors(device, dtype, counts, sizes, unused=4 * rows - sum(counts))
        for name, tensor in tensors.items():
            tensor.copy_(others[name])
        graph.replay()
        mixture.judge(results, tensors, grad)
