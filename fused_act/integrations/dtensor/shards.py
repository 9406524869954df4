"""Runs a call on DTensors, below autograd: moves what must move, and calls the op on each shard.

This replaces DTensor's dispatch instead of adding a strategy to it. A strategy's choice would be
cached under the op's name, which outlives a definition.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from fused_act.backends.operands import dense_strides
from fused_act.integrations.dtensor.placements import (
    Input,
    Placements,
    axes_of,
    following,
    place_value,
)
from fused_act.internals import dynamo, pytorch
from fused_act.ops.checks import DTENSOR, given
from fused_act.ops.family import LibraryOp
from fused_act.ops.plans import Arguments, Options, PlanCache, plan_key, settle
from fused_act.ops.quantize import QuantizeCall


class _Result(NamedTuple):
    placements: Placements
    dtype: torch.dtype
    shape: Sequence[int]
    strides: Sequence[int]
    order: Sequence[int] | None = None  # of the dimensions in memory, if a shard may have another
    gradient_of: int | None = None  # an index into the tensors that are given


# Where each input must lie, and what comes out.
_Sharding = tuple[list[Placements], list[_Result]]

_plans = PlanCache[_Sharding]()
# A library's rules last as long as it does. They belong to names, and so outlast a redefinition.
_libraries: dict[LibraryOp[Any], torch.library.Library] = {}
DTENSOR.on_failure(_libraries.clear)


def connect(op: LibraryOp[Any]) -> None:
    @dynamo.hidden_from_dynamo
    def rule(_kind: type, _op: object, _types: object, arguments: Any, options: Options) -> object:
        if op.has_matmul:  # in inference mode, which skips the kernel for autograd
            return op.composite_kernel(*arguments, **options)
        return op.returned(_run(op, op.flatten(arguments), options))

    if op not in _libraries:
        library = _libraries[op] = torch.library.Library(op.library.ns, "FRAGMENT")
        for overload in op.overloads:
            torch.library.register_torch_dispatch(overload, DTensor, rule, lib=library)


@torch.no_grad()
def _run(op: LibraryOp[Any], arguments: Arguments, options: Options) -> list[Tensor]:
    tensors = given(*arguments)
    mesh = _common_mesh(op.overloads[0].name(), tensors)
    targets, results = _plan(op, arguments, options, mesh)

    if mesh.get_coordinate() is None:  # this rank is outside the mesh
        shards = [torch.empty(0, dtype=each.dtype, device=mesh.device_type) for each in results]
    else:
        inputs = (_shard(tensor, mesh, target) for tensor, target in zip(tensors, targets))
        shards = op.dispatch([t if t is None else next(inputs) for t in arguments], options)
        shards = [_in_order(shard, result.order) for shard, result in zip(shards, results)]

    outputs: list[Tensor] = []
    for shard, (placements, _, shape, strides, _, source) in zip(shards, results, strict=True):
        joined = DTensor.from_local(
            shard, mesh, placements, shape=torch.Size(shape), stride=tuple(strides)
        )
        outputs.append(joined if source is None else _as_gradient(joined, tensors[source]))
    return outputs


def _common_mesh(name: str, tensors: Sequence[Tensor]) -> DeviceMesh:
    mesh = next(tensor.device_mesh for tensor in tensors if isinstance(tensor, DTensor))
    for tensor in tensors:
        if isinstance(tensor, DTensor):
            if tensor.device_mesh != mesh:
                raise ValueError(
                    f"{name}: one input is on {mesh} and another on {tensor.device_mesh}. "
                    "Put them on one mesh."
                )
        elif tensor.numel() != 1 and not pytorch.replicates_implicitly():
            raise TypeError(
                f"{name}: a plain tensor of shape {tuple(tensor.shape)} is mixed with "
                "DTensors. Convert it with distribute_tensor or DTensor.from_local."
            )
    return mesh


def _plan(
    op: LibraryOp[Any], arguments: Arguments, options: Options, mesh: DeviceMesh
) -> _Sharding:
    tensors = given(*arguments)
    if any(isinstance(n, torch.SymInt) for t in tensors for n in (*t.shape, *t.stride())):
        return _make_plan(op, arguments, options, mesh)
    key = op, mesh.shape, plan_key(arguments, settle(dict(options)), lambda t: _placements(t, mesh))
    return _plans.get(key) or _plans.add(key, _make_plan(op, arguments, options, mesh))


def _make_plan(
    op: LibraryOp[Any], arguments: Arguments, options: Options, mesh: DeviceMesh
) -> _Sharding:
    # The whole call is checked, and so every rank raises, before any of them waits for another.
    proxies = [t if t is None else _proxy(t) for t in arguments]
    call, tensors = op.describe(proxies, options), given(*arguments)
    problem, last = call.problem.pointwise, len(call.problem.pointwise.shape) - 1
    index = {proxy: i for i, proxy in enumerate(given(*proxies))}
    roles = zip(call.inputs, problem.input_roles)
    axes = {index[proxy]: axes_of(proxy, role, problem.shape) for proxy, role in roles}

    # A gate and its up must be on one rank, and so must all that shares an FP8 scale.
    pairs = problem.shape[-1] if problem.layout == "interleaved" else 1
    pieces = {last: pairs} if problem.layout else {}
    if isinstance(call, QuantizeCall) and not call.problem.static:
        pieces[last] = call.problem.groups if problem.layout in (None, "interleaved") else 1
    inputs = [Input(axes[i], _placements(tensors[i], mesh), tensors[i].numel()) for i in axes]
    value = place_value(inputs, pieces, mesh.shape)
    targets = [following(value, axes.get(i, {}), Replicate()) for i in range(len(tensors))]

    if isinstance(call, QuantizeCall):
        scales = (Replicate(),) * mesh.ndim if call.problem.static else value
        return targets, [
            _Result(value, call.problem.dtype, problem.shape, dense_strides(problem.shape)),
            _Result(scales, torch.float32, call.scale_shape, call.scale_strides),
        ]

    def result(source: Tensor | None) -> _Result:
        if source is None:
            x = tensors[index[call.inputs[0]]]
            return _Result(value, problem.dtype, problem.shape, *_dense_like(x, problem.shape))
        # Each rank sums its own terms of the gradient of a tensor that all of them have.
        placements = following(value, axes[i := index[source]], Partial())
        layout = _dense_like(tensors[i], source.shape)
        return _Result(placements, source.dtype, source.shape, *layout, i)

    return targets, list(map(result, call.gradient_of))


def _proxy(tensor: Tensor) -> Tensor:
    """Has the whole shape and no data. A view of the DTensor itself could communicate."""
    return torch.empty((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)


def _dense_like(model: Tensor, shape: Sequence[int]) -> tuple[Sequence[int], Sequence[int]]:
    """The strides of that shape with its dimensions in the model's order, and that order."""
    dims = tuple(range(len(shape)))
    order = dims if model.ndim != len(dims) or model.is_contiguous() else model.dim_order()
    strides = dense_strides([shape[dim] for dim in order])
    return [strides[order.index(dim)] for dim in dims], order


