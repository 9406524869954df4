"""A user's own function takes the same road as a built-in."""

import gc
import math
import warnings
from typing import Literal

import pytest
import torch
import torch.nn.functional as F

import fused_act as fa
from tests.formula.formulas import FORMULAS
from tests.support.gradients import derivatives
from tests.support.oracle import packed, random

# Many tests use one name for several formulas.
pytestmark = pytest.mark.filterwarnings("ignore:.* is already defined with another formula")


@pytest.mark.parametrize("name", FORMULAS)
def test_a_formula_equals_itself_unfused(name, backend, device):
    op, x = fa.define(FORMULAS[name], name=name), random(300, device, torch.float32, scale=2.0)
    for order in (1, 2):
        expected = [t.float() for t in derivatives(FORMULAS[name], x.double(), order)]
        torch.testing.assert_close(derivatives(op, x, order), expected, rtol=1e-5, atol=1e-5)


def test_parameters_of_each_kind(backend, device):
    def shaped(
        gate,
        up,
        *,
        gain: float,
        shift: float | None = None,
        curve: Literal["sin", "cos"] = "sin",
        flip=False,
    ):
        value = gain * getattr(torch, curve)(gate if shift is None else gate + shift) * up
        return -value if flip else value

    op = fa.define(shaped, layout="interleaved")
    gate, up = random((2, 3, 8), device, torch.float32)
    for options in ({"gain": 2.0}, {"gain": 3, "shift": 0.5, "curve": "cos", "flip": True}):
        result = torch.ops.fused_act_user.shaped(packed(gate, up, "interleaved"), **options)
        torch.testing.assert_close(result, shaped(gate, up, **options))
        assert torch.equal(op(gate, up, **options), result)


def test_own_backward_from_the_output(backend, device):
    @fa.define(saves="output", backward=lambda grad, y: -grad * torch.expm1(-y))
    def lean_softplus(x):
        return F.softplus(x)

    x = torch.linspace(-60, 60, 481, device=device)
    expected = [t.float() for t in derivatives(F.softplus, x.double(), 1)]
    torch.testing.assert_close(derivatives(lean_softplus, x, 1), expected, rtol=2e-5, atol=0)

    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        value = lean_softplus(x.requires_grad_())
    assert [tensor.data_ptr() for tensor in saved] == [value.data_ptr()]


def test_changing_a_float_compiles_nothing(on_triton, device, monkeypatch):
    from fused_act.backends.triton import driver

    kernels = []
    for name in ("launcher", "raw_kernel"):
        real = getattr(driver, name)
        monkeypatch.setattr(driver, name, lambda *a, real=real: kernels.append(a[0]) or real(*a))
    op = fa.define(lambda x, *, gain=1.0: torch.copysign(x, gain) + gain, name="scheduled")
    for gain in (1.0, 2, 0.0, -0.0, -3.5, 1e30):
        assert op(torch.ones(2, device=device), gain=gain)[0] == math.copysign(1, gain) + gain
    assert len(kernels) >= 6
    assert all(kernel == kernels[0] for kernel in kernels)  # equal arguments compile alike


def test_an_unused_input_and_a_constant_result(backend, device):
    op = fa.define(lambda a, b: torch.ones_like(a), name="one", gated=False)
    inputs = [random(5, device).requires_grad_() for _ in range(2)]
    value = op(*inputs)
    gradients = torch.autograd.grad(value.sum(), inputs)
    assert [t.tolist() for t in (value, *gradients)] == [[1] * 5, [0] * 5, [0] * 5]


def test_a_built_in_name_leaves_the_built_in_alone(device):
    x = -torch.ones(2, device=device)
    assert fa.define(lambda x: x * 2, name="relu")(x).tolist() == [-2, -2]
    assert fa.relu(x).tolist() == [0, 0]


