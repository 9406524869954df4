// All that the kernels ask of the interpreter. They run without its lock, and take it here.
#pragma once

#include <c10/util/bit_cast.h>

#include <cstdlib>
#include <memory>

#include "program.h"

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

inline c10::ArrayRef<PyObject*> items(PyObject* tuple) {
  return {&PyTuple_GET_ITEM(tuple, 0), size_t(PyTuple_GET_SIZE(tuple))};
}

template <typename Pointer>
Pointer read_address(py::handle owner, const char* name) {
  return reinterpret_cast<Pointer>(owner.attr(name).cast<uintptr_t>());
}

inline decltype(Launch::kernel) read_kernel(py::handle kernel) {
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

// Reads what `native_program` in fused_act/integrations/registry/programs.py made.
class ProgramReader {
 public:
  explicit ProgramReader(py::handle described)
      : growing_(described.attr("growing")),
        tokens_(described.attr("tokens").cast<int64_t>()),
        max_height_(described.attr("max_grid_height").cast<int64_t>()) {}

  decltype(Program::instructions)::value_type instruction(py::handle each) const {
    if (py::hasattr(each, "dtype")) {
      return Allocate{view(each.attr("view")), each.attr("dtype").cast<at::ScalarType>()};
    }
    if (py::hasattr(each, "slot")) return Free{each.attr("slot").cast<size_t>()};
    if (py::hasattr(each, "function")) return invoke(each);
    const py::object native = each.attr("step");
    const py::tuple grid = native.attr("grid");
    return Launch{read_kernel(native.attr("kernel")),
                  each.attr("places").cast<decltype(Launch::places)>(),
                  extents(native.attr("words")),
                  {extent(grid[0]), extent(grid[1]), grid[2].cast<int64_t>(),
                   grid[3].cast<int64_t>(), max_height_}};
  }

  View view(py::handle each) const {
    return {each.attr("slot").cast<size_t>(), each.attr("offset").cast<int64_t>(),
            extents(each.attr("shape")), each.attr("strides").cast<std::vector<int64_t>>(),
            each.attr("by_token").cast<bool>()};
  }

 private:
  Extent extent(py::handle size) const {
    const auto value = size.cast<int64_t>();
    if (!py::isinstance(size, growing_)) return {value, 0};
    TORCH_INTERNAL_ASSERT(value % tokens_ == 0, value, " is no multiple of ", tokens_, " tokens");
    return {0, value / tokens_};
  }

  std::vector<Extent> extents(py::handle sizes) const {
    std::vector<Extent> found;
    for (const auto size : sizes) found.push_back(extent(size));
    return found;
  }

  Invoke invoke(py::handle each) const {
    Invoke call;
    call.results = each.attr("results").cast<std::vector<size_t>>();
    const auto is_later = [&](size_t position, py::handle value) {
      const bool is_list = py::isinstance<py::list>(value);
      Invoke::Later later{position, {}, is_list};
      for (const auto item :
           is_list ? py::tuple(py::reinterpret_borrow<py::list>(value)) : py::make_tuple(value)) {
        if (py::hasattr(item, "by_token")) later.views.push_back(view(item));
      }
      if (later.views.empty()) return false;
      call.later.push_back(std::move(later));
      return true;
    };
    const auto opaque = [](py::handle value) {
      return torch::jit::toIValue(value, c10::PyObjectType::get());
    };
    const py::object function = each.attr("function");
    const py::sequence arguments = each.attr("arguments");
    if (py::isinstance<py::str>(function)) {
      call.op = find_op(function.cast<std::string>());
      call.known = read_arguments(*call.op, arguments, each.attr("keywords"), is_later);
      return call;
    }
    call.function = opaque(function);
    for (const py::object value : arguments) {
      call.known.push_back(is_later(call.known.size(), value) ? c10::IValue() : opaque(value));
    }
    return call;
  }

  const py::object growing_;
  const int64_t tokens_, max_height_;
};

inline Program read_program(py::handle described) {
  const ProgramReader reader(described);
  Program program{described.attr("slots").cast<size_t>(), {}, {}};
  for (const auto each : described.attr("instructions")) {
    program.instructions.push_back(reader.instruction(each));
  }
  for (const auto each : described.attr("outputs")) program.outputs.push_back(reader.view(each));
  return program;
}

}  // namespace fused_act
