// The machine's vector of floats, and how each dtype is loaded into it and stored from it.
// These are the vector extensions of GCC and Clang. They need no header, and so compile at once.
#pragma once

#define INLINE inline __attribute__((always_inline))

namespace fused_act {

using int64 = __INT64_TYPE__;
using uint16 = __UINT16_TYPE__;
using uint32 = __UINT32_TYPE__;

// A kernel gets a multiple of kWhole elements.
#if defined(__AVX512BW__)
constexpr int kLanes = 16, kWhole = kLanes;
#elif defined(__AVX2__)
#define HAS_BFLOAT16_PAIRS
constexpr int kLanes = 8, kWhole = 2 * kLanes;
#else
constexpr int kLanes = 4, kWhole = kLanes;
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef double Doubles __attribute__((vector_size(8 * kLanes)));
typedef int Ints __attribute__((vector_size(4 * kLanes)));  // also a comparison's result: 0 or −1
typedef uint32 Bits __attribute__((vector_size(4 * kLanes)));
typedef uint16 Shorts __attribute__((vector_size(2 * kLanes)));

// Where a kernel finds an operand's or a result's vectors. A broadcast one has a step of 0.
struct Stream {
  char* address;
  int64 step;  // in bytes
};

using Kernel = void (*)(const Stream* streams, const float* scalars, int64 vectors);

INLINE Floats splat(float value) { return value - Floats{}; }  // A sum would lose the sign of −0.

template <typename Value>
INLINE Value read(const char* address) {
  Value value;
  __builtin_memcpy(&value, address, sizeof value);
  return value;
}

template <typename Value>
INLINE void write(char* address, const Value& value) {
  __builtin_memcpy(address, &value, sizeof value);
}

template <typename To, typename From>
INLINE To convert(const From& from) {
#if defined(__clang__) || __GNUC__ >= 9
  return __builtin_convertvector(from, To);
#else
  To to;
  for (int lane = 0; lane < kLanes; ++lane) to[lane] = from[lane];
  return to;
#endif
}

// These move 16 bits to and from the high half of each lane. GCC 12 would take several shuffles.
#if defined(__AVX512BW__)
constexpr Bits kLaneNumbers{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

INLINE Bits to_high_halves(Shorts shorts) {
  Bits bits;
  asm("vpermw %g1, %2, %0%{%3%}%{z%}"
      : "=v"(bits)
      : "v"(shorts), "v"(kLaneNumbers << 16), "Yk"(0xAAAAAAAAu));
  return bits;
}

INLINE Shorts high_halves(Bits bits) {
  Shorts shorts;
  asm("vpermw %1, %2, %g0" : "=v"(shorts) : "v"(bits), "v"(kLaneNumbers * 0x40004 + 0x30001));
  return shorts;
}
#elif defined(__AVX2__)
INLINE Bits to_high_halves(Shorts shorts) {
  Bits bits;
  asm("vpmovzxwd %1, %0" : "=x"(bits) : "xm"(shorts));
  return bits << 16;
}

INLINE Shorts high_halves(Bits bits) {
  Shorts shorts;
  asm("vpackusdw %1, %1, %t0; vpermq $8, %t0, %t0" : "=x"(shorts) : "x"(bits >> 16));
  return shorts;
}
#else
INLINE Bits to_high_halves(Shorts shorts) { return convert<Bits>(shorts) << 16; }
INLINE Shorts high_halves(Bits bits) { return convert<Shorts>(bits >> 16); }
#endif

struct Float32 {
  static INLINE Floats load(const char* address) { return read<Floats>(address); }
  static INLINE void store(char* address, Floats x) { write(address, x); }
};

// A bias or a 0-d input may have it, though the arithmetic is in float32.
struct Float64 {
  static INLINE Floats load(const char* address) {
    Doubles doubles;
    __builtin_memcpy(&doubles, address, sizeof doubles);
    return convert<Floats>(doubles);
  }
  static INLINE void store(char* address, Floats x) {
    write(address, convert<Doubles>(x));
  }
};

struct BFloat16 {
  static INLINE Floats load(const char* address) {
    return Floats(to_high_halves(read<Shorts>(address)));
  }
  // AVX-512's own conversion would flush subnormal numbers.
  static INLINE void store(char* address, Floats x) {
    const Bits bits = Bits(x), to_even = bits + 0x7FFF + ((bits >> 16) & 1);
    write(address, high_halves(x == x ? to_even : Bits{} + 0x7FC00000));
  }
};

// AVX2's shuffles cost as much as a formula. Two vectors, of the even and the odd elements, need
// none, and are rounded together.
#if defined(HAS_BFLOAT16_PAIRS)
struct BFloat16Pair {
  typedef uint16 Halves __attribute__((vector_size(4 * kLanes)));
  typedef short SignedHalves __attribute__((vector_size(4 * kLanes)));

  static INLINE void load(const char* address, Floats& even, Floats& odd) {
    const Bits bits = read<Bits>(address);
    even = Floats(bits << 16), odd = Floats(bits & 0xFFFF0000);
  }
  // A NaN must show in its high half, as any does that comes from bfloat16 or from arithmetic.
  static INLINE void store(char* address, Floats even, Floats odd) {
    const Halves high = alternate(Bits(even) >> 16, Bits(odd));
    const Halves low = alternate(Bits(even), Bits(odd) << 16);
    Halves mean;  // (a + b + 1) / 2, whose highest bit is the carry of rounding to even
    asm("vpavgw %2, %1, %0" : "=x"(mean) : "x"(low), "x"((high & 1) | 0x7FFE));
    write(address, (high + (mean >> 15)) | Halves(SignedHalves(high & 0x7FFF) > 0x7F80));
  }

 private:
  static INLINE Halves alternate(Bits evens, Bits odds) {
    Halves halves;
    asm("vpblendw $0xAA, %2, %1, %0" : "=x"(halves) : "x"(evens), "x"(odds));
    return halves;
  }
};
#endif

struct Float16 {
#if defined(__F16C__)
  static INLINE Floats load(const char* address) {
    Floats x;
    asm("vcvtph2ps %1, %0" : "=v"(x) : "vm"(read<Shorts>(address)));
    return x;
  }
  static INLINE void store(char* address, Floats x) {
    Shorts shorts;
    asm("vcvtps2ph $0, %1, %0" : "=v"(shorts) : "v"(x));
    write(address, shorts);
  }
#elif defined(__aarch64__)
  static INLINE Floats load(const char* address) {
    Floats x;
    asm("fcvtl %0.4s, %1.4h" : "=w"(x) : "w"(read<Shorts>(address)));
    return x;
  }
  static INLINE void store(char* address, Floats x) {
    Shorts shorts;
    asm("fcvtn %0.4h, %1.4s" : "=w"(shorts) : "w"(x));
    write(address, shorts);
  }
#else
  static INLINE Floats load(const char* address) {
    const Bits bits = to_high_halves(read<Shorts>(address)) >> 16, size = bits & 0x7FFF;
    const Floats subnormal = convert<Floats>(Ints(size)) * 0x1p-24f;
    const Bits other = (size << 13) + (size < 0x7C00 ? Bits{} + (112 << 23) : Bits{} + (224 << 23));
    return Floats((size < 0x400 ? Bits(subnormal) : other) | (bits - size) << 16);
  }
  static INLINE void store(char* address, Floats x) {
    const Bits size = Bits(x) & 0x7FFFFFFF;
    // Adding a half rounds to a multiple of 2⁻²⁴.
    const Bits subnormal = Bits(Floats(size) + 0.5f) - Bits(splat(0.5f));
    const Bits normal = (size - (112 << 23) + 0xFFF + ((size >> 13) & 1)) >> 13;
    const Bits beyond = x == x ? Bits{} + 0x7C00 : Bits{} + 0x7E00;
    const Bits bits = size < (113 << 23) ? subnormal : size < (143 << 23) ? normal : beyond;
    write(address, high_halves(bits << 16 | (Bits(x) - size)));
  }
#endif
};

}  // namespace fused_act
