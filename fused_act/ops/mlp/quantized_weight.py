"""The public record of a frozen FP8 weight."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fused_act.backends import fp8_weights
from fused_act.backends.fp8_weights import Block
from fused_act.backends.launches import ceil_div
from fused_act.backends.problems import E4M3, LARGEST_E4M3, MIN_AMAX, SCALE_BLOCK
from fused_act.ops.checks import check_float, check_is_tensor

SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu)


class QuantizedWeight(NamedTuple):
    """A frozen weight whose value is ``data * scale``. It goes wherever a weight does.

    Args:
        data: ``float8_e4m3fn``, (N, K) or for experts (E, N, K).
        scale: float32, 16-bit or e8m0, with one number for each block of the last two dimensions.
            A partial block at an edge counts.
        block: The rows and columns of a block. None means the whole dimension, so ``(1, None)``
            is a scale a row. It is never guessed from the shapes.
    """

    data: Tensor
    scale: Tensor
    block: Block = (SCALE_BLOCK, SCALE_BLOCK)

    @classmethod
    def quantize(
        cls, weight: Tensor, block: Block = (SCALE_BLOCK, SCALE_BLOCK)
    ) -> "QuantizedWeight":
        """Each block's scale takes its largest magnitude to FP8's."""
        name = "QuantizedWeight.quantize"
        check_is_tensor(name, "weight", weight)
        check_float(name, "weight", weight)
        block = checked_block(name, block)
        if weight.ndim < 2:
            raise ValueError(f"{name}: weight must be (..., N, K), not {tuple(weight.shape)}.")
        (n, k), (down, across) = weight.shape[-2:], scale_shape(weight.shape, block)[-2:]
        rows, columns = block[0] or max(n, 1), block[1] or max(k, 1)
        padded = F.pad(weight.detach().float(), (0, across * columns - k, 0, down * rows - n))
        blocks = padded.unflatten(-1, (across, columns)).unflatten(-3, (down, rows))
        scale = blocks.abs().amax((-3, -1), keepdim=True).clamp(min=MIN_AMAX) / LARGEST_E4M3
        data = (blocks / scale).clamp(-LARGEST_E4M3, LARGEST_E4M3).reshape(padded.shape)
        data = data[..., :n, :k].to(E4M3, memory_format=torch.contiguous_format)
        return cls(data, scale.squeeze(-1).squeeze(-2), block)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        """The weight's value, rounded once."""
        name = "QuantizedWeight.dequantize"
        check_quantized(name, "the weight", *(own := normalized(name, self)))
        return fp8_weights.dequantize(*own, dtype)


def scale_shape(weight: torch.Size | tuple[int, ...], block: Block) -> tuple[int, ...]:
    counts = (1 if each is None else ceil_div(size, each) for size, each in zip(weight[-2:], block))
    return *weight[:-2], *counts


def checked_block(name: str, block: object) -> Block:
    if isinstance(block, (tuple, list)) and len(block) == 2:
        rows, columns = block
        if all(each is None or (type(each) is int and each > 0) for each in block):
            return rows, columns
    raise ValueError(
        f"{name}: a block must be (rows, columns), each a positive int or None, not {block!r}."
    )


def normalized(name: str, weight: QuantizedWeight) -> QuantizedWeight:
    """A whole matrix's one scale may lack its two dimensions."""
    data, scale, block = weight.data, weight.scale, checked_block(name, weight.block)
    check_is_tensor(name, "a QuantizedWeight's data", data)
    check_is_tensor(name, "a QuantizedWeight's scale", scale)
    if block == (None, None) and scale.ndim == data.ndim - 2:
        scale = scale[..., None, None]
    return QuantizedWeight(data, scale, block)


def check_quantized(name: str, label: str, data: Tensor, scale: Tensor, block: Block) -> None:
    if data.dtype != E4M3:
        raise TypeError(
            f"{name}: {label}'s data must be {E4M3}, not {data.dtype}. QuantizedWeight.quantize "
            "converts a weight."
        )
    if scale.dtype not in SCALE_DTYPES:
        raise TypeError(
            f"{name}: {label}'s scale must be one of {SCALE_DTYPES}, not {scale.dtype}."
        )
    if data.ndim < 2 or scale.shape != scale_shape(data.shape, block):
        raise ValueError(
            f"{name}: {label} is {tuple(data.shape)} in blocks of {block}, so its scale must be "
            f"{scale_shape(data.shape, block)}, not {tuple(scale.shape)}. The block is never "
            "guessed: pass the checkpoint's, such as (1, None) for a scale a row."
        )
    if scale.device != data.device:
        raise ValueError(
            f"{name}: {label}'s data is on {data.device} and its scale is on {scale.device}. Move "
            "them to one device."
        )