def test_defining_again_takes_effect(backend, device):
    x = torch.ones(2, device=device)
    for factor in (2, 3):
        op = fa.define(lambda x: x * factor, name="again")  # noqa: B023
        assert [t.tolist() for t in derivatives(op, x, 1)] == [[factor] * 2] * 2


@pytest.mark.dispatch
def test_defining_again_with_other_arguments(backend, device):
    """Each gradient is that of the formula that its forward ran, however late it is taken."""
    x, gain = (torch.full((2,), 3.0, device=device, requires_grad=True) for _ in range(2))

    def learned(x, *, gain: torch.Tensor):
        return gain * x

    cells = [
        (lambda x, *, gain=2.0: gain * x, {}, {}, 6, 2),
        (lambda x, *, gain=2.0: gain * x * x, {}, {}, 18, 12),
        (lambda x, *, gain=5.0: gain * x, {}, {}, 15, 5),
        (lambda x: x * x, {"saves": "output", "backward": lambda g, y: g * y}, {}, 9, 9),
        (lambda gate, up, *, flip=False: gate * up * up, {}, {"up": gain}, 27, 9),
        (learned, {}, {"gain": gain}, 9, 3),
    ]
    values, held = [], []
    for function, options, arguments, value, _ in cells:
        op = fa.define(function, name="edited", **options)
        held.append(torch.ops.fused_act_user.edited.default)
        assert held[-1](x, **arguments).tolist() == [value] * 2
        values.append(op(x, **arguments))
    gc.collect()
    for value, (*_, slope) in zip(values, cells):
        assert torch.autograd.grad(value.sum(), x)[0].tolist() == [slope] * 2
    assert held[0](x, gain=gain).tolist() == [9, 9]


def test_a_mode_sees_an_op_that_was_defined_again_with_other_arguments(python):
    program = """
        import gc, torch, fused_act as fa

        for function, inputs in (lambda x: 2 * x, 1), (lambda gate, up: gate * up, 2):
            op = fa.define(function, name="watched")
            gc.collect()
            with torch._subclasses.FakeTensorMode():
                print(*op(*[torch.ones(3)] * inputs).shape)
    """
    assert python(program).split() == ["3", "3"]


CELL = """
import functools, types, torch, fused_act as fa
SHIFT, config, inner = 1.0, types.SimpleNamespace(slope=0.25, step=0), torch.nn.ELU(0.5)
wave, scaled = torch.sin, functools.partial(torch.mul, other=4.0)
exp = "first try"

def helper(x, power=2):
    return x ** power + 7

def make(factor):
    @fa.define(layout="gate_up", backward=None)
    def cell(gate, up, *, gain=2.0):
        "Its docstring."
        term = gain * helper(gate) * factor + SHIFT + config.slope * inner(up)
        return later(term) + wave(scaled(up)).exp() - 0.125
    return cell

op = make(3.0)

def later(x):
    return x
"""


