"""Both ONNX exporters give standard operators, with which onnxruntime computes what we do."""

import copy
import io
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fused_act as fa
from tests.formula import vocabulary
from tests.mlp.lora.cases import PLACES, Adapted

onnx = pytest.importorskip("onnx", reason="needs onnx")
onnxruntime = pytest.importorskip("onnxruntime", reason="needs onnxruntime")
pytest.importorskip("onnxscript", reason="needs onnxscript")

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
# Only TorchScript's exporter runs real tensors, which the registry could serve.
exporters = pytest.mark.parametrize(
    "dynamo",
    [
        pytest.param(True, id="dynamo"),
        pytest.param(False, id="torchscript", marks=pytest.mark.dispatch),
    ],
)
without_tracer_warnings = pytest.mark.filterwarnings("error::torch.jit.TracerWarning")

LAYOUTS = "gate_up", "up_gate", "interleaved"
NOT_IN_ONNX = {"erfcx", "erfinv", "lgamma", "i0", "i1", "nextafter"}
NOT_IN_ONNX |= {f"bessel_{kind}" for kind in ("j0", "j1", "y0", "y1")}


class Cases(nn.Module):
    """Many layers and functions in one model, since each export takes seconds."""

    def __init__(self, cases, *owners):
        super().__init__()
        self.cases = cases
        self.owners = nn.ModuleList(
            [*owners, *(c for c in cases.values() if isinstance(c, nn.Module))]
        )

    def forward(self, x):
        return tuple(case(x) for case in self.cases.values())


def export(model, x, dynamo, dynamic=(0,), **options):
    """Returns a function that runs the exported model."""
    if dynamo:
        shapes = (dict.fromkeys(dynamic, torch.export.Dim.DYNAMIC),)
        program = torch.onnx.export(model, (x,), dynamic_shapes=shapes, verbose=False, **options)
        proto = program.model_proto
    else:
        file, axes = io.BytesIO(), {"x": {dim: f"size_{dim}" for dim in dynamic}}
        options |= {"input_names": ["x"], "dynamic_axes": axes}
        torch.onnx.export(model, (x,), file, dynamo=False, **options)
        proto = onnx.load_from_string(file.getvalue())
    onnx.checker.check_model(proto)
    assert {node.domain for node in proto.graph.node} == {""}
    assert not proto.functions
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    name = session.get_inputs()[0].name
    return lambda x: [torch.from_numpy(y) for y in session.run(None, {name: x.numpy()})]


def assert_same(exported, model, x, rtol=1e-5, atol=5e-6):
    with torch.no_grad():
        expected = dict(zip(model.cases, model(x)))
    actual = dict(zip(model.cases, exported(x), strict=True))
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)


def snake():
    @fa.define
    def onnx_snake(x, *, alpha: torch.Tensor, gain=2.0):
        return x + gain * torch.sin(alpha * x) ** 2 / alpha

    return onnx_snake


