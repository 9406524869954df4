// A function for each primitive of fused_act/formula/primitives.py that has no expansion,
// but for those that the C library lacks.
// No lane's result depends on another lane, or the bits would depend on the strides.
#pragma once

#include "vectors.h"

namespace fused_act {

constexpr float kInfinity = __builtin_inff(), kNaN = __builtin_nanf("");
// A sum with it is rounded to a whole number, which ends up in the lowest bits.
constexpr float kRounder = 0x1.8p23f;

INLINE Floats add(Floats a, Floats b) { return a + b; }
INLINE Floats sub(Floats a, Floats b) { return a - b; }
INLINE Floats mul(Floats a, Floats b) { return a * b; }
INLINE Floats div(Floats a, Floats b) { return a / b; }
INLINE Floats div_rn(Floats a, Floats b) { return a / b; }
INLINE Floats reciprocal(Floats x) { return 1.0f / x; }
INLINE Floats neg(Floats x) { return -x; }
INLINE Floats abs(Floats x) { return Floats(Bits(x) & 0x7FFFFFFF); }
INLINE Floats copysign(Floats a, Floats b) { return Floats(Bits(abs(a)) | (Bits(b) & 0x80000000)); }
INLINE Floats detach(Floats x) { return x; }
INLINE Floats per_channel(Floats x) { return x; }
INLINE Floats where(Ints mask, Floats a, Floats b) { return mask ? a : b; }
INLINE Floats maximum(Floats a, Floats b) { return b != b ? b : a < b ? b : a; }
INLINE Floats minimum(Floats a, Floats b) { return b != b ? b : a > b ? b : a; }
INLINE Ints eq(Floats a, Floats b) { return a == b; }
INLINE Ints ne(Floats a, Floats b) { return a != b; }
INLINE Ints lt(Floats a, Floats b) { return a < b; }
INLINE Ints le(Floats a, Floats b) { return a <= b; }
INLINE Ints gt(Floats a, Floats b) { return a > b; }
INLINE Ints ge(Floats a, Floats b) { return a >= b; }
INLINE Ints isnan(Floats x) { return x != x; }
INLINE Ints logical_and(Ints a, Ints b) { return a & b; }
INLINE Ints logical_or(Ints a, Ints b) { return a | b; }
INLINE Ints logical_xor(Ints a, Ints b) { return a ^ b; }
INLINE Ints logical_not(Ints a) { return ~a; }

// The coefficients are minimax fits of relative error, lowest power first.
INLINE Floats polynomial(Floats, float last) { return splat(last); }

template <typename... Higher>
INLINE Floats polynomial(Floats x, float lowest, Higher... higher) {
  return polynomial(x, higher...) * x + lowest;
}

// 2ˣ times `scale`, for |x| ≤ ½.
INLINE Floats exp2_near_zero(Floats x, float scale) {
  return polynomial(x, scale, scale * 0.693147004f, scale * 0.240222424f, scale * 0.0555073358f,
                    scale * 0.00967151299f, scale * 0.00132647273f);
}

// Within 2e-7, and exact for whole numbers. It gives 0 below x = −125.5, since Intel's cores take
// a hundred cycles for a subnormal number.
INLINE Floats exp2(Floats x) {
#if defined(__AVX512DQ__)
  Floats rest, result;
  uint16 is_normal;
  asm("vreduceps $8, %1, %0" : "=v"(rest) : "v"(x));
  asm("vcmpnleps %2, %1, %0" : "=k"(is_normal) : "v"(x), "v"(splat(-125.5f)));
  asm("vscalefps %2, %1, %0%{%3%}%{z%}"
      : "=v"(result)
      : "v"(exp2_near_zero(rest, 1)), "v"(x - rest), "Yk"(is_normal));
  return result;
#else
  // Half of the scale is in the polynomial, so that the scale is 0 and ∞ at these very bounds.
#if defined(__AVX2__)  // GCC would compare and blend. These pass on a NaN in their last operand.
  x = __builtin_ia32_minps256(splat(129.0f), __builtin_ia32_maxps256(splat(-126.0f), x));
#else
  x = x < -126.0f ? splat(-126.0f) : x;
  x = x > 129.0f ? splat(129.0f) : x;
#endif
  const Floats rounded = x + (kRounder + 126), rest = x - (rounded - (kRounder + 126));
  return Floats(Bits(rounded) << 23) * exp2_near_zero(rest, 2);
#endif
}

// Within 3e-7, and exact for powers of two.
INLINE Floats log2(Floats x) {
  const Ints subnormal = x < 0x1p-126f;
  const Ints bits = Ints(subnormal ? x * 0x1p24f : x);
  const Ints exponent = (bits - Ints(splat(0.70710678f))) >> 23;
  const Floats mantissa = Floats(Bits(bits) - (Bits(exponent) << 23));  // from √½ to √2
  const Floats s = (mantissa - 1.0f) / (mantissa + 1.0f);
  const Floats result = s * polynomial(s * s, 2.88539004f, 0.961798847f, 0.5767138f, 0.431750029f) +
                        convert<Floats>(exponent - (subnormal & 24));
  const Floats special = x == 0.0f ? splat(-kInfinity) : x > 0.0f ? x : splat(kNaN);
  return ((x > 0.0f) & (x < kInfinity)) ? result : special;
}

INLINE Floats log2_approx(Floats x) { return log2(x); }
INLINE Floats log(Floats x) { return log2(x) * 0.69314718f; }

template <typename Function, typename... Operands>
INLINE Floats each_lane(Function function, Operands... operands) {
  Floats result;
  for (int lane = 0; lane < kLanes; ++lane) result[lane] = function(operands[lane]...);
  return result;
}

// As in fused_act/formula/periodic.py: sin(x − π·half_turns), negated if `rounded` is odd.
template <typename Exact>
INLINE Floats sine_past(Floats x, Floats half_turns, Floats rounded, Exact exact) {
  Floats rest = x - half_turns * 3.140625f - half_turns * 0.0009675025939941406f;
  rest = rest - half_turns * 1.5099067240953445e-07f - half_turns * 5.126688136514179e-12f;
  rest = Floats(Bits(rest) ^ (Bits(rounded) << 31));
  Floats result = rest * polynomial(rest * rest, 1.0f, -0.1666666f, 0.008333065f, -0.00019809463f,
                                    2.6054536e-06f);
  result = abs(result) > 1.0f ? copysign(splat(1.0f), result) : result;
  const Ints large = abs(x) > 4096.0f;
  int any = 0;
  for (int lane = 0; lane < kLanes; ++lane) any |= large[lane];
  return any ? (large ? each_lane(exact, x) : result) : result;
}

INLINE Floats sin(Floats x) {
  const Floats rounded = x * 0.31830987f + kRounder;
  return sine_past(x, rounded - kRounder, rounded, [](float x) { return __builtin_sinf(x); });
}

INLINE Floats cos(Floats x) {
  const Floats rounded = (x * 0.31830987f + 0.5f) + kRounder;
  const auto exact = [](float x) { return __builtin_cosf(x); };
  return sine_past(x, (rounded - kRounder) - 0.5f, rounded, exact);
}

// The C library's. The compiler makes one instruction of the first five.
#define LIBRARY(name, function)                                                     \
  template <typename... Operands>                                                   \
  INLINE Floats name(Operands... operands) {                                        \
    return each_lane([](auto... x) -> float { return function(x...); }, operands...); \
  }
LIBRARY(sqrt, __builtin_sqrtf)
LIBRARY(floor, __builtin_floorf)
LIBRARY(ceil, __builtin_ceilf)
LIBRARY(trunc, __builtin_truncf)
LIBRARY(round, __builtin_nearbyintf)
LIBRARY(pow, __builtin_powf)
LIBRARY(hypot, __builtin_hypotf)
LIBRARY(log10, __builtin_log10f)
LIBRARY(tan, __builtin_tanf)
LIBRARY(asin, __builtin_asinf)
LIBRARY(acos, __builtin_acosf)
LIBRARY(atan, __builtin_atanf)
LIBRARY(atan2, __builtin_atan2f)
LIBRARY(sinh, __builtin_sinhf)
LIBRARY(cosh, __builtin_coshf)
LIBRARY(asinh, __builtin_asinhf)
LIBRARY(acosh, __builtin_acoshf)
LIBRARY(atanh, __builtin_atanhf)
LIBRARY(lgamma, __builtin_lgammaf)
LIBRARY(fmod, __builtin_fmodf)
LIBRARY(nextafter, __builtin_nextafterf)
extern "C" double j0(double), j1(double), y0(double), y1(double);
LIBRARY(bessel_j0, j0)
LIBRARY(bessel_j1, j1)
LIBRARY(bessel_y0, y0)
LIBRARY(bessel_y1, y1)

INLINE Floats rsqrt(Floats x) { return 1.0f / sqrt(x); }

}  // namespace fused_act
