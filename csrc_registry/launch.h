// A recipe of fused_act/backends/launches.py: what to allocate and launch, for a bucket of rows.
#pragma once

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>

#include <optional>
#include <variant>
#include <vector>

#include "call.h"
#include "kernel.h"

namespace fused_act {

// A number that may grow with the rows.
struct Extent {
  int64_t fixed, per_row;

  int64_t at(int64_t rows) const { return fixed + per_row * rows; }
};

// One row of a dense output, or all of one that is summed over the rows.
struct Output {
  at::ScalarType dtype;
  bool has_rows;
  std::vector<int64_t> sizes, strides;

  at::Tensor allocate(c10::IntArrayRef leading, c10::Device device) const {
    at::DimVector all_sizes(leading.slice(0, has_rows ? leading.size() : 0));
    at::DimVector all_strides(all_sizes.size());
    int64_t stride = c10::multiply_integers(sizes);
    for (size_t dim = all_sizes.size(); dim-- > 0; stride *= all_sizes[dim]) {
      all_strides[dim] = stride;
    }
    all_sizes.append(sizes.begin(), sizes.end());
    all_strides.append(strides.begin(), strides.end());
    return at::empty_strided(all_sizes, all_strides, dtype, at::kStrided, device, false);
  }
};

struct Grid {
  Extent width, height;
  int64_t tile_width, tile_height, max_height;

  std::array<unsigned, 3> programs(int64_t rows) const {
    const int64_t down = ceil_div(height.at(rows), tile_height);
    const unsigned across = ceil_div(width.at(rows), tile_width),
                   layers = ceil_div(down, max_height);
    return {across, static_cast<unsigned>(ceil_div(down, layers)), layers};
  }

 private:
  static int64_t ceil_div(int64_t dividend, int64_t divisor) {
    return (dividend + divisor - 1) / divisor;
  }
};

struct Step {
  std::variant<RawKernel, FfiKernel, HostKernel> kernel;
  // Each address: a position among the inputs, the outputs and the scratch, and a byte offset.
  std::vector<std::pair<size_t, int64_t>> places;
  std::vector<Extent> words;
  Grid grid;

  bool launch(void* stream, const Words& addresses, int64_t rows) const {
    Words all;
    for (const auto& [position, offset] : places) all.push_back(addresses[position] + offset);
    for (const auto& word : words) all.push_back(word.at(rows));
    if (const auto* raw = std::get_if<RawKernel>(&kernel)) {
      return raw->launch(stream, grid.programs(rows), all);
    }
    if (const auto* host = std::get_if<HostKernel>(&kernel)) {
      return host->launch(all, places.size());
    }
    return std::get<FfiKernel>(kernel).launch(stream, all, places.size());
  }
};

struct Launch {
  std::vector<Output> outputs;
  std::vector<int64_t> scratch;  // the elements of each float32 buffer
  std::vector<Step> steps;

  // The outputs, or nothing if the driver refuses. The first input's `row_dims` are the rows.
  std::optional<Tensors> run(c10::ArrayRef<at::Tensor> inputs, size_t row_dims) const {
    const auto device = inputs[0].device();
    const auto leading = inputs[0].sizes().slice(0, row_dims);
    const c10::DeviceGuard on_device(device);
    Tensors buffers;
    for (const auto& output : outputs) buffers.push_back(output.allocate(leading, device));
    for (const int64_t size : scratch) {
      buffers.push_back(at::empty({size}, at::device(device).dtype(at::kFloat)));
    }
    Words addresses;
    for (const auto group : {inputs, c10::ArrayRef<at::Tensor>(buffers)}) {
      for (const auto& tensor : group) {
        const void* address = tensor.defined() ? tensor.const_data_ptr() : nullptr;
        addresses.push_back(reinterpret_cast<int64_t>(address));
      }
    }
    void* stream = current_stream(device);
    for (const auto& step : steps) {
      if (!step.launch(stream, addresses, c10::multiply_integers(leading))) return std::nullopt;
    }
    buffers.resize(outputs.size());
    return buffers;
  }
};

}  // namespace fused_act
