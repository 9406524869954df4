"""Hands a forward that is one fused GEMM op to the registry, which also tests its guards.

Most MLPs are of this kind. csrc_registry/patched_module.h reads the description that is made here.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from fused_act.backends import registry
from fused_act.internals import dynamo, nn_modules
from fused_act.ops.checks import ORDINARY
from fused_act.ops.encoding import encode
from fused_act.ops.mlp.entry import eager_call
from fused_act.ops.mlp.operands import OPERANDS
from fused_act.ops.mlp.recipe import flags_of
from fused_act.patching.fused_call import Fusion, cast_is_idle, last_cast_is_idle
from fused_act.patching.guards import ABSENT, Guard, Guards, all_hold, has_value, same

# Takes the module and its input. It returns None for a call that must take the general way.
WholeMlp = Callable[[nn.Module, Any], Tensor | None]
_Values = tuple[tuple[str, object], ...]  # attributes, each with the value that it must have


class _Child(NamedTuple):
    """It must have exactly this class, and no hook."""

    name: str
    kind: type
    values: _Values
    weight_position: int | None  # among the operands, if it is a projection. Its bias comes next.


class _Description(NamedTuple):
    call: object
    label: str  # in profiles
    bindings: tuple[tuple[object, str, object], ...]
    values: _Values
    children: tuple[_Child, ...]
    transposed: int  # a bit for each operand that is a Conv1D's weight, which needs its bias
    others_hold: Callable[[nn.Module], bool] | None  # the guards of any other kind
    same: Callable[[Any, Any], bool] = dynamo.hidden_from_dynamo(lambda *pair: same(*pair))
    absent: object = ABSENT
    tables: nn_modules.ModuleTables = nn_modules.ModuleTables()


def expected_class(layer: nn.Module) -> type:
    """A layer of any other class is expected to give way to an nn.Linear, as a merged LoRA does."""
    kind = type(layer)
    return kind if nn_modules.is_plain_subclass(kind) or nn_modules.is_conv1d(kind) else nn.Linear


def whole_mlp(
    module: nn.Module, fusion: Fusion, guards: Guards, rejects: Callable[..., bool] | None
) -> WholeMlp | None:
    """For a fusion that is its module's whole forward. None if the registry cannot serve it."""
    native, names, op = registry.load().module, fusion.names, fusion.match.op
    is_restricted = fusion.width is not None or (fusion.recast_on and not fusion.last)
    if not native or not names or not fusion.fixed or is_restricted:
        return None
    roles = *("w_in", "w_up")[: len(fusion.firsts)], "w_out"
    kinds = [expected_class(getattr(module, name)) for name in names]
    projections = list(zip(names, kinds, map(OPERANDS.index, roles)))
    bindings = [*guards.bindings, *nn_modules.LINEAR_BINDINGS, (op, "_signature", op._signature)]
    for kind in set(kinds) - {nn.Linear}:
        bindings += nn_modules.bindings_of(kind, ABSENT)
    others, inlined = list[Guard](), list[Any]()
    for guard in guards.on_module:
        path, test, facts = guard
        if not path and test is nn_modules.has_plain_child:
            inlined.append((*facts, None))
        elif path or test is not nn_modules.has_nonempty_child or facts[0] not in names:
            others.append(guard)

    def take_values(*path: str) -> _Values:
        values = tuple(facts for at, test, facts in others if (at, test) == (path, has_value))
        others[:] = [guard for guard in others if guard[:2] != (path, has_value)]
        return values

    values = take_values()
    children = [
        _Child(name, kind, take_values(name), at) for name, kind, at in projections + inlined
    ]
    options = encode(op, fusion.match.options)
    recompute, recipe = fusion.request
    options["recompute"] = recompute and bool(fusion.last)
    options["fp8_recipe"] = None if recipe is None else flags_of(recipe)
    description = _Description(
        eager_call(native, options),
        "fused_act::mlp" if fusion.last else "fused_act::linear_act",
        tuple(bindings),
        values,
        tuple(children),
        sum(1 << at for _, kind, at in projections if not issubclass(kind, nn.Linear)),
        functools.partial(_hold, others) if others else None,
    )
    function: WholeMlp = native.module_function(description)
    if not (rejects or fusion.has_likes or fusion.casts_for_last):
        return function

    @dynamo.hidden_from_dynamo
    def for_some_inputs(module: nn.Module, x: Tensor) -> Tensor | None:
        if type(x) not in ORDINARY or (rejects and rejects(x)):
            return None
        if fusion.has_likes and not cast_is_idle(x.dtype, x, bool(fusion.last)):
            return None
        if fusion.casts_for_last:
            last = nn_modules.children_of(module).get(names[-1])
            if last is None or not last_cast_is_idle(last, x):
                return None
        return function(module, x)

    return for_some_inputs


@dynamo.hidden_from_dynamo
def _hold(guards: list[Guard], module: nn.Module) -> bool:
    return all_hold(guards, module)
