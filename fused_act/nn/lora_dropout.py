"""Draws the masks that PEFT's dropout would draw, and leaves the generator as it would."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_act.nn.lora_layers import LoraTerm
from fused_act.ops.mlp.operands import Adapter


def keep_mask(like: Tensor, p: float) -> Tensor:
    """Where ``F.dropout(like, p)`` keeps an element. That depends on its dtype and layout too."""
    if like.is_cuda or like.is_cpu:
        return torch.native_dropout(like, p, True)[1].bool()  # an empty one has like's dtype
    return F.dropout(torch.ones_like(like), p) != 0


def first_adapter(term: LoraTerm | None, x: Tensor) -> Adapter[Tensor] | None:
    if term is None or not term.p:
        return _without_dropout(term)
    is_cast = term.dtype is not None and term.dtype != x.dtype
    return _with_dropout(term, torch.empty_like(x, dtype=term.dtype) if is_cast else x.detach())


def last_adapter(term: LoraTerm | None, like: Tensor) -> Adapter[Tensor] | None:
    """``like`` has the value's rows, and its dtype if PEFT does not cast that."""
    if term is None or not term.p:
        return _without_dropout(term)
    shape = *like.shape[:-1], term.a.shape[1]
    return _with_dropout(term, like.new_empty(shape, dtype=term.dtype or like.dtype))


def _without_dropout(term: LoraTerm | None) -> Adapter[Tensor] | None:
    return None if term is None else Adapter(term.a, term.b, term.scale)


def _with_dropout(term: LoraTerm, like: Tensor) -> Adapter[Tensor]:
    return Adapter(term.a, term.b, term.scale / (1 - term.p), keep_mask(like, term.p))
