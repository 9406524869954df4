"""What moe and grouped_mlp refuse, on real and on fake tensors, and the words they use."""

import contextlib

import pytest
import torch
from torch._subclasses import FakeTensorMode

import fused_act as fa
from tests.mlp.experts.cases import OPS


def ones(*shape, **options):
    return torch.ones(shape, **options)


def good(op):
    shared = {"x": ones(3, 4), "w_in": ones(5, 12, 4), "w_out": ones(5, 2, 6)}
    if op == "moe":
        return shared | {"expert_ids": ones(3, 2).long(), "expert_weights": ones(3, 2)}
    return shared | {"offsets": ones(5).int()}


SHARED = [
    (lambda: {"w_in": ones(5, 4, 12)}, ValueError, r"\(3, 4\) and \(5, 4, 12\).*\.mT"),
    (lambda: {"w_in": ones(12, 4)}, ValueError, r"w_in \(experts, outputs, features\)"),
    (lambda: {"w_in": ones(5, 13, 4)}, ValueError, "even number of rows, not 13"),
    (lambda: {"w_in": (ones(5, 6, 4), ones(4, 6, 4))}, ValueError, r"w_up must be \(5, 6, 4\)"),
    (lambda: {"w_in": [ones(5, 6, 4)] * 5}, ValueError, r"\(gate, up\) pair, not 5"),
    (lambda: {"w_in": torch.nn.Linear(4, 12)}, TypeError, "must be a tensor, not Linear"),
    (lambda: {"w_in": ones(5, 12, 4).half()}, TypeError, "w_in is torch.float16"),
    (lambda: {"w_out": ones(5, 6, 2)}, ValueError, r"w_out must be \(5, outputs, 6\)"),
    (lambda: {"w_out": ones(4, 2, 6)}, ValueError, r"5 experts.*not \(4, 2, 6\)"),
    (lambda: {"w_out": None}, TypeError, "w_out must be a tensor"),
    (lambda: {"w_out": ones(5, 2, 6, device="meta")}, ValueError, "w_out is on meta"),
    (lambda: {"b_in": ones(12)}, ValueError, r"b_in must be \(5, 12\)"),
    (lambda: {"b_in": (ones(5, 6), ones(5, 5))}, ValueError, "as many biases"),
    (lambda: {"b_out": ones(2)}, ValueError, r"b_out must be \(5, 2\)"),
    (lambda: {"b_out": 0.5}, TypeError, "b_out must be a tensor, not float"),
    (
        lambda: {"lora_in": fa.LoRA(ones(2, 4), ones(12, 2))},
        ValueError,
        r"a must be \(5, rank, 4\)",
    ),
    (lambda: {"lora_out": fa.LoRA(ones(5, 3, 6), ones(4, 2, 3))}, ValueError, r"b \(5, 2, rank\)"),
    (lambda: {"lora_out": fa.LoRA(ones(5, 3, 6), ones(5, 2, 1))}, ValueError, r"and \(5, 2, 1\)"),
    (lambda: {"lora_out": (ones(5, 3, 6), ones(5, 2, 3))}, TypeError, "must be fa.LoRA"),
    (lambda: {"x": ones(3, 4).int()}, TypeError, "x must be float16"),
    (lambda: {"x": ones()}, ValueError, "x must be"),
    (lambda: {"w_in": [ones(5, 6, 4)] * 2, "activation": "silu"}, ValueError, "such as 'swiglu'"),
    (lambda: {"w_in": [ones(5, 6, 4)] * 2, "activation": None}, ValueError, "gated activation"),
    (lambda: {"activation": "swishy"}, ValueError, "Unknown activation 'swishy'"),
    (lambda: {"activation": torch.sin}, TypeError, "fa.define makes an op"),
    (lambda: {"activation": fa.swiglu.bind(backend="cute")}, RuntimeError, "cannot serve"),
    (lambda: {"layout": "halves"}, ValueError, "layout must be one of"),
]
OWN = {
    "moe": [
        (lambda: {"expert_ids": ones(3, 2)}, TypeError, "expert_ids must be int32 or int64"),
        (lambda: {"expert_ids": ones(6).long()}, ValueError, r"expert_ids must be \(3, top_k\)"),
        (lambda: {"expert_ids": ones(2, 3).long()}, ValueError, r"expert_ids.*not \(2, 3\)"),
        (lambda: {"expert_ids": [[0, 1]] * 3}, TypeError, "expert_ids must be a tensor"),
        (lambda: {"expert_ids": ones(3, 2, device="meta").long()}, ValueError, "ids is on meta"),
        (lambda: {"expert_weights": ones(3, 5)}, ValueError, r"expert_weights must be \(3, 2\)"),
        (lambda: {"expert_weights": ones(3, 2).long()}, TypeError, "expert_weights must be float"),
        (lambda: {"expert_weights": None}, TypeError, "expert_weights must be a tensor"),
    ],
    "grouped_mlp": [
        (lambda: {"x": ones(1, 3, 4)}, ValueError, r"x must be \(rows, features\)"),
        (lambda: {"offsets": ones(6).int()}, ValueError, r"offsets must be \(5,\)"),
        (lambda: {"offsets": ones(5)}, TypeError, "offsets must be int32"),
        (lambda: {"offsets": [1] * 5}, TypeError, "offsets must be a tensor"),
        (lambda: {"offsets": ones(5, device="meta").int()}, ValueError, "offsets is on meta"),
        (lambda: {"row_scale": ones(5)}, ValueError, r"row_scale must be \(3,\)"),
        (lambda: {"row_scale": ones(3).int()}, TypeError, "row_scale must be float"),
        (lambda: {"row_scale": 0.5}, TypeError, "row_scale must be a tensor"),
    ],
}
BAD = [pytest.param(op, *row, id=f"{op}-{row[2]}") for op in OPS for row in SHARED + OWN[op]]


@pytest.mark.parametrize("mode", ["inference", "training", "fake"])
@pytest.mark.parametrize(("op", "change", "error", "message"), BAD)
def test_bad_input_after_good_input(op, change, error, message, mode):
    with FakeTensorMode() if mode == "fake" else contextlib.nullcontext():
        arguments = good(op) | {"activation": "swiglu"}
        arguments["x"].requires_grad_(mode == "training")
        assert getattr(fa, op)(**arguments).shape == (3, 2)
        arguments |= change()
        with pytest.raises(error, match=message):
            getattr(fa, op)(**arguments)
