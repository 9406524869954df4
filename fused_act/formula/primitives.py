"""The table of primitives: everything that a formula may be made of, under its PyTorch name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.fx import Proxy

from fused_act.formula import expansions


@dataclass(frozen=True)
class Primitive:
    # Triton source for any GPU, with the operands as {0}, {1} and {2}.
    triton: str | None = None
    # CuTe's spelling: a function of `cute.math`, to which `where` is added, and the operands.
    cute: Callable[..., Any] | None = None
    # A one-operand instruction that Triton and Inductor use instead on NVIDIA GPUs.
    ptx: str | None = None
    # Its name among Inductor's operations, if that is another.
    inductor: str | None = None
    # The function of `cute.arch` that computes two results at once, on GPUs that can.
    paired: str | None = None
    # The same function in terms of other primitives, shared by every back end.
    expansion: Callable[..., Proxy] | None = None
    # What precision="fast" uses instead, on NVIDIA GPUs from this compute capability.
    fast: Callable[..., Proxy] | None = None
    fast_from: int = 0
    # A letter for each operand and for the result: "f" is a float, "b" a boolean.
    takes: str = "f"
    gives: str = "f"
    # Only expansions use it: PyTorch has no such function.
    internal: bool = False


def _math(name: str, **options: bool) -> Callable[..., Any]:
    return lambda math, *operands: getattr(math, name)(*operands, **options)


def _comparison(triton: str, cute: Callable[..., Any]) -> Primitive:
    return Primitive(triton, cute, takes="ff", gives="b")


def _extremum(triton: str, cute: str) -> Primitive:
    spelling = f"{triton}({{0}}, {{1}}, tl.PropagateNan.ALL)"
    return Primitive(spelling, _math(cute, propagate_nan=True), takes="ff")


_HARDWARE = {"approx": True, "ftz": True}

PRIMITIVES = {
    "add": Primitive("{0} + {1}", _math("add"), paired="add_packed_f32x2", takes="ff"),
    "sub": Primitive("{0} - {1}", _math("sub"), paired="sub_packed_f32x2", takes="ff"),
    "mul": Primitive("{0} * {1}", _math("mul"), paired="mul_packed_f32x2", takes="ff"),
    "div": Primitive("{0} / {1}", _math("div"), inductor="truediv", takes="ff"),
    # Triton's -x is 0 - x, which loses the sign of zero.
    "neg": Primitive("{0} * -1.0", _math("neg")),
    "abs": Primitive("tl.abs({0})", _math("abs")),
    "sign": Primitive(expansion=expansions.sign),
    "detach": Primitive("{0}", lambda _, x: x, inductor="identity"),
    "reciprocal": Primitive("1.0 / {0}", _math("rcp", **_HARDWARE), "rcp.approx.ftz.f32"),
    "sqrt": Primitive("tl.sqrt_rn({0})", _math("sqrt")),
    "rsqrt": Primitive("libdevice.rsqrt({0})", _math("rsqrt")),
    "pow": Primitive("libdevice.pow({0}, {1})", _math("pow"), takes="ff"),
    "exp2": Primitive("tl.exp2({0})", _math("exp2", **_HARDWARE)),
    "exp": Primitive(expansion=expansions.exp),
    "expm1": Primitive("libdevice.expm1({0})", _math("expm1")),
    "log": Primitive("libdevice.log({0})", _math("log")),
    "log1p": Primitive(expansion=expansions.log1p),
    "sin": Primitive("libdevice.sin({0})", _math("sin")),
    "cos": Primitive("libdevice.cos({0})", _math("cos")),
    "erf": Primitive("libdevice.erf({0})", _math("erf")),
    "erfc": Primitive(expansion=expansions.erfc),
    "sigmoid": Primitive(expansion=expansions.sigmoid, fast=expansions.fast_sigmoid, fast_from=75),
    "tanh": Primitive(expansion=expansions.tanh, fast=expansions.tanh_approx, fast_from=75),
    "maximum": _extremum("tl.maximum", "max"),
    "minimum": _extremum("tl.minimum", "min"),
    "where": Primitive("tl.where({0}, {1}, {2})", _math("where"), takes="bff"),
    "eq": _comparison("{0} == {1}", lambda _, a, b: a == b),
    "ne": _comparison("{0} != {1}", lambda _, a, b: a != b),
    "lt": _comparison("{0} < {1}", lambda _, a, b: a < b),
    "le": _comparison("{0} <= {1}", lambda _, a, b: a <= b),
    "gt": _comparison("{0} > {1}", lambda _, a, b: a > b),
    "ge": _comparison("{0} >= {1}", lambda _, a, b: a >= b),
    "isnan": Primitive("{0} != {0}", lambda _, x: x != x, gives="b"),
    "logical_and": Primitive("{0} & {1}", lambda _, a, b: a & b, takes="bb", gives="b"),
    "logical_or": Primitive("{0} | {1}", lambda _, a, b: a | b, takes="bb", gives="b"),
    "logical_not": Primitive("{0} == 0", lambda _, x: x ^ True, takes="b", gives="b"),
    "log2_approx": Primitive(
        "tl.log2({0})", _math("log2", **_HARDWARE), "lg2.approx.ftz.f32", "log2", internal=True
    ),
    "tanh_approx": Primitive(None, _math("tanh", approx=True), "tanh.approx.f32", internal=True),
}
