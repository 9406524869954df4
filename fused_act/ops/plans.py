"""Plans: what is worked out once for all calls with the same shapes, strides, dtypes and options.

A plan has passed the checks and holds its compiled kernel, so a repeated call only allocates and
launches.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from fused_act.backends import select
from fused_act.backends.problems import is_aligned
from fused_act.formula import cache
from fused_act.formula.variants import Math, Variant
from fused_act.internals import dynamo

# An op's tensors in one flat sequence, with None for each that is not given.
Arguments = Sequence[Tensor | None]
Options = Mapping[str, Any]
Plan = Callable[[Any], list[Tensor]]

MAX_PLANS = 4096

_Value = TypeVar("_Value")
_redefinitions = 0


class PlanCache(dict[Hashable, _Value]):
    def add(self, key: Hashable, plan: _Value) -> _Value:
        if len(self) >= MAX_PLANS:
            self.clear()
        self[key] = plan
        return plan


def plan_key(
    tensors: Arguments, options: Options, locate: Callable[[Tensor], Hashable] = is_aligned
) -> Hashable:
    """The options must be settled. ``locate`` gives what matters about where a tensor lies."""
    # 0.0 and −0.0 are equal, but a formula can tell them apart.
    has_zero = 0 in options.values() or 0 in (options.get("scalars") or ())
    return (
        _redefinitions,
        *[t if t is None else (t.shape, t.stride(), t.dtype, t.device, locate(t)) for t in tensors],
        *([repr(options)] if has_zero else options.items()),
    )


def settle(options: dict[str, Any]) -> dict[str, Any]:
    """Names the back end and makes the options hashable, in place.

    The forward must do this, since its backward may run on another thread or after an
    ``fa.backend`` block has ended.
    """
    if options.get("backend") is None:
        options["backend"] = select.ambient_backend()
    for name in ("output_mask", "scalars", "lora_scales", "fp8_blocks", "fp8_recipe"):
        if options.get(name) is not None:
            options[name] = tuple(options[name])
    return options


def settle_and_guard(options: dict[str, Any]) -> dict[str, Any]:
    """For a call that may be traced. Dynamo does not see what torch.ops reads, so it is told."""
    if options.get("backend") is None:
        dynamo.guard_on(select.ambient_backend)
    return settle(options)


def note_redefinition() -> None:
    """Outdates every plan, and every compiled graph that may hold the math of a user's op."""
    global _redefinitions
    _redefinitions += 1
    if not dynamo.GUARDS.active:
        torch.compiler.reset()


def redefinitions() -> int:
    return _redefinitions


def note_traced(variant: Variant) -> None:
    """Adds what a compiled graph holds of an op to Dynamo's guards and to the compile caches' keys.

    It holds the back end, which tensors the op saves, and in places its defaults and its math.
    """
    dynamo.key_compile_caches(
        "fused_act", lambda: cache.digest(cache.source_digest(), select.ambient_backend())
    )
    formula = variant.formula
    if not formula.built_in:
        dynamo.guard_on(redefinitions)
        maths = Math(variant), Math(variant, output_mask=())
        dynamo.key_compile_caches(
            f"fused_act_user.{formula.name}{variant.flags}",
            lambda: cache.digest(
                formula.saves_output,
                [(p.name, p.kind, p.default) for p in formula.parameters],
                [math.steps for math in maths],
            ),
        )
