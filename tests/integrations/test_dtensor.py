"""Every op on DTensors, on gloo ranks, against a single process."""

import collections
import functools
import itertools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.distributed.tensor.placement_types import _StridedShard

import fused_act as fa
from fused_act.backends.problems import LAYOUTS
from fused_act.ops.definition import Op
from tests.support import learnable
from tests.support.dtensors import S0, S1, S2, P, R, close, collectives, randn, spread, whole
from tests.support.ranks import mesh, on_ranks, pools  # noqa: F401

Outcome = collections.namedtuple("Outcome", "value gradients forward backward")


def compare(function, tensors, placements, on=None, grad=None, sharded=None):
    """Checks the value and all gradients. The incoming gradient lies as the value, or ``grad``."""
    plain = [tensor.clone().requires_grad_() for tensor in tensors]
    expected = function(*plain)
    incoming = torch.randn_like(expected)
    inputs = [spread(t, p, on).requires_grad_() for t, p in zip(tensors, placements, strict=True)]
    with collectives() as forward:
        value = (sharded or function)(*inputs)
    grad = grad or tuple(R if placement == P else placement for placement in value.placements)
    spread_incoming = spread(incoming, grad, on)
    with collectives() as backward:
        gradients = torch.autograd.grad(value, inputs, spread_incoming)
    close(
        list(map(whole, (value, *gradients))),
        [expected, *torch.autograd.grad(expected, plain, incoming)],
        msg=lambda message: f"{message}\nwith {placements} and a gradient on {grad}",
    )
    return Outcome(value, gradients, forward, backward)


def assert_local(outcome, *placements):
    """Nothing was sent, and the value and the gradients lie like this."""
    assert not outcome.forward + outcome.backward, outcome
    found = [tensor.placements for tensor in (outcome.value, *outcome.gradients)]
    assert found == [p if isinstance(p, tuple) else (p,) for p in placements], found


def every_placement(tensor):
    return [R, P, *map(Shard, range(tensor.ndim))]


def by_keyword(op, *names, **options):
    return lambda x, *others: op(x, **dict(zip(names, others, strict=True)), **options)


@pytest.mark.dispatch
@on_ranks(2)
def test_every_built_in_stays_on_its_shards():
    ops = [value for value in vars(fa.activations).values() if isinstance(value, Op)]
    required = {"softcap": {"cap": 2.0}, "_functional": {"name": "elu"}}
    for op, placement in itertools.product(ops, (R, S0, S1)):
        name, arity = op.__name__, op._signature.formula.arity
        function = functools.partial(getattr(torch.ops.fused_act, name), **required.get(name, {}))
        outcome = compare(function, [3 * randn(5, 7) for _ in range(arity)], [placement] * arity)
        assert_local(outcome, *[placement] * (1 + arity))


@pytest.mark.parametrize("shapes", [[(5, 3), (5, 3)], [(3, 1, 4), (5, 1)], [(), (1, 3)]], ids=str)
@pytest.mark.dispatch
@on_ranks(2)
def test_two_inputs_and_their_gradient_lie_anywhere(shapes):
    tensors = [randn(*shape) for shape in shapes]
    grads = itertools.cycle(every_placement(tensors[0] + tensors[1]))
    for placements in itertools.product(*map(every_placement, tensors)):
        for _ in range(2):
            compare(fa.swiglu, tensors, placements, grad=next(grads))


@on_ranks(2)
def test_what_is_replicated_is_cut_or_summed_locally():
    assert_local(compare(fa.swiglu, [randn(5, 4), randn(5, 4)], [R, S1]), S1, S1, S1)
    assert_local(compare(fa.swiglu, [randn(5, 4), randn(4)], [S0, R]), S0, S0, P)
    assert_local(compare(fa.swiglu, [randn(5, 1), randn(5, 4)], [R, S1]), S1, P, S1)
    assert_local(compare(fa.silu, [randn(5, 4)], [S0], grad=R), S0, S0)


@on_ranks(2)
def test_the_smaller_input_moves():
    outcome = compare(fa.swiglu, [randn(4), randn(6, 4)], [S0, S0])
    assert (outcome.value.placements, outcome.forward) == ((S0,), {"all_gather": 1}), outcome


@on_ranks(2)
def test_partial_input_is_reduced_first():
    assert compare(fa.gelu, [randn(4, 6)], [P]).forward == {"all_reduce": 1}
    assert compare(fa.tanh, [randn(4, 6)], [P]).backward == {}  # it saves its output
    assert compare(fa.geglu, [randn(4, 6), randn(4, 6)], [P, S0]).forward == {"reduce_scatter": 1}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.dispatch
