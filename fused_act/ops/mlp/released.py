"""The helper ops that only exported programs of 0.5.0 and 0.9.0 call, written with today's."""

import functools
from collections.abc import Callable, Mapping, Sequence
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
_Adapter = Callable[[Named, Options], Any]

_library = torch.library.Library("fused_act", "FRAGMENT")
_TODAYS_NAMES = {"weight": "w_in", "bias": "b_in", "up_weight": "w_up", "up_bias": "b_up"}


def _define(name: str, tensors: str, options: str, returns: str, adapter: _Adapter) -> None:
    names = [each.split()[1].partition("=")[0] for each in tensors.split(",")]

    def kernel(*arguments: Any, **given: Any) -> Any:
        named = {_TODAYS_NAMES.get(n, n): t for n, t in zip(names, arguments) if t is not None}
        named |= {learnable_name(i): t for i, t in enumerate(named.pop("learnable", ()))}
        results = adapter(named, settle(given))
        return results if returns.endswith("]") else results[0]

    _library.define(f"{name}({tensors}, {ACTIVATION}{options}) -> {returns}")
    _library.impl(name, kernel, "CompositeImplicitAutograd")


def _define_twin(name: str, tensors: str, *rest: Any) -> None:
    """For an activation with tensor parameters."""
    _define(f"{name}_learnable", with_learnable(tensors), *rest)


def _pass(tensors: Mapping[str, Tensor], options: Options, wanted: Sequence[str]) -> list[Tensor]:
    op = BACKWARD if any(name.startswith("grad_") for name in tensors) else FORWARD
    return op.invoke(tensors, {**options, "wanted": ",".join(wanted)}) if wanted else []


def _whole(tensors: Named, options: Options) -> list[Tensor]:
    learnable = [each for name, each in tensors.items() if name.startswith("learnable")]
    return ANY_MLP.dispatch([*map(tensors.get, ANY_MLP.fields), *learnable], options)


def _masked(names: Sequence[str], mask: Sequence[bool], tensors: Named) -> list[str]:
    """The gradients that a mask asks for. Its entries past the names are the activation's."""
    names = [*names, *map(learnable_name, range(len(mask)))]
    return [
        gradient_name(
            name, name.startswith("w_") and tensors[name].stride(-1) != 1 and "routing" in tensors
        )
        for name, need in zip(names, mask)
        if need and (name in tensors or name.startswith("b_"))
    ]


def _split(grad_pre: Tensor) -> list[Tensor]:
    return [each.contiguous() for each in grad_pre.unbind(-2)]


def _first_half(tensors: Named, options: Options) -> list[Tensor]:
    return _pass(tensors, options, [*["pre_in", "pre_up"][: 1 + ("w_up" in tensors)], "value"])


def _mlp_backward(tensors: Named, options: Options) -> list[Tensor]:
    tensors["grad_y"], saved = tensors.pop("grad"), tensors.pop("x")
    saves_value = op_of(options)._signature.formula.saves_output
    tensors["value" if saves_value else "pre_in"] = saved
    tensors |= {"pre_up": tensors.pop("up")} if "up" in tensors else {}
    biased, *trainable = options.get("output_mask", [False])
    places = PLACES[: 1 + ("pre_up" in tensors)]
    wanted = ["value"] * (options.get("return_value", False) and not saves_value)
    wanted += [f"grad_b_{place}" for place in places if biased] + _masked([], trainable, tensors)
    grad_pre, *others = _pass(tensors, options, ["grad_pre", *wanted])
    value = [saved.clone()] * (options.get("return_value", False) and saves_value)
    return [*_split(grad_pre), *value, *others]


def _paired_matmul(tensors: Named, options: Options) -> list[Tensor]:
    grad_pre = torch.stack([tensors.pop("grad"), tensors.pop("grad_up")], -2)
    return _pass(tensors | {"grad_pre": grad_pre}, options, ["grad_x"])


_EXPERTS = ("x", "scale", "w_in", "w_out", "b_in", "b_out", "w_up", "b_up")


def _experts_half(tensors: Named, options: Options, is_first: bool) -> list[Tensor]:
    """In the second half, ``saved`` are the pre-activations' gradients."""
    grad, saved = (
        tensors.pop("grad"),
        [tensors.pop(n) for n in ("saved", "saved_up") if n in tensors],
    )
    wanted = _masked(_EXPERTS, options["output_mask"], tensors)
    later = [name for name in wanted if source_of(name) in ("x", "w_in", "w_up")]
    if not is_first:
        slots = tensors["x"].shape[:1] if options["presorted"] else tensors["routing"].shape
        grad_pre = torch.stack(saved, 1).unflatten(0, slots)
        own = {name: t for name, t in tensors.items() if not name.endswith("_out")}
        return _pass(own | {"grad_pre": grad_pre}, options, later)
    tensors |= {"grad_y": grad} | dict(zip(("pre_in", "pre_up"), saved))
    now = [name for name in wanted if name not in later]
    results = _pass(tensors, options, now + ["grad_pre"] * bool(later))
    return results[:-1] + _split(results[-1].flatten(0, -3)) if later else results


