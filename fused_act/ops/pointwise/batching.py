"""Rules for torch.vmap: the batch becomes one more leading dimension of a single call."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from fused_act.internals.pytorch import OpOverload
from fused_act.ops.pointwise.calls import Arguments, check_packed, result_dtype
from fused_act.ops.pointwise.signature import Signature

_Dims = Sequence[int | None]


def forward_rule(op: OpOverload, signature: Signature) -> Callable[..., tuple[torch.Tensor, int]]:
    def rule(
        info: Any, dims: _Dims, /, *arguments: Any, **options: Any
    ) -> tuple[torch.Tensor, int]:
        batched = _batch_first(info.batch_size, dims, arguments)
        if _has_shared_tensors(signature, arguments):
            return torch.stack([op(*sample, **options) for sample in _samples(batched)]), 0
        return op(*_align(batched), **options).to(_value_dtype(signature, batched)), 0

    return rule


def backward_rule(op: OpOverload, signature: Signature) -> Callable[..., tuple[Any, Any]]:
    def rule(info: Any, dims: _Dims, /, *arguments: Any, **options: Any) -> tuple[Any, Any]:
        batched = _batch_first(info.batch_size, dims, arguments)
        if _has_shared_tensors(signature, arguments[1:]):
            each = list(zip(*(op(*sample, **options) for sample in _samples(batched))))
            return list(map(torch.stack, each)), [0] * len(each)
        dtype = _value_dtype(signature, batched[1:])
        results = op(*_align(batched), **options)
        mask = options.get("output_mask") or [True] * len(batched)
        sources = [t for t, need in zip(batched[1:], mask) if need and t is not None]
        gradients = [result.reshape(source.shape) for result, source in zip(results, sources)]
        value = [result.to(dtype) for result in results[len(sources) :]]
        return gradients + value, [0] * len(results)

    return rule


def _has_shared_tensors(signature: Signature, arguments: Arguments) -> bool:
    """Such a call is repeated for each sample: a bias or a parameter has no room for a batch."""
    return any(tensor is not None for tensor in arguments[signature.formula.arity :])


def _samples(batched: Arguments) -> Iterator[Arguments]:
    return zip(*(itertools.repeat(None) if t is None else t.unbind() for t in batched))


def _batch_first(size: int, dims: _Dims, arguments: Arguments) -> Arguments:
    return [
        t if t is None else t.expand(size, *t.shape) if dim is None else t.movedim(dim, 0)
        for t, dim in zip(arguments, dims)
    ]


def _align(batched: Arguments) -> Arguments:
    """Pads ranks behind the batch dimension, so that the samples broadcast against each other."""
    rank = max(t.ndim for t in batched if t is not None)
    return [t if t is None else t[(slice(None), *[None] * (rank - t.ndim))] for t in batched]


def _value_dtype(signature: Signature, batched: Arguments) -> torch.dtype:
    """Judges one sample: with the batch dimension a 0-d input would promote, or be split."""
    inputs = [t for t in batched[: signature.formula.arity] if t is not None]
    if len(inputs) < signature.formula.arity:
        check_packed(signature, inputs[0].shape[1:])
    return result_dtype([(t.dtype, t.ndim - 1) for t in inputs])