@exporters
@without_tracer_warnings
def test_every_layer_and_option(dynamo):
    need_arguments = "MLP", "GatedMLP", "Experts", "Softcap", "LogAddExp"
    cases = {name: getattr(fa.nn, name)() for name in fa.nn.__all__ if name not in need_arguments}
    owner, two = nn.Linear(8, 8), torch.tensor(2.0)

    @fa.define
    def onnx_prelu(x, *, weight: torch.Tensor):
        return F.prelu(x, weight)

    first = fa.define(lambda a, b: a, name="onnx_ignores", gated=False)
    one = fa.define(lambda x: torch.ones_like(x), name="onnx_one")
    cases |= {
        "softcap": fa.nn.Softcap(2.0),
        "logaddexp": lambda x: fa.nn.LogAddExp()(x, x[:, :1]),
        "tanh gelu": fa.nn.GELU("tanh"),
        "softplus": fa.nn.Softplus(2.0, 3.0),
        "glu of channels": fa.nn.GLU(1),
        "limit": fa.nn.SwiGLUOAI(alpha=1.5, limit=1.0, precision="fast"),
        "pair": lambda x: fa.geglu(x, x.cos(), approximate="none"),
        "0-d": lambda x: fa.swiglu(x, two),
        "raw": lambda x: torch.ops.fused_act.swiglu(x, limit=0.5),
        "bias": lambda x: fa.silu(x, bias=owner.bias, row_scale=x[..., :1]),
        "per column": snake().module(alpha=torch.rand(8) + 1),
        "per channel": snake().module(alpha=torch.rand(4, 1) + 1, gain=0.5),
        "per tensor": snake().module(alpha=torch.tensor([1.5])),
        "prelu": onnx_prelu.module(weight=torch.rand(4)),
        "ignored input": lambda x: first(x[:1], x),
        "constant": one,
    }
    for layout in LAYOUTS:
        options = {"layout": layout, "bias": owner.bias}
        cases[layout] = lambda x, o=options: fa.swiglu(x, row_scale=x[..., 0], **o)
    for kind in (fa.nn.ReLU, fa.nn.SiLU, fa.nn.Mish):
        layer = kind(inplace=True)
        cases[repr(layer)] = lambda x, layer=layer: layer(y := x * 2) + y
    model = Cases(cases, owner).eval()
    exported = export(model, torch.randn(3, 4, 8), dynamo)
    for batch in (1, 5):
        assert_same(exported, model, 2 * torch.randn(batch, 4, 8))


@exporters
def test_other_dtypes_and_a_dynamic_width(dynamo):
    model = Cases(
        {
            "half": lambda x: fa.swiglu_oai(x.half(), limit=7.0),
            "bfloat": lambda x: fa.silu(x.bfloat16()).float(),
            "mixed": lambda x: fa.reglu(x.half(), x),
            "double": lambda x: fa.softcap(x.double(), cap=4.0),
        }
    ).eval()
    exported = export(model, torch.randn(3, 8), dynamo, dynamic=(0, 1))
    x = torch.arange(-30, 30).view(5, 12) / 8
    (*narrow, double), (*expected, exact) = exported(x), model(x)
    torch.testing.assert_close(narrow, expected, rtol=1e-3, atol=0)
    torch.testing.assert_close(double, exact, rtol=1e-12, atol=0)


@exporters
def test_every_primitive_that_onnx_can_spell(dynamo):
    names = [name for name in vocabulary.ROWS if name not in NOT_IN_ONNX]

    @fa.define(gated=False)
    def onnx_primitives(a, b, *, column: torch.Tensor):
        result = a
        for i, name in enumerate(names):
            result = torch.where(column == i, vocabulary.formula(name)(a, b), result)
        return result

    columns = torch.arange(float(len(names)))

    def every(x):
        a, b = (x[:, i : i + 1].repeat(1, len(names)) for i in range(2))
        return onnx_primitives(a, b, column=columns)

    exported = export(Cases({"every": every}).eval(), torch.rand(3, 2), dynamo)
    sizes = torch.tensor([0, 1e-8, 1e-3, 0.3, 0.5, 0.9, 1, 1.5, 2.5, 3, 20, 88, 1e25, math.inf])
    values = torch.cat([sizes, -sizes, torch.tensor([math.nan])])
    x = torch.cartesian_prod(values, values)
    with fa.backend("torch"):  # a kernel's fused multiply-add does not overflow in between
        reference = every(x)
    for name, actual, expected in zip(names, exported(x)[0].T, reference.T, strict=True):
        # The runtime's Sigmoid, and 1 − Erf, have no relative accuracy in their tails.
        atol = 2e-7 if name in ("sigmoid", "erfc") else 0
        torch.testing.assert_close(
            {name: actual}, {name: expected}, rtol=1e-5, atol=atol, equal_nan=True
        )


@exporters
def test_the_other_primitives_are_named_in_the_error(dynamo):
    model = Cases({"op": lambda x: vocabulary.op_of("lgamma")(x, x)}).eval()
    with pytest.raises(RuntimeError, match=r"row_lgamma cannot be exported: .* for lgamma"):
        export(model, torch.rand(3, 2), dynamo)


