"""Checks a call of an MLP's op, real or fake. The kernels trust every shape and dtype."""

import dataclasses
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fused_act.backends.problems import E4M3
from fused_act.ops.checks import (
    FLOAT_DTYPES,
    check_float,
    check_strided,
    needs_gradient,
    on_two_devices,
)
from fused_act.ops.encoding import DecodedActivation
from fused_act.ops.mlp.call import MlpCall, Sizes
from fused_act.ops.mlp.operands import PLACES, block_in
from fused_act.ops.mlp.quantized_weight import check_quantized
from fused_act.ops.mlp.recipe import FP8Recipe
from fused_act.ops.plans import Options
from fused_act.ops.pointwise.calls import parameter_roles

Named = Mapping[str, Tensor]

# What the functions call an operand, where that is not its name.
_LABELS = {
    "linear_act": {"w_in": "weight", "b_in": "bias", "w_up": "up_weight", "b_up": "up_bias"},
    "moe": {"routing": "expert_ids", "scale": "expert_weights"},
    "grouped_mlp": {"routing": "offsets", "scale": "row_scale"},
}
_ADAPTERS = {"in": "the first LoRA", "up": "the up LoRA", "out": "the last LoRA"}
_IN_OWN_DTYPES = ("routing", "scale", "lora", "keep", "rank", "grad_rank", "learnable")


def checked_call(
    tensors: Named, wanted: Sequence[str], options: Options, presorted: bool, op: str | None = None
) -> MlpCall[Tensor]:
    """With ``op``, it is one pass, which has only the tensors that it needs."""
    name = op or _function_name(tensors, presorted)
    learnable = [tensor for key, tensor in tensors.items() if key.startswith("learnable")]
    if "grad_pre" in tensors or ("value" in tensors and wanted == ["y"]):
        # These passes end before the activation, or start after it, and so lack its tensors.
        options, learnable = {**options, "activation": "linear", "scalars": None}, []
    activation = DecodedActivation.decode(options, learnable)
    scales, lora_dtype = options.get("lora_scales"), options.get("lora_dtype")
    if scales is not None and len(scales) != len(PLACES):
        raise ValueError(f"{name}: lora_scales needs a number for each of {PLACES}.")
    if lora_dtype not in (None, *FLOAT_DTYPES):
        raise TypeError(f"{name}: lora_dtype must be one of {FLOAT_DTYPES}, not {lora_dtype}.")
    checker, blocks = _Checker(name, tensors, presorted), options.get("fp8_blocks") or ()
    checker.check_fp8(blocks)
    dtype, device = checker.dtype_and_device()
    if op is None:
        checker.check_first_projections()
    sizes = checker.sizes(activation)
    scales = scales or [1.0] * len(PLACES)
    if (flags := options.get("fp8_recipe")) is not None and len(flags) != len(FP8Recipe._fields):
        raise ValueError(f"{name}: fp8_recipe needs a 0 or 1 for each of {FP8Recipe._fields}.")
    form = presorted, scales, lora_dtype, blocks, FP8Recipe(*map(bool, flags)) if flags else None
    call = MlpCall(tensors, wanted, activation, sizes, dtype, device, *form)
    checker.check_shapes(call)
    if not learnable:
        return call
    shape = (1, sizes.n) if call.is_routed else (*sizes.leading, sizes.n)
    roles = parameter_roles(activation.variant, activation.options, shape, device)
    return dataclasses.replace(call, parameter_roles=roles)


def _function_name(tensors: Named, presorted: bool) -> str:
    if "routing" in tensors:
        return "grouped_mlp" if presorted else "moe"
    return "mlp" if "w_out" in tensors else "linear_act"


