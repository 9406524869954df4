"""The table of primitives: everything that a formula may be made of, under its PyTorch name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fused_act.formula import expansions, substitutes


class Fast(NamedTuple):
    """What precision="fast" uses instead, on NVIDIA GPUs."""

    expansion: Callable[..., torch.Tensor]
    capability: int = 70  # the lowest that supports it
    only_16_bit: bool = False  # its error would show in a float32 result


@dataclass(frozen=True)
class Primitive:
    # Triton source for any GPU, with the operands as {0}, {1} and {2}.
    triton: str | None = None
    # CuTe's spelling: a function of `cute.math`, to which `where` is added, and the operands.
    cute: Callable[..., Any] | None = None
    # An instruction that Triton and Inductor use instead on NVIDIA GPUs.
    ptx: str | None = None
    # Its name among Inductor's operations, if that differs.
    inductor: str | None = None
    # The function of `cute.arch` that computes two results at once, on GPUs that can.
    paired: str | None = None
    # The same function in terms of other primitives, shared by every back end.
    expansion: Callable[..., torch.Tensor] | None = None
    # The same for the CPU alone, whose C library would take one element at a time. A row
    # without an expansion needs a function of its name in backends/cpp/functions.h.
    cpu_expansion: Callable[..., torch.Tensor] | None = None
    # Forms for precision="fast". The first that suits the GPU and the dtype is used.
    fast: tuple[Fast, ...] = ()
    # What runs it through ATen, if not the function of that name in torch.
    aten: Callable[..., torch.Tensor] | None = None
    # A letter for each operand and for the result: "f" is a float, "b" a boolean.
    takes: str = "f"
    gives: str = "f"
    # It is discontinuous, so an operand's last bit matters.
    stepped: bool = False
    # A formula cannot call it: only expansions or derivatives do.
    internal: bool = False
    # Tracing rewrites it into other rows, so it needs no spelling.
    decomposed: bool = False

    @property
    def assembly(self) -> tuple[str, str]:
        """``ptx`` with its registers, and their constraints."""
        registers = ", ".join(f"${i}" for i in range(1 + len(self.takes)))
        return f"{self.ptx} {registers};", "=f" + ",f" * len(self.takes)


def _math(name: str, **options: bool) -> Callable[..., Any]:
    return lambda math, *operands: getattr(math, name)(*operands, **options)


def _library(name: str, cute: str | None, takes: str = "f", **columns: Any) -> Primitive:
    """A function of libdevice, and its name in `cute.math` if that has it."""
    operands = ", ".join(f"{{{i}}}" for i in range(len(takes)))
    spelling = _math(cute) if cute else None
    return Primitive(f"libdevice.{name}({operands})", spelling, takes=takes, **columns)


def _hardware(name: str, instruction: str, **columns: Any) -> Primitive:
    """An instruction of NVIDIA's special function unit, which flushes subnormal numbers."""
    cute = _math(name, approx=True, ftz=True)
    return Primitive(cute=cute, ptx=f"{instruction}.approx.ftz.f32", **columns)


def _comparison(triton: str, cute: Callable[..., Any]) -> Primitive:
    return Primitive(triton, cute, takes="ff", gives="b")


def _logic(triton: str, cute: Callable[..., Any]) -> Primitive:
    return Primitive(triton, cute, takes="bb", gives="b")


def _extremum(triton: str, cute: str) -> Primitive:
    spelling = f"{triton}({{0}}, {{1}}, tl.PropagateNan.ALL)"
    return Primitive(spelling, _math(cute, propagate_nan=True), takes="ff")


def _periodic(triton: str, cute: str, hardware: Callable[..., torch.Tensor]) -> Primitive:
    fast = Fast(hardware, only_16_bit=True), Fast(expansions.within_one_turn(hardware))
    return Primitive(f"{triton}({{0}})", _math(cute), fast=fast)


def per_channel(weight: torch.Tensor) -> torch.Tensor:
    return weight


