// A kernel that Triton has compiled, and its launch through the CUDA driver.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <c10/util/SmallVector.h>

#include <array>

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

// As its namesake in fused_act/backends/triton/driver.py.
struct RawKernel {
  LaunchKernel launch_kernel;
  void* function;
  unsigned threads, shared_bytes;
  bool overlapped;

  // False if the driver refuses.
  bool launch(c10::Device device, std::array<unsigned, 3> grid, Words& words) const {
    const c10::DeviceGuard on_device(device);
    c10::SmallVector<void*, 32> pointers;
    for (auto& word : words) pointers.push_back(&word);
    LaunchAttribute overlap{/*PROGRAMMATIC_STREAM_SERIALIZATION*/ 6, {1}};
    const LaunchConfig config{grid,           {threads, 1, 1}, shared_bytes,
                              stream(device), &overlap,        overlapped};
    return launch_kernel(&config, function, pointers.data(), nullptr) == 0;
  }

 private:
  static void* stream(c10::Device device) {
    if (device.is_cpu()) return nullptr;
    const auto* backend = c10::impl::getDeviceGuardImpl(device.type());
    return backend->getStreamNativeHandle(backend->getStream(device));
  }
};

}  // namespace fused_act
