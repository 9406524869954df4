"""Under autocast an op gives the dtype that the unfused code gives."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from fused_act.formula.isolation import in_clean_state
from fused_act.formula.substitutes import Substitutes
from fused_act.formula.variants import Variant
from fused_act.internals import pytorch
from fused_act.ops.checks import ORDINARY

KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA", "xpu": "AutocastXPU", "mps": "AutocastMPS"}
_HALF_DTYPES = (torch.float16, torch.bfloat16)


def cast_for_matmul(arguments: Sequence[Any], device_type: str) -> list[Any]:
    """Casts the tensors among them as autocast does for F.linear."""
    dtype = torch.get_autocast_dtype(device_type)
    return [
        _cast(t, dtype)
        if isinstance(t, torch.Tensor)
        and t.device.type == device_type
        and t.is_floating_point()
        and t.dtype not in (dtype, torch.float64)
        else t
        for t in arguments
    ]


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A weight comes from autocast's cache, which only an op that autocast knows can reach."""
    is_weight = type(tensor) in ORDINARY and tensor.requires_grad and tensor.is_leaf
    if not is_weight or pytorch.transforms_active():
        return tensor.to(dtype)
    if not tensor.is_cpu:
        return torch.einsum("...->...", tensor).to(dtype)
    if torch.is_inference_mode_enabled() or not pytorch.saved_tensors_can_be_hooked():
        return tensor.to(dtype)
    # No op on the CPU's list returns a view of its operand. This one saves it, and does no work.
    saved: list[torch.Tensor] = []
    with (
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(saved.append, lambda packed: packed),
    ):
        empty = torch.empty((0, *tensor.shape), dtype=dtype, device="cpu", requires_grad=True)
        torch.linalg.vecdot(tensor, empty)
    found = (t for t in saved if t.shape == tensor.shape)
    return next(found, tensor).to(dtype)


@functools.cache
def widens(variant: Variant, dtype: torch.dtype, device_type: str) -> bool:
    """Whether the function, left unfused, returns float32: pow and exp do on CUDA."""
    formula = variant.formula
    if dtype not in _HALF_DTYPES:
        return False
    if formula.built_in:
        return pytorch.aten_has_kernel(formula.name, KEYS[device_type])

    def probe() -> bool:
        inputs = [torch.ones(1, dtype=dtype, device=device_type)] * formula.arity
        tensors = [torch.ones((), dtype=dtype, device=device_type)]
        keywords = variant.keywords(
            tensors * len(variant.tensor_names), tensors * len(variant.scalar_names)
        )
        with torch.autocast(device_type, dtype), Substitutes():
            result = formula.function(*inputs, **keywords)
        return result.dtype == torch.float32

    return in_clean_state(probe)
