"""Takes PEFT's LoRA layers apart, each into its base layer and a low-rank term."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fused_act.internals import nn_modules, peft
from fused_act.ops.checks import FLOAT_DTYPES, any_dtensor, is_wrapper


class LoraTerm(NamedTuple):
    """``scale * (dropout(x, p) @ a.T) @ b.T``"""

    a: Tensor
    b: Tensor
    scale: float
    p: float
    dtype: torch.dtype | None  # to which PEFT casts x before its dropout, if it does
    owners: tuple[nn.Module, nn.Module]  # of a and b


Terms = Sequence[LoraTerm | None]


def with_factors(terms: Terms, factors: Sequence[Any] = (None,) * 6) -> Terms:
    """Gives each another a and b. Without any, a checkpoint may keep them: its tensors are lent."""
    pairs = zip(terms, factors[::2], factors[1::2])
    return [None if term is None else LoraTerm(a, b, *term[2:]) for term, a, b in pairs]


def factors_of(terms: Terms) -> list[Tensor | None]:
    """Those that their owners have now."""
    owners = [each for term in terms for each in (term.owners if term else (None, None))]
    return [None if each is None else nn_modules.stored_weight(each) for each in owners]


def take_apart(layers: Sequence[Any], x: Tensor | None) -> tuple[list[Any], Terms | None]:
    """The layers to call in their place, and unless none has one, the term to add to each.

    A layer that does anything else stays whole. Without x, it is for any usual call.
    """
    bases, terms = [], []
    for position, layer in enumerate(layers):
        found = parts_of(layer, x, position == len(layers) - 1) if peft.is_lora(layer) else ""
        base, term = (layer, None) if isinstance(found, str) else found
        bases.append(base)
        terms.append(term)
    return bases, terms if any(term is not None for term in terms) else None


def parts_of(layer: Any, x: Tensor | None, is_last: bool) -> tuple[Any, LoraTerm | None] | str:
    """A LoRA layer's base and term, or why it must run through PEFT. x is the block's input."""
    if isinstance(found := peft.parts_of(layer), str):
        return found
    base, adapter = found
    if adapter is None:
        return base, None
    tensors = nn_modules.plain_linear_tensors((adapter.a, adapter.b))
    if len(tensors) < 4:
        return "its lora_A or lora_B has a hook, or is not a plain nn.Linear"
    a, a_bias, b, b_bias = tensors
    if a_bias is not None or b_bias is not None:
        return "its adapter has a bias"
    if reason := why_not_a_term(a, b, adapter.scaling, x):
        return reason
    if (p := nn_modules.plain_dropout_rate(adapter.dropout)) is None or not 0 <= p < 1:
        return "its lora_dropout has a hook, or is not a plain dropout"
    # The last mask is drawn before the last base layer runs, and PEFT draws it afterwards.
    if p and is_last and nn_modules.may_draw(base):
        return "its base layer might draw random numbers before its dropout does"
    p = p if adapter.dropout.training else 0.0
    casts = adapter.always_casts or not torch.is_autocast_enabled()
    if x is not None and not (a.device == b.device == x.device and (casts or _keeps_dtype(x))):
        return "its adapter is on another device, or autocast widens its result"
    dtype = a.dtype if casts else None
    return base, LoraTerm(a, b, adapter.scaling, p, dtype, (adapter.a, adapter.b))


def why_not_a_term(a: Any, b: Any, scaling: object, x: Tensor | None) -> str | None:
    if not (_is_float_matrix(a, x) and _is_float_matrix(b, x) and a.dtype == b.dtype):
        return "its adapter's weights are not plain matrices of one dtype"
    return None if isinstance(scaling, (int, float)) else "its scaling is not a number"


def is_opaque(weight: Tensor | None, x: Tensor | None) -> bool:
    """Whether only F.linear can use it. FSDP's DTensor is a plain tensor again in a call."""
    return is_wrapper(weight) and (x is not None or not any_dtensor([weight]))


def _is_float_matrix(weight: Tensor | None, x: Tensor | None) -> bool:
    if weight is None or weight.layout != torch.strided or is_opaque(weight, x):
        return False
    return weight.ndim == 2 and weight.dtype in FLOAT_DTYPES


def _keeps_dtype(x: Tensor) -> bool:
    """bitsandbytes' layers give x's dtype, and a term in autocast's is added without a cast."""
    return x.is_cuda and x.dtype in (torch.float32, torch.get_autocast_dtype("cuda"))
