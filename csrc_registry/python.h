// All that the kernels ask of the interpreter. They run without its lock, and take it here.
#pragma once

#include <torch/csrc/jit/python/pybind_utils.h>

#include <cstdlib>
#include <memory>

#include "launch.h"

namespace fused_act {

// What `backend=None` means: `ambient_backend` of fused_act/backends/select.py, without bytecode.
class AmbientBackend {
 public:
  AmbientBackend(py::object scope, std::string variable, const std::vector<std::string>& names)
      : scope_(std::move(scope)),
        variable_(std::move(variable)),
        names_(names.begin(), names.end()) {}

  // False if the name is unknown, which is for Python to report.
  bool settle(const Schema& schema, torch::jit::Stack& stack) const {
    auto& backend = torch::jit::peek(stack, schema.backend, schema.size);
    if (!backend.isNone()) return true;
    // The lock also keeps os.environ still, without which getenv could read freed memory.
    const py::gil_scoped_acquire locked;
    const py::object chosen = scope_.attr(attribute_);
    const char* name =
        chosen.is_none() ? std::getenv(variable_.c_str()) : PyUnicode_AsUTF8(chosen.ptr());
    for (const auto& known : names_) {
      if (known.toStringRef() == (name && *name ? name : "auto")) backend = known;
    }
    return !backend.isNone();
  }

 private:
  py::object scope_;
  py::object attribute_ = py::reinterpret_steal<py::object>(PyUnicode_InternFromString("backend"));
  std::string variable_;
  std::vector<c10::IValue> names_;
};

inline py::list to_python(c10::ArrayRef<c10::IValue> arguments) {
  py::list converted;
  for (const auto& argument : arguments) converted.append(torch::jit::toPyObject(argument));
  return converted;
}

inline Extent read_extent(py::handle extent) {
  return {extent.attr("fixed").cast<int64_t>(), extent.attr("per_row").cast<int64_t>()};
}

inline RawKernel read_kernel(py::handle kernel) {
  return {reinterpret_cast<LaunchKernel>(kernel.attr("launch_kernel").cast<uintptr_t>()),
          reinterpret_cast<void*>(kernel.attr("function").cast<uintptr_t>()),
          kernel.attr("threads").cast<unsigned>(), kernel.attr("shared_bytes").cast<unsigned>(),
          kernel.attr("overlapped").cast<bool>()};
}

// Has Python check the call and compile its kernel. Null if the call is not one Triton kernel.
inline std::shared_ptr<const Launch> compile(const py::object& make_entry, const Call& call,
                                             const Rows& rows) {
  const py::gil_scoped_acquire locked;
  const py::object entry = make_entry(to_python(call.arguments), rows.dims);
  if (entry.is_none()) return nullptr;

  const auto number = [&](const char* name) { return entry.attr(name).cast<int64_t>(); };
  auto launch = std::make_shared<Launch>();
  launch->kernel = read_kernel(entry.attr("kernel"));
  launch->inputs = entry.attr("inputs").cast<std::vector<size_t>>();
  using Sizes = std::vector<int64_t>;
  for (const auto output : entry.attr("outputs")) {
    auto [dtype, sizes, strides] = output.cast<std::tuple<at::ScalarType, Sizes, Sizes>>();
    launch->outputs.push_back({dtype, sizes, strides});
  }
  for (const auto parameter : entry.attr("parameters")) {
    launch->parameters.push_back(read_extent(parameter));
  }
  launch->width = read_extent(entry.attr("width"));
  launch->height = read_extent(entry.attr("height"));
  launch->tile_width = number("tile_width");
  launch->tile_height = number("tile_height");
  launch->max_grid_height = number("max_grid_height");
  return launch;
}

}  // namespace fused_act