@dataclasses.dataclass
class _Checker:
    name: str
    tensors: Named
    presorted: bool

    def label(self, key: str) -> str:
        if key.startswith("lora_"):
            return f"{_ADAPTERS[key[7:]]}'s {key[5]}"
        if key.startswith("fp8_scale_"):
            return f"{self.label(f'w_{key[10:]}')}'s scale"
        return _LABELS.get(self.name, {}).get(key, key)

    def first_of(self, *keys: str) -> Tensor | None:
        return next((self.tensors[key] for key in keys if key in self.tensors), None)

    @property
    def fp8_parts(self) -> list[str]:
        places = [place for place in PLACES if f"fp8_scale_{place}" in self.tensors]
        return [f"{part}_{place}" for place in places for part in ("w", "fp8_scale")]

    def check_fp8(self, blocks: Sequence[int]) -> None:
        name, tensors, parts = self.name, self.tensors, self.fp8_parts
        for place in (place for place in PLACES if f"w_{place}" in parts):
            weight, scale = tensors.get(key := f"w_{place}"), tensors[f"fp8_scale_{place}"]
            if weight is None or len(blocks) != 2 * len(PLACES) or min(blocks) < 0:
                raise ValueError(f"{name}: fp8_scale_{place} needs {key}, and six fp8_blocks.")
            check_quantized(name, self.label(key), weight, scale, block_in(blocks, place))
            if needs_gradient((weight, scale)):
                raise ValueError(
                    f"{name}: {self.label(key)} is FP8 and frozen, but its data or its scale "
                    "requires grad. Detach both, and train a LoRA instead."
                )
        if "w_up" in tensors and ("w_in" in parts) != ("w_up" in parts):
            raise TypeError(f"{name}: only one of gate and up is FP8. Quantise both, or neither.")

    def dtype_and_device(self) -> tuple[torch.dtype, torch.device]:
        """A base layer that is called may give another dtype than x has."""
        name, tensors = self.name, self.tensors
        own = (*_IN_OWN_DTYPES, "x") if "base_in" in tensors else _IN_OWN_DTYPES
        fp8 = self.fp8_parts
        fp8 += [key for key in tensors if key.startswith("pre_") and "pre_scale_in" in tensors]
        alike = [key for key in tensors if not key.startswith(own) and key not in fp8]
        if not alike:
            raise TypeError(f"{name}: x must be a tensor, not None.")
        dtype, first = tensors[alike[0]].dtype, next(iter(tensors))
        for key, tensor in tensors.items():
            if key == "routing" or key.startswith("keep") or key in fp8:
                check_strided(name, tensor)
            elif key.startswith("w_") and tensor.dtype == E4M3:
                raise TypeError(
                    f"{name}: {self.label(key)} is FP8, and so needs its scale. Pass "
                    "fa.QuantizedWeight(data, scale, block)."
                )
            elif not key.startswith("learnable"):
                check_float(name, self.label(key), tensor)
            if key in alike and tensor.dtype != dtype:
                raise TypeError(
                    f"{name}: {self.label(alike[0])} is {dtype} and {self.label(key)} is "
                    f"{tensor.dtype}. Convert them to one dtype, or use autocast."
                )
            if tensor.device != tensors[first].device and not key.startswith("learnable"):
                devices = {first: tensors[first].device, self.label(key): tensor.device}
                raise on_two_devices(name, **devices)
        return dtype, tensors[first].device

    def check_first_projections(self) -> None:
        name, tensors, weight = self.name, self.tensors, self.tensors.get("w_in")
        if (x := tensors.get("x")) is None:
            raise TypeError(f"{name}: x must be a tensor, not None.")
        if "base_in" in tensors:
            if not x.ndim or any(key.startswith(("w_", "b_", "routing")) for key in tensors):
                raise ValueError(
                    f"{name}: the base layers' results need rows of x, and no weights."
                )
            return
        if weight is None or "base_up" in tensors:
            raise ValueError(f"{name}: give w_in, or the results of the base layers.")
        is_routed, shapes = "routing" in tensors, f"{tuple(x.shape)} and {tuple(weight.shape)}"
        has_rows = x.ndim == 2 if self.presorted else x.ndim > 0
        if not has_rows or weight.ndim != 2 + is_routed or weight.shape[-1] != x.shape[-1]:
            if is_routed:
                raise ValueError(
                    f"{name}: x must be ({'rows' if self.presorted else '...'}, features) and "
                    f"w_in (experts, outputs, features), but they are {shapes}. Pass weights "
                    "that are stored the other way as w.mT."
                )
            raise ValueError(
                f"{name}: x must be (..., features) and {self.label('w_in')} (outputs, features), "
                f"as in nn.Linear, but they are {shapes}."
            )
        if ("b_up" in tensors) != ("b_in" in tensors and "w_up" in tensors):
            raise ValueError(f"{name}: give a bias for each weight, or none.")
        if "w_out" not in tensors and ("b_out" in tensors or is_routed):
            raise ValueError(f"{name}: b_out and a routing need w_out.")

    def sizes(self, activation: DecodedActivation) -> Sizes:
        """Reads each size from the first tensor that has it."""
        tensors, first_of = self.tensors, self.first_of
        tokens = first_of("x", "grad_y", "grad_value", "value")
        packed, stack = tensors.get("grad_pre"), first_of("w_in", "w_out")
        if (tokens is None and packed is None) or not all(
            tensor.ndim >= 1 + (key in ("w_in", "grad_pre"))
            for key, tensor in tensors.items()
            if key.startswith(("x", "grad", "value", "w_in", "pre", "base"))
        ):
            raise ValueError(f"{self.name}: a tensor is missing, or has too few dimensions.")
        leading = tokens.shape[:-1] if tokens is not None else tensors["grad_pre"].shape[:-2]
        firsts = 1 + (first_of("w_up", "base_up", "pre_up") is not None)
        firsts = firsts if packed is None else int(packed.shape[-2])
        if "w_in" in tensors:
            width = tensors["w_in"].shape[-2]
        else:
            width = _last_size(first_of("pre_in", "base_in", "grad_pre"), None)
        if width is None:
            firsts, n = activation.formula.arity, _last_size(first_of("value", "grad_value"), 0)
            width = n
        elif packed is not None:
            n = width
        else:
            n = _value_width(self.name, firsts, width, activation)
        last = tensors.get("w_out")
        outputs = last.shape[-2] if last is not None and last.ndim > 1 else 0
        outputs = _last_size(first_of("grad_y"), 0) if last is None else outputs
        sizes = Sizes(
            tuple(leading), _last_size(first_of("x", "w_in"), 0), firsts, width, n, outputs
        )
        if "routing" not in tensors:
            return sizes
        if stack is None:
            raise ValueError(f"{self.name}: a routing needs the experts' weights.")
        top_k = () if self.presorted else tuple(tensors["routing"].shape[-1:])
        return sizes._replace(stack=tuple(stack.shape[:1]), top_k=top_k)

    def check_shapes(self, call: MlpCall[Tensor]) -> None:
        name, sizes = self.name, call.sizes
        rows = "experts and rows" if sizes.stack else "rows"
        sources = {"w_up": "the gate's", "b_out": f"w_out's {rows}"}
        sources |= {f"b_{p}": f"{self.label(f'w_{p}')}'s {rows}" for p in PLACES[:2]}
        if (last := self.tensors.get("w_out")) is not None and last.shape != call.shape_of("w_out"):
            owner = f"the activation{''.join(f' of {e} experts' for e in sizes.stack)}"
            shape = ", ".join(map(str, (*sizes.stack, "outputs", sizes.n)))
            raise ValueError(
                f"{name}: {owner} gives {sizes.n} features, so w_out must be ({shape}), "
                f"not {tuple(last.shape)}."
            )
        for place in PLACES:
            self._check_adapter(call, place)
        if call.is_routed:
            self._check_routing(sizes)
        for key, tensor in self.tensors.items():
            if key.startswith(("routing", "scale", "lora", "learnable")):
                continue
            source = sources.get(key, "its input" if key.startswith("keep") else "x")
            check_shape(name, self.label(key), tensor, call.shape_of(key), source)
            if tensor.dtype != (dtype := call.dtype_of(key)):
                raise TypeError(f"{name}: {key} must be {dtype}, not {tensor.dtype}.")

    def _check_adapter(self, call: MlpCall[Tensor], place: str) -> None:
        a, b, keep = (self.tensors.get(f"{part}_{place}") for part in ("lora_a", "lora_b", "keep"))
        if a is None and b is None and keep is None:
            return
        name, label = self.name, _ADAPTERS[place]
        # A pass that lacks the projection's input or result does not use that factor.
        has_input = place == "out" or self.first_of("x", "w_in") is not None
        has_result = place != "out" or self.first_of("w_out", "grad_y") is not None
        if a is None or (b is None and has_result):
            raise ValueError(f"{name}: {label} needs both a and b.")
        if call.is_routed and keep is not None:
            raise ValueError(f"{name}: the experts' LoRA takes no dropout.")
        if place == "up" and call.sizes.firsts < 2:
            raise ValueError(f"{name}: a pair of LoRAs needs a (gate, up) pair of weights.")
        *stack, outputs, inputs = call.shape_of(f"w_{place}")
        if not (
            all(t is None or (t.ndim > 1 and [*t.shape[:-2]] == stack) for t in (a, b))
            and (not has_input or a.shape[-1] == inputs)
            and (b is None or b.shape[-1] == a.shape[-2])
            and (b is None or not has_result or b.shape[-2] == outputs)
        ):
            experts = "".join(f"{each}, " for each in stack)
            raise ValueError(
                f"{name}: {label}'s a must be ({experts}rank, {inputs}) and its b "
                f"({experts}{outputs if has_result else 'outputs'}, rank), but they are "
                f"{tuple(a.shape)} and {b if b is None else tuple(b.shape)}."
            )

    def _check_routing(self, sizes: Sizes) -> None:
        name, routing, scale = self.name, self.tensors["routing"], self.tensors.get("scale")
        if routing.dtype not in (torch.int32, torch.int64):
            label = self.label("routing")
            raise TypeError(f"{name}: {label} must be int32 or int64, not {routing.dtype}.")
        if self.presorted:
            check_shape(name, "offsets", routing, sizes.stack, "w_in's experts")
            shape = (*sizes.leading, 1)[: 1 if scale is None else max(scale.ndim, 1)]
            return check_shape(name, "row_scale", scale, shape, "x's rows")
        if not routing.ndim or routing.shape[:-1] != sizes.leading:
            raise ValueError(
                f"{name}: expert_ids must be {(*sizes.leading, 'top_k')} to match x, "
                f"not {tuple(routing.shape)}. For top-1, unsqueeze it.".replace("'", "")
            )
        if scale is None:
            raise TypeError(f"{name}: expert_weights must be a tensor, not None.")
        return check_shape(name, "expert_weights", scale, routing.shape, "expert_ids")


