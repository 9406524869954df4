"""What fa.patch fuses in plain PyTorch modules, and what it keeps working."""

import copy
import io
import pickle
import random
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fused_act as fa
from tests.patching.blocks import (
    BLOCKS,
    BOTH,
    HIDDEN,
    WIDTH,
    Block,
    Snake,
    assert_same,
    clamped_after,
    fused_calls,
    gpt_oss,
    in_float32,
    large_input,
    llama,
    pair,
    ungated,
)


@pytest.fixture
def x(device):
    return large_input(device)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_is_fused_and_computes_the_same(name, recompute, x):
    make, fusion = BLOCKS[name]
    stock, patched, report = pair(make, x, recompute=recompute)
    assert (report.patched, report.skipped) == ([""], {})
    assert fusion in str(report)
    for training in (True, False):
        assert_same(patched.train(training), stock.train(training), x)
    assert fused_calls(patched, x)


def counting(m, x):
    m.limit += 1
    return llama(m, x)


def collecting(m, x):
    m.seen.append(x)
    return llama(m, x)


def without_grad(m, x):
    with torch.no_grad():
        up = m.up(x)
    return m.down(m.act(m.gate(x)) * up)


def without_autocast(m, x):
    with torch.autocast("cpu", enabled=False):
        return llama(m, x)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda m, x: llama(m, x) if x.sum() > 0 else x, "branches or loops"),
        (lambda m, x: m.down(m.gate(x).softmax(-1)), "no activation"),
        (lambda m, x: m.down(m.gate(x) * m.up(x)), "no activation"),
        (lambda m, x: llama(m, x) * (2 if isinstance(x, torch.Tensor) else 1), "other numbers"),
        (lambda m, x: llama(m, x) * (2 if torch.is_grad_enabled() else 1), "whether autograd"),
        (counting, "changes its state"),
        (collecting, "changes its state"),
        (without_grad, "switches autograd"),
        (without_autocast, "switches autograd or autocast"),
        (lambda m, x: llama(m, x) * (random.random() > -1), "random numbers"),
        (lambda m, x: llama(m, x) * (2 if x.dtype is torch.half else 1), "with `is`"),
        (lambda m, x: m.state.seen.append(x) or llama(m, x), "changes its state"),
        (lambda m, x: m.down(F.gelu(m.gate(x)) * torch.tensor(2.0)), "not its own"),
        (lambda m, x: m.gate(x).sigmoid() > 0.5, "no floats"),
    ],
)
def test_what_cannot_be_shown_equal_is_left_alone(body, reason):
    block = Block(body, seen=(seen := []), state=types.SimpleNamespace(seen=seen))
    with pytest.warns(UserWarning, match=f"(?s)nothing to fuse.*{reason}"):
        report = fa.patch(block)
    assert (report.patched, list(report.skipped)) == ([], [""])
    assert (type(block), block.limit, block.seen) == (Block, 7.0, [])


def test_only_the_instance_changes_and_unpatch_restores_it(x):
    model = nn.Sequential(Block(llama), Block(gpt_oss)).to(x)
    other, parameters = copy.deepcopy(model), dict(model.named_parameters())
    attributes, forward = set(vars(model[0])), Block.forward
    assert fa.patch(model).patched == fa.patch(model).patched == ["0", "1"]
    assert type(model[0]).__mro__[1] is Block
    assert (repr(model), list(model.state_dict())) == (repr(other), list(other.state_dict()))
    assert all(p is parameters[name] for name, p in model.named_parameters())
    assert (fused_calls(model, x), fused_calls(other, x)) == (["mlp", "mlp"], [])
    assert torch.equal(model[0](x=x), model[0](x))
    fa.unpatch(model)
    assert (type(model[0]), set(vars(model[0])), Block.forward) == (Block, attributes, forward)
    assert torch.equal(model(x), other(x))


def test_the_report_is_a_short_table():
    model = nn.ModuleDict({"layers": nn.ModuleList(Block(llama) for _ in range(12))})
    model["odd"] = Block(lambda m, x: m.down(m.gate(x)))
    assert str(fa.patch(model)).splitlines() == [
        "modules   count  fused",
        "layers.*     12  swiglu, with both projections",
        "odd           1  skipped: no activation follows its projections",
    ]
    with pytest.raises(TypeError, match=r"must be an nn\.Module, not dict"):
        fa.patch({})


