"""fa.patch on plain PyTorch modules."""

import contextlib
import copy
import enum
import io
import pickle
import random
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fused_act as fa
from tests.conftest import ROOT
from tests.products import Calls

HIDDEN, WIDTH = 16, 24


class Block(nn.Module):
    """An MLP whose forward is `body(self, x)`."""

    def __init__(self, body, **members):
        super().__init__()
        self.body, self.limit = body, 7.0
        self.gate, self.up = nn.Linear(HIDDEN, WIDTH), nn.Linear(HIDDEN, WIDTH, bias=False)
        self.packed, self.down = nn.Linear(HIDDEN, 2 * WIDTH), nn.Linear(WIDTH, HIDDEN)
        for name, member in ({"act": nn.SiLU()} | members).items():
            setattr(self, name, member)

    def forward(self, x):
        return self.body(self, x)


class Snake(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_alpha = nn.Parameter(torch.randn(WIDTH) * 0.3)

    def forward(self, x):
        alpha = self.log_alpha.exp()
        return x + torch.sin(alpha * x) ** 2 / (alpha + 1e-9)


def llama(m, x):
    return m.down(m.act(m.gate(x)) * m.up(x))


def up_first(m, x):
    return m.down(m.up(x) * F.gelu(m.gate(x), approximate="tanh"))


def ungated(m, x):
    return m.down(m.act(m.gate(x)))


def chunked(m, x):
    up, gate = m.packed(x).chunk(2, dim=-1)
    return m.down(up * m.act(gate))


def sliced(m, x):
    both = m.packed(x)
    half = both.shape[-1] // 2
    return m.down(m.act(both[..., :half]) * both[..., half:])


def by_position(m, x):
    gate, up = m.packed(x).chunk(2, 2)
    return m.down(m.act(gate) * up)


def gpt_oss(m, x):
    both = m.packed(x)
    gate, up = both[..., ::2].clamp(max=m.limit), both[..., 1::2].clamp(-m.limit, m.limit)
    return m.down((up + 1) * (gate * torch.sigmoid(gate * 1.702)))


def clamped_after(m, x):
    return m.down(m.act(m.gate(x)).clamp(max=m.limit) * m.up(x) * 0.5) * 3 + x


def far_clamp(m, x):
    return m.down((m.act(m.gate(x)) * m.up(x)).clamp(-6e4, 6e4))


def in_float32(m, x):
    gate = m.gate(x)
    return m.down((m.act(gate.float()) * m.up(x).float()).to(gate.dtype))


def straight_through(m, x):
    gate = m.gate(x)
    return m.down(gate * torch.sigmoid(gate).detach())


def with_between(m, x):
    return m.down(m.between(m.act(m.gate(x)) * m.up(x)))


def training_only(m, x):
    return m.down(F.dropout(F.relu(m.gate(x)).square(), 0.5, m.training))


def reused(m, x):
    gate = m.gate(x)
    return m.down(m.act(gate) * m.up(x)) + gate.mean()


class Kind(enum.Enum):
    SMOOTH, SHARP = 1, 2


def by_kind(m, x):
    return m.down((F.gelu if m.kind is Kind.SMOOTH else F.relu)(m.gate(x)))


def past_a_write(m, x):
    x = x * 1
    gate, other = m.gate(x), m.between(x)
    value = m.down(m.act(gate))
    value += other
    return value


BOTH, FIRST = "with both projections", "with the first projection"
BLOCKS = {
    "llama": (lambda: Block(llama), f"swiglu, {BOTH}"),
    "up_first": (lambda: Block(up_first), f"geglu, {BOTH}"),
    "chunked": (lambda: Block(chunked, act=nn.GELU()), f"geglu(approximate='none'), {BOTH}"),
    "sliced": (lambda: Block(sliced, act=F.relu), f"reglu, {BOTH}"),
    "by_position": (lambda: Block(by_position), "swiglu, alone"),
    "gpt_oss": (lambda: Block(gpt_oss), f"swiglu_oai(limit=7.0), {BOTH}"),
    "clamped_after": (lambda: Block(clamped_after), f"an op of silu, clamp, mul, {BOTH}"),
    "far_clamp": (lambda: Block(far_clamp), "an op of silu, mul, clamp"),
    "straight_through": (lambda: Block(straight_through), "an op of sigmoid, detach, mul"),
    "in_place": (lambda: Block(ungated, act=nn.ReLU(inplace=True)), f"relu, {BOTH}"),
    "snake": (lambda: Block(ungated, act=Snake()), f"an op of mul, sin, pow, truediv, add, {BOTH}"),
    "prelu": (lambda: Block(ungated, act=nn.PReLU()), f"an op of prelu, {BOTH}"),
    "norm": (lambda: Block(with_between, between=nn.LayerNorm(WIDTH)), f"swiglu, {FIRST}"),
    "dropout": (lambda: Block(with_between, between=nn.Dropout(0.5)), f"swiglu, {FIRST}"),
    "no_dropout": (lambda: Block(with_between, between=nn.Dropout(0.0)), f"swiglu, {BOTH}"),
    "training_only": (lambda: Block(training_only), f"relu_sq, {FIRST}"),
    "enum": (lambda: Block(by_kind, kind=Kind.SMOOTH), f"gelu, {BOTH}"),
    "broadcast": (lambda: Block(llama, gate=nn.Linear(HIDDEN, 1)), "swiglu"),
    "reused": (lambda: Block(reused), "swiglu, alone"),
    "sequential": (
        lambda: nn.Sequential(
            *(nn.Linear(HIDDEN, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH), nn.ReLU6()),
            nn.Linear(WIDTH, HIDDEN),
        ),
        f"relu6, {BOTH}; gelu, {FIRST}",
    ),
}


def step(module, x):
    """With inputs large enough to reach the clamps."""
    torch.manual_seed(1)
    x = x.detach().requires_grad_()
    value = module(x)
    leaves = [x, *(p for p in module.parameters() if p.requires_grad)]
    return value, torch.autograd.grad(value.square().sum(), leaves, materialize_grads=True)


@pytest.fixture
def x(device):
    return 15 * torch.randn(2, 5, HIDDEN, device=device, dtype=torch.float64)


def pair(make, x, **options):
    stock = make().to(x)
    patched = copy.deepcopy(stock)
    return stock, patched, fa.patch(patched, **options)


def assert_same(module, stock, x):
    torch.testing.assert_close(step(module, x), step(stock, x), rtol=1e-9, atol=1e-7)


def fused_calls(module, x):
    with frozen_calls(module) as calls:
        module(x)
    return calls.ours


@contextlib.contextmanager
def frozen_calls(module):
    """Frozen, since under no_grad a few tokens on a GPU take the module's own forward."""
    learning = [parameter for parameter in module.parameters() if parameter.requires_grad]
    for parameter in learning:
        parameter.requires_grad_(False)
    with Calls() as calls:
        yield calls
    for parameter in learning:
        parameter.requires_grad_()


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
        (lambda m, x: llama(m, x) * (2 if x.dtype is torch.half else 1), "on a dtype"),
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


class Adapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.extra = base, copy.deepcopy(base)

    def forward(self, x):
        return self.base(x) + 0.5 * self.extra(F.dropout(x, 0.5))


def doubling(module, inputs, output):
    return 2 * output


LATER = {
    "gate_hook": (lambda m: m.gate.register_forward_hook(doubling), ["swiglu"]),
    "down_hook": (lambda m: m.down.register_forward_hook(doubling), ["linear_act"]),
    "own_hook": (lambda m: m.register_forward_hook(doubling), ["mlp"]),
    "activation_hook": (lambda m: m.act.register_forward_hook(doubling), []),
    "adapters": (
        lambda m: [setattr(m, name, Adapter(getattr(m, name))) for name in ("gate", "up")],
        ["swiglu"],
    ),
    "weight_norm": (lambda m: nn.utils.parametrizations.weight_norm(m.up), ["swiglu"]),
    "other_activation": (lambda m: setattr(m, "act", nn.Tanh()), []),
    "other_body": (lambda m: setattr(m, "body", up_first), []),
    "unused_setting": (lambda m: setattr(m, "limit", 3.0), ["mlp"]),
}


@pytest.mark.parametrize("name", LATER)
def test_what_arrives_after_patching_takes_effect(name, x):
    stock, patched, _ = pair(lambda: Block(llama), x)
    change, calls = LATER[name]
    for module in (stock, patched):
        change(module)
    assert_same(patched, stock, x)
    assert fused_calls(patched, x) == calls


def with_settings(m, x):
    for layer in m.layers:
        x = layer(x)
    value = F.dropout(llama(m, x), m.drop.p, m.drop.training) * getattr(m, "gain", 1.0)
    return value * m.table["scale"] if m.mask is None else value * m.mask


@pytest.mark.parametrize(
    "change",
    [
        lambda m, x: setattr(m, "gain", 2.0),
        lambda m, x: setattr(m, "mask", x[0, 0]),
        lambda m, x: setattr(m.drop, "p", 0.9),
        lambda m, x: m.drop.eval(),
        lambda m, x: m.layers.append(nn.Tanh()),
        lambda m, x: m.table.update(scale=3.0),
    ],
)
def test_whatever_the_forward_read_may_change(change, x):
    def make():
        members = {"layers": nn.ModuleList(), "drop": nn.Dropout(0.3), "table": {"scale": 2.0}}
        block = Block(with_settings, **members)
        block.register_buffer("mask", None)
        return block

    stock, patched, _ = pair(make, x)
    assert fused_calls(patched, x) == ["mlp"]
    for module in (stock, patched):
        change(module, x)
    assert_same(patched, stock, x)


def test_no_projection_moves_past_a_write_and_zero_keeps_its_gradient(x):
    stock, patched, _ = pair(lambda: Block(past_a_write, between=nn.Dropout(1.0, True)), x)
    with torch.no_grad():
        torch.testing.assert_close(patched(x), stock(x))
    stock, patched, _ = pair(
        lambda: Block(lambda m, x: torch.where((h := m.up(x)) >= 0, h, 0) + 1), x
    )
    assert_same(patched, stock, 0 * x)


def test_a_wider_parameter_still_widens_the_result(device):
    x = torch.randn(4, HIDDEN, device=device)
    stock, patched, _ = pair(lambda: Block(lambda m, x: m.act(m.gate(x)), act=Snake()), x)
    with torch.autocast(device.type, torch.bfloat16):
        torch.testing.assert_close(patched(x), stock(x))


def test_recompute_never_repeats_a_hook(x):
    _, patched, _ = pair(lambda: Block(llama), x, recompute=True)
    calls = []
    patched.gate.register_forward_hook(lambda *_: calls.append(1))
    step(patched, x)
    assert calls == [1]


def test_projections_are_called_in_the_models_order(x):
    stock, patched, _ = pair(lambda: Block(up_first), x)
    for module in (stock, patched):
        module.gate, module.up = Adapter(module.gate), Adapter(module.up)
    assert_same(patched, stock, x)


def test_a_config_that_changes_and_a_global_hook(x):
    class Config:
        def __init__(self):
            self.gain = 2.0

    stock, patched, _ = pair(lambda: Block(lambda m, x: llama(m, x) * m.c.gain, c=Config()), x)
    with nn.modules.module.register_module_forward_hook(doubling):
        assert_same(patched, stock, x)
    stock.c.gain = patched.c.gain = 3.0
    assert_same(patched, stock, x)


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


def test_recompute_keeps_only_the_input(x):
    kept = []
    for recompute in (False, True):
        _, patched, _ = pair(lambda: Block(llama), x, recompute=recompute)
        shapes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t, shapes=shapes: shapes.append(t.shape) or t, lambda t: t
        ):
            copy.deepcopy(patched)(x)
        kept.append(shapes.count((2, 5, WIDTH)))
    assert kept == [2, 0]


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
        from tests.test_patch import fused_calls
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


