"""act_quant: its scales, its rounding, its errors and its consumers."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

import fused_act as fa
from fused_act.backends.problems import FP8_DTYPES, LAYOUTS
from tests.mlp.dense.mlps import bound
from tests.support.environment import backend_fixture, skip_without_memory
from tests.support.oracle import OPS, REAL_ACTIVATIONS, Case, packed, random

SWIGLU = Case("swiglu")
each_grouping = pytest.mark.parametrize("group_size", [None, 32, 64, 128])

backend = backend_fixture("backend", "torch", "triton")


def exact(case, *inputs):
    return case.exact(inputs, inputs[0].new_ones(()), inputs[0])[0].value


def dequantized(q, scale):
    return q.double() * scale.double().repeat_interleave(q.shape[-1] // scale.shape[-1], -1)


def check_rounding(q, scaled):
    """Within half a step of FP8, and so not rounded to 16 bits first."""
    info = torch.finfo(q.dtype)
    scaled = scaled.clamp(-info.max, info.max)
    bits = 2 if q.dtype == torch.float8_e5m2 else 3
    step = torch.exp2(scaled.abs().clamp(min=info.tiny).log2().floor() - bits)
    assert q.is_contiguous()
    assert ((q.double() - scaled).abs() <= 0.501 * step).all()


def check(result, value, group_size=None, dtype=torch.float8_e4m3fn, power_of_two=False):
    (q, scale), size = result, group_size or value.shape[-1]
    amax = value.unflatten(-1, (-1, size)).abs().amax(-1)
    expected = amax.clamp(min=1e-10) / torch.finfo(dtype).max
    assert (q.dtype, q.shape, scale.dtype) == (dtype, value.shape, torch.float32)
    if power_of_two:
        assert (torch.frexp(scale).mantissa == 0.5).all()
        assert ((scale > expected * (1 - 1e-5)) & (scale < 2 * expected * (1 + 1e-5))).all()
    else:
        torch.testing.assert_close(scale.double(), expected, rtol=1e-5, atol=0)
    check_rounding(q, value / scale.double().repeat_interleave(size, -1))


def test_the_schema_lasts():
    assert str(torch.ops.fused_act.act_quant.default._schema) == (
        "fused_act::act_quant(Tensor x, Tensor? up=None, Tensor? bias=None, "
        "Tensor? row_scale=None, Tensor? scale=None, *, str? activation, float[]? scalars=None, "
        'str layout="gate_up", str precision="accurate", str? backend=None, '
        "ScalarType? dtype=None, int? group_size=None, bool power_of_two=False, "
        "bool column_major_scales=False) -> (Tensor, Tensor)"
    )


@pytest.mark.parametrize("case", [*OPS, Case("swiglu_oai", alpha=0.6, limit=2.7)], ids=repr)
def test_every_activation(case, backend, device):
    inputs = random((case.arity, 2, 3, 128), device)
    check(fa.act_quant(*inputs, activation=bound(case), group_size=64), exact(case, *inputs), 64)


@each_grouping
@pytest.mark.parametrize("dtype", FP8_DTYPES, ids=str)
@pytest.mark.parametrize("power_of_two", [False, True])
def test_every_format_on_real_activations(group_size, dtype, power_of_two, backend, device):
    real = torch.load(REAL_ACTIVATIONS)
    gate, up = (real[name].flatten(0, -2)[::20].to(device) for name in ("gate", "up"))
    options = {"group_size": group_size, "dtype": dtype, "power_of_two": power_of_two}
    check(
        fa.act_quant(gate, up, activation="swiglu", **options), exact(SWIGLU, gate, up), **options
    )


@pytest.mark.parametrize("group_size", [None, 32])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_with_a_bias_and_row_scales(group_size, layout, backend, device):
    (gate, up), biases = random((2, 2, 5, 320), device), random((2, 320), device)
    scales = random((2, 5), device, torch.float32)
    result = fa.act_quant(
        packed(gate, up, layout),
        activation=fa.swiglu,
        layout=layout,
        bias=packed(*biases, layout),
        row_scale=scales,
        group_size=group_size,
    )
    value = exact(SWIGLU, gate.double() + biases[0], up.double() + biases[1]) * scales[..., None]
    check(result, value, group_size)


@pytest.mark.awkward
@pytest.mark.parametrize("width", [1, 7, 200, 768, 2049, 14336, 32768, 40001])
def test_a_scale_for_rows_of_any_width(width, backend, device):
    x = random((3, width), device)
    x[0, -1], x[1, 0] = 77, -77
    check(fa.act_quant(x, activation=None), x.double())


@pytest.mark.awkward
@pytest.mark.parametrize("group_size", [None, 32])
def test_strides_change_no_bit(group_size, backend, device):
    gate, up = random((97, 5, 3), device)[1:].permute(2, 1, 0), random(96, device, torch.float32)
    results = [
        fa.act_quant(*inputs, activation="geglu", group_size=group_size)
        for inputs in [(gate, up), (gate.contiguous(), up.expand_as(gate).contiguous())]
    ]
    check(results[0], exact(Case("geglu"), gate, up), group_size)
    assert all(torch.equal(a.float(), b.float()) for a, b in zip(*results))


@pytest.mark.awkward
@pytest.mark.parametrize(
    ("shape", "group_size", "strides"),
    [((2, 3, 256), 64, (3, 1, 8)), ((8, 256), 128, (1, 8)), ((5, 64), None, (1, 8))],
)
def test_column_major_scales(shape, group_size, strides, backend, device):
    x = random(shape, device)
    q, scale = fa.act_quant(x, activation="relu", group_size=group_size, column_major_scales=True)
    check((q, scale), x.double().relu(), group_size)
    assert scale.stride() == strides
    assert scale.untyped_storage().nbytes() == 4 * scale.shape[-1] * strides[-1]


@pytest.mark.awkward
@pytest.mark.parametrize("group_size", [None, 128])
@pytest.mark.parametrize("shape", [(1, 256), (5, 4096), (2, 3, 128), (19, 256)], ids=str)
def test_the_padding_of_column_major_scales_is_zero(shape, group_size, backend, device):
    x, rows = random(shape, device), math.prod(shape[:-1])
    options = {"activation": None, "group_size": group_size, "column_major_scales": True}
    torch.use_deterministic_algorithms(True)  # fills new memory with NaN
    try:
        q, scale = fa.act_quant(x, **options)
    finally:
        torch.use_deterministic_algorithms(False)
    check((q, scale), x.double(), group_size)
    columns = scale.as_strided((scale.shape[-1], scale.stride(-1)), (scale.stride(-1), 1))
    assert columns[:, rows:].tolist() == [[0] * (-rows % 4)] * scale.shape[-1]


@pytest.mark.parametrize("dtype", FP8_DTYPES[:2], ids=str)
def test_a_value_that_is_the_same_along_a_row(dtype, backend, device):
    x, largest = torch.rand(3, 1, device=device).add(1).expand(3, 4096), torch.finfo(dtype).max
    q, _ = fa.act_quant(x, activation="swiglu", dtype=dtype)
    assert q.float().unique().tolist() == [largest]
    # The formula alone can make it so.
    op = fa.define(lambda x, *, level=2.0: torch.full_like(x, level), name="level")
    q, _ = fa.act_quant(x.contiguous(), activation=op, dtype=dtype)
    assert q.float().unique().tolist() == [largest]


def test_a_power_of_two_is_not_rounded_further(backend, device):
    x = torch.tensor([[448.0], [448.0001], [7.0]], device=device)
    assert fa.act_quant(x, activation=None, power_of_two=True)[1].tolist() == [[1], [2], [1 / 64]]


@pytest.mark.parametrize("dtype", FP8_DTYPES, ids=str)
def test_a_static_scale_saturates(dtype, backend, device):
    x = random((5, 300), device, scale=40.0)
    x[0, :3] = torch.tensor([math.inf, -math.inf, math.nan])
    for given in (torch.tensor([0.11], device=device), torch.tensor(1e-3, dtype=torch.float64)):
        q, scale = fa.act_quant(x, activation=None, scale=given, dtype=dtype)
        torch.testing.assert_close(scale, given.to(device, torch.float32), rtol=0, atol=0)
        assert q.float().isnan().nonzero().tolist() == [[0, 2]]
        check_rounding(q.float().nan_to_num().to(dtype), x.double().nan_to_num() / scale)


@pytest.mark.parametrize("group_size", [None, 32])
@pytest.mark.parametrize("dtype", FP8_DTYPES, ids=str)
@pytest.mark.parametrize("power_of_two", [False, True])
def test_zeros_nan_and_infinity(group_size, dtype, power_of_two, backend, device):
    x = random((5, 64), device)
    x[0], x[1, 3], x[2, 40], x[3, 63] = 0, math.nan, math.inf, -math.inf
    options = {"group_size": group_size, "dtype": dtype, "power_of_two": power_of_two}
    q, scale = fa.act_quant(x, activation=None, **options)
    check((q[::4].contiguous(), scale[::4]), x[::4].double(), **options)
    assert (scale[0] > 0).all()
    spoiled = (~x.isfinite()).unflatten(-1, (scale.shape[-1], -1)).any(-1)
    assert torch.equal(
        ~dequantized(q, scale).isfinite(), spoiled.repeat_interleave(group_size or 64, -1)
    )


@pytest.mark.parametrize("options", [{}, {"group_size": 32, "column_major_scales": True}], ids=str)
@pytest.mark.parametrize("shape", [(0, 64), (3, 0)], ids=str)
def test_no_elements(options, shape, backend, device):
    x, scales = random(shape, device), random(shape[0], device)
    q, scale = fa.act_quant(x, activation="swiglu", row_scale=scales, **options)
    groups = shape[1] // 64 if options else 1
    assert (q.shape, scale.shape) == ((shape[0], shape[1] // 2), (shape[0], groups))
    assert (scale > 0).all()


def test_a_users_activation_and_its_next_definition(backend, device):
    x = random((3, 32), device)
    for factor in (2, 3):
        op = fa.define(lambda x: factor * x * x, name="quantized")  # noqa: B023
        check(fa.act_quant(x, activation=op), factor * x.double() ** 2)


def ones(*shape, **options):
    return torch.ones(shape, **options)


BAD_OPTIONS = [
    (lambda: {"group_size": 128}, ValueError, "group_size 128 must divide the .* width, 96"),
    (lambda: {"group_size": 16}, ValueError, "group_size must be None or one of"),
    (lambda: {"group_size": 32, "scale": ones()}, ValueError, "static scale .* group_size"),
    (lambda: {"power_of_two": True, "scale": ones()}, ValueError, "static scale"),
    (lambda: {"scale": ones(2, 1)}, ValueError, "scale must be one number"),
    (lambda: {"scale": 0.5}, TypeError, "scale must be a tensor"),
    (lambda: {"dtype": torch.int8}, TypeError, "dtype must be one of"),
    (lambda: {"up": ones(2, 192), "activation": "silu"}, ValueError, "up needs a gated"),
    (lambda: {"x": ones(), "activation": None}, ValueError, "at least one dimension"),
    (lambda: {"x": ones(2, 192, requires_grad=True)}, RuntimeError, "no derivative.*no_grad"),
    (lambda: {"bias": ones(192, requires_grad=True)}, RuntimeError, "no derivative"),
    (lambda: {"activation": fa.swiglu.bind(backend="cute")}, RuntimeError, "no FP8 kernel"),
    (lambda: {"activation": fa.swiglu.bind(layout="up_gate")}, ValueError, "that layout too"),
]


@pytest.mark.parametrize(("options", "error", "message"), BAD_OPTIONS)
@pytest.mark.parametrize("mode", [contextlib.nullcontext, FakeTensorMode])
def test_bad_input(options, error, message, mode):
    with mode(), pytest.raises(error, match=message):
        fa.act_quant(**{"x": ones(2, 192), "activation": "swiglu"} | options())


def test_no_derivative_is_ever_a_silent_zero(device):
    x = random((2, 8), device, torch.float32)
    with pytest.raises(RuntimeError, match="no derivative"):
        torch.func.jvp(lambda x: fa.act_quant(x, activation="silu")[1], (x,), (x,))
    with torch.no_grad():
        check(fa.act_quant(x.requires_grad_(), activation=None), x.double())


@pytest.mark.filterwarnings("error:There is a performance drop")
@pytest.mark.parametrize("dim", [0, 2])
@pytest.mark.parametrize(
    ("batched", "shared"),
    [
        *(("x", ""), ("x up", ""), ("up", "x"), ("x", "bias row_scale"), ("x bias", "")),
        *(("row_scale", "x"), ("x", "scale"), ("x scale", "")),
    ],
)
def test_vmap_equals_a_loop(batched, shared, dim, device):
    shapes = {"x": (3, 64), "up": (3, 64), "bias": (64,), "row_scale": (3,), "scale": ()}
    fixed = {name: random(shapes[name], device).abs() for name in shared.split()}
    dims = {name: min(dim, len(shapes[name])) for name in batched.split()}
    samples = [{name: random(shapes[name], device).abs() for name in dims} for _ in range(4)]
    stacked = {name: torch.stack([each[name] for each in samples], dims[name]) for name in dims}

    def quantize(tensors):
        return fa.act_quant(**tensors, **fixed, activation="swiglu")

    results = torch.vmap(quantize, in_dims=(dims,))(stacked)
    for result, parts in zip(results, zip(*map(quantize, samples)), strict=True):
        assert torch.equal(result.float(), torch.stack([part.float() for part in parts]))


def test_vmap_over_no_samples(device):
    q, scale = torch.vmap(lambda x: fa.act_quant(x, activation="glu"))(random((0, 3, 64), device))
    assert (q.shape, scale.shape) == ((0, 3, 32), (0, 3, 1))


def test_the_meta_device(device):
    x = random((2, 3, 64), device)
    q, scale = fa.act_quant(x.to("meta"), activation="glu", group_size=32)
    assert (q.shape, scale.shape, q.is_meta) == ((2, 3, 32), (2, 3, 1), True)


@pytest.mark.gpu
def test_more_than_two_billion_elements(device):
    skip_without_memory(12)
    x = torch.randn(65537, 32768, dtype=torch.bfloat16, device=device)
    for group_size in (None, 32):
        q, scale = fa.act_quant(x, activation=None, group_size=group_size)
        check((q[-2:], scale[-2:]), x[-2:].double(), group_size)


class Quantizer(torch.nn.Module):
    def forward(self, x):
        activation = fa.swiglu.bind(limit=7.0)
        return fa.act_quant(2 * x, activation=activation, group_size=32, column_major_scales=True)


def test_compile_and_export(no_compiled_graphs, tmp_path, device):
    shapes = [{0: torch.export.Dim.DYNAMIC}]
    exported = torch.export.export(Quantizer(), (random((6, 128), device),), dynamic_shapes=shapes)
    torch.export.save(exported, tmp_path / "model.pt2")
    loaded = torch.export.load(tmp_path / "model.pt2").module()
    compiled = torch.compile(Quantizer(), fullgraph=True, dynamic=True)
    for rows in (6, 8, 13):
        x = random((rows, 128), device)
        expected = Quantizer()(x)
        for q, scale in (compiled(x), loaded(x)):
            assert torch.equal(q.float(), expected[0].float())
            torch.testing.assert_close(scale, expected[1], rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("options", [{}, {"group_size": 32, "column_major_scales": True}], ids=str)
def test_opcheck(options, device):
    # Without the check of AOT dispatch, which cannot compare FP8. The test above covers that.
    arguments = random((3, 64), device), random((3, 64), device)
    report = torch.library.opcheck(
        torch.ops.fused_act.act_quant.default,
        arguments,
        {"activation": "swiglu", **options},
        test_utils=("test_schema", "test_faketensor", "test_autograd_registration"),
    )
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.hopper
@pytest.mark.parametrize("group_size", [None, 128])
@pytest.mark.parametrize("rows", [1, 5, 272])
def test_the_recipes_for_scaled_mm(rows, group_size, device):
    (gate, up), weight = random((2, rows, 1024), device), random((512, 1024), device, scale=0.03)
    # Rows and groups of very different sizes, so that a misread scale cannot pass.
    up *= torch.exp2(torch.randint(-4, 4, (rows, 8), device=device)).repeat_interleave(128, -1)
    options = {"group_size": group_size, "column_major_scales": group_size is not None}
    inputs = [F.pad(x, (0, 0, 0, -rows % 4)) if group_size else x for x in (gate, up)]
    q, scale = fa.act_quant(*inputs, activation="swiglu", **options)
    w, w_scale = fa.act_quant(weight, activation=None, **options)
    if group_size:
        kind = F.ScalingType.BlockWise1x128
        output = F.scaled_mm(q, w.T, scale, kind, w_scale, kind)
    else:
        kind = F.ScalingType.RowWise
        output = F.scaled_mm(q, w.T, scale, kind, w_scale.T, kind)

    def error(expected):
        return ((output[:rows] - expected).norm(dim=-1) / expected.norm(dim=-1)).max()

    assert error(dequantized(q, scale)[:rows] @ dequantized(w, w_scale).T) < 0.005
    assert error((fa.swiglu(gate, up) @ weight.T).double()) < 0.07
