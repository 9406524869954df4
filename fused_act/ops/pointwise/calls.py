"""Checks a call of a pointwise op, and describes it as a problem for a back end."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fused_act.backends.problems import PointwiseProblem, Role, Tensors, split
from fused_act.formula.variants import Math, Variant
from fused_act.ops.checks import check_float, given, on_two_devices
from fused_act.ops.plans import Arguments, Options
from fused_act.ops.pointwise.signature import SHARED_TENSORS, Signature


class PointwiseCall(NamedTuple):
    problem: PointwiseProblem
    # The tensors that are given, with a backward's incoming gradient last.
    inputs: Tensors
    # For each output, the input whose gradient it is, or None for the forward value.
    gradient_of: Sequence[torch.Tensor | None]

    @property
    def positions(self) -> list[int]:
        """Where each input is among the op's tensors. A backward op takes the gradient first."""
        positions = list(range(len(self.inputs)))
        return positions if self.problem.math.output_mask is None else [*positions[1:], 0]

    def summed(self, outputs: Tensors) -> list[bool]:
        """Which outputs are the gradient of a tensor that elements share."""
        whole = self.problem.shape, self.problem.device
        return [
            bool(role.one_per) or (not role.packed and (t.shape, t.device) != whole)
            for t, role in zip(outputs, self.problem.output_roles)
        ]

    @property
    def on_one_device(self) -> bool:
        return all(tensor.device == self.problem.device for tensor in self.inputs)

    def rounded(self, results: Tensors) -> list[torch.Tensor]:
        """The outputs, from results at full size. They are copies, since one can be an input."""
        return [
            result.to(self.problem.dtype, copy=True)
            if source is None
            else sum_like(result, source, role).to(source.device, source.dtype, copy=True)
            for result, source, role in zip(results, self.gradient_of, self.problem.output_roles)
        ]

    def allocate(self) -> list[torch.Tensor]:
        """Outputs are dense, with their dimensions in an input's order, as PyTorch's are."""
        return list(map(self._allocate, self.gradient_of, self.problem.output_roles))

    def _allocate(self, source: torch.Tensor | None, role: Role) -> torch.Tensor:
        if source is not None:
            return source.new_empty(source.shape) if role.one_per else torch.empty_like(source)
        x, problem = self.inputs[0], self.problem
        model = split(x, problem.layout)[0] if problem.layout else x.expand(problem.shape)
        return torch.empty_like(model, dtype=problem.dtype, device=problem.device)


