// The loop around a formula. It sees only whole, dense vectors, so one compiled loop serves
// every layout, and gives the same bits in each.
#pragma once

#include "functions.h"

namespace fused_act {

// The processor's own prefetcher stops at each page. This saves a fifth of a float32 op's time.
constexpr int kPrefetchBytes = 2048;

// Returns where the stream was.
INLINE char* advance(Stream& stream, int vectors) {
  char* address = stream.address;
  __builtin_prefetch(address + kPrefetchBytes);
  stream.address += vectors * stream.step;
  return address;
}

template <typename... Dtypes>
struct List {};

template <typename Dtype>
constexpr bool kIsBFloat16 = false;
template <>
constexpr bool kIsBFloat16<BFloat16> = true;

using Math = void(const Floats* operands, const Floats* scalars, Floats* results);

template <Math math, int kScalars, typename... Operands, typename... Results>
INLINE void map(List<Operands...>, List<Results...>, const Stream* given, const float* numbers,
                int64 vectors) {
  // Copies, which no store can change, so that they stay in registers.
  constexpr int kStreams = sizeof...(Operands) + sizeof...(Results);
  Stream streams[kStreams];
  __builtin_memcpy(streams, given, sizeof streams);
  Floats scalars[kScalars + 1];
  for (int i = 0; i < kScalars; ++i) scalars[i] = splat(numbers[i]);

#if defined(HAS_BFLOAT16_PAIRS)
  if constexpr ((kIsBFloat16<Operands> && ...) && (kIsBFloat16<Results> && ...)) {
    constexpr int kOperands = sizeof...(Operands);
    for (; vectors > 0; vectors -= 2) {
      Floats even[kStreams], odd[kStreams];
      for (int i = 0; i < kOperands; ++i) {
        BFloat16Pair::load(advance(streams[i], 2), even[i], odd[i]);
      }
      math(even, scalars, even + kOperands);
      math(odd, scalars, odd + kOperands);
      for (int i = kOperands; i < kStreams; ++i) {
        BFloat16Pair::store(advance(streams[i], 2), even[i], odd[i]);
      }
    }
    return;
  }
#endif
  for (; vectors > 0; --vectors) {
    Stream* stream = streams;
    const Floats operands[] = {Operands::load(advance(*stream++, 1))...};
    Floats results[sizeof...(Results)];
    math(operands, scalars, results);
    const Floats* result = results;
    (Results::store(advance(*stream++, 1), *result++), ...);
  }
}

}  // namespace fused_act
