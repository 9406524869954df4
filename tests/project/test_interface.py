"""The public surface, and the errors that bad input gets."""

import contextlib
import copy
import inspect
import pickle

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

import fused_act as fa
from tests.support.oracle import OPS, random

SHARED = "Tensor? bias=None, Tensor? row_scale=None, *, "
LAST = 'str precision="accurate", str? backend=None'
GATE_UP = 'str layout="gate_up", '

# Programs and exported graphs depend on these, so an entry never changes.
OWN_ARGUMENTS = {
    **dict.fromkeys(["sigmoid", "tanh", "relu", "relu_sq", "silu", "quick_gelu", "mish"], ""),
    "gelu": 'str approximate="none", ',
    "softplus": "float beta=1., float threshold=20., ",
    "softcap": "float cap, ",
    "logaddexp": "",
    "swiglu": f"float? limit=None, {GATE_UP}",
    "swiglu_oai": f"float alpha=1.702, float? limit=None, {GATE_UP}",
    "geglu": f'str approximate="tanh", {GATE_UP}',
    "reglu": GATE_UP,
    "glu": 'str layout="up_gate", ',
}


@pytest.mark.parametrize("case", OPS, ids=repr)
def test_schemas(case):
    name, inputs = case.name, "Tensor x, " + "Tensor? up=None, " * (case.arity - 1)
    arguments = inputs + SHARED + OWN_ARGUMENTS[name] + LAST
    extras = "bool[]? output_mask=None, bool return_value=False"
    forward, backward = (
        getattr(torch.ops.fused_act, op).default._schema for op in (name, f"_{name}_backward")
    )
    assert str(forward) == f"fused_act::{name}({arguments}) -> Tensor"
    assert (
        str(backward)
        == f"fused_act::_{name}_backward(Tensor grad, {arguments}, {extras}) -> Tensor[]"
    )
    python = inspect.signature(getattr(fa, name)).parameters.values()
    assert [(p.name, None if p.default is p.empty else p.default) for p in python] == [
        (argument.name, argument.default_value) for argument in forward.arguments
    ]


def test_exports():
    assert sorted(fa.__all__) == sorted(
        [
            "Activation",
            "FP8Recipe",
            "LoRA",
            "QuantizedWeight",
            "Report",
            "act_quant",
            "backend",
            "compare",
            "define",
            "grouped_mlp",
            "linear_act",
            "mlp",
            "moe",
            "nn",
            "patch",
            "unpatch",
            *OWN_ARGUMENTS,
        ]
    )


def test_an_op_pickles_and_copies_as_itself():
    assert pickle.loads(pickle.dumps(fa.swiglu)) is copy.deepcopy(fa.swiglu) is fa.swiglu


def test_any_real_number_serves_as_a_float(device):
    x = random(8, device)
    for cap in (3, np.float32(3), np.float64(3)):
        assert torch.equal(fa.softcap(x, cap=cap), fa.softcap(x=x, cap=3.0, bias=None))


def test_fx_traces_through_a_layer():
    traced = torch.fx.symbolic_trace(torch.nn.Sequential(fa.nn.SwiGLU(limit=1.0)))
    x = random(8, "cpu")
    assert torch.equal(traced(x), fa.swiglu(x, limit=1.0))


def test_meta_tensors():
    x = torch.empty(3, 8, device="meta", requires_grad=True)
    fa.swiglu(x, backend="triton").sum().backward()
    assert (x.grad.shape, x.grad.device) == (x.shape, x.device)


def ones(*shape, **options):
    return torch.ones(shape, **options)


