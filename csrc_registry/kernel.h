// A compiled kernel: Triton's is launched through the CUDA driver, CuTe's through TVM FFI, and the
// CPU's is a plain function.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <c10/util/ArrayRef.h>
#include <c10/util/SmallVector.h>

#include <array>
#include <vector>

namespace fused_act {

// CUlaunchAttribute, CUlaunchConfig and cuLaunchKernelEx, so that building needs no CUDA toolkit.
struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};

struct LaunchConfig {
  std::array<unsigned, 3> grid, block;
  unsigned shared_bytes;
  void* stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

using LaunchKernel = int (*)(const LaunchConfig*, void* function, void** parameters, void** extra);

using Words = c10::SmallVector<int64_t, 32>;

inline void* current_stream(c10::Device device) {
  if (device.is_cpu()) return nullptr;
  const auto* backend = c10::impl::getDeviceGuardImpl(device.type());
  return backend->getStreamNativeHandle(backend->getStream(device));
}

// As its namesake in fused_act/backends/triton/driver.py.
struct RawKernel {
  LaunchKernel launch_kernel;
  void* function;
  unsigned threads, shared_bytes;
  bool overlapped;

  // False if the driver refuses.
  bool launch(void* stream, std::array<unsigned, 3> grid, Words& words) const {
    c10::SmallVector<void*, 32> pointers;
    for (auto& word : words) pointers.push_back(&word);
    LaunchAttribute overlap{/*PROGRAMMATIC_STREAM_SERIALIZATION*/ 6, {1}};
    const LaunchConfig config{grid, {threads, 1, 1}, shared_bytes, stream, &overlap, overlapped};
    return launch_kernel(&config, function, pointers.data(), nullptr) == 0;
  }
};

// As its namesake in fused_act/backends/cpp/cpu_launch.py.
struct HostKernel {
  int (*function)(const int64_t* addresses, const int64_t* words);

  // False if it lacks the memory for its partial sums.
  bool launch(const Words& words, size_t addresses) const {
    return function(words.data(), words.data() + addresses) == 0;
  }
};

// TVMFFIAny, whose layout is part of a stable C interface, so that building needs no header of it.
struct FfiValue {
  enum Type : int32_t { kNone = 0, kInteger = 1, kFloat = 3, kPointer = 4 } type = kNone;
  uint32_t padding = 0;
  int64_t bits = 0;
};

// As its namesake in fused_act/backends/cute/ffi.py.
struct FfiKernel {
  int (*call)(void* function, FfiValue* arguments, int32_t count, FfiValue* result);
  int (*release)(void* object);
  void* make_array;
  void* function;
  std::vector<int64_t> scalars;  // the bits of doubles

  // The words are that many addresses, and then the integers. False if the launch fails.
  bool launch(void* stream, c10::ArrayRef<int64_t> words, size_t addresses) const {
    std::array<FfiValue, 4> arguments{array_of(FfiValue::kInteger, words.slice(0, addresses)),
                                      array_of(FfiValue::kInteger, words.slice(addresses)),
                                      array_of(FfiValue::kFloat, scalars),
                                      {FfiValue::kPointer, 0, reinterpret_cast<int64_t>(stream)}};
    FfiValue result;
    const bool launched = call(function, arguments.data(), arguments.size(), &result) == 0;
    for (size_t i = 0; i < 3; ++i) release(reinterpret_cast<void*>(arguments[i].bits));
    return launched;
  }

 private:
  FfiValue array_of(FfiValue::Type type, c10::ArrayRef<int64_t> items) const {
    c10::SmallVector<FfiValue, 32> values;
    for (const int64_t bits : items) values.push_back({type, 0, bits});
    FfiValue array;
    TORCH_INTERNAL_ASSERT(call(make_array, values.data(), values.size(), &array) == 0);
    return array;
  }
};

}  // namespace fused_act
