"""Tells when a cast to another tensor's dtype changes nothing, so that fusion may drop it."""

from typing import Any

import torch
from torch import Tensor

from fused_act.internals.nn_modules import stored_weight


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype to which autocast casts x for a projection, or None if it does not."""
    kind = "cuda" if x.is_cuda else x.device.type  # which makes a new string each time
    if kind == "meta" or not torch.is_autocast_enabled(kind) or x.dtype == torch.float64:
        return None
    return torch.get_autocast_dtype(kind)


def is_idle(dtype: torch.dtype, x: Tensor, is_projected: bool) -> bool:
    """Whether a cast to that dtype does nothing to an activation of x's plain projections.

    If its result ``is_projected`` by a plain layer too, autocast undoes a cast to float32.
    """
    if (narrow := autocast_dtype(x)) is None:
        return dtype == x.dtype
    return dtype == narrow or (is_projected and dtype == torch.float32)


def last_cast_is_idle(last: Any, x: Tensor) -> bool:
    """For T5's cast of the activation to the dtype of the last projection's weight."""
    weight = stored_weight(last)
    return weight is not None and is_idle(weight.dtype, x, True)