@on_ranks(2)
def test_packed_input(layout):
    op = functools.partial(fa.swiglu, layout=layout)
    for width in (2, 6, 8):
        x, bias = randn(3, 5, width), randn(width)
        assert_local(compare(op, [x], [S1]), S1, S1)
        compare(op, [x], [P])
        compare(op, [x], [R], grad=S2)
        for placements in itertools.product((R, S2), (R, S0)):
            compare(by_keyword(op, "bias"), [x, bias], placements)

        outcome = compare(op, [x], [S2])
        if layout == "interleaved" and width == 8:
            assert_local(outcome, S2, S2)
        else:
            assert outcome.forward == outcome.backward == {"all_gather": 1}, outcome
            assert outcome.gradients[0].placements == (S2,)


@pytest.mark.dispatch
@on_ranks(2)
def test_options_decide_each_call_anew():
    x, bias, grad = randn(4, 8), randn(8), randn(4, 4)
    backward = torch.ops.fused_act._swiglu_backward
    for placement, layout, needs_x, needs_bias, return_value in itertools.product(
        (S0, S1), LAYOUTS, *[(True, False)] * 3
    ):
        mask = [needs_x, False, needs_bias, False]
        options = {"layout": layout, "output_mask": mask, "return_value": return_value}
        inputs = spread(grad, placement), spread(x, placement), None, spread(bias, R)
        results = backward(*inputs, **options)
        close(list(map(whole, results)), backward(grad, x, None, bias, **options))


@pytest.mark.parametrize("scale_shape", [(3, 5), (3, 5, 1)], ids=str)
@pytest.mark.dispatch
@on_ranks(2)
def test_bias_and_row_scale(scale_shape):
    op = by_keyword(fa.sigmoid, "bias", "row_scale")
    tensors = randn(3, 5, 7), randn(7), randn(*scale_shape)
    assert_local(compare(op, tensors, [S1, R, S1]), S1, S1, P, S1)
    assert_local(compare(op, tensors, [S2, S0, R]), S2, S2, S0, P)
    for placements in itertools.product((R, S0, S2), (P, S0), every_placement(tensors[2])):
        compare(op, tensors, placements)


@pytest.mark.parametrize(
    ("name", "shape", "dim", "own"),
    [
        ("snake", (), None, None),
        ("snake", (1, 1), None, None),
        ("snake", (3,), 2, 0),
        ("snake", (1, 3), 2, 1),
        ("snake", (3, 1), 1, 0),
        ("snake", (3, 1, 1), 0, 0),
        ("prelu", (3,), 1, 0),
    ],
    ids=str,
)
@pytest.mark.dispatch
@on_ranks(2)
def test_tensor_parameters(name, shape, dim, own):
    op = by_keyword(getattr(learnable, name), "alpha" if name == "snake" else "weight")
    tensors = randn(3, 3, 3), 2 + randn(*shape).abs()
    for cut in range(3):
        outcome = compare(op, tensors, [Shard(cut), R])
        assert_local(outcome, Shard(cut), Shard(cut), Shard(own) if cut == dim else P)
    for placements in itertools.product((R, S1), every_placement(tensors[1])):
        compare(op, tensors, placements)


@pytest.mark.dispatch
@on_ranks(2)
def test_a_rank_without_elements_adds_nothing():
    op = by_keyword(learnable.mixed, "alpha", "bias", "row_scale")
    tensors = randn(1, 8), randn(4), randn(8), randn(1)
    assert_local(compare(op, tensors, [S0, R, R, R]), S0, S0, P, P, S0)


@pytest.mark.dispatch
@on_ranks(2)
def test_a_plain_number_gets_a_plain_gradient():
    x, alpha = randn(5, 4), randn().requires_grad_()
    (expected,) = torch.autograd.grad(learnable.swish(x, alpha=alpha).sum(), alpha)
    learnable.swish(spread(x, S0), alpha=alpha).full_tensor().sum().backward()
    assert type(alpha.grad) is torch.Tensor
    close(alpha.grad, expected)


@pytest.mark.dispatch
@on_ranks(2)
def test_other_plain_tensors_need_implicit_replication():
    x, bias = randn(5, 4), randn(4)
    with pytest.raises(TypeError, match=r"silu: a plain tensor of shape \(4,\) is mixed"):
        fa.silu(spread(x, S1), bias=bias)
    with implicit_replication():
        close(fa.silu(spread(x, S1), bias=bias).full_tensor(), F.silu(x + bias))


