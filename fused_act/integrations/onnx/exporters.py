"""A hook for each of the two ONNX exporters. Neither lies on the path of an eager call."""

import sys
from collections.abc import Sequence
from typing import Any

import torch

from fused_act.integrations.onnx import plain
from fused_act.internals import dynamo, pytorch
from fused_act.internals.optional import Integration
from fused_act.ops.family import LibraryOp, Returned
from fused_act.ops.plans import Options

_ONNX = Integration("torch.onnx.export", "its ops cannot be exported")
_ANY_MODE = "PythonTLSSnapshot"


def is_exporting() -> bool:
    """Whether either ONNX exporter is capturing a graph. Dynamo takes it for false."""
    # torch.onnx is slow to import, and its own answer takes over a microsecond.
    return (
        (pytorch.is_exporting() or pytorch.is_tracing())
        and "torch.onnx" in sys.modules
        and torch.onnx.is_in_onnx_export()
    )


def connect(op: LibraryOp[Any]) -> None:
    for overload in op.overloads:
        pytorch.TRACER.attempt(_register_for_tracer, op, overload)
        _ONNX.attempt(_register_for_export, op, overload)


def _plain(op: LibraryOp[Any], arguments: Sequence[object], options: Options) -> Returned:
    return op.returned(plain.outputs(op, op.flatten(arguments), options))


def _register_for_tracer(op: LibraryOp[Any], overload: pytorch.OpOverload) -> None:
    """For dynamo=False, which runs the model under TorchScript's tracer."""
    record = pytorch.tracer_kernel(overload)

    @dynamo.hidden_from_dynamo
    def trace(keyset: pytorch.KeySet, /, *arguments: Any, **options: Any) -> object:
        if not is_exporting():
            return record.call_boxed(keyset, *arguments, **options)
        with pytorch.untraced():
            expected = overload(*arguments, **options)
        result = _plain(op, arguments, options)
        # The tracer comes before autocast, which may widen the op's result.
        return plain.cast(result, expected.dtype) if isinstance(result, torch.Tensor) else result

    op.library.impl(overload, trace, "Tracer", with_keyset=True)


def _register_for_export(op: LibraryOp[Any], overload: pytorch.OpOverload) -> None:
    """For dynamo=True, which functionalizes every program, a ready-made one too.

    An entry in torch's table of decompositions would also replace the op's fake kernel.
    """

    @dynamo.hidden_from_dynamo
    def functionalize(
        mode: Any, func: object, types: object, arguments: Any, options: Any
    ) -> object:
        if not is_exporting():
            return mode.__torch_dispatch__(func, types, arguments, options)
        with mode:
            return _plain(op, arguments, options)

    if mode := pytorch.functionalization_mode():
        torch.library.register_torch_dispatch(overload, mode, functionalize, lib=op.library)
        return
    usual = torch.library.get_kernel(overload, _ANY_MODE)

    @dynamo.hidden_from_dynamo
    def under_any_mode(keyset: pytorch.KeySet, /, *arguments: Any, **options: Any) -> object:
        if is_exporting():
            return _plain(op, arguments, options)
        return usual.call_boxed(keyset, *arguments, **options)

    op.library.impl(overload, under_any_mode, _ANY_MODE, with_keyset=True)
