// Runs a program of fused_act/backends/program.py, for any token count of its bucket.
#pragma once

#include <ATen/ops/empty_strided.h>

#include <optional>
#include <variant>
#include <vector>

#include "boxed.h"
#include "kernel.h"

namespace fused_act {

// A number that may grow with the tokens.
struct Extent {
  int64_t fixed, per_token;

  int64_t at(int64_t tokens) const { return fixed + per_token * tokens; }
};

// One run of a program.
struct Frame {
  c10::Device device;
  c10::IntArrayRef leading;  // the dimensions of the tokens
  int64_t tokens;
  c10::SmallVector<at::Tensor, 48> slots;
  void* stream;
};

struct View {
  size_t slot;
  int64_t offset;
  std::vector<Extent> shape;
  std::vector<int64_t> strides;
  bool by_token;

  std::pair<at::DimVector, at::DimVector> layout(const Frame& frame) const {
    at::DimVector sizes(frame.leading.slice(0, by_token ? frame.leading.size() : 0));
    at::DimVector steps(sizes.size());
    for (int64_t dim = sizes.size(), step = by_token ? strides[0] : 0; dim-- > 0;
         step *= sizes[dim]) {
      steps[dim] = step;
    }
    for (size_t dim = by_token; dim < shape.size(); ++dim) {
      sizes.push_back(shape[dim].at(frame.tokens));
      steps.push_back(strides[dim]);
    }
    return {std::move(sizes), std::move(steps)};
  }

  at::Tensor in(const Frame& frame) const {
    const auto& tensor = frame.slots[slot];
    const auto [sizes, steps] = layout(frame);
    if (!offset && tensor.sizes().equals(sizes) && tensor.strides().equals(steps)) return tensor;
    return tensor.as_strided(sizes, steps, tensor.storage_offset() + offset);
  }
};

// Each instruction returns false if the driver refuses it.

struct Allocate {
  View view;
  at::ScalarType dtype;

  bool run(Frame& frame) const {
    const auto [sizes, steps] = view.layout(frame);
    frame.slots[view.slot] =
        at::empty_strided(sizes, steps, dtype, at::kStrided, frame.device, false);
    return true;
  }
};

struct Free {
  size_t slot;

  bool run(Frame& frame) const {
    frame.slots[slot].reset();
    return true;
  }
};

struct Grid {
  Extent width, height;
  int64_t tile_width, tile_height, max_height;

  std::array<unsigned, 3> programs(int64_t tokens) const {
    const int64_t down = ceil_div(height.at(tokens), tile_height);
    const unsigned across = ceil_div(width.at(tokens), tile_width),
                   layers = ceil_div(down, max_height);
    return {across, static_cast<unsigned>(ceil_div(down, layers)), layers};
  }

 private:
  static int64_t ceil_div(int64_t dividend, int64_t divisor) {
    return (dividend + divisor - 1) / divisor;
  }
};

struct Launch {
  std::variant<RawKernel, FfiKernel, HostKernel> kernel;
  std::vector<std::pair<size_t, int64_t>> places;  // for each address, a slot and a byte offset
  std::vector<Extent> words;
  Grid grid;

  bool run(Frame& frame) const {
    Words all;
    for (const auto& [slot, offset] : places) {
      all.push_back(reinterpret_cast<int64_t>(frame.slots[slot].const_data_ptr()) + offset);
    }
    for (const auto& word : words) all.push_back(word.at(frame.tokens));
    if (const auto* raw = std::get_if<RawKernel>(&kernel)) {
      return raw->launch(frame.stream, grid.programs(frame.tokens), all);
    }
    if (const auto* host = std::get_if<HostKernel>(&kernel)) {
      return host->launch(all, places.size());
    }
    return std::get<FfiKernel>(kernel).launch(frame.stream, all, places.size());
  }
};

// Of an op, or else of a Python function.
struct Invoke {
  struct Later {
    size_t position;
    std::vector<View> views;
    bool is_list;
  };

  std::optional<c10::OperatorHandle> op;
  c10::IValue function;  // as which it can be freed without the interpreter's lock
  torch::jit::Stack known;
  std::vector<Later> later;
  std::vector<size_t> results;

  bool run(Frame& frame) const {
    auto stack = known;
    for (const auto& [position, views, is_list] : later) {
      Tensors tensors;
      for (const auto& view : views) tensors.push_back(view.in(frame));
      stack[position] = is_list ? c10::IValue(at::TensorList(tensors)) : std::move(tensors[0]);
    }
    if (op) op->callBoxed(stack);
    const auto found = op ? tensors_in(std::move(stack[0])) : in_python(stack);
    for (size_t i = 0; i < results.size(); ++i) frame.slots[results[i]] = found[i].contiguous();
    return true;
  }

 private:
  Tensors in_python(const torch::jit::Stack& stack) const {
    const py::gil_scoped_acquire locked;
    const py::object found = torch::jit::toPyObject(function)(*to_python(stack));
    if (THPVariable_Check(found.ptr())) return {found.cast<at::Tensor>()};
    Tensors tensors;
    for (size_t i = 0; i < results.size(); ++i) {
      tensors.push_back(found[py::int_(i)].cast<at::Tensor>());
    }
    return tensors;
  }
};

struct Program {
  size_t slots;
  std::vector<std::variant<Allocate, Free, Launch, Invoke>> instructions;
  std::vector<View> outputs;

  // The outputs, or nothing if the driver refuses a launch.
  std::optional<Tensors> run(c10::ArrayRef<at::Tensor> inputs, c10::Device device,
                             c10::IntArrayRef leading) const {
    const c10::DeviceGuard on_device(device);
    Frame frame{device, leading, c10::multiply_integers(leading), {}, current_stream(device)};
    frame.slots.append(inputs.begin(), inputs.end());
    frame.slots.resize(slots);
    for (const auto& instruction : instructions) {
      if (!std::visit([&](const auto& each) { return each.run(frame); }, instruction)) return {};
    }
    Tensors results;
    for (const auto& view : outputs) results.push_back(view.in(frame));
    return results;
  }
};

}  // namespace fused_act