@on_ranks(2)
def test_bad_input_raises_on_every_rank_with_its_whole_shape():
    with pytest.raises(ValueError, match=r"must be even, but its shape is \(4, 7\)"):
        fa.swiglu(spread(randn(4, 7), S1))
    with pytest.raises(ValueError, match="must have the same shape"):
        fa.swiglu(spread(randn(2, 3), S0), spread(randn(3, 3), S0))  # whose shards broadcast
    with pytest.raises(ValueError, match="Put them on one mesh"):
        fa.swiglu(spread(randn(4), S0), spread(randn(4), (R, S0), mesh(1, 2)))


@on_ranks(2)
def test_a_rank_outside_the_mesh_takes_no_part():
    x = randn(4, 6)
    value = fa.swiglu(distribute_tensor(x, DeviceMesh("cpu", [0]), [S0]))
    assert value.shape == (4, 3)
    close(value.to_local(), fa.swiglu(x) if dist.get_rank() == 0 else x.new_empty(0))


@on_ranks(2)
def test_a_result_and_its_shard_are_in_the_same_order():
    x = randn(6, 4)
    for placement, other in itertools.product((S0, S1, P), (S0, S1)):
        value = fa.swiglu(spread(x, placement).T, spread(x.T.contiguous(), other))
        assert value.stride() == fa.swiglu(x.T, x.T.contiguous()).stride() == (1, 4)
        assert value.to_local().T.is_contiguous()
        close(value.full_tensor(), F.silu(x.T) * x.T)


@on_ranks(2)
def test_mixed_dtypes_are_those_of_one_process():
    x, up = torch.randn(5, 4).bfloat16(), torch.randn(5, 4)
    inputs = spread(x, S0).requires_grad_(), spread(up, S1).requires_grad_()
    value = fa.swiglu(*inputs)
    torch.testing.assert_close(value.full_tensor(), fa.swiglu(x, up))
    gradients = torch.autograd.grad(value.sum(), inputs)
    assert [(g.dtype, g.to_local().dtype) for g in gradients] == [(t.dtype,) * 2 for t in (x, up)]


@pytest.mark.dispatch
@on_ranks(2)
def test_a_second_derivative():
    def slope(x, alpha):
        value = learnable.mixed(x, alpha=alpha, gain=2.0)
        return torch.autograd.grad(value, x, torch.ones_like(value), create_graph=True)[0]

    for placement in (S0, S1):
        compare(slope, [randn(4, 8), randn(4)], [placement, R])


@pytest.mark.dispatch
@on_ranks(2)
def test_an_op_that_is_defined_again():
    op = fa.define(lambda x: x * x, name="sharded_again")
    assert_local(compare(op, [randn(4, 8)], [S1]), S1, S1)
    fa.define(lambda gate, up: gate * up.exp(), name="sharded_again")
    assert compare(op, [randn(4, 8)], [S1]).forward == {"all_gather": 1}
    fa.define(lambda gate, up: gate * up.exp(), name="sharded_again", layout="interleaved")
    assert_local(compare(op, [randn(4, 8)], [S1]), S1, S1)


def test_ops_that_are_defined_before_dtensor_is_imported(python, tmp_path):
    printed = python(
        f"""
        import sys, torch, fused_act as fa
        fa.define(lambda x: x, name="early")
        early = fa.define(lambda gate, up: gate * up, name="early")
        print("torch.distributed.tensor" in sys.modules)

        from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor
        rendezvous = "{(tmp_path / "rendezvous").as_uri()}"
        torch.distributed.init_process_group("gloo", rendezvous, rank=0, world_size=1)
        x = distribute_tensor(torch.tensor([[2.0, 3.0]]), DeviceMesh("cpu", [0]), [Shard(0)])
        print(fa.relu_sq(early(x)).full_tensor().item())
        torch.distributed.destroy_process_group()
        """,
        GLOO_SOCKET_IFNAME="lo",
    )
    assert printed.split() == ["False", "36.0"]