def forward_call(signature: Signature, arguments: Arguments, options: Options) -> PointwiseCall:
    formula = signature.formula
    named = {k: v for k, v in zip(signature.tensor_names, arguments) if v is not None}
    options = {**options, **{key: named.get(key) for key in signature.learnable}}
    signature.check_options(options)
    if "x" not in named:
        raise TypeError(f"{formula.name}: x must be a tensor, not None.")
    for key, tensor in named.items():
        check_float(formula.name, key, tensor)

    inputs = given(*arguments[: formula.arity])
    x, layout = inputs[0], None
    shape, dtype, device = x.shape, x.dtype, x.device
    if len(inputs) == 2:
        shape, device = _common_shape(formula.name, *inputs), _common_device(formula.name, *inputs)
        dtype = result_dtype([(tensor.dtype, tensor.ndim) for tensor in inputs])
    elif formula.arity == 2:
        check_packed(signature, shape)
        layout = options.get("layout", signature.default_layout)
        shape = torch.Size((*shape[:-1], shape[-1] // 2))
    variant, scalars = formula.select(options)
    precision = options.get("precision", "accurate")
    math = Math(variant, biased="bias" in named, scaled="row_scale" in named)
    roles = parameter_roles(variant, named, shape, device)
    problem = PointwiseProblem(math, scalars, layout, precision, shape, dtype, device, roles)
    _check_shared_tensors(problem, named)
    return PointwiseCall(problem, list(named.values()), [None])


def parameter_roles(
    variant: Variant, tensors: Mapping[str, Any], shape: Sequence[int], device: torch.device
) -> tuple[Role, ...]:
    """Checks the tensor parameters of a call whose value has that shape."""
    for key in variant.tensor_names:
        check_float(variant.formula.name, key, tensors[key])
        if _is_bound_to_device(tensors[key]) and tensors[key].device != device:
            raise on_two_devices(variant.formula.name, x=device, **{key: tensors[key].device})
    return tuple(_parameter_role(variant, key, tensors[key], shape) for key in variant.tensor_names)


def _parameter_role(variant: Variant, key: str, tensor: torch.Tensor, shape: Sequence[int]) -> Role:
    dims = [dim for dim in range(-tensor.ndim, 0) if tensor.shape[dim] != 1]
    if not dims:
        return Role(one_per="tensor")
    if tensor.ndim == 1 and len(shape) > 2 and variant.is_prelu_weight(key):
        dims = [1 - len(shape)]
    if len(dims) > 1 or tensor.ndim > len(shape) or tensor.numel() != shape[dims[0]]:
        raise ValueError(
            f"{variant.formula.name}: {key} must be one number, or a vector that broadcasts along "
            f"one dimension of {tuple(shape)}, as (C, 1) does along C of (B, C, T). Its shape is "
            f"{tuple(tensor.shape)}."
        )
    return Role(one_per="column") if dims == [-1] else Role(one_per="channel", channel=dims[0])


def _check_shared_tensors(problem: PointwiseProblem, named: Mapping[str, torch.Tensor]) -> None:
    name, rows = problem.math.variant.formula.name, tuple(problem.shape[:-1])
    if "bias" in named and "up" in named:
        raise ValueError(f"{name}: bias needs a single or packed input. Add it to x and up first.")
    shapes = {"bias": [tuple(named["x"].shape[-1:])], "row_scale": [rows, (*rows, 1)]}
    for key in filter(named.__contains__, SHARED_TENSORS):
        tensor = named[key]
        if not problem.shape:
            raise ValueError(f"{name}: {key} needs input with at least one dimension.")
        if not any(tensor.ndim == len(shape) and tensor.shape == shape for shape in shapes[key]):
            raise ValueError(
                f"{name}: for x {tuple(named['x'].shape)}, {key} must be "
                f"{' or '.join(map(str, shapes[key]))}, not {tuple(tensor.shape)}."
            )
        if tensor.device != problem.device:
            raise on_two_devices(name, x=problem.device, **{key: tensor.device})


def backward_call(signature: Signature, arguments: Arguments, options: Options) -> PointwiseCall:
    name, options = signature.backward_name, dict(options)
    mask, return_value = options.pop("output_mask", None), options.pop("return_value", False)
    problem, saved, _ = forward_call(signature, arguments[1:], options)
    grad = arguments[0]
    assert grad is not None
    check_float(name, "grad", grad)
    if grad.shape != problem.shape or grad.device != problem.device:
        raise ValueError(
            f"{name}: grad must be {tuple(problem.shape)} on {problem.device} like the output, "
            f"not {tuple(grad.shape)} on {grad.device}."
        )
    if mask is not None and len(mask) != len(signature.tensor_names):
        raise ValueError(
            f"{name}: output_mask needs an entry for each of {signature.tensor_names}."
        )
    needed = [mask is None or mask[i] for i, t in enumerate(arguments[1:]) if t is not None]
    output_mask = [
        need for need, role in zip(needed, problem.input_roles) for _ in range(1 + role.packed)
    ]
    gradient_of = [tensor for tensor, need in zip(saved, needed) if need] + [None] * return_value
    return PointwiseCall(problem.backward(*output_mask, return_value), [*saved, grad], gradient_of)


def sum_like(full: torch.Tensor, source: torch.Tensor, role: Role) -> torch.Tensor:
    """A gradient at full size, summed to the shape of the input that it belongs to."""
    return full.sum_to_size(role.broadcasting(source, full.ndim).shape).reshape(source.shape)


def result_dtype(inputs: Sequence[tuple[torch.dtype, int]]) -> torch.dtype:
    """PyTorch's promotion of one or two (dtype, ndim): a 0-d tensor yields to any other."""
    deciding = [dtype for dtype, ndim in inputs if ndim] or [dtype for dtype, _ in inputs]
    return torch.promote_types(deciding[0], deciding[-1])


def check_packed(signature: Signature, shape: Sequence[int]) -> None:
    name = signature.formula.name
    if signature.default_layout is None:
        raise TypeError(f"{name} takes two tensors. Pass the second one, up.")
    if not shape or shape[-1] % 2:
        raise ValueError(
            f"{name}: x alone is split into gate and up, so its last dimension must be even, "
            f"but its shape is {tuple(shape)}. Pass gate and up as two tensors, or fix the width."
        )


def _common_shape(name: str, x: torch.Tensor, up: torch.Tensor) -> torch.Size:
    try:
        return torch.Size(torch.broadcast_tensors(x, up)[0].shape)
    except RuntimeError as error:
        raise ValueError(
            f"{name}: x {tuple(x.shape)} and up {tuple(up.shape)} must have the same shape, "
            "or shapes that broadcast."
        ) from error


def _common_device(name: str, x: torch.Tensor, up: torch.Tensor) -> torch.device:
    devices = {tensor.device for tensor in (x, up) if _is_bound_to_device(tensor)} or {x.device}
    if len(devices) > 1:
        raise on_two_devices(name, x=x.device, up=up.device)
    return devices.pop()


def _is_bound_to_device(tensor: torch.Tensor) -> bool:
    """As in PyTorch, a 0-d CPU tensor goes with any device."""
    return bool(tensor.ndim) or tensor.device.type != "cpu"