def _placements(tensor: Tensor, mesh: DeviceMesh) -> Placements:
    return tensor.placements if isinstance(tensor, DTensor) else (Replicate(),) * mesh.ndim


def _shard(tensor: Tensor, mesh: DeviceMesh, target: Placements) -> Tensor:
    if _placements(tensor, mesh) != target:
        # Or autograd would detach the result in place, which DTensor cannot do in torch 2.11.
        tensor = tensor.detach()
        whole = tensor if isinstance(tensor, DTensor) else DTensor.from_local(tensor, mesh)
        tensor = whole.redistribute(placements=target)
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _in_order(shard: Tensor, order: Sequence[int] | None) -> Tensor:
    """An input that has moved is contiguous, but views need the order that the DTensor states."""
    if order is None:
        return shard
    dims = tuple(range(len(order)))
    if order == dims:
        return shard.contiguous()
    return shard.permute(*order).contiguous().permute([order.index(dim) for dim in dims])


def _as_gradient(gradient: DTensor, source: Tensor) -> Tensor:
    if not isinstance(source, DTensor):
        return gradient.full_tensor().to(source.device)
    # A whole gradient is cut as its input is, which is free and what an optimizer expects.
    target = tuple(
        theirs if ours.is_replicate() and type(theirs) is Shard else ours
        for ours, theirs in zip(gradient.placements, source.placements)
    )
    return gradient if target == gradient.placements else gradient.redistribute(placements=target)
