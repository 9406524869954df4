// The way into a bucketed op straight from Python, for a call that the dispatcher need not see.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/autocast_mode.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/python_variable.h>

#include "bucketed.h"

namespace fused_act {

// An op with its options, converted once.
struct EagerCall {
  BucketedOp& op;
  torch::jit::Stack known;
  std::vector<bool> is_cast;  // for each tensor, by autocast

  static py::capsule make(const std::string& name, const py::dict& options,
                          std::vector<bool> is_cast) {
    auto& op = *bucketed_ops.at(name);
    return {new EagerCall{op, read_arguments(op.served.op, options), std::move(is_cast)},
            [](void* call) { delete static_cast<EagerCall*>(call); }};
  }

  static const EagerCall& in(PyObject* capsule) {
    return *static_cast<EagerCall*>(PyCapsule_GetPointer(capsule, nullptr));
  }

  // The arguments, if nothing but autograd, autocast and a profiler would notice the call.
  std::optional<torch::jit::Stack> unwatched_arguments(c10::ArrayRef<PyObject*> objects) const {
    if (at::impl::torch_function_mode_enabled()) return {};
    const auto thread = c10::impl::tls_local_dispatch_key_set();
    // As under enable_grad inside inference_mode, where no op records a graph.
    const bool records = !thread.excluded_.has(c10::DispatchKey::AutogradFunctionality);
    if (at::GradMode::is_enabled() && !records) return {};
    auto arguments = known;
    for (size_t i = 0; i < is_cast.size(); ++i) {
      if (objects[i] == Py_None && i > 0) continue;
      if (!THPVariable_CheckExact(objects[i])) return {};
      const auto& tensor = THPVariable_Unpack(objects[i]);
      if (!is_unwatched(tensor, thread)) return {};
      arguments[i] = tensor;
    }
    if (!op.served.ambient.settle(op.served.schema, arguments)) return {};
    return arguments;
  }

  // `transposed` has a bit for each matrix that is stored the other way.
  std::optional<Tensors> run(torch::jit::Stack arguments, uint64_t transposed = 0) const {
    const py::gil_scoped_release unlocked;  // a full queue makes the driver wait
    const auto device = arguments[0].toTensor().device().type();
    const bool under_autocast = at::autocast::is_autocast_enabled(device);
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    for (size_t i = 0; i < is_cast.size(); ++i) {
      if (arguments[i].isNone()) continue;
      auto& tensor = arguments[i].toTensor();
      if (under_autocast && is_cast[i]) {
        tensor =
            at::autocast::cached_cast(at::autocast::get_autocast_dtype(device), tensor, device);
      }
      // Only now, since autocast's cache takes no view.
      if (transposed >> i & 1) tensor = tensor.t();
    }
    return op.run(arguments, at::GradMode::is_enabled(), under_autocast);
  }
};

// Returns a built-in function of a tuple of tensors, which spares each call pybind11's dispatch.
inline py::object eager_function(const py::capsule& call) {
  constexpr PyCFunction function = [](PyObject* capsule, PyObject* tuple) -> PyObject* {
    HANDLE_TH_ERRORS
    const auto& call = EagerCall::in(capsule);
    TORCH_CHECK_TYPE(PyTuple_Check(tuple) && items(tuple).size() == call.is_cast.size(),
                     "an eager function takes a tuple with an item for each tensor");
    auto arguments = call.unwatched_arguments(items(tuple));
    if (!arguments || at::hasCallbacks()) Py_RETURN_NONE;  // The dispatcher tells a profiler.
    auto results = call.run(std::move(*arguments));
    if (!results) Py_RETURN_NONE;
    py::tuple wrapped(results->size());
    for (size_t i = 0; i < results->size(); ++i) wrapped[i] = std::move((*results)[i]);
    return wrapped.release().ptr();
    END_HANDLE_TH_ERRORS
  };
  static PyMethodDef method{"eager_function", function, METH_O};
  return py::reinterpret_steal<py::object>(PyCFunction_New(&method, call.ptr()));
}

}  // namespace fused_act