def run_cell(source, namespace):
    """Returns the line of each warning."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        exec(compile(source, "<cell>", "exec"), namespace)
    assert all("cell is already defined" in str(w.message) for w in caught)
    return [(w.filename, source.splitlines()[w.lineno - 1].split("(")[0].strip()) for w in caught]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("+ SHIFT", "- SHIFT"),
        ("0.125", "0.5"),
        ("make(3.0)", "make(4.0)"),
        ("gain=2.0", "gain=3.0"),
        ("backward=None", "backward=lambda grad, gate, up, gain: (grad, grad)"),
        ('layout="gate_up"', 'layout="up_gate"'),
        ('layout="gate_up"', "gated=False"),
        ("= 1.0,", "= 2.0,"),
        ("slope=0.25", "slope=0.5"),
        ("ELU(0.5)", "ELU(0.75)"),
        ("ELU(0.5)", "CELU(0.5)"),
        ("torch.sin", "torch.cos"),
        ("other=4.0", "other=5.0"),
        ("+ 7", "+ 8"),
        ("power=2", "power=3"),
    ],
)
def test_another_formula_under_one_name_warns(old, new):
    notebook, edited = {}, CELL.replace(old, new)
    run_cell(CELL, notebook)
    assert run_cell(edited, notebook) == [("<cell>", "@fa.define")]
    assert run_cell(edited, notebook) == []


def test_the_same_formula_again_does_not_warn():
    run_cell(CELL, notebook := {})
    x = torch.randn(4)
    expected = notebook["op"](x)
    edits = [("term", "total"), ("Its", "Another"), ("\ndef", "\n\n\ndef")]
    edits += [("step=0", "step=1"), ("first try", "second try")]  # which the formula does not read
    for source in (CELL, *(CELL.replace(*edit) for edit in edits)):
        assert run_cell(source, notebook) == run_cell(source, {}) == []
        assert torch.equal(notebook["op"](x), expected)


def test_a_warned_definition_takes_effect_and_is_not_traced_early():
    def exp(x):
        assert called, "traced before its first call"
        return x.exp()

    called, options = [], {"name": "resaved", "backward": lambda grad, saved: grad * saved}
    fa.define(exp, **options)
    with pytest.warns(UserWarning, match="resaved is already defined.*another name="):
        op = fa.define(exp, saves="output", **options)
    called.append(True)
    assert [t.item() for t in derivatives(op, torch.tensor(0.0), 1)] == [1, 1]


def test_a_gemms_pending_backward_refuses_another_formula():
    x, weight = torch.ones(1, requires_grad=True), torch.ones(1, 1)
    value = fa.linear_act(x, weight, activation=fa.define(lambda x: 2 * x, name="pending"))
    fa.define(lambda x: 3 * x, name="pending")
    with pytest.raises(RuntimeError, match="defined again after this forward"):
        value.backward()


def test_a_refused_definition_leaves_the_last_one():
    op = fa.define(lambda x, *, gain=2.0: gain * x, name="lasting")
    with pytest.raises(ValueError, match="cannot hold gain's default"):
        fa.define(lambda x, *, gain=math.inf: gain * x, name="lasting")
    assert op(torch.ones(())) == 2


@pytest.mark.parametrize("name", ["snake", "clamps"])
def test_autocast_gives_the_unfused_dtype(name, device):
    x = random(8, device)
    with torch.autocast(device.type, torch.bfloat16):
        assert fa.define(FORMULAS[name], name=name)(x).dtype == FORMULAS[name](x).dtype


WEIGHT = torch.tensor(2.0)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x - x.mean(), "mean.*reduces.*outside the op"),
        (lambda x: x.logsumexp(-1), "logsumexp.*reduces"),
        (lambda x: F.normalize(x, dim=-1), "normalize.*reduces"),
        (lambda x: x.softmax(-1), "softmax.*outside the op"),
        (lambda x: x.cumsum(-1), "cumsum.*outside the op"),
        (lambda x: x.flip(-1), "flip.*outside the op"),
        (lambda x: F.layer_norm(x, (4,)), "layer_norm.*outside the op"),
        (lambda x: x * torch.rand_like(x), "rand_like.*random.*outside the op"),
        (lambda x: F.dropout(x), "dropout.*random"),
        (lambda x: F.rrelu(x, training=True), "rrelu.*random"),
        (lambda x: x[..., ::2], "indexes.*torch.where"),
        (lambda x: x[x > 0], "indexes.*torch.where"),
        (lambda x: x.t(), "calls t .*rearranges"),
        (lambda x: x.chunk(2, -1)[0], "chunk.*outside the op"),
        (lambda x: x.view(1, -1), "view.*dimensions"),
        (lambda x: torch.digamma(x), "aten.digamma.*Write it with.*lgamma"),
        (lambda x: torch.frexp(x)[0], "frexp"),
        (lambda x: x.half() * 2, "casts to torch.float16"),
        (lambda x: x.long() * x, "casts to torch.int64"),
        (lambda x: x if x > 0 else -x, "torch.where instead of `if`"),
        (lambda x: max(x, 0), "torch.maximum"),
        (lambda x: math.exp(x) * x, "instead of `math`"),
        (lambda x: x / x.shape[-1], "no shapes"),
        (lambda x: x / math.prod(x.size()), "no shapes"),
        (lambda x: x / x.numel(), "numel.*no shapes"),
        (lambda x: x if x.ndim == 1 else -x, "ndim.*no shapes"),
        (lambda x: x * WEIGHT, "not one of its inputs"),
        (lambda x: x.mul_(2), "writes to an input"),
        (lambda x: x * torch.no_grad()(torch.sigmoid)(x), "no_grad.*detach"),
        (lambda x: (x, x), "must return a tensor"),
        (lambda x: fa.mish(x) * 2, "fused_act.mish"),
    ],
)
def test_what_is_not_an_elementwise_formula(function, message):
    with pytest.raises(RuntimeError, match=f"(?s)mistaken.*{message}"):
        fa.define(function, name="mistaken")(torch.ones(4))
    corrected = fa.define(lambda x: x * x, name="mistaken")
    assert [t.item() for t in derivatives(corrected, torch.tensor(3.0), 1)] == [9, 6]


@pytest.mark.parametrize("step", [torch.sin, F.mish], ids=["plain", "decomposed"])
def test_a_huge_graph_is_refused_before_it_is_whole(step):
    steps = []

    def endless(x):
        while True:
            steps.append(x := step(x))

    with pytest.raises(NotImplementedError, match="endless: its graph has more than 2000 nodes"):
        fa.define(endless)(torch.ones(4))
    assert len(steps) <= (2000 if step is torch.sin else 700)


def test_a_users_text_never_reaches_a_kernel():
    source = pytest.importorskip("fused_act.backends.triton.source", reason="needs Triton")

    def wordy(secret_input, *, secret_float=1.0, secret_tensor: torch.Tensor, mode="a"):
        """secret"""
        return secret_input * secret_float * secret_tensor * len(mode)

    options = {"mode": 'secret"\nimport os', "secret_tensor": torch.ones(())}
    assert fa.define(wordy)(torch.ones(()), **options) == 17
    variant, _ = fa.define(wordy)._signature.formula.select(options)
    for output_mask in (None, (True,) * 3):
        assert "secret" not in source.math_source(
            source.Math(variant, output_mask), source.Target(90)
        )


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda x: x, {"name": None}, "'<lambda>' cannot be the name"),
        (lambda x: x, {"name": "a(); b"}, "cannot be the name"),
        (lambda x: x, {"name": "_silu_backward"}, "starting with a letter"),
        (lambda x, alpha=1.0: x, {}, "keyword-only parameters"),
        (lambda a, b, c: a, {}, "one or two tensors"),
        (lambda x, *, bias=1.0: x, {}, "every op has an argument 'bias'"),
        (lambda x, *, mode='"); x': x, {}, "cannot hold mode's default"),
        (lambda x, *, sizes=(1, 2): x, {}, "must be a float, bool or str"),
        (lambda x, *, alpha=WEIGHT: x, {}, "no default but None"),
        (lambda x: x, {"name": "lambda"}, "keyword of Python"),
        (lambda x: x, {"name": "name"}, "is taken"),
        (lambda x: x, {"saves": "output"}, "needs one input and a backward"),
        (lambda x: x, {"saves": "both"}, "saves must be"),
        (lambda x: x, {"gated": True}, "takes two tensors"),
        (lambda a, b: a, {"layout": "mixed"}, "layout must be"),
    ],
)
def test_bad_definitions(function, options, message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        fa.define(function, **{"name": "bad"} | options)
    assert not hasattr(torch.ops.fused_act_user, "bad")
