"""Replaces an op with plain PyTorch code while ``torch.onnx.export`` runs, and at no other time.

Neither hook lies on the path of an eager call. The private APIs that they need are all here.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fused_act.internals import pytorch
from fused_act.internals.optional import Integration

_ONNX = Integration("torch.onnx.export", "its ops cannot be exported")


def is_exporting() -> bool:
    """Whether either ONNX exporter is capturing a graph. Dynamo takes it for false."""
    # torch.onnx is slow to import, and its own answer takes over a microsecond.
    return (
        (pytorch.is_exporting() or torch.jit.is_tracing())
        and "torch.onnx" in sys.modules
        and torch.onnx.is_in_onnx_export()
    )


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """For checks. Under torch.jit.trace a size is a tensor, and comparing it warns."""
    if (state := torch._C._get_tracing_state()) is None:
        yield  # setting it below autograd fails an assertion
        return
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def register(
    library: torch.library.Library, op: pytorch.OpOverload, plain: Callable[..., Any]
) -> None:
    """``plain`` takes the op's arguments, which have been checked, and may call our other ops."""
    _ONNX.attempt(_register, library, op, plain)


def _register(
    library: torch.library.Library, op: pytorch.OpOverload, plain: Callable[..., Any]
) -> None:
    from torch._subclasses.functional_tensor import FunctionalTensorMode

    record = torch.library.get_kernel(op, torch._C._dispatch_key_parse("Tracer"))

    @pytorch.hidden_from_dynamo
    def trace(keyset: pytorch.KeySet, /, *arguments: Any, **options: Any) -> Any:
        """For dynamo=False, which runs the model under torch.jit.trace."""
        if not is_exporting():
            return record.call_boxed(keyset, *arguments, **options)
        with untraced():
            expected = op(*arguments, **options)
        result = plain(*arguments, **options)
        # The tracer comes before autocast, which may widen the op's result.
        if isinstance(result, torch.Tensor) and result.dtype != expected.dtype:
            return result.to(expected.dtype)
        return result

    @pytorch.hidden_from_dynamo
    def functionalize(mode: Any, func: Any, types: Any, arguments: Any, options: Any) -> Any:
        """For dynamo=True, which functionalizes every program, a ready-made one too.

        An entry in torch's table of decompositions would also replace the op's fake kernel.
        """
        if not is_exporting():
            return mode.__torch_dispatch__(func, types, arguments, options)
        with mode:
            return plain(*arguments, **options)

    library.impl(op, trace, "Tracer", with_keyset=True)
    torch.library.register_torch_dispatch(op, FunctionalTensorMode, functionalize, lib=library)