_PLAIN = ("asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "rsqrt")

PRIMITIVES = {
    "add": Primitive("{0} + {1}", _math("add"), paired="add_packed_f32x2", takes="ff"),
    "sub": Primitive("{0} - {1}", _math("sub"), paired="sub_packed_f32x2", takes="ff"),
    "mul": Primitive("{0} * {1}", _math("mul"), paired="mul_packed_f32x2", takes="ff"),
    "div": Primitive(
        "{0} / {1}",
        _math("div", full=True),
        inductor="truediv",
        fast=(Fast(expansions.fast_div),),
        takes="ff",
    ),
    "addcmul": Primitive(takes="fff", decomposed=True),
    # Triton's -x is 0 - x, which loses the sign of zero.
    "neg": Primitive("{0} * -1.0", _math("neg")),
    "abs": Primitive("tl.abs({0})", _math("abs")),
    "sign": Primitive(expansion=expansions.sign),
    "detach": Primitive("{0}", lambda _, x: x, inductor="identity"),
    "reciprocal": _hardware("rcp", "rcp", triton="1.0 / {0}"),
    "sqrt": Primitive("tl.sqrt_rn({0})", _math("sqrt")),
    "pow": _library("pow", "pow", "ff", fast=(Fast(expansions.fast_pow),)),
    "hypot": _library("hypot", None, "ff"),
    "ldexp": Primitive(takes="ff", decomposed=True),
    "exp2": _hardware("exp2", "ex2", triton="tl.exp2({0})"),
    "exp": Primitive(expansion=expansions.exp),
    "expm1": Primitive(expansion=expansions.expm1),
    "log": _library("log", "log", fast=(Fast(expansions.fast_log),)),
    "log2": _library("log2", "log2", fast=(Fast(expansions.log2_approx),)),
    "log10": _library("log10", "log10", fast=(Fast(expansions.fast_log10),)),
    "log1p": Primitive(expansion=expansions.log1p),
    "sin": _periodic("tile_sin", "sin", expansions.sin_approx),
    "cos": _periodic("tile_cos", "cos", expansions.cos_approx),
    "tan": _periodic("libdevice.tan", "tan", expansions.fast_tan),
    "atan2": _library("atan2", "atan2", "ff"),
    **{name: _library(name, name) for name in _PLAIN},
    "sigmoid": Primitive(expansion=expansions.sigmoid, fast=(Fast(expansions.fast_sigmoid, 75),)),
    "tanh": Primitive(expansion=expansions.tanh, fast=(Fast(expansions.tanh_approx, 75),)),
    "erf": _library("erf", "erf", cpu_expansion=expansions.erf),
    "erfc": Primitive(expansion=expansions.erfc),
    "erfcx": _library("erfcx", None, aten=torch.special.erfcx),
    "erfinv": _library("erfinv", None),
    "lgamma": _library("lgamma", None),
    "bessel_j0": _library("j0", None, aten=substitutes.bessel_j0),
    "bessel_j1": _library("j1", None, aten=substitutes.bessel_j1),
    "bessel_y0": _library("y0", None, aten=substitutes.bessel_y0),
    "bessel_y1": _library("y1", None, aten=substitutes.bessel_y1),
    "i0": _library("cyl_bessel_i0", None),
    "i1": _library("cyl_bessel_i1", None, aten=torch.special.i1),
    "floor": _library("floor", "floor", stepped=True),
    "ceil": _library("ceil", "ceil", stepped=True),
    "trunc": _library("trunc", "trunc", stepped=True),
    "frac": Primitive(decomposed=True),
    # libdevice's round takes halves away from zero, and PyTorch's to even.
    "round": _library("nearbyint", "roundeven", stepped=True),
    # CuTe's rem is x − y·trunc(x / y), which loses the remainder of a large quotient.
    "fmod": _library("fmod", None, "ff", stepped=True),
    "remainder": Primitive(expansion=expansions.remainder, takes="ff", stepped=True),
    "copysign": _library("copysign", "copysign", "ff"),
    "nextafter": _library("nextafter", None, "ff", aten=substitutes.nextafter),
    "maximum": _extremum("tl.maximum", "max"),
    "minimum": _extremum("tl.minimum", "min"),
    "clamp": Primitive(takes="fff", decomposed=True),
    "where": Primitive("tl.where({0}, {1}, {2})", _math("where"), takes="bff"),
    "eq": _comparison("{0} == {1}", lambda _, a, b: a == b),
    "ne": _comparison("{0} != {1}", lambda _, a, b: a != b),
    "lt": _comparison("{0} < {1}", lambda _, a, b: a < b),
    "le": _comparison("{0} <= {1}", lambda _, a, b: a <= b),
    "gt": _comparison("{0} > {1}", lambda _, a, b: a > b),
    "ge": _comparison("{0} >= {1}", lambda _, a, b: a >= b),
    "signbit": Primitive(expansion=expansions.signbit, gives="b"),
    "isnan": Primitive("{0} != {0}", lambda _, x: x != x, gives="b"),
    "isinf": Primitive(expansion=expansions.isinf, gives="b"),
    "isfinite": Primitive(gives="b", decomposed=True),
    "logical_and": _logic("{0} & {1}", lambda _, a, b: a & b),
    "logical_or": _logic("{0} | {1}", lambda _, a, b: a | b),
    "logical_xor": _logic("{0} ^ {1}", lambda _, a, b: a ^ b),
    "logical_not": Primitive("{0} == 0", lambda _, x: x ^ True, takes="b", gives="b"),
    # Marks the weight of F.prelu, which lies along dimension 1.
    "per_channel": Primitive(
        "{0}", lambda _, x: x, inductor="identity", aten=per_channel, internal=True
    ),
    # lgamma's derivative. No GPU library has it, so there that backward runs through ATen.
    "digamma": Primitive(internal=True),
    "div_rn": Primitive(
        "tl.div_rn({0}, {1})", _math("div"), "div.rn.f32", "truediv", takes="ff", internal=True
    ),
    "log2_approx": _hardware("log2", "lg2", triton="tl.log2({0})", inductor="log2", internal=True),
    "sin_approx": _hardware("sin", "sin", internal=True),
    "cos_approx": _hardware("cos", "cos", internal=True),
    "tanh_approx": Primitive(None, _math("tanh", approx=True), "tanh.approx.f32", internal=True),
}


def primitive_name(node: Node) -> str:
    """The name of an ATen op or a primitive, without an overload or the prefix ``special_``."""
    return getattr(node.target, "__name__", "").partition(".")[0].removeprefix("special_")
