// The loop around a formula. It sees only whole, dense vectors, so one compiled copy of the math
// serves every layout, and gives the same bits in each.
#pragma once

#include "functions.h"

namespace fused_act {

// The processor's own prefetcher stops at each page. This saves a fifth of a float32 op's time.
constexpr int kPrefetchBytes = 2048;

template <typename... Dtypes>
struct List {};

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

  for (; vectors > 0; --vectors) {
    Stream* stream = streams;
    const auto next = [&] {
      char* address = stream->address;
      __builtin_prefetch(address + kPrefetchBytes);
      stream->address += stream->step;
      ++stream;
      return address;
    };
    const Floats operands[] = {Operands::load(next())...};
    Floats results[sizeof...(Results)];
    math(operands, scalars, results);
    const Floats* result = results;
    (Results::store(next(), *result++), ...);
  }
}

}  // namespace fused_act
