"""A transposed weight's gradient comes out in that weight's layout, as it does from F.linear."""

import contextlib
import itertools

import pytest
import torch
import torch.nn.functional as F

import fused_act as fa
from tests.support.plans import python_alone

pytestmark = pytest.mark.dispatch
SHAPES = (24, 16), (24, 16), (16, 24)


def operands(device, transposed, dtype=torch.float64, rows=5):
    weights = [torch.randn(shape, device=device, dtype=dtype) / 4 for shape in SHAPES]
    weights = [w.T.contiguous().T if flip else w for w, flip in zip(weights, transposed)]
    return [t.requires_grad_() for t in (torch.randn(2, rows, 16).to(weights[0]), *weights)]


def stock(x, gate, up, down):
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def ours(x, gate, up, down, recompute=False):
    return fa.mlp(x, (gate, up), down, activation="swiglu", recompute=recompute)


def gradients(value, tensors):
    return torch.autograd.grad(value.square().sum(), tensors)


def assert_as_stock(found, tensors):
    expected = gradients(stock(*tensors), tensors)
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)
    assert [g.stride() for g in found] == [t.stride() for t in tensors]


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("transposed", list(itertools.product([False, True], repeat=3)), ids=str)
def test_each_weight_keeps_its_own_layout(transposed, recompute, device):
    tensors = operands(device, transposed)
    assert_as_stock(gradients(ours(*tensors, recompute), tensors), tensors)


def test_a_packed_weight_of_linear_act(device):
    x = torch.randn(5, 16, device=device, dtype=torch.float64)
    stored = torch.randn(16, 48, device=device, dtype=torch.float64, requires_grad=True)
    (found,) = gradients(fa.linear_act(x, stored.T, activation="swiglu"), [stored])
    gate, up = (x @ stored).chunk(2, -1)
    torch.testing.assert_close(found, gradients(F.silu(gate) * up, [stored])[0])
    assert found.is_contiguous()


@pytest.mark.parametrize("context", ["autocast", "hooks"])
def test_casts_and_saved_tensor_hooks_leave_the_layout(context, device):
    tensors = operands(device, [True] * 3, torch.float32)
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            torch.autocast(device.type, torch.bfloat16)
            if context == "autocast"
            else torch.autograd.graph.saved_tensors_hooks(lambda t: t.contiguous(), lambda t: t)
        )
        values = ours(*tensors), stock(*tensors)
    for found, expected, tensor in zip(*(gradients(v, tensors) for v in values), tensors):
        assert found.stride() == tensor.stride()
        assert (found - expected).norm() < 0.02 * expected.norm()


@pytest.mark.native
def test_the_registry_gives_pythons_bits(device):
    tensors = operands(device, [True] * 3, torch.bfloat16, rows=40)
    with python_alone():
        in_python = ours(*tensors)
    native = ours(*tensors)
    assert native.grad_fn.name() != in_python.grad_fn.name()
    found, expected = gradients(native, tensors), gradients(in_python, tensors)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=True)


@pytest.mark.usefixtures("no_compiled_graphs")
def test_one_compiled_graph_serves_every_size(device):
    compiled = torch.compile(ours, backend="aot_eager", dynamic=True, fullgraph=True)
    for rows in 5, 7:
        tensors = operands(device, [True, False, True], rows=rows)
        with torch.compiler.set_stance("fail_on_recompile" if rows == 7 else "default"):
            assert_as_stock(gradients(compiled(*tensors), tensors), tensors)
