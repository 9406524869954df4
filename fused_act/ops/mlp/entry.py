"""The one way from a function, a layer, a patched module or a compiled graph to the MLP's ops.

An eager call that nothing else would see finds its program without PyTorch's dispatcher. Between
two of a model's MLPs, the host's caches lose our code, so a call costs by the amount of code that
it touches. The dispatcher's way into Python alone costs what fusion saves.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fused_act.backends import registry
from fused_act.backends.select import ambient_backend
from fused_act.internals import dynamo
from fused_act.ops import autocast
from fused_act.ops.checkpoints import recomputed
from fused_act.ops.checks import any_dtensor, is_wrapper
from fused_act.ops.definition import Bound
from fused_act.ops.mlp import reference, whole
from fused_act.ops.mlp.operands import OPERANDS, PLACES, Adapter, Mlp, Projection, mlp_in
from fused_act.ops.mlp.recipe import flags_of
from fused_act.ops.mlp.reference import STOCK, Activate
from fused_act.ops.mlp.whole import ANY_MLP, WholeMlpOp
from fused_act.ops.names import keywords
from fused_act.ops.plans import PlanCache, settle

# Takes the flat operands. It returns None for a call that must take the dispatcher's way.
_EagerFunction = Callable[[tuple[Tensor | None, ...]], Sequence[Tensor] | None]

_functions = PlanCache[_EagerFunction]()


@dynamo.only_inlined_by_dynamo
def run(
    mlp: Mlp[Tensor],
    bound: Bound | None,
    layout: str,
    recompute: bool = False,
    accepts: Callable[[Mlp[Tensor]], bool] | None = None,
) -> Any:
    """Returns y, or the value if there is no last projection.

    It returns None for operands that ``accepts`` refuses. Those that an eager function takes have
    passed the op's own checks, and are spared that test.
    """
    if not is_dynamo_compiling() and (results := _run_eagerly(mlp, bound, layout, recompute)):
        return results[0]
    if accepts is not None and not accepts(mlp):
        return None
    has_lora, is_wrapped = mlp.has_lora, _has_wrapper(mlp)
    if is_wrapped and mlp.has_fp8:
        _refuse_sharded_fp8(mlp)
    if not is_wrapped and (
        bound is not None or has_lora or mlp.routing is not None or _is_fp8(mlp)
    ):
        return call_op(mlp, keywords(bound, layout), recompute)[0]
    if not has_lora or mlp.routing is not None:
        return run_unfused(mlp, bound, layout, recompute)

    def over_bases(mlp: Mlp[Tensor]) -> Tensor:
        x, down = mlp.x, mlp.down
        firsts = [Projection(None, None, each.lora, STOCK.base(each, x)) for each in mlp.firsts]
        last, lora = (functools.partial(STOCK.base, down), down.lora) if down else (None, None)
        return run_over_bases(x, firsts, last, lora, bound, layout)

    return _recomputed(over_bases, mlp) if recompute else over_bases(mlp)


def _is_fp8(mlp: Mlp[Any]) -> bool:
    return mlp.has_fp8 or mlp.recipe is not None


def _refuse_sharded_fp8(mlp: Mlp[Tensor]) -> None:
    for each in mlp.projections:
        if each.fp8 is not None and any_dtensor([each.weight, each.fp8.values]):
            raise TypeError(
                "A QuantizedWeight cannot hold DTensors, since a shard may cut a block. Pass this "
                "rank's own data and scale, cut at a multiple of the block."
            )


def _form_of(mlp: Mlp[Tensor]) -> tuple[list[float], bool, list[int]]:
    """All but its tensors, as ``mlp_in`` takes it."""
    return mlp.lora_scales, mlp.routing is not None and mlp.routing.presorted, mlp.fp8_blocks


def _recomputed(function: Callable[[Mlp[Tensor]], Tensor], mlp: Mlp[Tensor]) -> Tensor:
    form = _form_of(mlp)

    def of_tensors(*flat: Tensor | None) -> Tensor:
        named = {name: each for name, each in zip(OPERANDS, flat) if each is not None}
        return function(mlp_in(named, *form))

    return recomputed(of_tensors, mlp.x, *mlp.flat()[1:])


def _has_wrapper(mlp: Mlp[Tensor]) -> bool:
    """Whether a tensor hides its memory, so that only F.linear can use it."""
    if mlp.routing is None:
        return any(map(is_wrapper, mlp.flat()))
    # The experts' op has rules for other tensors. A collective's pending result is a wrapper too,
    # but turns into a plain tensor for any op.
    weights = [each.weight for each in mlp.projections]
    weights += [each.fp8.values for each in mlp.projections if each.fp8]
    weights += [t for each in mlp.projections if each.lora for t in (each.lora.a, each.lora.b)]
    return any(is_wrapper(w) and type(w).__name__ != "AsyncCollectiveTensor" for w in weights)


def _run_eagerly(
    mlp: Mlp[Tensor], bound: Bound | None, layout: str, recompute: bool
) -> Sequence[Tensor] | None:
    signature = None if bound is None else bound._op._signature
    if signature is None and not _is_fp8(mlp):  # which is F.linear
        return None
    if signature is not None and signature.learnable:
        return None
    form: tuple[Any, ...] = ()
    if mlp.routing is not None:
        form = (("presorted", mlp.routing.presorted),)
    if mlp.has_lora and isinstance(mlp.x, Tensor):
        form += ("lora_scales", tuple(mlp.lora_scales)), ("lora_dtype", whole.lora_dtype_for(mlp.x))
    fp8: tuple[str, ...] = ()
    if mlp.has_fp8:
        form += (("fp8_blocks", tuple(mlp.fp8_blocks)),)
        pairs = zip(PLACES, (mlp.gate, mlp.up, mlp.down))
        fp8 = tuple([f"fp8_scale_{place}" for place, each in pairs if each and each.fp8])
    if mlp.recipe is not None:
        form += (("fp8_recipe", flags_of(mlp.recipe)),)
    # The repr tells 0.0 from −0.0. A new definition has a new signature.
    own, casts = repr(bound._options) if bound and bound._options else "", mlp.gate.base is None
    key = signature, own, layout, recompute, form, casts, fp8, ambient_backend()
    if (function := _functions.get(key)) is None:
        options = {**keywords(bound, layout), **dict(form), "recompute": recompute}
        options = settle(options | {"activation": options["activation"] or "linear"})
        function = _functions.add(key, _eager_function(options, casts, fp8))
    return function(mlp.flat())


def _eager_function(options: dict[str, Any], casts: bool, fp8: Sequence[str]) -> _EagerFunction:
    if module := registry.load().module:
        native: _EagerFunction = module.eager_function(eager_call(module, options, casts, fp8))
        return native
    return functools.partial(ANY_MLP.run_eagerly, options)


def eager_call(
    module: Any, options: dict[str, Any], casts: bool = True, fp8: Sequence[str] = ()
) -> Any:
    """What the registry needs to call ``_any_mlp`` with these options, and those FP8 scales."""
    cast = [casts and whole.is_cast(name, fp8) for name in OPERANDS]
    return module.eager_call(ANY_MLP.overloads[0].name(), {**options, "learnable": []}, cast)


def call_op(mlp: Mlp[Any], options: dict[str, Any], recompute: bool = False) -> Sequence[Any]:
    """Calls the op for these operands, which are plain tensors or fx's proxies."""
    options = {**options, "activation": options["activation"] or "linear"}
    tensors, learnable = dict(zip(OPERANDS, mlp.flat())), options.pop("learnable", ())
    op = _op_for(mlp, len(learnable) > 0)
    if mlp.has_lora:
        options["lora_scales"] = mlp.lora_scales
    if mlp.has_fp8:
        options["fp8_blocks"] = mlp.fp8_blocks
    if mlp.recipe is not None:
        options["fp8_recipe"] = flags_of(mlp.recipe)
    if mlp.down is not None:
        options["recompute"] = recompute
    if op is ANY_MLP and mlp.routing is not None:
        options["presorted"] = mlp.routing.presorted
    arguments = [tensors[name] for name in op.fields]
    if op.takes_learnable:
        arguments.append(list(learnable))
    result = op.overloads[0](*arguments, **options)
    if op is not ANY_MLP:
        return [result]
    return [result[0], result[1]] if mlp.gate.base is not None and mlp.down else [result[0]]