def _last_size(tensor: Tensor | None, otherwise: int | None) -> int:
    return otherwise if tensor is None else tensor.shape[-1]  # type: ignore[return-value]


def check_shape(
    name: str, label: str, tensor: Tensor | None, shape: Sequence[int], source: str
) -> None:
    if tensor is not None and tensor.shape != shape:
        raise ValueError(
            f"{name}: {label} must be {tuple(shape)} to match {source}, not {tuple(tensor.shape)}."
        )


def _value_width(name: str, inputs: int, width: int, activation: DecodedActivation) -> int:
    """N, for one or two pre-activations of that width."""
    op = activation.op
    op._signature.check_options(activation.options)
    if inputs > activation.formula.arity:
        raise ValueError(
            f"{name}: a (gate, up) pair needs a gated activation, such as 'swiglu' or 'geglu', "
            f"but {op.__name__} takes one input."
        )
    if inputs == activation.formula.arity:
        return width
    if "layout" not in activation.options:
        raise ValueError(f"{name}: {op.__name__} takes two inputs. Pass a pair of weights.")
    if width % 2:
        raise ValueError(
            f"{name}: a single weight is split into gate and up for {op.__name__}, so it must have "
            f"an even number of rows, not {width}. Pass a (gate, up) pair, or fix the size."
        )
    return width // 2


def check_offsets(offsets: Tensor, x: Tensor) -> None:
    """Only on the CPU, since reading them would wait for a GPU."""
    if offsets.is_cpu:
        ends = [0, *offsets.tolist(), len(x)]
        if ends != sorted(ends):
            raise ValueError(
                f"grouped_mlp: offsets are the groups' cumulative ends, so they must not be "
                f"negative, fall or pass x's {len(x)} rows, but they are {offsets}. Pass "
                "counts.cumsum(0, dtype=torch.int32)."
            )
