"""Judges when a call on a GPU is so small that the host's time decides, and ours is longer.

``fa.patch`` weighs an op against eager PyTorch, and the compiler's pass against Inductor's code.
"""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from fused_act.backends import registry


class Limits(NamedTuple):
    """A call with less work is small, so under a limit of 0 none is."""

    eager: int = 0
    selective: int = 0
    lora_decoding: int = 0
    compiled_training: int = 0
    compiled_inference: int = 0


LIMITS = Limits(
    # Tokens × features². Below it, a layer's kernels may take less time than their launches do.
    # BERT-base reaches it with 29,000 tokens, and a hidden size of 2048 with 4096.
    eager=2**34,
    # A selective checkpoint takes every op through Python, so its layers wait for longer.
    selective=2**37,
    # PEFT's layers give the GPU much more work than ours do, and Python only a little less.
    lora_decoding=2**30,
    # Tokens × features × the activation's width. An H200 trains a GELU MLP no faster below it.
    compiled_training=2**32,
    compiled_inference=2**30,
)
# A compiled call that goes through Python needs this many times the work.
_PYTHON_FACTOR = 4
# An eager call costs the host as much as this many elementwise steps, which are a launch each.
_STEPS_IN_INFERENCE, _STEPS_IN_TRAINING, _STEPS_IN_PYTHON_TRAINING = 2, 1, 4


class Saving(NamedTuple):
    """What one op replaces in an eager forward."""

    steps: int
    is_learnable: bool


def is_launched(x: Tensor) -> bool:
    """Whether the host only launches the kernels on x, so that the device may wait for it."""
    return x.is_cuda


def eager_limit(
    savings: Iterable[Saving], grad: bool, recompute: bool, selective: bool, has_lora: bool
) -> int:
    """The work below which a patched module's own forward is quicker. LoRA never raises it."""
    # To recompute is to trade time for memory. Training with LoRA saves the GPU's time, or memory.
    if grad and (recompute or has_lora):
        return 0
    if selective and not recompute:
        return LIMITS.lora_decoding if has_lora else LIMITS.selective
    for steps, is_learnable in savings:
        in_python = _runs_in_python(is_learnable)
        in_training = _STEPS_IN_PYTHON_TRAINING if in_python else _STEPS_IN_TRAINING
        # Each of PEFT's adapters takes four steps or more.
        if steps > (in_training if grad else _STEPS_IN_INFERENCE) or (has_lora and not in_python):
            return 0
    return LIMITS.lora_decoding if has_lora else LIMITS.eager


def compiled_limit(grad: bool, is_learnable: bool, has_two_firsts: bool) -> int:
    """The work below which Inductor's code is quicker. A gate and an up save enough launches."""
    limit = LIMITS.compiled_training if grad else LIMITS.compiled_inference
    if _runs_in_python(is_learnable):
        return limit * _PYTHON_FACTOR
    return 0 if has_two_firsts else limit


def _runs_in_python(is_learnable: bool) -> bool:
    """The registry runs every form of MLP, unless its activation has tensors."""
    return is_learnable or registry.load().module is None