_LORA = (
    *("x", "w_in", "b_in", "w_up", "b_up", "w_out", "b_out", "base_in", "base_up"),
    *(f"lora_{factor}_{place}" for place in PLACES for factor in "ab"),
)


def _lora_options(options: Options) -> tuple[Options, float]:
    """Those releases' last rank-r activation was multiplied by the scale, which this returns."""
    options["lora_dtype"] = options.pop("thin_dtype", None)
    return options, (options.get("lora_scales") or [1.0])[-1]


def _lora_forward(tensors: Named, options: Options) -> list[Tensor]:
    options, scale = _lora_options(options)
    first, *ranks = _whole(tensors, options)
    return [first, *(each * scale for each in ranks)]


def _lora_first_half(tensors: Named, options: Options) -> list[Tensor]:
    options, scale = _lora_options(options)
    saves = not ("base_in" in tensors or op_of(options)._signature.formula.saves_output)
    saved = ["rank_in", *["pre_in", "pre_up"][: saves * (1 + ("w_up" in tensors))]]
    value, ranks, *others = _pass(
        tensors, options, ["value", "rank_out", *saved * (not options["recompute"])]
    )
    return [value, ranks * scale, *others]


def _lora_last_half(tensors: Named, options: Options) -> list[Tensor]:
    options = _lora_options(options)[0] | {"lora_scales": None}
    tensors |= {"value": tensors.pop("saved"), "rank_out": tensors.pop("thin_out")}
    return _pass(tensors, options, ["y"])


def _lora_backward(tensors: Named, options: Options) -> list[Tensor]:
    """It computes the first half again."""
    options, scale = _lora_options(options)
    for name in ("thin_out", "thin_in", "saved", "saved_up"):
        tensors.pop(name, None)
    tensors["grad_y" if "w_out" in tensors else "grad_value"] = tensors.pop("grad")
    tensors |= {"grad_rank_out": tensors.pop("grad_thin") * scale} if "grad_thin" in tensors else {}
    return _pass(tensors, options, _masked(_LORA, options["output_mask"], tensors))


_RECOMPUTE, _VALUE, _MASK = (
    ", bool recompute=False",
    ", bool return_value=False",
    ", bool[] output_mask",
)
_define_twin(
    "_linear_act_for_backward", f"{LINEAR_ACT_TENSORS}, Tensor? after", "", "Tensor[]", _first_half
)
_SAVED = "Tensor grad, Tensor w_out, Tensor x, Tensor? up=None"
for _each in (
    ("_mlp_backward", _SAVED, _VALUE, "Tensor[]", _mlp_backward),
    ("_mlp_backward_sums", _SAVED, _VALUE + _MASK, "Tensor[]", _mlp_backward),
    (
        "_paired_matmul",
        "Tensor grad, Tensor w_in, Tensor grad_up, Tensor w_up",
        "",
        "Tensor",
        _paired_matmul,
    ),
):
    _define(*_each)
    _define_twin(*_each)

for _name, _is_first in ("_experts_backward", True), ("_experts_input_backward", False):
    _define(
        _name,
        f"Tensor x, Tensor routing, Tensor? scale, {STACKS}, Tensor grad, Tensor? saved, "
        "Tensor? saved_up, Tensor[] learnable",
        f", bool presorted{_MASK}",
        "Tensor[]",
        functools.partial(_experts_half, is_first=_is_first),
    )

_OPERANDS = "Tensor x, " + "".join(
    f"Tensor? {n}, " for n in (*_LORA[1:], "keep_in", "keep_up", "keep_out")
)
_DTYPE = ", float[]? lora_scales=None, ScalarType? thin_dtype=None"
_GRADIENTS = "Tensor? thin_in, Tensor? saved, Tensor? saved_up, Tensor grad, Tensor? grad_thin, "
for _name, _more, _options, _returns, _adapter in (
    ("_lora_forward", "", _RECOMPUTE, "Tensor[]", _lora_forward),
    ("_lora_first_half", "", ", bool recompute", "Tensor[]", _lora_first_half),
    ("_lora_last_half", "Tensor? thin_out, Tensor? saved, ", "", "Tensor", _lora_last_half),
    ("_lora_backward", f"Tensor? thin_out, {_GRADIENTS}", _MASK, "Tensor[]", _lora_backward),
):
    _define(_name, f"{_OPERANDS}{_more}Tensor[] learnable", _DTYPE + _options, _returns, _adapter)