@pytest.mark.dispatch
@pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_linear_functions_and_blocks(dynamo, mode):
    packed, gate, up, down = nn.Linear(8, 12), nn.Linear(8, 6), nn.Linear(8, 6), nn.Linear(6, 8)
    learned = snake().module(alpha=torch.rand(6) + 1)
    pair, biases = (gate.weight, up.weight), (gate.bias, up.bias)
    cases = {
        "layer": fa.nn.SwiGLU(),
        "packed": lambda x: fa.linear_act(
            x, packed.weight, packed.bias, activation="swiglu", layout="interleaved"
        ),
        "pair": lambda x: fa.linear_act(x, pair, packed.bias, activation=fa.swiglu.bind(limit=0.5)),
        "learned": lambda x: fa.linear_act(x, up.weight, activation=learned),
        "mlp": lambda x: fa.mlp(x, pair, down.weight, biases, down.bias, activation="geglu"),
        "raw": lambda x: torch.ops.fused_act.mlp(x, up.weight, down.weight, activation="relu6"),
        "MLP": fa.nn.MLP(8, 6, learned),
        "GatedMLP": fa.nn.GatedMLP(8, 6, recompute=True),
    }
    model = Cases(cases, packed, gate, up, down).eval()
    with mode():
        model(torch.randn(3, 4, 8))  # which leaves plans that the export must not take
        exported = export(model, torch.randn(3, 4, 8), dynamo)
    assert_same(exported, model, 2 * torch.randn(5, 4, 8))


@exporters
@without_tracer_warnings
def test_experts_follow_the_routing_of_each_call(dynamo):
    router, layer = nn.Linear(8, 4), fa.nn.Experts(4, 8, 6, bias=True, layout="interleaved")
    w_in, w_out = layer.gate_up_proj, layer.down_proj
    learned = snake().module(alpha=torch.rand(6) + 1)

    def routed(x, shift=0):
        weights, ids = router(x).softmax(-1).topk(2)
        return x, ids + shift, weights

    def sorted_rows(x):
        offsets = (x[0, :4] > 0).long().cumsum(0)
        return fa.grouped_mlp(x, offsets, w_in, w_out, activation="geglu", row_scale=x[:, 0])

    cases = {
        "layer": lambda x: layer(*routed(x)),
        "ids out of range": lambda x: fa.moe(*routed(x, 2), w_in, w_out, activation="swiglu_oai"),
        "learned": lambda x: fa.moe(*routed(x), w_in[:, :6], w_out, activation=learned),
        "sorted": sorted_rows,
    }
    model = Cases(cases, router, layer, learned).eval()
    exported = export(model, torch.randn(5, 8), dynamo)
    for tokens in (4, 9):
        assert_same(exported, model, 2 * torch.randn(tokens, 8))


@exporters
def test_patched_experts_with_transposed_weights(dynamo):
    pytest.importorskip("transformers", reason="needs transformers")
    from tests.patching.families import tiny_experts

    experts = tiny_experts("gpt_oss")
    count, _, hidden = experts.down_proj.shape

    def routed(x):
        weights, ids = x[:, :count].softmax(-1).topk(2)
        return experts(x, ids, weights)

    model, x = Cases({"experts": routed}, experts).eval(), 15 * torch.randn(9, hidden)
    fa.patch(model)
    exported = export(model, torch.randn(5, hidden), dynamo)
    fa.unpatch(model)
    assert_same(exported, model, x, atol=1e-6 * model(x)[0].abs().max().item())


@exporters
@without_tracer_warnings
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_lora(dynamo, mode):
    cases, owners = {}, []
    for mlp in (
        Adapted(ranks=(3, 8, 5), bias=True),
        Adapted("learnable", "interleaved", ranks=(8, 0, 0), recompute=True),
        Adapted("saves output", last=False),
        Adapted(ranks=(0, 2, 3), opaque=True),
        Adapted(dropout=PLACES[:1]),
    ):
        tensors = mlp.tensors("cpu", torch.float32, (8, 6))
        owners.append(own := nn.ParameterDict({k: t for k, t in tensors.items() if k != "keep_in"}))
        cases[str(mlp)] = lambda x, mlp=mlp, own=own: mlp.ours({**own, "x": x, "keep_in": x > -1})
    model = Cases(cases, *owners).eval()
    with mode():
        exported = export(model, torch.randn(3, 4, 8), dynamo, dynamic=(0, 1))
    assert_same(exported, model, 2 * torch.randn(5, 2, 8))


