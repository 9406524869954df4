"""Sine and cosine for Triton's kernels. Only their generated math imports this.

libdevice's versions branch for each element, in case its angle is huge, which keeps a thread's
elements from overlapping. These branch once for a tile, and then take 14 instructions. Their error
is 3e-7 of the value up to an angle of 4096, and an absolute 4e-7 beyond.
"""

import triton
import triton.language as tl

# mypy: disable-error-code="no-untyped-def"

# Up to here, the number of half turns times each 12-bit part of π is exact.
_LARGEST = tl.constexpr(4096.0)
# A sum with it is rounded to a whole number, which ends up in the lowest bits.
_ROUNDER = tl.constexpr(1.5 * 2**23)
# The bits of 1 / 2π, from its whole part on.
_INVERSE_TURN = tl.constexpr(
    (0x00000000, 0x28BE60DB, 0x9391054A, 0x7F09D5F4, 0x7D4D3770, 0x36D8A566, 0x4F10E410)
)


@triton.jit
def tile_sin(x):
    x = _made_small(x)
    rounded = x * 0.31830987 + _ROUNDER
    return _sine_past(x, rounded - _ROUNDER, rounded)


@triton.jit
def tile_cos(x):
    x = _made_small(x)
    rounded = (x * 0.31830987 + 0.5) + _ROUNDER
    return _sine_past(x, (rounded - _ROUNDER) - 0.5, rounded)


@triton.jit
def _made_small(x):
    # A parameter's angle is a scalar, which has no maximum until it is a tile.
    if tl.max((tl.abs(x) > _LARGEST).to(tl.int32) + tl.zeros((1, 1), tl.int32)) > 0:
        x = tl.where(tl.abs(x) > _LARGEST, _within_one_turn(x), x)
    return x


@triton.jit
def _within_one_turn(x):
    """Payne-Hanek reduction: only 64 bits of 1 / 2π, which the exponent picks, matter."""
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
def _sine_past(x, half_turns, rounded):
    """sin(x − π·half_turns), negated if the whole number in ``rounded`` is odd."""
    rest = x - half_turns * 3.140625 - half_turns * 0.0009675025939941406
    rest = rest - half_turns * 1.5099067240953445e-07 - half_turns * 5.126688136514179e-12
    bits = rest.to(tl.int32, bitcast=True) + (rounded.to(tl.int32, bitcast=True) << 31)
    rest = bits.to(tl.float32, bitcast=True)
    # A minimax fit of relative error. It passes 1 at π/2, so that cos(0) is exact once clamped.
    square = rest * rest
    series = -0.1666666 + square * (
        0.008333065 + square * (-0.00019809463 + square * 2.6054536e-06)
    )
    return tl.clamp(rest * (1 + square * series), -1.0, 1.0, tl.PropagateNan.ALL)
