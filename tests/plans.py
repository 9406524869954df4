"""Isolates the cached plans of a test that patches how kernels are chosen or launched."""

import contextlib

import fused_act as fa
from fused_act.ops.gemm import dispatch


@contextlib.contextmanager
def own_plans(op=fa.swiglu):
    """Plans hold their kernels, so those made under a patch must not mix with any others.

    A redefinition outdates every op's plans in Python, and this op's in the registry.
    """

    def forget():
        op._registration.redefine(op._signature)
        dispatch._plans.clear()
        dispatch._functions.clear()

    forget()
    try:
        yield
    finally:
        forget()