def test_recompute_saves_only_the_input(x):
    saved = []
    for recompute in (False, True):
        _, patched, _ = pair(lambda: Block(llama), x, recompute=recompute)
        shapes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t, shapes=shapes: shapes.append(t.shape) or t, lambda t: t
        ):
            copy.deepcopy(patched)(x)
        saved.append(shapes.count((2, 5, WIDTH)))
    assert saved == [2, 0]


def test_the_meta_device_and_any_ambient_mode(x):
    stock = Block(gpt_oss).to(x)
    with torch.device("meta"):
        model = Block(gpt_oss)
        with torch.inference_mode(), torch.autocast("cpu"):
            assert fa.patch(model).patched == [""]
    model.load_state_dict(stock.state_dict(), assign=True)
    assert_same(model, stock, x)
    assert fused_calls(model, x) == ["mlp"]


def test_copies_pickles_and_exports_load_in_a_new_process(python, tmp_path):
    model = nn.Sequential(Block(llama), Block(clamped_after), Block(ungated, act=Snake()))
    fa.patch(model)
    x, program = torch.randn(3, HIDDEN), io.BytesIO()
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), copy.copy(model)):
        assert len(fused_calls(twin, x)) == 3
        assert torch.equal(twin(x), model(x))
    exported = torch.export.export(model, (x,))
    assert "fused_act.mlp" in exported.graph_module.code
    torch.export.save(exported, program)
    torch.save((program.getvalue(), x, model(x)), tmp_path / "exported")
    torch.save(model, tmp_path / "model")
    printed = python(
        f"""
        import io, torch, fused_act
        program, x, y = torch.load({str(tmp_path / "exported")!r})
        torch.testing.assert_close(torch.export.load(io.BytesIO(program)).module()(x), y)
        model = torch.load({str(tmp_path / "model")!r}, weights_only=False)
        from tests.patching.blocks import fused_calls
        host_time = fused_act.matching.host_time
        host_time.LIMITS = host_time.Limits()  # as in this process
        print(torch.equal(model(x), y), len(fused_calls(model, x)))
        """
    )
    assert printed == "True 3"


@pytest.mark.usefixtures("no_compiled_graphs")
def test_every_block_compiles_whole(x):
    names = [name for name in BLOCKS if "dropout" not in name and name != "training_only"]
    model = nn.ModuleList(BLOCKS[name][0]() for name in names).to(x)
    stock, graphs = copy.deepcopy(model), []
    fa.patch(model)
    compiled = torch.compile(
        lambda x: [block(x) for block in model],
        fullgraph=True,
        backend=lambda graph, _: graphs.append(graph.code) or graph,
    )
    torch.testing.assert_close(compiled(x), [block(x) for block in stock])
    assert graphs[0].count("= torch.ops.fused_act") == len(names) + 1


def test_autocast_gives_the_stock_dtype_and_less_error(device):
    x = torch.randn(64, HIDDEN, device=device)
    stock, patched, _ = pair(lambda: Block(llama), x)
    with torch.autocast(device.type, torch.bfloat16):
        values = patched(x), stock(x)
    assert values[0].dtype == values[1].dtype == torch.bfloat16
    errors = [(value - stock(x)).norm() for value in values]
    assert errors[0] < 1.05 * errors[1]


def test_an_elementwise_subgraph_in_float32_is_fused_only_if_it_casts_back(device):
    x = torch.randn(4, HIDDEN, device=device, dtype=torch.bfloat16)
    stock, patched, report = pair(lambda: Block(in_float32), x)
    assert f"swiglu, {BOTH}" in str(report)
    torch.testing.assert_close(patched(x), stock(x))
    with pytest.warns(UserWarning, match="no activation"):
        fa.patch(Block(lambda m, x: m.gate(x).float().tanh()))


def test_replicas_use_their_own_children(x):
    stock, patched, _ = pair(lambda: Block(llama), x)
    replica = patched._replicate_for_data_parallel()
    replica._modules["up"] = stock.up = nn.Linear(HIDDEN, WIDTH).to(x)
    torch.testing.assert_close(replica(x), stock(x))
