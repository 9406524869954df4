"""The ops that are a whole MLP, which autograd records. All but one are public."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_act.internals import pytorch
from fused_act.ops import autocast
from fused_act.ops.checks import needs_gradient
from fused_act.ops.encoding import DecodedActivation
from fused_act.ops.family import Redispatch, with_learnable
from fused_act.ops.mlp import autograd
from fused_act.ops.mlp.graph import Graph, graph_of
from fused_act.ops.mlp.operands import OPERANDS
from fused_act.ops.mlp.passes import (
    ACTIVATION,
    ANY_FORM,
    LINEAR_ACT_TENSORS,
    STACKS,
    MlpOp,
    is_unwatched,
    optional_tensors,
)
from fused_act.ops.plans import Arguments, Options, PlanCache, plan_key

_graphs = PlanCache[Graph]()


def is_cast(name: str, given: Collection[str] = ()) -> bool:
    """By autocast. The adapters, the router's weights and FP8 weights keep their precision."""
    if name.startswith("w_"):
        return f"fp8_scale_{name[2:]}" not in given
    return name == "x" or name.startswith("b_")


class WholeMlpOp(MlpOp):
    is_whole = True

    def wanted(self, tensors: Mapping[str, Any], options: Options) -> Sequence[str]:
        if "w_out" in tensors:
            return ["y"]
        return ["value", "rank_out"] if "lora_a_out" in tensors else ["value"]

    def graph_for(self, tensors: Arguments, options: Options, hooked: bool) -> Graph:
        return graph_of(self.describe(tensors, options), dict(options), hooked)

    def record(
        self, tensors: Arguments, options: Options, redispatch: Redispatch | None
    ) -> list[Tensor]:
        hooked = pytorch.saved_tensors_are_hooked()
        if redispatch is None:
            learning = tuple([t is not None and t.requires_grad for t in tensors])
            key = self, plan_key(tensors, options), learning, hooked
            graph = _graphs.get(key) or _graphs.add(key, self.graph_for(tensors, options, hooked))
        else:
            graph = self.graph_for(tensors, options, hooked)
        options = {**options, "presorted": self.presorted(options)}
        return autograd.record(graph, self.named(tensors), options)

    def follows_autocast(self, key: str) -> bool:
        return True

    def cast(self, tensors: Arguments, device_type: str) -> Arguments:
        """A base layer that is called casts for itself."""
        if "base_in" in (named := self.named(tensors)):
            return tensors
        own = [
            named.get(name) if is_cast(name, named) else None for name in self.input_names(tensors)
        ]
        cast = autocast.cast_for_matmul(own, device_type)
        return [old if new is None else new for old, new in zip(tensors, cast)]

    def widens(self, tensors: Arguments, options: Options, device_type: str) -> bool:
        """Whether autocast makes the value float32. A last matmul would narrow it again."""
        named = self.named(tensors)
        if "w_out" in named or "x" not in named:
            return False
        variant = DecodedActivation.decode(options, tensors[len(self.fields) :]).variant
        return autocast.widens(variant, named.get("base_in", named["x"]).dtype, device_type)

    def autocast(self, tensors: Arguments, options: Options, device_type: str) -> list[Tensor]:
        op, tensors = self, self.cast(tensors, device_type)
        named = self.named(tensors)
        if any(name.startswith("lora") for name in named) and "x" in named:
            op, options = ANY_MLP, {**options, "lora_dtype": lora_dtype_for(named["x"])}
            tensors = [*map(named.get, OPERANDS), *tensors[len(self.fields) :]]
        if op.widens(tensors, options, device_type):
            return op.composite(tensors, options)
        with pytorch.without_autocast():
            return op.dispatch(tensors, options)

    def run_eagerly(self, options: Options, tensors: Arguments) -> list[Tensor] | None:
        """Without the dispatcher. None for a call that must take its way, or that is bad."""
        if type(x := tensors[0]) is not Tensor and not isinstance(x, torch.nn.Parameter):
            return None
        device_type = "cuda" if x.is_cuda else "cpu"
        casts = torch.is_autocast_enabled(device_type)
        with pytorch.without_autocast():
            if not is_unwatched(tensors):
                return None
        tensors = self.cast(tensors, device_type) if casts else tensors
        with pytorch.without_autocast():
            try:
                if casts and self.widens(tensors, options, device_type):
                    return None
                if needs_gradient(tensors):
                    return self.record(tensors, options, None)
                return self.run(tensors, options)
            except (TypeError, ValueError):  # The op raises it again, unless there is another way.
                return None


def lora_dtype_for(x: Tensor) -> torch.dtype | None:
    """Autocast's, if it applies to x."""
    kind = x.device.type
    is_on = kind in autocast.KEYS and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on and x.dtype != torch.float64 else None


_RECOMPUTE = "bool recompute=False) -> Tensor"
_MLP = (
    "Tensor x, Tensor w_in, Tensor w_out, Tensor? b_in=None, Tensor? b_out=None, "
    "Tensor? w_up=None, Tensor? b_up=None"
)
_FIRST_LORAS = (
    "Tensor x, Tensor w_in, Tensor? b_in, Tensor? w_up, Tensor? b_up, "
    "Tensor? lora_a_in, Tensor? lora_b_in, Tensor? lora_a_up, Tensor? lora_b_up"
)
_LORA_OPTIONS = f"Tensor[] learnable, {ACTIVATION}, float[]? lora_scales=None"
_EXPERTS = f"{STACKS}, Tensor[] learnable, {ACTIVATION}, {_RECOMPUTE}"

LINEAR_ACT = WholeMlpOp(f"linear_act({LINEAR_ACT_TENSORS}, {ACTIVATION}) -> Tensor")
MLP = WholeMlpOp(f"mlp({_MLP}, {ACTIVATION}, {_RECOMPUTE}")
# A list of tensors can have no default, and the dispatcher does not look into an optional one.
LINEAR_ACT_LEARNABLE = WholeMlpOp(
    f"_linear_act_learnable({with_learnable(LINEAR_ACT_TENSORS)}, {ACTIVATION}) -> Tensor"
)
MLP_LEARNABLE = WholeMlpOp(f"_mlp_learnable({with_learnable(_MLP)}, {ACTIVATION}, {_RECOMPUTE}")
LORA_LINEAR_ACT = WholeMlpOp(f"lora_linear_act({_FIRST_LORAS}, {_LORA_OPTIONS}) -> Tensor")
LORA_MLP = WholeMlpOp(
    f"lora_mlp({_FIRST_LORAS}, Tensor w_out, Tensor? b_out, Tensor? lora_a_out, "
    f"Tensor? lora_b_out, {_LORA_OPTIONS}, {_RECOMPUTE}"
)
MOE = WholeMlpOp(f"moe(Tensor x, Tensor expert_ids, Tensor expert_weights, {_EXPERTS}")
GROUPED_MLP = WholeMlpOp(
    f"grouped_mlp(Tensor x, Tensor offsets, Tensor? row_scale, {_EXPERTS}", presorted=True
)
# For what no public schema holds. Without w_out it returns the value, and any ``rank_out``.
ANY_MLP = WholeMlpOp(f"_any_mlp({optional_tensors(OPERANDS)}, {ANY_FORM}, {_RECOMPUTE}[]")