def _op_for(mlp: Mlp[Any], is_learnable: bool) -> WholeMlpOp:
    """A public one where that can hold the call, since profiles and exported programs show it."""
    if _is_fp8(mlp):
        return ANY_MLP
    if mlp.routing is not None and not mlp.has_lora:
        return whole.GROUPED_MLP if mlp.routing.presorted else whole.MOE
    if mlp.routing is not None or mlp.gate.base is not None:
        return ANY_MLP
    if is_learnable and not mlp.has_lora:
        return whole.LINEAR_ACT_LEARNABLE if mlp.down is None else whole.MLP_LEARNABLE
    if not mlp.has_lora:
        return whole.LINEAR_ACT if mlp.down is None else whole.MLP
    for each in mlp.projections:
        if each.lora is not None and each.lora.keep is not None:
            return ANY_MLP
    return whole.LORA_LINEAR_ACT if mlp.down is None else whole.LORA_MLP


def run_over_bases(
    x: Tensor,
    firsts: Sequence[Projection[Tensor]],
    last: Callable[[Tensor], Tensor] | None,
    last_lora: Adapter[Tensor] | None,
    bound: Bound | None,
    layout: str,
) -> Tensor:
    """For base layers that are called as they are. ``firsts`` have the first ones' results."""
    mlp = Mlp(x, firsts[0], firsts[1] if len(firsts) == 2 else None)
    adapters = [each.lora for each in firsts if each.lora is not None]
    if last is not None and last_lora is not None:
        adapters.append(last_lora)
        # The op must not save the last b, which a hook may update before the op's backward runs.
        no_b: Any = None
        mlp.down = Projection(None, None, Adapter(last_lora.a, no_b, 1.0, last_lora.keep))
    if any(is_wrapper(each.a) or is_wrapper(each.b) for each in adapters):
        value = activation_of(bound, layout)([STOCK.project(each, x) for each in firsts])
        if last is None:
            return value
        return STOCK.project(Projection(None, None, last_lora, last(value)), value)
    results = None if is_dynamo_compiling() else _run_eagerly(mlp, bound, layout, False)
    value, *ranks = results or call_op(mlp, keywords(bound, layout))
    if last is None or last_lora is None:
        return value if last is None else last(value)
    b, scale, rank_out = last_lora.b, last_lora.scale, ranks[0]
    if rank_out.dtype != torch.float16:  # where a small scale would lose the bits of a small b
        b, scale = b.to(torch.promote_types(b.dtype, rank_out.dtype)) * scale, 1.0
    # First, so that a checkpoint's recomputation can stop before a frozen base.
    term = reference.linear(rank_out[..., : b.shape[1]], b.to(rank_out.dtype))
    base = last(value)
    reference.check_adapter_fits(base, last_lora)
    return (base + (term if scale == 1 else term * scale)).to(base.dtype)


