// The two ways into the GEMM ops: from the dispatcher, and straight from Python for an eager call.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/autocast_mode.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/python_variable.h>

#include <bitset>

#include "gemm_autograd.h"

namespace fused_act {

class GemmKernel final : public Kernel {
 public:
  // `positions` has the place of each of the schema's tensors among the op's named operands.
  GemmKernel(const Served& served, c10::DispatchKey key, bool for_autograd, GemmKind kind,
             std::vector<size_t> positions)
      : Kernel(served, key),
        kind_(kind),
        positions_(std::move(positions)),
        for_autograd_(for_autograd) {}

 private:
  bool serve(const c10::OperatorHandle&, c10::DispatchKeySet keys,
             torch::jit::Stack& stack) override {
    if ((for_autograd_ && !is_plain(keys)) || !ambient_.settle(schema_, stack)) return false;
    const Options arguments = torch::jit::last(stack, schema_.size);
    const Options options = arguments.slice(schema_.tensors);
    Tensors operands(kind_ <= kMlp           ? kMlpOperands
                     : kind_ == kForBackward ? kWOut
                                             : schema_.tensors);
    bool needs_gradient = false;
    for (size_t i = 0; i < schema_.tensors; ++i) {
      if (!is_given(arguments[i])) continue;
      const auto& tensor = arguments[i].toTensor();
      if (for_autograd_ && has_tangent(tensor)) return false;
      needs_gradient |= for_autograd_ && at::GradMode::is_enabled() && tensor.requires_grad();
      if (positions_[i] < operands.size()) operands[positions_[i]] = tensor;  // all but `after`
    }
    if (kind_ <= kMlp) {
      if (kind_ == kMlp && !operands[kWOut].defined()) return false;
      const auto result = differentiable(std::move(operands), options, needs_gradient);
      return result && finish(stack, Tensors{*result});
    }
    if (needs_gradient) return false;  // These ops' own derivatives run through Python.
    const BelowAutograd below;
    const auto entry = gemms->entry(kind_, operands, options);
    return entry && finish(stack, gemms->run(kind_, *entry, operands, options));
  }

  const GemmKind kind_;
  const std::vector<size_t> positions_;
  const bool for_autograd_;
};

// The operands of a call that nothing but autograd, autocast and a profiler would notice.
inline std::optional<Tensors> unwatched_operands(c10::ArrayRef<PyObject*> objects) {
  using c10::DispatchKey;
  // Any other key is a mode, a transform, or a tensor that is not what its memory holds.
  constexpr c10::DispatchKeySet ordinary(
      {DispatchKey::CPU, DispatchKey::CUDA, DispatchKey::AutogradCPU, DispatchKey::AutogradCUDA,
       DispatchKey::AutocastCPU, DispatchKey::AutocastCUDA, DispatchKey::ADInplaceOrView,
       DispatchKey::BackendSelect});
  if (at::impl::torch_function_mode_enabled()) return std::nullopt;
  const auto thread = c10::impl::tls_local_dispatch_key_set();
  // As under enable_grad inside inference_mode, where no op records a graph.
  if (at::GradMode::is_enabled() && thread.excluded_.has(DispatchKey::AutogradFunctionality)) {
    return std::nullopt;
  }
  Tensors operands(kMlpOperands);
  for (size_t i = 0; i < kMlpOperands; ++i) {
    PyObject* item = objects[i];
    if (item == Py_None && i > kWIn) continue;
    if (!THPVariable_CheckExact(item)) return std::nullopt;
    const auto& tensor = operands[i] = THPVariable_Unpack(item);
    if (!ordinary.isSupersetOf((tensor.key_set() | thread.included_) - thread.excluded_) ||
        !tensor.const_data_ptr() || has_tangent(tensor)) {
      return std::nullopt;
    }
  }
  return operands;
}

// The weights among the operands that are stored as (inputs, outputs).
using Transposed = std::bitset<kMlpOperands>;

// As `_in_python` of fused_act/ops/gemm/dispatch.py.
inline PyObject* run_eagerly(Tensors operands, Options options, Transposed transposed = {}) {
  MaybeTensor result;
  {
    const py::gil_scoped_release unlocked;  // a full queue makes the driver wait
    const auto device = operands[kX].device().type();
    const bool under_autocast = at::autocast::is_autocast_enabled(device);
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    for (auto& tensor : operands) {
      if (!under_autocast || !tensor.defined()) continue;
      tensor = at::autocast::cached_cast(at::autocast::get_autocast_dtype(device), tensor, device);
    }
    // Only now, since autocast's cache takes no view.
    for (size_t i = 0; i < kMlpOperands; ++i) {
      if (transposed[i]) operands[i] = operands[i].t();
    }
    result =
        differentiable(std::move(operands), options, at::GradMode::is_enabled(), under_autocast);
  }
  if (!result) Py_RETURN_NONE;
  return THPVariable_Wrap(std::move(*result));
}

// The options of `mlp`, converted once.
inline py::capsule mlp_options(const py::dict& options) {
  return {new torch::jit::Stack(read_options(gemms->ops[kMlp], options)),
          [](void* stack) { delete static_cast<torch::jit::Stack*>(stack); }};
}

inline const torch::jit::Stack& options_in(PyObject* capsule) {
  return *static_cast<torch::jit::Stack*>(PyCapsule_GetPointer(capsule, nullptr));
}

// Returns a built-in function of the operands, which spares each call pybind11's dispatch.
inline py::object eager_function(const py::dict& options) {
  constexpr PyCFunction call = [](PyObject* capsule, PyObject* tuple) -> PyObject* {
    HANDLE_TH_ERRORS
    TORCH_CHECK_TYPE(PyTuple_Check(tuple) && items(tuple).size() >= kMlpOperands,
                     "an eager function takes MlpOperands");
    auto operands = unwatched_operands(items(tuple));
    if (!operands || at::hasCallbacks()) Py_RETURN_NONE;  // The dispatcher tells a profiler.
    return run_eagerly(std::move(*operands), options_in(capsule));
    END_HANDLE_TH_ERRORS
  };
  static PyMethodDef method{"eager_function", call, METH_O};
  return py::reinterpret_steal<py::object>(PyCFunction_New(&method, mlp_options(options).ptr()));
}

}  // namespace fused_act
