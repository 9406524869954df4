// All that the kernels ask of the interpreter. They run without its lock, and take it here.
#pragma once

#include <c10/util/bit_cast.h>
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
    return settle(torch::jit::peek(stack, schema.backend, schema.size));
  }

  bool settle(c10::IValue& backend) const {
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

inline c10::ArrayRef<PyObject*> items(PyObject* tuple) {
  return {&PyTuple_GET_ITEM(tuple, 0), size_t(PyTuple_GET_SIZE(tuple))};
}

inline py::list to_python(c10::ArrayRef<c10::IValue> arguments) {
  py::list converted;
  for (const auto& argument : arguments) converted.append(torch::jit::toPyObject(argument));
  return converted;
}

template <typename Pointer>
Pointer read_address(py::handle owner, const char* name) {
  return reinterpret_cast<Pointer>(owner.attr(name).cast<uintptr_t>());
}

inline decltype(Step::kernel) read_kernel(py::handle kernel) {
  void* function = read_address<void*>(kernel, "function");
  if (py::hasattr(kernel, "launch_kernel")) {
    return RawKernel{read_address<LaunchKernel>(kernel, "launch_kernel"), function,
                     kernel.attr("threads").cast<unsigned>(),
                     kernel.attr("shared_bytes").cast<unsigned>(),
                     kernel.attr("overlapped").cast<bool>()};
  }
  if (!py::hasattr(kernel, "call")) {
    return HostKernel{reinterpret_cast<decltype(HostKernel::function)>(function)};
  }
  FfiKernel ffi{read_address<decltype(FfiKernel::call)>(kernel, "call"),
                read_address<decltype(FfiKernel::release)>(kernel, "release"),
                read_address<void*>(kernel, "make_array"), function};
  for (const auto scalar : kernel.attr("scalars")) {
    ffi.scalars.push_back(c10::bit_cast<int64_t>(scalar.cast<double>()));
  }
  return ffi;
}

// Reads what `entry_of` in fused_act/integrations/registry_kernels.py made for that many rows.
inline Launch read_launch(const py::tuple& entry, int64_t rows) {
  const py::object layouts = entry[0], steps = entry[2], growing = entry[3];
  const auto extent = [&](py::handle size) {
    const auto value = size.cast<int64_t>();
    if (!py::isinstance(size, growing)) return Extent{value, 0};
    TORCH_INTERNAL_ASSERT(value % rows == 0, value, " is no multiple of ", rows, " rows");
    return Extent{0, value / rows};
  };
  using Sizes = std::vector<int64_t>;
  Launch launch{{}, entry[1].cast<Sizes>(), {}};
  for (const auto layout : layouts) {
    auto [dtype, has_rows, sizes, strides] =
        layout.cast<std::tuple<at::ScalarType, bool, Sizes, Sizes>>();
    launch.outputs.push_back({dtype, has_rows, sizes, strides});
  }
  for (const auto pair : steps) {
    const auto [native, places] = pair.cast<std::pair<py::object, decltype(Step::places)>>();
    const py::tuple grid = native.attr("grid");
    Step step{read_kernel(native.attr("kernel")),
              places,
              {},
              {extent(grid[0]), extent(grid[1]), grid[2].cast<int64_t>(), grid[3].cast<int64_t>(),
               entry[4].cast<int64_t>()}};
    for (const auto word : native.attr("words")) step.words.push_back(extent(word));
    launch.steps.push_back(std::move(step));
  }
  return launch;
}

}  // namespace fused_act
