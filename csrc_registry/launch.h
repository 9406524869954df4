// An entry of the table: an elementwise kernel, and how to allocate and launch for it.
#pragma once

#include <ATen/ops/empty_strided.h>

#include <optional>
#include <vector>

#include "call.h"
#include "kernel.h"

namespace fused_act {

// A number that may grow with the rows.
struct Extent {
  int64_t fixed, per_row;

  int64_t at(const Rows& rows) const { return fixed + per_row * rows.count; }
};

// One row of a dense output.
struct Output {
  at::ScalarType dtype;
  std::vector<int64_t> sizes, strides;

  at::Tensor allocate(const at::Tensor& input, const Rows& rows) const {
    at::DimVector all_sizes(input.sizes().slice(0, rows.dims)), all_strides(rows.dims);
    int64_t stride = c10::multiply_integers(sizes);
    for (size_t dim = rows.dims; dim-- > 0; stride *= all_sizes[dim]) all_strides[dim] = stride;
    all_sizes.append(sizes.begin(), sizes.end());
    all_strides.append(strides.begin(), strides.end());
    return at::empty_strided(all_sizes, all_strides, dtype, at::kStrided, input.device(), false);
  }
};

// As `Entry` in fused_act/backends/triton/pointwise.py, which explains each field.
struct Launch {
  RawKernel kernel;
  std::vector<size_t> inputs;
  std::vector<Output> outputs;
  std::vector<Extent> parameters;
  Extent width, height;
  int64_t tile_width, tile_height, max_grid_height;

  // The outputs, or nothing if the driver refuses.
  std::optional<Tensors> run(const Call& call, const Rows& rows) const {
    Tensors results;
    Words words;
    for (const size_t input : inputs) {
      words.push_back(reinterpret_cast<int64_t>(call.tensors[input].const_data_ptr()));
    }
    for (const auto& output : outputs) {
      results.push_back(output.allocate(call.tensors[0], rows));
      words.push_back(reinterpret_cast<int64_t>(results.back().mutable_data_ptr()));
    }
    for (const auto& parameter : parameters) words.push_back(parameter.at(rows));

    const int64_t row_tiles = ceil_div(height.at(rows), tile_height);
    const unsigned x = ceil_div(width.at(rows), tile_width);
    const unsigned z = ceil_div(row_tiles, max_grid_height), y = ceil_div(row_tiles, z);
    if (!kernel.launch(call.tensors[0].device(), {x, y, z}, words)) return std::nullopt;
    return results;
  }

 private:
  static int64_t ceil_div(int64_t dividend, int64_t divisor) {
    return (dividend + divisor - 1) / divisor;
  }
};

}  // namespace fused_act
