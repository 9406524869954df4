"""The table of primitives: everything that a formula may be made of, under its PyTorch name."""

from collections.abc import Callable
from dataclasses import dataclass

from torch.fx import Proxy

from fused_act.formula import expansions


@dataclass(frozen=True)
class Primitive:
    # Triton source for any GPU, with the operands as {0}, {1} and {2}.
    triton: str | None = None
    # A one-operand instruction that NVIDIA GPUs use instead.
    ptx: str | None = None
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


PRIMITIVES = {
    "add": Primitive("{0} + {1}", takes="ff"),
    "sub": Primitive("{0} - {1}", takes="ff"),
    "mul": Primitive("{0} * {1}", takes="ff"),
    "div": Primitive("{0} / {1}", takes="ff"),
    "neg": Primitive("{0} * -1.0"),  # Triton's -x is 0 - x, which loses the sign of zero
    "abs": Primitive("tl.abs({0})"),
    "sign": Primitive(expansion=expansions.sign),
    "detach": Primitive("{0}"),
    "reciprocal": Primitive("1.0 / {0}", ptx="rcp.approx.ftz.f32"),
    "sqrt": Primitive("tl.sqrt_rn({0})"),
    "rsqrt": Primitive("libdevice.rsqrt({0})"),
    "pow": Primitive("libdevice.pow({0}, {1})", takes="ff"),
    "exp2": Primitive("tl.exp2({0})"),
    "exp": Primitive(expansion=expansions.exp),
    "expm1": Primitive("libdevice.expm1({0})"),
    "log": Primitive("libdevice.log({0})"),
    "log1p": Primitive(expansion=expansions.log1p),
    "sin": Primitive("libdevice.sin({0})"),
    "cos": Primitive("libdevice.cos({0})"),
    "erf": Primitive("libdevice.erf({0})"),
    "erfc": Primitive(expansion=expansions.erfc),
    "sigmoid": Primitive(expansion=expansions.sigmoid, fast=expansions.fast_sigmoid, fast_from=75),
    "tanh": Primitive(expansion=expansions.tanh, fast=expansions.tanh_approx, fast_from=75),
    "maximum": Primitive("tl.maximum({0}, {1}, tl.PropagateNan.ALL)", takes="ff"),
    "minimum": Primitive("tl.minimum({0}, {1}, tl.PropagateNan.ALL)", takes="ff"),
    "where": Primitive("tl.where({0}, {1}, {2})", takes="bff"),
    "eq": Primitive("{0} == {1}", takes="ff", gives="b"),
    "ne": Primitive("{0} != {1}", takes="ff", gives="b"),
    "lt": Primitive("{0} < {1}", takes="ff", gives="b"),
    "le": Primitive("{0} <= {1}", takes="ff", gives="b"),
    "gt": Primitive("{0} > {1}", takes="ff", gives="b"),
    "ge": Primitive("{0} >= {1}", takes="ff", gives="b"),
    "isnan": Primitive("{0} != {0}", gives="b"),
    "logical_and": Primitive("{0} & {1}", takes="bb", gives="b"),
    "logical_or": Primitive("{0} | {1}", takes="bb", gives="b"),
    "logical_not": Primitive("{0} == 0", takes="b", gives="b"),
    "log2_approx": Primitive("tl.log2({0})", ptx="lg2.approx.ftz.f32", internal=True),
    "tanh_approx": Primitive(ptx="tanh.approx.f32", internal=True),
}