BAD_CALLS = [
    (lambda ops: ops.swiglu(ones(2, 5)), ValueError, r"x alone .* must be even.*\(2, 5\)"),
    (lambda ops: ops.swiglu(ones()), ValueError, "must be even"),
    (lambda ops: ops.silu(ones(2, dtype=torch.int64)), TypeError, r"x must be .*int64.*float\(\)"),
    (lambda ops: ops.silu(ones(2, dtype=torch.complex64)), TypeError, "x must be .*complex64"),
    (lambda ops: ops.silu(ones(2, dtype=torch.float8_e5m2)), TypeError, "x must be .*float8"),
    (lambda ops: ops.glu(ones(2), ones(2, dtype=torch.bool)), TypeError, "up must be .*bool"),
    (lambda ops: ops.swiglu(ones(2, 3), ones(2, 4)), ValueError, r"x \(2, 3\) and up \(2, 4\)"),
    (lambda ops: ops.swiglu(ones(2), ones(2, device="meta")), ValueError, "cpu and up is on meta"),
    (lambda ops: ops.logaddexp(ones(4)), TypeError, "takes two tensors"),
    (lambda ops: ops.swiglu(ones(4), layout="gateup"), ValueError, "layout must be .*'gate_up'"),
    (lambda ops: ops.gelu(ones(4), approximate="erf"), ValueError, "approximate must be .*'tanh'"),
    (lambda ops: ops.silu(ones(4), precision="high"), ValueError, "precision must be .*'fast'"),
    (lambda ops: ops.silu(ones(4), backend="cuda"), ValueError, "backend must be .*'triton'"),
    (lambda ops: ops.silu(ones(4), backend=""), ValueError, "backend must be"),
    (lambda ops: ops.silu(ones(4), backend="triton"), RuntimeError, "needs a CUDA.*'auto'"),
    (lambda ops: ops.softcap(ones(4), cap=0.0), ValueError, "cap must be finite and not 0"),
    (lambda ops: ops.swiglu(ones(4), limit=-1.0), ValueError, "limit must be None or at least 0"),
    (lambda ops: ops.glu(ones(4), ones(4), bias=ones(4)), ValueError, "single or packed input"),
    (lambda ops: ops.glu(ones(3, 4), bias=ones(2)), ValueError, r"bias must be \(4,\), not \(2,\)"),
    (lambda ops: ops.silu(ones(), bias=ones()), ValueError, "at least one dimension"),
    (lambda ops: ops.silu(ones(4), bias=ones(4).long()), TypeError, "bias must be .*int64"),
    (lambda ops: ops.silu(ones(4), bias=ones(4, device="meta")), ValueError, "bias is on meta"),
    (lambda ops: ops.glu(ones(3, 4), row_scale=ones(1, 3)), ValueError, r"\(3,\) or \(3, 1\)"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_CALLS, ids=[c[2] for c in BAD_CALLS])
@pytest.mark.parametrize("ops", [fa, torch.ops.fused_act], ids=["fa", "torch.ops"])
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode, FakeTensorMode])
def test_bad_input(call, error, message, ops, mode):
    with mode(), pytest.raises(error, match=message):
        call(ops)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: fa.softcap(x, cap=torch.tensor(3.0)), "cap must be a float, not Tensor"),
        (lambda x: fa.softcap(x, cap="3"), "cap must be a float, not str"),
        (lambda x: fa.softcap(x), "cap is required"),
        (lambda x: fa.softcap(x, 3.0), "options by keyword"),
        (lambda x: fa.swiglu(None, x), "x must be a tensor"),
        (lambda x: fa.silu(x, x), "takes one tensor"),
        (lambda x: fa.silu(x, layout="gate_up"), "no option 'layout'"),
        (lambda x: fa.silu(x.to_sparse()), "to_dense"),
    ],
)
def test_bad_python_arguments(call, message):
    with pytest.raises(TypeError, match=message):
        call(ones(4))


def test_the_backward_op_checks_its_gradient():
    with pytest.raises(ValueError, match=r"grad must be \(2,\)"):
        torch.ops.fused_act._swiglu_backward(ones(4), ones(4))
    with pytest.raises(ValueError, match="output_mask needs"):
        torch.ops.fused_act._swiglu_backward(ones(2), ones(4), output_mask=[True])


@pytest.mark.gpu
def test_mixed_cpu_and_gpu(device):
    with pytest.raises(ValueError, match="x is on cuda:0 and up is on cpu"):
        fa.swiglu(ones(4, device=device), ones(4))
