"""Any tensor that PyTorch would take gives the result of a clean one."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

import fused_act as fa
from tests.support.oracle import GATED, OPS, Case, packed, random

LAYOUTS = ["gate_up", "up_gate", "interleaved"]
SWIGLU = Case("swiglu")
each_layout = pytest.mark.parametrize("layout", LAYOUTS)
shapes = st.lists(st.sampled_from([1, 2, 3, 8, 17, 40]), min_size=1, max_size=4).filter(
    lambda shape: torch.Size(shape).numel() <= 6000
)
dtypes = st.sampled_from([torch.bfloat16, torch.float16, torch.float32])


def scattered(draw, clean):
    """The same values at a drawn offset, with drawn gaps and order. The gaps hold NaN."""
    strides, extent = [0] * clean.ndim, draw(st.sampled_from([1, 1, 1, 2, 3]))
    natural = st.just(range(clean.ndim)[::-1])
    for dim in draw(natural | st.permutations(range(clean.ndim))):
        strides[dim] = extent
        extent = extent * clean.shape[dim] + draw(st.sampled_from([0, 0, 1, 8]))
    offset = draw(st.sampled_from([0, 0, 1, 8]))
    storage = clean.new_full((offset + extent,), torch.nan)
    return storage.as_strided(clean.shape, strides, offset).copy_(clean)


def assert_identical(results, expected):
    for result, reference in zip(results, expected, strict=True):
        torch.testing.assert_close(result, reference, rtol=0, atol=0)


def check_against_split(case, layout, gate, up, grad, arrange=lambda tensor: tensor):
    value, *gradients = case.check([gate, up], grad)
    results = case.run([arrange(packed(gate, up, layout))], arrange(grad), layout=layout)
    assert_identical(results, [value, packed(*gradients, layout)])


@pytest.mark.awkward
@given(st.data(), shapes, dtypes, st.sampled_from([SWIGLU, Case("silu"), Case("tanh")]))
def test_strides_and_offsets(backend, device, data, shape, dtype, case):
    grad, *inputs = random((1 + case.arity, *shape), device, dtype, scale=2.0).unbind()
    expected = case.check([x.clone() for x in inputs], grad.clone())
    results = case.run([scattered(data.draw, x) for x in inputs], scattered(data.draw, grad))
    assert_identical(results, expected)


@pytest.mark.awkward
@given(st.data(), shapes, dtypes, st.sampled_from(LAYOUTS))
def test_packed_strides_and_offsets(backend, device, data, shape, dtype, layout):
    tensors = [random(shape, device, dtype, scale=2.0) for _ in range(3)]
    check_against_split(SWIGLU, layout, *tensors, lambda tensor: scattered(data.draw, tensor))


@pytest.mark.awkward
@given(st.data(), shapes, st.sampled_from([SWIGLU, Case("logaddexp")]))
def test_broadcasting_and_promotion(backend, device, data, shape, case):
    def operand():
        own = [data.draw(st.sampled_from([size, size, 1])) for size in shape]
        dtype = data.draw(dtypes | st.just(torch.float64))
        return random(own[data.draw(st.integers(0, len(own))) :], device, dtype, scale=1.0)

    inputs = [operand(), operand()]
    product = inputs[0] * inputs[1]
    grad = random(product.shape, device, product.dtype, scale=1e-2)
    results = case.run(inputs, grad)
    assert [r.dtype for r in results] == [t.dtype for t in (product, *inputs)]
    # A 0-d float64 input does not widen the arithmetic, so it is judged as float32.
    if product.dtype != torch.float64:
        results = [r.float() if r.dtype == torch.float64 else r for r in results]
    case.check(inputs, grad, results)


@given(st.data(), shapes, st.sampled_from([None, *LAYOUTS]))
def test_fake_and_real_outputs_agree(device, data, shape, layout):
    gate, up, grad = random((3, *shape), device)
    inputs = [packed(gate, up, layout)] if layout else [gate, up]
    tensors = [scattered(data.draw, tensor) for tensor in (grad, *inputs)]

    def describe(grad, *inputs):
        options = {"layout": layout or "gate_up"}
        outputs = torch.ops.fused_act._swiglu_backward(grad, *inputs, return_value=True, **options)
        return [
            [(size, stride) for size, stride in zip(t.shape, t.stride()) if size > 1]
            for t in (fa.swiglu(*inputs, **options), *outputs)
        ]

    real = describe(*tensors)
    with FakeTensorMode() as mode:
        assert describe(*map(mode.from_tensor, tensors)) == real


@each_layout
@pytest.mark.parametrize("case", [*GATED, Case("swiglu_oai", alpha=0.6, limit=2.7)], ids=repr)
def test_every_gated_op_in_every_layout(case, layout, backend, device):
    check_against_split(case, layout, *random((3, 5, 264), device))


def test_default_layouts(device):
    x = random((4, 16), device, torch.float32)
    torch.testing.assert_close(fa.glu(x), F.glu(x))
    torch.testing.assert_close(fa.swiglu(x), F.silu(x[:, :8]) * x[:, 8:])


@pytest.mark.awkward
@each_layout
@pytest.mark.parametrize(
    "shape", [(0, 4096), (4, 0), (1,), (3, 1), (7, 1023), (5, 1025), (3, 2052), (130, 6)], ids=str
)
def test_awkward_shapes(shape, layout, backend, device):
    check_against_split(SWIGLU, layout, *(random(shape, device) for _ in range(3)))


@pytest.mark.awkward
@pytest.mark.parametrize("shape", [(2, 262144), (65536, 8)], ids=str)
def test_very_wide_and_very_tall(shape, kernel_backend, device):
    gate, up, grad = random((3, *shape), device)
    value, gradient = SWIGLU.run([packed(gate, up, "gate_up")], grad)
    SWIGLU.check([gate, up], grad, [value, *gradient.chunk(2, -1)])


@pytest.mark.parametrize("case", OPS, ids=repr)
@pytest.mark.parametrize("shape", [(), (0,)], ids=str)
def test_zero_dimensions_and_zero_elements(case, shape, backend, device):
    case.check([random(shape, device) for _ in range(case.arity)], random(shape, device))


@pytest.mark.awkward
@pytest.mark.dispatch
def test_chunks_and_the_gradient_of_sum(backend, device):
    x = random((2, 6, 96), device).requires_grad_()
    value = fa.swiglu(*x.chunk(2, -1))
    value.sum().backward()
    SWIGLU.check(x.chunk(2, -1), torch.ones_like(value), [value.detach(), *x.grad.chunk(2, -1)])


@pytest.mark.dispatch
def test_memory_format_is_kept(backend, device):
    x = random((2, 8, 5, 3), device).to(memory_format=torch.channels_last)
    results = Case("silu").check([x], random(x.shape, device))
    assert [result.stride() for result in results] == [x.stride()] * 2


def test_lazily_negated_view(backend, device):
    x = torch.randn(9, dtype=torch.complex64, device=device).conj().imag
    assert x.is_neg()
    assert_identical([fa.silu(x)], [fa.silu(x.resolve_neg())])


@pytest.mark.gpu
@pytest.mark.parametrize("position", [0, 1])
def test_a_cpu_scalar_goes_with_a_gpu_tensor(position, backend, device):
    inputs = [random((3, 40), device)]
    inputs.insert(position, torch.tensor(1.5))
    grad = random((3, 40), device)
    results = SWIGLU.run(inputs, grad)
    assert [r.device for r in results] == [device, *(x.device for x in inputs)]
    SWIGLU.check([x.to(device) for x in inputs], grad, [r.to(device) for r in results])
