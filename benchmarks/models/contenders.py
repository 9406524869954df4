"""Copies of one model that share its weights, for tables of more contenders than two."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fused_act as fa
from benchmarks.models.cases import Case
from benchmarks.models.steps import Scale

Step = Callable[[], Any]


def _tile_with_liger(mlp: Any, tiles: int) -> None:
    from liger_kernel.ops.tiled_mlp import apply_tiled_mlp
    from liger_kernel.transformers.swiglu import LigerSwiGLUMLP

    mlp.forward = functools.partial(apply_tiled_mlp, LigerSwiGLUMLP.forward, mlp, num_shards=tiles)


def _checkpoint(block: Any) -> None:
    block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)


TILED = {f"Liger, {n} tiles": functools.partial(_tile_with_liger, tiles=n) for n in (4, 8, 16)}
_CHANGES: dict[str, Callable[[nn.Module], Any]] = {
    "stock": lambda model: None,
    "patched": fa.patch,
    "with recompute": functools.partial(fa.patch, recompute=True),
    "in a checkpoint": _checkpoint,
    **TILED,
}


def copies(original: nn.Module, names: Sequence[str]) -> dict[str, Any]:
    weights = {id(p): p for p in original.parameters()}
    models = {name: copy.deepcopy(original, dict(weights)) for name in names}
    for name, model in models.items():
        _CHANGES[name](model)
    return models


def contenders(case: Case, names: Sequence[str], scale: Scale, device: str) -> dict[str, Step]:
    with torch.device(device):  # initialising on the CPU would take longer than measuring
        original, step, *_ = case.build(scale)
    return {name: functools.partial(step, each) for name, each in copies(original, names).items()}
