"""Isolates the cached plans of a test that patches how kernels are chosen or launched."""

import contextlib

import pytest

import fused_act as fa
from fused_act.integrations.registry import mlp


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


@contextlib.contextmanager
def python_alone():
    """The registry leaves every MLP's graph and program to Python."""
    with pytest.MonkeyPatch.context() as patch, own_plans():
        patch.setattr(mlp, "native_program", lambda program: None)
        patch.setattr(mlp, "NativeGraph", lambda op, graph: None)
        patch.setattr(mlp, "_graphs", {})
        yield