def linear_ops(x, gate, up, w_out, b_gate, b_up, b_out, alpha):
    """The same MLP in every spelling, with plain PyTorch's first."""
    ops, mixed = torch.ops.fused_act, learnable.mixed.bind(alpha=alpha)
    layer, block = (x, gate, b_gate, up, b_up), (x, gate, w_out, b_gate, b_out, up, b_up)
    twin = {"activation": "fused_act_user.mixed(alpha)"}
    weights, biases = (gate, up), (b_gate, b_up)

    def eager():
        g = F.linear(x, gate, b_gate)
        return g * torch.sigmoid(alpha * g) * F.linear(x, up, b_up)

    def last(value):
        return F.linear(value, w_out, b_out)

    return [
        lambda: last(eager()),
        lambda: last(fa.linear_act(x, weights, biases, activation=mixed)),
        lambda: fa.mlp(x, weights, w_out, biases, b_out, activation=mixed),
        lambda: last(ops._linear_act_learnable(*layer, [alpha], **twin)),
        lambda: ops._mlp_learnable(*block, [alpha], **twin),
    ]


@pytest.mark.parametrize(
    "placements",
    [[S0, R, R, R, R, R, R, R], [R, S0, S0, S1, S0, S0, R, S0], [S1, S1, S1, R, R, R, R, R]],
    ids=["tokens", "features", "in_features"],
)
@pytest.mark.dispatch
@on_ranks(2)
def test_linear_ops_send_no_more_than_pytorch(placements):
    tensors = [randn(*s) for s in [(6, 4), (8, 4), (8, 4), (4, 8), (8,), (8,), (4,), (8,)]]
    eager, *ours = [
        compare(lambda *t, i=i: linear_ops(*t)[i](), tensors, placements) for i in range(5)
    ]
    for outcome in ours:
        assert outcome.forward.total() <= eager.forward.total(), (outcome[2:], eager[2:])
        assert outcome.backward.total() <= eager.backward.total(), (outcome[2:], eager[2:])


@pytest.mark.parametrize("layout", LAYOUTS)
@on_ranks(2)
def test_linear_ops_with_a_packed_weight(layout):
    ops, options = torch.ops.fused_act, {"activation": "swiglu", "layout": layout}
    tensors, placements = (randn(2, 3, 4), randn(8, 4), randn(4, 4), randn(8)), (R, S0, S1, S0)
    for function in (
        functools.partial(fa.mlp, **options),
        functools.partial(fa.mlp, **options, recompute=True),
        functools.partial(ops.mlp, **options),
        lambda x, w_in, w_out, b_in: F.linear(ops.linear_act(x, w_in, b_in, **options), w_out),
        lambda x, w_in, w_out, b_in: fa.mlp(x, w_in, w_out, b_in.chunk(2), **options),
    ):
        compare(function, tensors, placements)
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                close(function(*map(spread, tensors, placements)).full_tensor(), function(*tensors))

    x, w_in, w_out, _ = tensors
    for op, arguments, where in (
        (ops._linear_act_for_backward, (x, w_in), (R, S0)),
        (ops._mlp_backward, (x, w_out, randn(2, 3, 8)), (R, S1, S2)),
    ):
        results = op(*map(spread, arguments, where), **options)
        close(list(map(whole, results)), op(*arguments, **options))


def compare_quantized(function, tensors, placements, on=None):
    inputs = [spread(t, p, on) for t, p in zip(tensors, placements, strict=True)]
    with collectives() as counts:
        results = function(*inputs)
    for result, expected in zip(results, function(*tensors), strict=True):
        assert (result.dtype, result.stride()) == (expected.dtype, expected.stride())
        close(result.double().full_tensor(), expected.double())  # gloo has no FP8
    return counts


@pytest.mark.parametrize("layout", [None, *LAYOUTS])
@on_ranks(2)
def test_act_quant(layout):
    activation = {"activation": "swiglu", "layout": layout} if layout else {"activation": "silu"}
    for width, group_size in ((64, None), (64, 32), (64, 64), (96, 32)):
        x = randn(3, 5, width * (2 if layout else 1))
        options = {**activation, "group_size": group_size, "column_major_scales": width == 96}
        op = by_keyword(fa.act_quant, "bias", "row_scale", **options)
        tensors = x, randn(x.shape[-1]), randn(3, 5)
        assert compare_quantized(op, tensors, [S1, R, R]) == {}
        assert compare_quantized(op, tensors, [P, R, R]) == {"all_reduce": 1}
        whole_groups = (width, group_size) == (64, 32) and layout in (None, "interleaved")
        counts = compare_quantized(op, tensors, [S2, R, R])
        assert counts == ({} if whole_groups else {"all_gather": 1}), counts


