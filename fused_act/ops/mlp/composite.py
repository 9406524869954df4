"""Computes the outputs of any MLP op with the reference, and its gradients through autograd."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_act.backends.fp8_weights import dequantize
from fused_act.internals import pytorch
from fused_act.ops.checks import given
from fused_act.ops.encoding import DecodedActivation
from fused_act.ops.mlp import reference
from fused_act.ops.mlp.backward import AFTER_ACTIVATION
from fused_act.ops.mlp.call import MlpCall
from fused_act.ops.mlp.casts import ROWS
from fused_act.ops.mlp.operands import (
    INTERMEDIATES,
    ExpertChoice,
    Projection,
    learnable_name,
    mlp_in,
    source_of,
)
from fused_act.ops.mlp.quantized_weight import QuantizedWeight
from fused_act.ops.mlp.reference import Groups, Matmuls, as_matrix

Named = dict[str, Tensor]


def outputs(call: MlpCall[Tensor]) -> list[Tensor]:
    gradients: Named = {}
    if any(name.startswith("grad_") for name in call.wanted):
        call = _with_plain_inputs(call)
        gradients = _gradients(call)
    values = _Values(call)
    return [
        gradients[source_of(name)].to(call.device) if name.startswith("grad_") else values[name]
        for name in call.wanted
    ]


def _with_plain_inputs(call: MlpCall[Tensor]) -> MlpCall[Tensor]:
    """Leaves out what was saved, if that can be computed again, and else takes it out of FP8."""
    tensors = dict(call.tensors)
    if {"x", "w_in", "grad_y"} <= tensors.keys():
        tensors = {name: each for name, each in tensors.items() if name not in INTERMEDIATES}
    for place in call.first_places:
        if (scale := tensors.pop(f"pre_scale_{place}", None)) is not None:
            data = tensors[name := f"pre_{place}"]
            tensors[name] = dequantize(data[None], scale[None], ROWS.block, call.dtype)[0]
    return dataclasses.replace(call, tensors=tensors)


def plain_matmuls(call: MlpCall[Tensor]) -> list[str]:
    """The outputs that are one call of ATen, which compilers and checkpoints should see."""
    tensors, own = call.tensors, set[str]()
    if "grad_pre" in tensors and call.is_plain("in", "up"):
        own = {"w_in", "w_up", "b_in", "b_up", *["x"] * (call.sizes.firsts == 1)}
    elif "grad_y" in tensors and call.is_plain("out"):
        own = {"w_out", "b_out"}
    elif "value" in tensors and call.is_plain("out"):
        own = {"y"}
    return [name for name in call.wanted if source_of(name) in own]


class _Values:
    """The forward's quantities. Each is computed when it is first asked for, unless it is given."""

    def __init__(self, call: MlpCall[Tensor]) -> None:
        self._call, self._tensors = call, call.tensors
        self._first, self._last = (Matmuls(True, call.rank_dtype(p)) for p in ("in", "out"))
        self._firsts = [call.projection(place) for place in call.first_places]

    def __getitem__(self, name: str) -> Tensor:
        part, _, place = name.rpartition("_")
        if part == "base":
            return self._first.base(self._call.projection(place), self._tensors["x"])
        if part in ("pre", "pre_scale"):
            rows = self.preactivations[self._call.first_places.index(place)]
            rows = self.groups.padded(rows) if self._call.is_routed else rows
            if f"pre_scale_{place}" not in self._call.wanted:
                return rows
            data, scale, _ = QuantizedWeight.quantize(rows[None], ROWS.block)
            return (data if part == "pre" else scale)[0]
        if part == "rank":
            return self._rank_activation(place)
        return self.value if name == "value" else self.y

    @cached_property
    def groups(self) -> Groups:
        tensors, call = self._tensors, self._call
        routing = ExpertChoice(tensors["routing"], tensors.get("scale"), call.presorted)
        return Groups(tensors["x" if "x" in tensors else "grad_y"], routing, *call.sizes.stack)

    def _rank_activation(self, place: str) -> Tensor:
        call, parts, is_last = self._call, [], place == "out"
        how, x = (self._last, self.value) if is_last else (self._first, self._tensors["x"])

        def ranks_of(projection: Projection[Tensor], rows: Tensor) -> Tensor:
            assert projection.lora
            return how.rank_activation(rows, projection.lora)

        x = self.groups.gathered(x) if call.is_routed and not is_last else x
        for each in ["out"] if is_last else call.first_places:
            if (own := call.projection(each)).lora:
                ranks = self.groups.each(ranks_of, own, x) if call.is_routed else ranks_of(own, x)
                parts.append(F.pad(ranks, (0, call.rank(each) - ranks.shape[-1])))
        return self.groups.padded(torch.cat(parts, -1)) if call.is_routed else torch.cat(parts, -1)

    @cached_property
    def preactivations(self) -> list[Tensor]:
        call, tensors = self._call, self._tensors
        if saved := given(*(tensors.get(f"pre_{place}") for place in call.first_places)):
            return [t[: len(self.groups.order)] for t in saved] if call.is_routed else saved
        if call.is_routed:
            rows = self.groups.gathered(tensors["x"])
            return [self.groups.each(self._first.project, each, rows) for each in self._firsts]
        if "x" in tensors:
            return [self._first.project(each, tensors["x"]) for each in self._firsts]
        found = []
        for place, each in zip(call.first_places, self._firsts):
            found.append(tensors[f"base_{place}"])
            if each.lora:
                ranks = tensors["rank_in"].narrow(-1, call.rank_columns(place)[0], len(each.lora.a))
                found[-1] = self._first.plus_term(found[-1], ranks, each.lora)
        return found

    @cached_property
    def value(self) -> Tensor:
        if "value" in self._tensors:
            return self._tensors["value"]
        return self._call.activation.forward(self.preactivations)

    @cached_property
    def y(self) -> Tensor:
        call, down = self._call, self._call.projection("out")
        if not call.is_routed:
            return self._last.project(down, self.value)
        if "pre_in" in self._tensors:
            return self.groups.combined(self.groups.each(self._last.project, down, self.value))
        mlp = mlp_in(self._tensors, call.lora_scales, call.presorted, call.fp8_blocks)
        return reference.forward(mlp, call.activation.forward, self._first, self._last)


