"""The helper ops that only exported programs of 0.5.0 and 0.9.0 call, written with today's."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_act.ops.encoding import op_of
from fused_act.ops.family import with_learnable
from fused_act.ops.mlp.operands import PLACES, gradient_name, learnable_name, source_of
from fused_act.ops.mlp.passes import ACTIVATION, BACKWARD, FORWARD, LINEAR_ACT_TENSORS, STACKS
from fused_act.ops.mlp.whole import ANY_MLP
from fused_act.ops.plans import settle

Named = dict[str, Tensor]
Options = dict[str, Any]
_Adapter = Callable[[Named, Options], list[Tensor]]

_library = torch.library.Library("fused_act", "FRAGMENT")
_TODAYS_NAMES = {"weight": "w_in", "bias": "b_in", "up_weight": "w_up", "up_bias": "b_up"}
_TODAYS_NAMES |= {"saved": "pre_in", "up": "pre_up", "saved_up": "pre_up"}

_MASK, _VALUE = ", bool[] output_mask", ", bool return_value=False"
_SAVED = "Tensor grad, Tensor w_out, Tensor x, Tensor? up=None"
_PAIRS = "Tensor grad, Tensor w_in, Tensor grad_up, Tensor w_up"
_GRADIENT = "Tensor grad, Tensor? saved, Tensor? saved_up"
_EXPERTS = with_learnable(f"Tensor x, Tensor routing, Tensor? scale, {STACKS}, {_GRADIENT}")
# The tensors of which a mask asks for gradients.
_OF_EXPERTS = ("x", "scale", "w_in", "w_out", "b_in", "b_out", "w_up", "b_up")
_OF_LORA = ("x", "w_in", "b_in", "w_up", "b_up", "w_out", "b_out", "base_in", "base_up")
_FACTORS = tuple(f"lora_{factor}_{place}" for place in PLACES for factor in "ab")
_LORA = ", Tensor? ".join(["Tensor x", *_OF_LORA[1:], *_FACTORS, "keep_in", "keep_up", "keep_out"])
_SCALES = ", float[]? lora_scales=None, ScalarType? thin_dtype=None"


def _op(
    name: str, tensors: str, options: str = "", returns: str = "Tensor[]"
) -> Callable[[_Adapter], _Adapter]:
    """The adapter takes the tensors that are given, and the options, by today's names."""
    names = [each.split()[1].partition("=")[0] for each in tensors.split(",")]

    def define(adapter: _Adapter) -> _Adapter:
        def kernel(*arguments: Any, **given: Any) -> object:
            named = {_TODAYS_NAMES.get(n, n): t for n, t in zip(names, arguments) if t is not None}
            named |= {learnable_name(i): t for i, t in enumerate(named.pop("learnable", ()))}
            results = adapter(named, settle({"lora_dtype": given.pop("thin_dtype", None), **given}))
            return results if returns.endswith("]") else results[0]

        _library.define(f"{name}({tensors}, {ACTIVATION}{options}) -> {returns}")
        _library.impl(name, kernel, "CompositeImplicitAutograd")
        return adapter

    return define


def _pass(tensors: Named, options: Options, wanted: Sequence[str]) -> list[Tensor]:
    op = BACKWARD if any(name.startswith("grad_") for name in tensors) else FORWARD
    return op.invoke(tensors, {**options, "wanted": ",".join(wanted)}) if wanted else []


def _masked(names: Sequence[str], mask: Sequence[bool], tensors: Named) -> list[str]:
    """The gradients that a mask asks for. Its entries past the names are the activation's."""
    stacks = [name for name in tensors if name.startswith("w_") and "routing" in tensors]
    return [
        gradient_name(name, name in stacks and tensors[name].stride(-1) != 1)
        for name, need in zip([*names, *map(learnable_name, range(len(mask)))], mask)
        if need and (name in tensors or name.startswith("b_"))
    ]


def _split(grad_pre: Tensor) -> list[Tensor]:
    return [each.contiguous() for each in grad_pre.unbind(-2)]


def _preactivations(tensors: Named) -> list[str]:
    return ["pre_in", "pre_up"][: 1 + ("w_up" in tensors)]


def _last_scale(options: Options) -> float:
    """Those releases' last rank-r activation was multiplied by it."""
    return float((options.get("lora_scales") or [1.0])[-1])


@_op("_linear_act_for_backward_learnable", with_learnable(f"{LINEAR_ACT_TENSORS}, Tensor? after"))
def _first_half(tensors: Named, options: Options) -> list[Tensor]:
    return _pass(tensors, options, [*_preactivations(tensors), "value"])


