"""The float64 oracle, which the tests share with the benchmarks, and helpers for gated ops."""

import torch

from benchmarks.common.closed_forms import (
    CASES,
    OPS,
    REAL_ACTIVATIONS,
    Case,
    Exact,
    assert_accurate,
    every_bit_pattern,
    every_finite_value,
    fast_errors,
    random,
    ulps,
)

__all__ = [
    "CASES",
    "GATED",
    "OPS",
    "REAL_ACTIVATIONS",
    "Case",
    "Exact",
    "assert_accurate",
    "every_bit_pattern",
    "every_finite_value",
    "fast_errors",
    "packed",
    "random",
    "ulps",
]

GATED = [case for case in OPS if case.gated]


def packed(gate, up, layout):
    if layout == "interleaved":
        return torch.stack([gate, up], -1).flatten(-2)
    return torch.cat([gate, up] if layout == "gate_up" else [up, gate], -1)