def _with(call: MlpCall[Tensor], tensors: Mapping[str, Tensor], **changes: Any) -> MlpCall[Tensor]:
    tensors = {**call.tensors, **tensors}
    learnable = [each for name, each in tensors.items() if name.startswith("learnable")]
    activation = call.activation.with_learnable(learnable)
    return dataclasses.replace(call, tensors=tensors, activation=activation, **changes)


def _gradients(call: MlpCall[Tensor]) -> Named:
    """They can be differentiated again."""
    tensors = call.tensors
    needed = [source_of(name) for name in call.wanted if name.startswith("grad_")]
    if call.is_routed and not call.sizes.stack[0]:
        return {source_of(name): t.zero_() for name, t in zip(call.wanted, call.allocate())}
    if "grad_pre" in tensors:
        return _first_half(call, needed)
    if call.is_lone_projection:
        return _first_half(_with(call, {"grad_pre": tensors["grad_value"].unsqueeze(-2)}), needed)
    if call.is_self_contained:
        return _pulled_back(call, needed, {"y": tensors["grad_y"]})
    if "base_in" in tensors and "x" in tensors:  # over base layers
        names = [name for name in ("value", "rank_out") if f"grad_{name}" in tensors]
        return _pulled_back(call, needed, {name: tensors[f"grad_{name}"] for name in names})
    return _last_half(_with_history(call), needed)


def _first_half(call: MlpCall[Tensor], needed: Sequence[str]) -> Named:
    gradients = call.tensors["grad_pre"].unbind(-2)
    if not call.is_plain("in", "up"):
        rows = [as_matrix(each) if call.is_routed else each for each in gradients]
        return _pulled_back(call, needed, dict(zip(("pre_in", "pre_up"), rows)))
    found: Named = {}
    for place, grad in zip(call.first_places, gradients):
        found |= _plain_gradients(call, place, grad, lambda: call.tensors["x"])
        if "x" in needed:
            share = grad @ call.tensors[f"w_{place}"]
            found["x"] = found["x"] + share if "x" in found else share
    return found


def _plain_gradients(
    call: MlpCall[Tensor], place: str, grad: Tensor, source: Callable[[], Tensor]
) -> Named:
    """Those of the projection's weight and bias."""
    grad, found = as_matrix(grad), {}
    if f"grad_w_{place}" in call.wanted:
        found[f"w_{place}"] = grad.T @ as_matrix(source())
    elif f"grad_w_{place}.T" in call.wanted:
        found[f"w_{place}"] = (as_matrix(source()).T @ grad).T
    return found | ({f"b_{place}": grad.sum(0)} if f"grad_b_{place}" in call.wanted else {})