@_op("_mlp_backward", _SAVED, _VALUE)
@_op("_mlp_backward_learnable", with_learnable(_SAVED), _VALUE)
@_op("_mlp_backward_sums", _SAVED, _VALUE + _MASK)
@_op("_mlp_backward_sums_learnable", with_learnable(_SAVED), _VALUE + _MASK)
def _mlp_backward(tensors: Named, options: Options) -> list[Tensor]:
    tensors["grad_y"], saved = tensors.pop("grad"), tensors.pop("x")
    saves_value = op_of(options)._signature.formula.saves_output
    tensors["value" if saves_value else "pre_in"] = saved
    biased, *trainable = options.get("output_mask", [False])
    places = PLACES[: 1 + ("pre_up" in tensors)]
    wanted = ["value"] * (options.get("return_value", False) and not saves_value)
    wanted += [f"grad_b_{place}" for place in places if biased] + _masked([], trainable, tensors)
    grad_pre, *others = _pass(tensors, options, ["grad_pre", *wanted])
    value = [saved.clone()] * (options.get("return_value", False) and saves_value)
    return [*_split(grad_pre), *value, *others]


@_op("_paired_matmul", _PAIRS, returns="Tensor")
@_op("_paired_matmul_learnable", with_learnable(_PAIRS), returns="Tensor")
def _paired_matmul(tensors: Named, options: Options) -> list[Tensor]:
    grad_pre = torch.stack([tensors.pop("grad"), tensors.pop("grad_up")], -2)
    return _pass(tensors | {"grad_pre": grad_pre}, options, ["grad_x"])


def _by_half(tensors: Named, options: Options) -> tuple[list[str], list[str]]:
    """The gradients that the experts' backward gives at once, and those that it gives later."""
    wanted = _masked(_OF_EXPERTS, options["output_mask"], tensors)
    later = [name for name in wanted if source_of(name) in ("x", "w_in", "w_up")]
    return [name for name in wanted if name not in later], later


@_op("_experts_backward", _EXPERTS, f", bool presorted{_MASK}")
def _experts_backward(tensors: Named, options: Options) -> list[Tensor]:
    tensors["grad_y"], (now, later) = tensors.pop("grad"), _by_half(tensors, options)
    results = _pass(tensors, options, now + ["grad_pre"] * bool(later))
    return results[:-1] + _split(results[-1].flatten(0, -3)) if later else results


@_op("_experts_input_backward", _EXPERTS, f", bool presorted{_MASK}")
def _experts_input_backward(tensors: Named, options: Options) -> list[Tensor]:
    """It is given the pre-activations' gradients in their place."""
    slots = tensors["x"].shape[:1] if options["presorted"] else tensors["routing"].shape
    grad_pre = torch.stack([*map(tensors.pop, _preactivations(tensors))], 1).unflatten(0, slots)
    own = {name: t for name, t in tensors.items() if name not in ("grad", "w_out", "b_out")}
    return _pass(own | {"grad_pre": grad_pre}, options, _by_half(tensors, options)[1])


@_op("_lora_forward", with_learnable(_LORA), f"{_SCALES}, bool recompute=False")
def _lora_forward(tensors: Named, options: Options) -> list[Tensor]:
    learnable = [each for name, each in tensors.items() if name.startswith("learnable")]
    first, *ranks = ANY_MLP.dispatch([*map(tensors.get, ANY_MLP.fields), *learnable], options)
    return [first, *(each * _last_scale(options) for each in ranks)]


@_op("_lora_first_half", with_learnable(_LORA), f"{_SCALES}, bool recompute")
def _lora_first_half(tensors: Named, options: Options) -> list[Tensor]:
    saves = not ("base_in" in tensors or op_of(options)._signature.formula.saves_output)
    saved = [] if options["recompute"] else ["rank_in", *_preactivations(tensors) * saves]
    value, ranks, *others = _pass(tensors, options, ["value", "rank_out", *saved])
    return [value, ranks * _last_scale(options), *others]


_HALFWAY = f"{_LORA}, Tensor? thin_out"
_RETURNING = "Tensor? thin_in, Tensor? saved, Tensor? saved_up, Tensor grad, Tensor? grad_thin"


@_op("_lora_last_half", with_learnable(f"{_HALFWAY}, Tensor? saved"), _SCALES, "Tensor")
def _lora_last_half(tensors: Named, options: Options) -> list[Tensor]:
    tensors |= {"value": tensors.pop("pre_in"), "rank_out": tensors.pop("thin_out")}
    return _pass(tensors, options | {"lora_scales": None}, ["y"])


@_op("_lora_backward", with_learnable(f"{_HALFWAY}, {_RETURNING}"), _SCALES + _MASK)
def _lora_backward(tensors: Named, options: Options) -> list[Tensor]:
    """It computes the first half again."""
    own = {name: t for name, t in tensors.items() if not name.startswith(("thin_", "pre_"))}
    own["grad_y" if "w_out" in own else "grad_value"] = own.pop("grad")
    if "grad_thin" in own:
        own["grad_rank_out"] = own.pop("grad_thin") * _last_scale(options)
    return _pass(own, options, _masked((*_OF_LORA, *_FACTORS), options["output_mask"], own))
