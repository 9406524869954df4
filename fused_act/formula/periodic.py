"""Sine and cosine for Triton's kernels. Only their generated math imports this.

libdevice's branch for each element, in case its angle is huge, which keeps a thread's elements from
overlapping. These branch once for a tile, and share all but five instructions. Their error is
2e-7 of the value up to an angle of 4096, and an absolute 4e-7 beyond.
"""

import triton
import triton.language as tl

# mypy: disable-error-code="no-untyped-def"

# Up to here, the number of quarter turns times each 12-bit part of π/2 is exact.
_LARGEST = tl.constexpr(4096.0)
# A sum with it is rounded to a whole number, which ends up in the lowest bits.
_ROUNDER = tl.constexpr(1.5 * 2**23)
# The bits of 1 / 2π, from its whole part on.
_INVERSE_TURN = tl.constexpr(
    (0x00000000, 0x28BE60DB, 0x9391054A, 0x7F09D5F4, 0x7D4D3770, 0x36D8A566, 0x4F10E410)
)


@triton.jit
def tile_sin(x):
    return _shifted_sine(_made_small(x), 0)


@triton.jit
def tile_cos(x):
    return _shifted_sine(_made_small(x), 1)


@triton.jit
def _made_small(x):
    # A parameter's angle is a scalar, which has no maximum until it is a tile.
    if tl.max(tl.abs(x) * tl.full((1, 1), 1, tl.float32)) > _LARGEST:
        x = tl.where(tl.abs(x) > _LARGEST, _within_one_turn(x), x)
    return x


@triton.jit
def _within_one_turn(x):
    """Payne and Hanek's way: only 64 bits of 1 / 2π, which the exponent picks, matter."""
    bits = x.to(tl.uint32, bitcast=True)
    mantissa, first_bit = (bits & 0x7FFFFF) | 0x800000, ((bits >> 23) & 0xFF) - 118
    high, low = _window(first_bit, 0), _window(first_bit, 1)
    # In units of 2⁻³² turns, so that whole ones overflow.
    turns = (mantissa * high + tl.umulhi(mantissa, low)).to(tl.int32, bitcast=True)
    # Infinity becomes NaN.
    return turns.to(tl.float32) * tl.where(x < 0, -1.4629181e-09, 1.4629181e-09) + x * 0


@triton.jit
def _window(first_bit, WORD: tl.constexpr):
    pair = tl.full((), 0, tl.uint64)
    for i in tl.static_range(5):
        both = tl.full((), _INVERSE_TURN[i + WORD] << 32 | _INVERSE_TURN[i + WORD + 1], tl.uint64)
        pair = tl.where(first_bit >> 5 == i, both, pair)
    return (pair >> (32 - (first_bit & 31)).to(tl.uint64)).to(tl.uint32)


@triton.jit
def _shifted_sine(x, QUARTER_TURNS: tl.constexpr):
    rounded = x * 0.63661975 + _ROUNDER
    turns = rounded - _ROUNDER
    rest = x - turns * 1.5703125 - turns * 0.0004837512969970703
    rest = rest - turns * 7.549533620476723e-08 - turns * 2.5633440682570896e-12
    # Minimax fits of relative error, for |rest| ≤ π/4.
    square = rest * rest
    sine = rest * (1 + square * (-0.16666655 + square * (0.008332154 + square * -0.0001951436)))
    cosine = 1 + square * (-0.49999884 + square * (0.041655716 + square * -0.0013591))
    quadrant = rounded.to(tl.int32, bitcast=True) + QUARTER_TURNS
    bits = tl.where((quadrant & 1) == 0, sine, cosine).to(tl.int32, bitcast=True)
    return (bits ^ ((quadrant << 30) & -0x80000000)).to(tl.float32, bitcast=True)
