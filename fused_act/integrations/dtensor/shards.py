"""Runs a call on DTensors, below autograd: moves what must move, and calls the op on each shard."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from fused_act.integrations.dtensor.axes import ShardedOutput, pointwise_division, quantize_division
from fused_act.integrations.dtensor.placements import Input, Placements, choose, like_source
from fused_act.internals import pytorch
from fused_act.ops.checks import given
from fused_act.ops.family import LibraryOp
from fused_act.ops.plans import Arguments, Options, PlanCache, plan_key, settle
from fused_act.ops.quantize import QuantizeCall, dense_strides


class _Result(NamedTuple):
    output: ShardedOutput
    placements: Placements
    strides: tuple[int, ...]
    order: tuple[int, ...] | None  # of the dimensions in memory, where the kernel may have another

    def joined(self, shard: Tensor, mesh: DeviceMesh) -> DTensor:
        shape = torch.Size(self.output.shape)
        return DTensor.from_local(shard, mesh, self.placements, shape=shape, stride=self.strides)


class _Sharding(NamedTuple):
    inputs: Sequence[Placements]
    results: Sequence[_Result]


_plans = PlanCache[_Sharding]()


@torch.no_grad()
def run(op: LibraryOp[Any], arguments: Arguments, options: Options) -> list[Tensor]:
    tensors = given(*arguments)
    mesh = _common_mesh(op.overloads[0].name(), tensors)
    plan = _plan(op, arguments, options, mesh)

    if mesh.get_coordinate() is None:  # this rank is outside the mesh
        dtypes = [result.output.dtype for result in plan.results]
        shards = [torch.empty(0, dtype=dtype, device=mesh.device_type) for dtype in dtypes]
    else:
        inputs = (_shard(tensor, mesh, target) for tensor, target in zip(tensors, plan.inputs))
        shards = op.dispatch([t if t is None else next(inputs) for t in arguments], options)
        shards = [_in_order(shard, result.order) for shard, result in zip(shards, plan.results)]

    outputs: list[Tensor] = []
    for shard, result in zip(shards, plan.results, strict=True):
        joined, source = result.joined(shard, mesh), result.output.gradient_of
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
    call = op.describe(proxies, options)
    quantizes = isinstance(call, QuantizeCall)
    division = quantize_division(call, proxies) if quantizes else pointwise_division(call)
    tensors = given(*arguments)
    inputs = [Input(_placements(tensor, mesh), tensor.numel()) for tensor in tensors]
    choice = choose(division, inputs, mesh.shape)

    def result(output: ShardedOutput, placements: Placements) -> _Result:
        if output.strides is not None:
            return _Result(output, placements, tuple(output.strides), None)
        source = tensors[division.x if output.gradient_of is None else output.gradient_of]
        dims = tuple(range(len(output.shape)))
        order = dims if source.ndim != len(dims) or source.is_contiguous() else source.dim_order()
        strides = dense_strides([output.shape[dim] for dim in order])
        return _Result(output, placements, tuple(strides[order.index(dim)] for dim in dims), order)

    return _Sharding(choice.inputs, list(map(result, division.outputs, choice.outputs)))


def _proxy(tensor: Tensor) -> Tensor:
    """Has the whole shape and no data. A view of the DTensor itself could communicate."""
    return torch.empty((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)


def _placements(tensor: Tensor, mesh: DeviceMesh) -> Placements:
    return tensor.placements if isinstance(tensor, DTensor) else (Replicate(),) * mesh.ndim


def _shard(tensor: Tensor, mesh: DeviceMesh, target: Placements) -> Tensor:
    if _placements(tensor, mesh) != target:
        # Or autograd would detach the result in place, which DTensor cannot do in torch 2.11.
        tensor = tensor.detach()
        whole = tensor if isinstance(tensor, DTensor) else DTensor.from_local(tensor, mesh)
        tensor = whole.redistribute(placements=target)
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _in_order(shard: Tensor, order: tuple[int, ...] | None) -> Tensor:
    """An input that has moved is contiguous, but views need the order that the DTensor states."""
    if order is None:
        return shard
    dims = tuple(range(len(order)))
    if order == dims:
        return shard.contiguous()
    return shard.permute(order).contiguous().permute([order.index(dim) for dim in dims])


def _as_gradient(gradient: DTensor, source: Tensor) -> Tensor:
    if not isinstance(source, DTensor):
        return gradient.full_tensor().to(source.device)
    target = like_source(gradient.placements, source.placements)
    return gradient if target == gradient.placements else gradient.redistribute(placements=target)
