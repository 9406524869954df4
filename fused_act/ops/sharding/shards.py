"""Runs a call on DTensors, below autograd: moves what must move, and calls the op on each shard."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from fused_act.ops import internals
from fused_act.ops.calls import given
from fused_act.ops.sharding.axes import Describe, Output, dense_strides
from fused_act.ops.sharding.placements import Input, Placements, choose, like_source


@torch.no_grad()
def run(
    op: internals.OpOverload,
    describe: Describe,
    arguments: Sequence[Any],
    options: Mapping[str, Any],
) -> Any:
    flat = [t for each in arguments for t in (each if isinstance(each, list) else [each])]
    tensors = given(*flat)
    mesh = _common_mesh(op, tensors)
    # The whole call is checked, and so every rank raises, before any of them waits for another.
    division = describe([t if t is None else _stand_in(t) for t in flat], options)
    inputs = [Input(_placements(tensor, mesh), tensor.numel()) for tensor in tensors]
    choice = choose(division, inputs, mesh.shape)

    if mesh.get_coordinate() is None:
        results = [
            torch.empty(0, dtype=output.dtype, device=mesh.device_type)
            for output in division.outputs
        ]
    else:
        shards = (_shard(tensor, mesh, target) for tensor, target in zip(tensors, choice.inputs))
        returned = op(*_replaced(arguments, shards), **options)
        results = [returned] if isinstance(returned, Tensor) else returned

    outputs = []
    for result, output, placements in zip(results, division.outputs, choice.outputs, strict=True):
        source = tensors[division.x if output.gradient_of is None else output.gradient_of]
        joined = _joined(result, output, source, mesh, placements)
        outputs.append(joined if output.gradient_of is None else _as_gradient(joined, source))
    return internals.as_returned(op, outputs)


def _common_mesh(op: internals.OpOverload, tensors: Sequence[Tensor]) -> DeviceMesh:
    name = op.name().partition("::")[2]
    mesh = next(tensor.device_mesh for tensor in tensors if isinstance(tensor, DTensor))
    for tensor in tensors:
        if isinstance(tensor, DTensor):
            if tensor.device_mesh != mesh:
                raise ValueError(
                    f"{name}: one input is on {mesh} and another on {tensor.device_mesh}. "
                    "Put them on one mesh."
                )
        elif tensor.numel() != 1 and not internals.replicates_implicitly():
            raise TypeError(
                f"{name}: a plain tensor of shape {tuple(tensor.shape)} is mixed with DTensors. "
                "Convert it with distribute_tensor or DTensor.from_local."
            )
    return mesh


def _stand_in(tensor: Tensor) -> Tensor:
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


def _replaced(arguments: Sequence[Any], tensors: Iterator[Tensor]) -> list[Any]:
    return [
        _replaced(each, tensors)
        if isinstance(each, list)
        else each
        if each is None
        else next(tensors)
        for each in arguments
    ]


def _joined(
    shard: Tensor, output: Output, source: Tensor, mesh: DeviceMesh, placements: Placements
) -> DTensor:
    shape, strides = output.shape, output.strides
    if strides is None:
        # A shard that has moved is in another order than its DTensor says, and views would fail.
        if source.ndim == len(shape) == shard.ndim and not source.is_contiguous():
            order = source.dim_order()
            back = [order.index(dim) for dim in range(len(shape))]
            shard = shard.permute(order).contiguous().permute(back)
            permuted = dense_strides([shape[dim] for dim in order])
            strides = [permuted[position] for position in back]
        else:
            shard, strides = shard.contiguous(), dense_strides(shape)
    return DTensor.from_local(
        shard, mesh, placements, shape=torch.Size(shape), stride=tuple(strides)
    )


def _as_gradient(gradient: DTensor, source: Tensor) -> Tensor:
    if not isinstance(source, DTensor):
        return gradient.full_tensor().to(source.device)
    target = like_source(gradient.placements, source.placements)
    return gradient if target == gradient.placements else gradient.redistribute(placements=target)
