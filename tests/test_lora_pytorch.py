"""The LoRA ops with the rest of PyTorch, and what they save for the backward."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Replicate, Shard
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import fused_act as fa
from fused_act.ops.lora import lora_ops
from fused_act.ops.lora.lora_call import DIFFERENTIABLE, LoraOperands
from tests.compilation import Recorder
from tests.dtensors import close, spread, whole
from tests.experts import assert_same_bits
from tests.lora import (
    BASES,
    BF16,
    FP32,
    FP64,
    PLACES,
    SIZES,
    SMALL,
    Adapted,
    each_path,
    masks,
    off_hopper,  # noqa: F401
    path,  # noqa: F401
    step,
    trainable,
)
from tests.mlps import Calls, saved_for_backward
from tests.ranks import on_ranks, pools  # noqa: F401

ops = torch.ops.fused_act
RANKS = 3, 8, 2
MLPS = [
    Adapted(ranks=RANKS, bias=True),
    Adapted("learnable", "interleaved", RANKS, recompute=True),
    Adapted("saves output", ranks=RANKS, last=False),
    Adapted(ranks=RANKS, dropout=PLACES),
    Adapted(ranks=RANKS, opaque=True, dropout=("up", "out")),
]
each_mlp = pytest.mark.parametrize("mlp", MLPS, ids=str)
# Tensors that learn, each with another graph: all, the adapters, and the last adapter alone.
FROZEN = (), ("x", *BASES), ("x", *BASES, "A_in", "B_in", "A_up", "B_up", "alpha", "beta")

pytestmark = pytest.mark.usefixtures("no_compiled_graphs")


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
    tensors = trainable(mlp.tensors(device, FP64, SMALL), FROZEN[2])
    assert saved_for_backward(mlp.ours, tensors) == [6 * 16, 6 * 24]


@each_mlp
def test_a_changed_factor_is_noticed_by_the_backward(mlp, device):
    tensors = trainable(mlp.tensors(device, FP64, SMALL))
    value = mlp.ours(tensors)
    tensors["B_in"].detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        value.sum().backward()


@pytest.mark.parametrize("mlp", [Adapted(), Adapted(last=False), Adapted(opaque=True)], ids=str)
def test_the_result_may_be_updated_in_place(mlp, device):
    mlp.check(mlp.tensors(device, FP64, SMALL), lambda t: mlp.ours(t).mul_(2).div_(2))


@each_mlp
def test_derivatives_of_both_orders_and_modes(mlp, device):
    tensors = mlp.tensors(device, FP64, (2, 3, 2))

    def function(*values):
        return mlp.ours(dict(zip(tensors, values)))

    options = {"fast_mode": True, "check_batched_grad": True}
    for frozen in FROZEN[: 2 + mlp.last]:
        inputs = list(trainable(tensors, frozen).values())
        assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, **options)
        assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, **options)


@each_mlp
def test_a_gradient_penalty_with_shared_tensors(mlp, device):
    tensors = trainable(mlp.tensors(device, FP64, SMALL))
    leaves = [t for t in tensors.values() if t.requires_grad]
    if "A_up" in tensors:
        tensors["A_up"], tensors["B_up"] = tensors["A_in"], 2 * tensors["B_in"]

    def observe(function):
        loss = function(tensors).square().sum()
        first = torch.autograd.grad(loss, leaves, create_graph=True, materialize_grads=True)
        penalty = sum(each.square().sum() for each in first)
        return first, torch.autograd.grad(penalty, leaves, None, True, materialize_grads=True)

    close(observe(mlp.ours), observe(mlp.eager))


@each_mlp
def test_torch_func(mlp, device):
    tensors = mlp.tensors(device, FP64, (2, 3, 4))
    kept = {name: tensors.pop(name) for name in masks(tensors)}
    stacked = {name: torch.stack([t, 2 * t]) for name, t in tensors.items()}
    adapters = {name: t for name, t in stacked.items() if name[0] in "AB"}

    def observe(of_all):
        def function(some):
            return of_all(tensors | kept | some)

        return [
            torch.func.vmap(function)(stacked),
            torch.func.vmap(function)(adapters),
            torch.func.vmap(torch.func.grad(lambda t: function(t).sum()))(stacked),
            torch.func.jvp(function, (tensors,), (tensors,)),
            torch.func.jacrev(function)(tensors),
        ]

    close(observe(mlp.ours), observe(mlp.eager))


@each_mlp
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_under_autocast(mlp, reentrant, device, monkeypatch):
    monkeypatch.setenv("FUSED_ACT_BACKEND", "torch")  # for autograd's threads too
    tensors = mlp.tensors(device, FP32, SMALL)

    def gradients(wrap, frozen):
        own = trainable(tensors, frozen)
        with torch.autocast(device.type, BF16):
            value = wrap(lambda *values: mlp.ours(dict(zip(own, values))))(*own.values())
        value.square().sum().backward()
        return [value, *(t.grad for t in own.values())]

    def checkpointed(function):
        return functools.partial(checkpoint, function, use_reentrant=reentrant)

    # After a frozen first half the last term is rounded by itself, unlike without gradients.
    for frozen in FROZEN[: 2 + (mlp.last and not reentrant)]:
        assert_same_bits(gradients(checkpointed, frozen), gradients(lambda f: f, frozen))


@pytest.mark.parametrize("backends", [("triton", "auto"), ("auto", "triton")], ids=str)
def test_a_checkpoint_may_recompute_on_another_back_end(backends, device, triton_runs):
    mlp, names = Adapted(), iter(backends)

    def on_the_next_back_end(tensors):
        with fa.backend(next(names)):
            return mlp.ours(tensors)

    function = functools.partial(checkpoint, on_the_next_back_end, use_reentrant=False)
    mlp.check(mlp.tensors(device), function)
    assert next(names, None) is None


def test_a_checkpoint_does_not_repeat_the_last_matmul(device):
    mlp = Adapted()
    with Calls() as calls:
        block = functools.partial(checkpoint, mlp.ours, use_reentrant=False)
        mlp.check(mlp.tensors(device, FP64, SMALL), block, BASES)
    assert calls.ours == [
        "_lora_first_half",
        "_lora_last_half",
        "_lora_first_half",
        "_lora_backward",
    ]


@pytest.mark.parametrize(
    ("saved", "runs"), [(ops._lora_first_half.default, 1), (torch.ops.aten.mm.default, 2)], ids=str
)
def test_selective_checkpointing_can_save_the_first_half(saved, runs, device):
    mlp, policy = Adapted(), functools.partial(create_selective_checkpoint_contexts, [saved])
    block = functools.partial(checkpoint, mlp.ours, use_reentrant=False, context_fn=policy)
    with Calls() as calls:
        mlp.check(mlp.tensors(device, FP64, SMALL), block, BASES)
    assert calls.ours.count("_lora_first_half") == runs


def flops(function, tensors, training=True):
    with torch.inference_mode(not training), FlopCounterMode(display=False) as counter:
        value = function(tensors)
        if training:
            value.sum().backward()
    return counter.get_total_flops()


@each_mlp
@pytest.mark.parametrize("where", ["device", "meta"])
def test_flops_are_those_of_the_unfused_layers(mlp, where, device):
    tensors = mlp.tensors(device if where == "device" else where, FP64, SMALL)
    assert flops(mlp.ours, tensors, False) == flops(mlp.eager, tensors, False) > 0
    # The first projections, and the last adapter's a.
    again = 2 * 6 * sum(tensors[name].numel() for name in ("w", "A_in", "B_in")) * mlp.recompute
    again += 2 * 6 * tensors["A_out"].numel() if mlp.recompute else 0
    alone = [tensors.keys() - {name} for name in tensors if name[0] in "xwABa"]
    for frozen in (), BASES, *alone:
        own = trainable(tensors, frozen)
        assert flops(mlp.ours, own) == flops(mlp.eager, own) + again, tensors.keys() - frozen


def test_the_meta_device():
    for mlp in MLPS:
        tensors = mlp.tensors("meta", BF16, SMALL)
        expected = tensors | {"value": mlp.gradient_for(tensors).to(BF16)}
        for name, result in step(mlp.ours, tensors, expected["value"]).items():
            assert (result.shape, result.dtype) == (expected[name].shape, expected[name].dtype)


def operands_of(t):
    names = {"w": "w_in", "b": "b_in"}
    names |= {f"{factor}_{p}": f"lora_{factor.lower()}_{p}" for factor in "AB" for p in PLACES}
    return LoraOperands(**{names.get(name, name): tensor for name, tensor in t.items()})


def opcheck(op, operands, **options):
    arguments = *(getattr(operands, name) for name in op.fields), []
    options |= {"activation": "swiglu(limit)", "scalars": [3.0], "lora_scales": [0.5, 2.0, 1.0]}
    assert set(torch.library.opcheck(op.overloads[0], arguments, options).values()) == {"SUCCESS"}
    return op(operands, **options)


def test_opcheck(device):
    tensors = Adapted(ranks=RANKS, bias=True, dropout=("up",)).tensors(device, FP64, SMALL)
    plain, learning = operands_of(tensors), operands_of(trainable(tensors, BASES))
    opcheck(lora_ops.LORA_LINEAR_ACT, learning)
    opcheck(lora_ops.LORA_MLP, learning)
    value, thin_out, *saved = opcheck(lora_ops.FIRST_HALF, plain, recompute=False)
    result = opcheck(lora_ops.LAST_HALF, plain._replace(saved=value, thin_out=thin_out))
    given = dict(zip(("thin_in", "saved", "saved_up"), saved), thin_out=thin_out, grad=result)
    mask = [getattr(plain, name) is not None for name in DIFFERENTIABLE]
    opcheck(lora_ops.BACKWARD, plain._replace(**given), output_mask=mask)
    bases = {name: t.requires_grad_() for name, t in zip(("base_in", "base_up"), saved[1:])}
    opcheck(lora_ops.FORWARD, learning._replace(**dict.fromkeys(plain._fields[1:7]), **bases))


@each_mlp
def test_one_dynamic_graph(mlp, device):
    recorder = Recorder()
    compiled = recorder.compile(mlp.ours, dynamic=True)
    for rows in (37, 300):
        mlp.check(mlp.tensors(device, FP64, (rows, 40, 72)), compiled, BASES)
    assert len(recorder.graphs) == 2
    assert all(recorder.graphs)


def test_a_compiled_graph_follows_the_scale_and_the_rank(device):
    def function(x, w, a, b, scale):
        return fa.linear_act(x, w, activation="gelu", lora=fa.LoRA(a, b, scale))

    compiled = Recorder().compile(function, dynamic=True)
    for rank, scale in (4, 1.0), (4, 2.5), (16, 0.3), (9, 2), (9, 3):
        tensors = Adapted("torch's", ranks=(rank, 0, 0), last=False).tensors(device, FP64, SMALL)
        assert torch.equal(compiled(*tensors.values(), scale), function(*tensors.values(), scale))


@pytest.mark.parametrize(
    "mlp", [Adapted(), Adapted(recompute=True), Adapted(dropout=PLACES, opaque=True)], ids=str
)
def test_inductor_under_autocast_saves_no_more(mlp, device):
    function, tensors = torch.autocast(device.type, BF16)(mlp.ours), mlp.tensors(device)

    @torch.compile(fullgraph=True)
    def compiled(t):
        with torch.autocast(device.type, BF16):
            return mlp.ours(t)

    mlp.check(tensors, compiled, BASES)
    tensors = trainable(tensors, BASES)
    ours, eager = (saved_for_backward(each, tensors) for each in (compiled, function))
    assert ours == eager


class Block(torch.nn.Module):
    def __init__(self, mlp, tensors):
        super().__init__()
        self.mlp, self.names, self.tensors = mlp, list(tensors), torch.nn.ParameterDict(tensors)

    def forward(self, x):
        return self.mlp.ours({name: self.tensors[name] for name in self.names} | {"x": x})


@pytest.mark.parametrize("mlp", [*MLPS[:3], Adapted(ranks=RANKS, opaque=True)], ids=str)
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_trains(mlp, strict, device, tmp_path):
    tensors = mlp.tensors(device, FP64, (5, 16, 24))
    x, shapes = tensors.pop("x"), [{0: torch.export.Dim("rows")}]
    program = torch.export.export(Block(mlp, tensors), (x,), dynamic_shapes=shapes, strict=strict)
    assert program.graph_module.code.count("ops.fused_act.") == 1
    torch.export.save(program, tmp_path / "block.pt2")
    for each in torch.export.load(tmp_path / "block.pt2"), program.run_decompositions():

        def loaded(t, each=each):
            parameters = {f"tensors.{name}": t[name] for name in tensors}
            return torch.func.functional_call(each.module(), parameters, t["x"])

        mlp.check(mlp.tensors(device, FP64, (9, 16, 24)), loaded)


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


@on_ranks(2)
def test_dtensors():
    torch.manual_seed(0)
    mlp = Adapted(ranks=RANKS)
    tensors = mlp.tensors("cpu", FP64, (4, 16, 24))
    grad = mlp.gradient_for(tensors)
    expected = step(mlp.eager, tensors, grad)
    options = {"activation": "swiglu", "lora_scales": mlp.scales}
    by_features = dict.fromkeys(["w", "w_up", "B_in", "B_up"], Shard(0))
    by_features |= dict.fromkeys(["w_out", "A_out"], Shard(1))
    for placements in {}, {"x": Shard(0)}, by_features:
        sharded = {k: spread(t, placements.get(k, Replicate())) for k, t in tensors.items()}
        close(whole(lora_ops.LORA_MLP(operands_of(sharded), **options)), expected["value"])
        results = step(mlp.ours, sharded, spread(grad, Replicate()))
        close({name: whole(result) for name, result in results.items()}, expected)
        with torch.inference_mode():
            close(whole(mlp.ours(sharded)), expected["value"])
