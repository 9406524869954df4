"""A forward that checks its input's shape is fused, and still raises its own errors."""

import pytest
import torch
import torch.nn.functional as F

from tests.patching.awkward import Awkward, assert_alike, mlp, twins
from tests.patching.blocks import assert_runs, assert_same, compiled_with_ops, fused_calls

pytestmark = pytest.mark.dispatch
# pytest rewrites the asserts in this file, so these are compiled as a user's are.
CHECKS = {
    "assert x.shape[-2] == m.rows": (2, 4, 8),
    "assert x.ndim == 3": (2, 8),
    "assert x.dim() in (2, 3), f'it is {x.shape}'": (1, 3, 2, 8),
    "assert len(x.shape) >= 2 and not x.size(-2) % 2, 'even rows, please'": (8,),
    "assert x.shape[2] == 8": (2, 8),
    "if x.ndim < 2 or x.size()[0] > 5: raise ValueError('it is ' + str(x.shape))": (6, 2, 8),
    "batch, rows, width = x.shape; assert width == m.a.in_features": (1, 2, 8, 8),
}


def checked(statement, result="mlp(m, x)"):
    namespace = {"mlp": mlp, "F": F}
    exec(f"def body(m, x):\n    {statement}\n    return {result}", namespace)
    return Awkward(namespace["body"], rows=2)


@pytest.fixture
def x(device):
    return 3 * torch.randn(5, 2, 8, device=device, dtype=torch.float64)


def error_of(module, x):
    with pytest.raises((AssertionError, IndexError, ValueError)) as caught:
        module(x)
    return repr(caught.value)


@pytest.mark.parametrize("statement", CHECKS)
def test_a_check_of_the_input(statement, x):
    stock, patched, _ = twins(checked(statement).to(x))
    assert_runs(patched, x, ["mlp"])
    assert assert_alike(stock, patched, x) == 4
    bad = x.new_ones(CHECKS[statement])
    assert error_of(patched, bad) == error_of(stock, bad)


@pytest.mark.parametrize(
    ("statement", "ranks"),
    [("x.dim() in (2, 3)", [2, 3]), ("x.ndim == 2", [2]), ("x.ndim > 3", [4, 5])],
)
def test_every_input_that_passes_is_fused(statement, ranks, x):
    stock, patched, _ = twins(checked(f"assert {statement}").to(x))
    for rank in ranks:
        given = x.view(*[1] * (rank - 2), 10, 8)
        assert_runs(patched, given, ["mlp"])
        assert_same(patched, stock, given)


def test_a_check_follows_the_attribute_that_it_reads(x):
    _, patched, _ = twins(checked("assert x.shape[-2] == m.rows").to(x))
    patched(x)
    patched.rows = 3
    assert error_of(patched, x) == "AssertionError()"


def test_blocks_that_check_different_things_are_not_confused(x):
    def make(rank):
        return twins(Awkward(lambda m, x: mlp(m, x) if x.ndim == m.rank else fail(), rank=rank))[1]

    def fail():
        raise ValueError("rank")

    first, second = make(2).to(x), make(3).to(x)
    assert (error_of(first, x), fused_calls(second, x)) == ("ValueError('rank')", ["mlp"])


@pytest.mark.usefixtures("no_compiled_graphs")
@pytest.mark.parametrize("statement", list(CHECKS)[:4])
def test_a_check_compiles_whole(statement, x):
    stock, patched, _ = twins(checked(statement).to(x))
    compiled, graphs = compiled_with_ops(patched)
    for batch in (5, 4, 3):  # The second makes the size symbolic.
        assert_same(compiled, stock, x[:batch])
    assert graphs == [["mlp"]] * 2
    assert_same(torch.compile(patched, fullgraph=True, dynamic=True, backend="eager"), stock, x)
    bad = x.new_ones(CHECKS[statement])
    with pytest.raises(Exception, match=r"(?i)assert"):
        compiled(bad)
    torch.compiler.reset()
    with pytest.raises(AssertionError):
        torch.compile(patched, backend="eager")(bad)


@pytest.mark.parametrize(
    ("statement", "result"),
    [
        ("if x.shape[0] > 100: return 2 * mlp(m, x)", "mlp(m, x)"),
        ("if x.ndim == 3: print(end='')", "mlp(m, x)"),
        ("scale = 2 if x.device.type == 'cuda' else 1", "scale * mlp(m, x)"),
        ("assert x.isfinite().all()", "mlp(m, x)"),
        ("h = m.a(x); assert h.shape[-1] == 8", "m.c(F.silu(h))"),
        ("h = m.a(x); assert h.dtype == x.dtype", "m.c(F.silu(h))"),
        ("x.unsqueeze_(0); assert x.ndim == 4", "mlp(m, x)"),
        ("n = x.ndim\n    while n > 0: n = n - 1", "mlp(m, x)"),
        ("assert m.rows == 3", "mlp(m, x)"),
    ],
)
def test_any_other_test_is_left_alone(statement, result):
    assert twins(checked(statement, result))[2].patched == []


def test_a_workaround_for_another_device_is_no_obstacle(x):
    module = checked("h = m.a(x)\n    if h.device.type == 'meta': return h[0]", "m.c(F.gelu(h))")
    stock, patched, _ = twins(module.to(x))
    assert_runs(patched, x, ["mlp"])
    assert_same(patched, stock, x)
    assert patched.to("meta")(x.to("meta")).shape == (2, 8)
