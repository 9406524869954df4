"""Each row of the table of primitives as an op. Run as a module, it rewrites its docs."""

import functools
import re

import torch

import fused_act as fa
from fused_act.formula.primitives import PRIMITIVES
from fused_act.formula.variants import Math
from tests.support.environment import ROOT

ROWS = {name: row for name, row in PRIMITIVES.items() if not row.internal}
PAGE = ROOT / "docs" / "functions.md"


def pytorch_name(name):
    return name if hasattr(torch, name) else f"special.{name}"


def formula(name):
    """The row's function of two floats. Its third operand, and any booleans, are made of those."""
    row, function = ROWS[name], getattr(torch, name, None) or getattr(torch.special, name)

    def of_two(a, b):
        operands = (a, b, b.abs() + 1)[: len(row.takes)]
        result = function(*(x > 0 if kind == "b" else x for x, kind in zip(operands, row.takes)))
        return torch.where(result, 2.0, 1.0) * b if row.gives == "b" else result

    return of_two


@functools.cache
def op_of(name):
    return fa.define(formula(name), name=f"row_{name}", gated=False)


def lacking(name, backend, backward=False):
    variant, _ = op_of(name)._signature.formula.select({})
    return Math(variant, (True, True, False) if backward else None).lacking(backend)


def sum_of(names):
    """One formula for many rows, which compiles in a fraction of their time."""
    return lambda a, b: sum(formula(name)(a, b) for name in names)


def _fast(row):
    if not row.fast:
        return ""
    dtypes = "; one form for 16 bits, one for float32" * (len(row.fast) > 1)
    return f"from {row.fast[0].capability / 10}{dtypes}"


def table():
    groups = {}
    for name, row in ROWS.items():
        kernels = "Triton" if lacking(name, "cute") else "Triton, CuTe"
        kernels += "; ATen going backward" * bool(lacking(name, "triton", backward=True))
        groups.setdefault((kernels, _fast(row)), []).append(f"`{pytorch_name(name)}`")
    lines = [
        '| functions | GPU kernels | `"fast"` form, by compute capability |',
        "| --- | --- | --- |",
    ]
    lines += [f"| {', '.join(names)} | {' | '.join(key)} |" for key, names in groups.items()]
    return "\n".join(lines) + "\n"


def page():
    return re.sub(r"\| functions \|.*\n(\|.*\n)*", table(), PAGE.read_text(encoding="utf-8"))


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