def run_unfused(
    mlp: Mlp[Tensor],
    bound: Bound | None,
    layout: str,
    recompute: bool = False,
    activate: Activate | None = None,
) -> Tensor:
    """Calls F.linear itself, for a tensor subclass, an override or a mode that must see it."""
    if mlp.routing is not None:
        mlp = _checked_experts(mlp, keywords(bound, layout))
    function = activate or activation_of(bound, layout)

    def unfused(mlp: Mlp[Tensor]) -> Tensor:
        return reference.forward(mlp, function)

    return _recomputed(unfused, mlp) if recompute else unfused(mlp)


def _checked_experts(mlp: Mlp[Tensor], options: dict[str, Any]) -> Mlp[Tensor]:
    """Casts them as autocast would. F.linear would not name what is wrong with their shapes."""
    assert mlp.routing is not None
    tensors, kind = [*mlp.flat(), *options.pop("learnable", ())], mlp.x.device.type
    if kind in autocast.KEYS and torch.is_autocast_enabled(kind):
        tensors = [*ANY_MLP.cast(tensors, kind)]
    options |= {"activation": options["activation"] or "linear", "presorted": mlp.routing.presorted}
    ANY_MLP.describe(tensors, options | {"fp8_blocks": mlp.fp8_blocks})
    return mlp_in(ANY_MLP.named(tensors), *_form_of(mlp))


def activation_of(bound: Bound | None, layout: str) -> Activate:
    """The elementwise op alone. Only a gated one takes a layout."""
    if bound is None:
        return lambda inputs: inputs[0]
    packed: dict[str, Any] = {"layout": layout} if bound._op._signature.default_layout else {}
    return lambda inputs: bound(*inputs, **packed)