def test_act_quant():
    def quantized(**options):
        def case(x):
            q, scale = fa.act_quant(x, **options)
            return torch.cat([q.float(), scale.expand(x.shape[0], -1)], -1)

        return case

    cases = {
        "rows": quantized(activation="reglu", layout="interleaved", bias=torch.randn(64)),
        "groups": quantized(activation=None, group_size=32, column_major_scales=True),
        "powers": quantized(activation="relu", power_of_two=True, dtype=torch.float8_e5m2),
        "static": quantized(activation="relu_sq", scale=torch.tensor([0.01])),
        "learned": quantized(activation=snake().bind(alpha=torch.ones(64), gain=0.0)),
    }
    model = Cases(cases).eval()
    exported = export(model, torch.randn(3, 64), dynamo=True)
    assert_same(exported, model, 2 * torch.randn(5, 64), rtol=1e-6, atol=0)
    with pytest.raises(NotImplementedError, match="Export with dynamo=True"):
        export(model, torch.randn(3, 64), dynamo=False)


def our_ops(graph):
    return {
        name for name in ("silu", "mlp") if f"fused_act.{name}" in str(graph).replace("::", ".")
    }


@pytest.mark.dispatch
def test_other_tracers_keep_our_ops_and_an_exported_program_converts():
    model, x = Cases({"op": fa.nn.SiLU(), "mlp": fa.nn.GatedMLP(8, 6)}).eval(), torch.randn(3, 8)
    program = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    assert_same(export(program, x, dynamo=True), model, torch.randn(5, 8))

    graphs = [program.graph, program.run_decompositions().graph]
    torch.compile(model, backend=lambda m, _: graphs.append(m.graph) or m, fullgraph=True)(x)
    assert [our_ops(graph) for graph in graphs] == [{"silu", "mlp"}] * 3
    if hasattr(torch.jit, "trace"):
        assert our_ops(torch.jit.trace(model, x).inlined_graph) == {"silu", "mlp"}


def test_backward_ops():
    bias, ops = torch.randn(8), torch.ops.fused_act
    cases = {
        "packed": lambda x: ops._swiglu_backward(x[:, :4], x, layout="interleaved")[0],
        "bias": lambda x: ops._gelu_backward(x.cos(), x, bias)[1],
        "mlp": lambda x: ops._mlp_backward(x, bias.diag(), x, activation="silu")[0],
    }
    model = Cases(cases).eval()
    assert_same(export(model, torch.randn(3, 8), dynamo=True), model, torch.randn(5, 8))


@exporters
def test_a_patched_llama(dynamo):
    transformers = pytest.importorskip("transformers", reason="needs transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=32, num_hidden_layers=1, initializer_range=0.3, use_cache=False, **sizes
    )
    stock = transformers.LlamaForCausalLM(config).eval()
    patched = copy.deepcopy(stock)
    fa.patch(patched)
    assert type(patched.model.layers[0].mlp) is not type(stock.model.layers[0].mlp)
    # A ready-made mask, since the TorchScript exporter cannot translate how transformers makes one.
    mask = torch.full((1, 1, 6, 6), -1e9).triu(1)
    model = Cases({"logits": lambda ids: patched(ids, attention_mask=mask).logits}, patched).eval()
    exported = export(model, torch.randint(32, (2, 6)), dynamo)
    ids = torch.randint(32, (3, 6))
    torch.testing.assert_close(exported(ids)[0], stock(ids).logits, rtol=1e-5, atol=1e-5)


def test_importing_us_does_not_import_the_exporter(python):
    assert python("import sys, fused_act; print('torch.onnx' in sys.modules)") == "False"