def _last_half(call: MlpCall[Tensor], needed: Sequence[str]) -> Named:
    values, tensors, places = _Values(call), call.tensors, call.first_places
    own = [name for name in needed if name in AFTER_ACTIVATION or name == "scale"]
    is_deep, found = len(own) < len(needed), dict[str, Tensor]()
    if "grad_y" not in tensors:
        found["value"] = tensors["grad_value"]
    elif call.is_plain("out"):
        found = _plain_gradients(call, "out", tensors["grad_y"], lambda: values.value)
        found |= {"value": tensors["grad_y"] @ tensors["w_out"]} if is_deep else {}
    else:
        known = {"value": values.value}
        known |= {"pre_in": values["pre_in"]} if call.is_routed else {}
        found = _pulled_back(_with(call, known), [*own, "value"], {"y": tensors["grad_y"]})
    if not is_deep:
        return found
    parameters = [learnable_name(i) for i in range(len(call.parameter_roles))]
    saved = [values.value] if call.saves_value else values.preactivations
    mask = call.activation.output_mask([name in needed for name in parameters])
    results = call.activation.backward_op(
        found["value"], *saved, **call.activation.options, output_mask=mask
    )
    found |= zip(filter(needed.__contains__, parameters), results[len(places) :])
    rows = [values.groups.padded(t) if call.is_routed else t for t in results[: len(places)]]
    found["pre"] = torch.stack(rows, -2).reshape(call.shape_of("pre"))
    for place, grad in zip(places, results):
        if (bias := f"b_{place}") in needed:
            found[bias] = values.groups.sums(grad) if call.is_routed else as_matrix(grad).sum(0)
    return found


def _pulled_back(call: MlpCall[Tensor], needed: Sequence[str], incoming: Named) -> Named:
    """``incoming`` has the gradients of some of the forward's quantities."""
    records, tensors = torch.is_grad_enabled(), dict(call.tensors)
    # A projection is linear, so what the pass lacks of it has no say in these gradients.
    places = call.first_places if "pre_in" in incoming else ["out"] * ("y" in incoming)
    lacking = {*needed, *(f"w_{place}" for place in places), *["x"] * ("pre_in" in incoming)}
    for name in lacking - tensors.keys():
        shape, dtype = call.shape_of(name), call.dtype_of(name)
        tensors[name] = torch.zeros(shape, dtype=dtype, device=call.device)
    with torch.enable_grad():
        # Aliases, so that no gradient follows a path between two inputs, as from a base to x.
        leaves = {
            name: t.view_as(t)
            if (t := tensors[name]).requires_grad
            else t.detach().requires_grad_()
            for name in needed
        }
        values = _Values(_with(call, tensors | leaves))
        pairs = [
            (result, grad)
            for name, grad in incoming.items()
            if (result := values[name]).requires_grad
        ]
    if not pairs:
        return {name: torch.zeros_like(leaf) for name, leaf in leaves.items()}
    results, cotangents = zip(*pairs)
    found = torch.autograd.grad(
        results, [*leaves.values()], cotangents, create_graph=records, materialize_grads=True
    )
    return dict(zip(needed, found))


def _with_history(call: MlpCall[Tensor]) -> MlpCall[Tensor]:
    """What the forward saved is only numbers. A second derivative finds its way through ``pre``."""
    tensors = call.tensors
    if not torch.is_grad_enabled() or ("x" in tensors and "w_in" in tensors):  # which it recomputes
        return call
    edges: Sequence[Tensor | None] = tensors["pre"].unbind(-2) if "pre" in tensors else [None]
    if "value" in tensors:
        if not call.saves_value:
            return call
        learnable = given(*call.activation.learnable)
        known = tensors["value"].detach(), call.activation
        return _with(call, {"value": _Known.apply(known, edges[0], *learnable)})
    with torch.no_grad():
        values = _Values(call)
        numbers = [values[f"pre_{place}"].detach() for place in call.first_places]
    found = {
        f"pre_{place}": t if edge is None else _Known.apply((t, None), edge.reshape(t.shape))
        for place, t, edge in zip(call.first_places, numbers, [*edges, None])
    }
    return _with(call, found)


class _Known(pytorch.SingleLevelFunction):
    """Numbers that are its input's, or an activation's of it whose derivative follows from them."""

    @staticmethod
    def forward(ctx: Any, known: tuple[Tensor, DecodedActivation | None], *inputs: Any) -> Tensor:
        numbers, ctx.activation = known
        ctx.save_for_backward(numbers)
        return numbers

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if (activation := ctx.activation) is None:
            return None, grad
        _, needs_input, *trainable = ctx.needs_input_grad
        mask = activation.output_mask(trainable)
        first, *others = activation.backward_op(
            grad, *ctx.saved_tensors, **activation.options, output_mask=mask
        )
        return (
            None,
            first if needs_input else None,
            *(others.pop(0) if t else None for t in trainable),
        )
