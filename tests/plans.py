"""Isolates the cached plans of a test that patches how kernels are chosen or launched."""

import contextlib

import fused_act as fa


@contextlib.contextmanager
def own_plans(op=fa.swiglu):
    """Plans hold their kernels, so those made under a patch must not mix with any others.

    A redefinition outdates every plan and program, except other pointwise ops' in the registry.
    """

    def forget():
        op._registration.redefine(op._signature)

    forget()
    try:
        yield
    finally:
        forget()