def test_a_stretch_in_float32_is_fused_only_if_it_casts_back(device):
    x = torch.randn(4, HIDDEN, device=device, dtype=torch.bfloat16)
    stock, patched, report = pair(lambda: Block(in_float32), x)
    assert f"swiglu, {BOTH}" in str(report)
    torch.testing.assert_close(patched(x), stock(x))
    with pytest.warns(UserWarning, match="no activation"):
        fa.patch(Block(lambda m, x: m.gate(x).float().tanh()))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "chunked", "in_place", "gpt_oss"])
def test_a_few_tokens_eagerly_and_in_a_cuda_graph(name, x):
    stock, patched, _ = pair(BLOCKS[name][0], x)
    graph, expected = torch.cuda.CUDAGraph(), stock(x)
    with torch.no_grad():
        patched(x.repeat(2000, 1, 1))  # enough tokens to be fused, which traces the op
        with Calls() as eagerly:
            eager = patched(x)
        with torch.cuda.graph(graph), Calls() as captured:
            replayed = patched(x)
    assert (eagerly.ours, captured.ours) == (["mlp"] * (name == "gpt_oss"), ["mlp"])
    graph.replay()
    torch.testing.assert_close([eager, replayed], [expected] * 2)


def test_replicas_use_their_own_children(x):
    stock, patched, _ = pair(lambda: Block(llama), x)
    replica = patched._replicate_for_data_parallel()
    replica._modules["up"] = stock.up = nn.Linear(HIDDEN, WIDTH).to(x)
    torch.testing.assert_close(replica(x), stock(x))


def test_what_version_0_4_pickled_still_loads():
    model, layer = pickle.loads((ROOT / "tests" / "data" / "patched-0.4.0.pickle").read_bytes())
    x = torch.randn(3, 2)
    assert fused_calls(model, x) == ["mlp"]
    torch.testing.assert_close(layer(model(x)), 2 * torch.tanh(model[2](F.gelu(model[0](x))) / 2))
