"""Under autocast an op gives the dtype that the unfused code gives."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from fused_act.formula.definition import Variant
from fused_act.formula.isolation import in_clean_state
from fused_act.ops import internals
from fused_act.ops.execution import Executor

_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA", "xpu": "AutocastXPU", "mps": "AutocastMPS"}
_HALF_DTYPES = (torch.float16, torch.bfloat16)


def register(library: torch.library.Library, op: internals.OpOverload, executor: Executor) -> None:
    formula = executor.signature.formula
    for device_type, key in _KEYS.items():
        # A built-in stands for PyTorch's function of that name. Autocast widens few of those
        # (softplus), and without a kernel it costs the others nothing.
        if not formula.built_in or internals.aten_has_kernel(formula.name, key):
            library.impl(formula.name, _kernel(op, executor, device_type), key)


def _kernel(
    op: internals.OpOverload, executor: Executor, device_type: str
) -> Callable[..., torch.Tensor]:
    @internals.hidden_from_dynamo
    def kernel(*arguments: Any, **options: Any) -> Any:
        formula, dtype = executor.signature.formula, arguments[0].dtype
        if dtype in _HALF_DTYPES and (
            formula.built_in or _widens(formula.select(options)[0], dtype, device_type)
        ):
            arguments = (arguments[0].float(), *arguments[1:])
        with torch.autocast(device_type, enabled=False):
            return op(*arguments, **options)

    return kernel


@functools.cache
def _widens(variant: Variant, dtype: torch.dtype, device_type: str) -> bool:
    """Whether a user's function, left unfused, returns float32: pow and exp do on CUDA."""

    def probe() -> bool:
        formula = variant.formula
        inputs = [torch.empty(0, dtype=dtype, device=device_type)] * formula.arity
        scalars = dict.fromkeys(variant.scalar_names, inputs[0])
        with torch.autocast(device_type, dtype):
            result = formula.function(*inputs, **dict(variant.flags), **scalars)
        return result.dtype == torch.float32

    return in_clean_state(probe)