@on_ranks(2)
def test_act_quant_with_a_static_scale_or_tensor_parameters():
    def op(x, alpha, row_scale, scale=None):
        activation = learnable.swish.bind(alpha=alpha)
        return fa.act_quant(x, activation=activation, row_scale=row_scale, scale=scale)

    tensors = randn(5, 7), randn(7), randn(5), torch.tensor([0.01])
    for placement in (S0, S1):
        assert compare_quantized(op, tensors, [placement, R, R, R]) == {}
        compare_quantized(op, tensors[:3], [placement, S0, S0])
    assert compare_quantized(lambda x: fa.act_quant(x, activation=None), [randn(1, 4)], [S0]) == {}


@pytest.mark.parametrize(("compiler", "dynamic"), [("aot_eager", True), ("inductor", False)])
@on_ranks(2)
def test_compiled(compiler, dynamic):
    def function(x, bias, alpha):
        return fa.gelu(learnable.mixed(x, alpha=alpha, bias=bias))

    torch.compiler.reset()
    compiled = torch.compile(function, backend=compiler, dynamic=dynamic, fullgraph=True)
    tensors = randn(6, 8), randn(8), randn(4)
    for placement in (S0, S1):
        plain = [tensor.clone().requires_grad_() for tensor in tensors]
        inputs = [spread(t, p).requires_grad_() for t, p in zip(tensors, [placement, R, R])]
        value, expected = compiled(*inputs).full_tensor(), function(*plain)
        close(value, expected)
        gradients = torch.autograd.grad(value.square().sum(), inputs)
        close(list(map(whole, gradients)), torch.autograd.grad(expected.square().sum(), plain))


@on_ranks(2)
def test_a_dynamic_graph_notices_shards_that_cut_a_pair():
    op = functools.partial(fa.swiglu, layout="interleaved")
    compiled = torch.compile(lambda x: op(x), backend="aot_eager", dynamic=True, fullgraph=True)
    for x in (randn(3, 8), randn(5, 12), randn(3, 10)):
        close(compiled(spread(x, S1)).full_tensor(), op(x))


@on_ranks(2)
def test_compiled_matmuls_and_quantization():
    def function(x, w_in, w_out):
        hidden = fa.mlp(x, w_in, w_out, activation="swiglu", layout="interleaved")
        hidden = torch.ops.fused_act.linear_act(hidden, w_in, activation="relu")
        return fa.act_quant(hidden, activation="geglu")

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    tensors = randn(6, 4), randn(8, 4), randn(4, 4)
    results = compiled(*map(spread, tensors, (R, S0, S1)))
    close([t.double().full_tensor() for t in results], [t.double() for t in function(*tensors)])


@on_ranks(4)
def test_a_mesh_of_two_dimensions():
    on, op = mesh(2, 2), by_keyword(learnable.mixed, "alpha", "row_scale", layout="interleaved")
    tensors = randn(5, 8), randn(4), randn(5)
    outcome = compare(op, tensors, [(S0, S1), (R, S0), (S0, R)], on)
    assert_local(outcome, (S0, S1), (S0, S1), (P, S0), (S0, P))
    assert_local(
        compare(op, tensors, [(S1, S1), (R, R), (R, R)], on), *[(S1, S1)] * 2, (S0, S0), (P, P)
    )
    # Six pairs divide between two ranks, but not among four.
    tensors = randn(5, 12), randn(6), randn(5)
    for placements in itertools.product((R, P, S0, S1), repeat=2):
        compare(op, tensors, [placements, (S0, R), (R, S0)], on)

    quantize = functools.partial(fa.act_quant, activation="silu", group_size=32)
    assert compare_quantized(quantize, [randn(3, 64)], [(S0, S1)], on) == {}
    assert compare_quantized(quantize, [randn(3, 64)], [(S1, S1)], on) == {"all_gather": 1}


@on_ranks(4)
def test_strided_shards():
    """As FSDP leaves a weight that tensor parallelism has cut before it."""
    on, strided = mesh(2, 2), (_StridedShard(0, split_factor=2), S0)
    assert_local(compare(fa.swiglu, [randn(8, 4)], [strided], on), strided, strided)
    compare(fa.swiglu, [randn(8, 4), randn(8, 4)], [strided, (S0, S0)], on)
    compare(fa.swiglu, [randn(16)], [strided], on)
    outcome = compare(by_keyword(fa.swiglu, "bias"), [randn(8, 4), randn(4)], [strided, (R, R)], on)
    assert_local(outcome, strided, strided, (P, P))
