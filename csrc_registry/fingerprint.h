// The guard of the linear functions' eager calls, which in Python costs more than their launch.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/python_variable.h>

#include "call.h"

namespace fused_act {

// As `fingerprint_in_python` of fused_act/ops/gemm/dispatch.py. It spares pybind11's dispatch.
inline PyObject* fingerprint(PyObject* /*module*/, PyObject* tensors) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(PyTuple_Check(tensors), "fingerprint takes a tuple");
  using c10::DispatchKey;
  // Any other key is a mode, a transform, autocast, or a tensor that is not what its memory holds.
  constexpr c10::DispatchKeySet ordinary({DispatchKey::CPU, DispatchKey::CUDA,
                                          DispatchKey::AutogradCPU, DispatchKey::AutogradCUDA,
                                          DispatchKey::ADInplaceOrView,
                                          DispatchKey::BackendSelect});
  if (at::impl::torch_function_mode_enabled() || at::hasCallbacks()) Py_RETURN_NONE;
  const auto thread = c10::impl::tls_local_dispatch_key_set();
  const bool records = at::GradMode::is_enabled();
  // As under enable_grad inside inference_mode, where no op records a graph.
  if (records && thread.excluded_.has(DispatchKey::AutogradFunctionality)) Py_RETURN_NONE;

  Bytes facts;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(tensors); ++i) {
    PyObject* item = PyTuple_GET_ITEM(tensors, i);
    facts.add(item == Py_None);
    if (item == Py_None) continue;
    if (!THPVariable_CheckExact(item)) Py_RETURN_NONE;
    const auto& tensor = THPVariable_Unpack(item);
    if (!ordinary.isSupersetOf((tensor.key_set() | thread.included_) - thread.excluded_) ||
        !tensor.const_data_ptr() || tensor._fw_grad(/*level=*/0).defined()) {
      Py_RETURN_NONE;
    }
    facts.add_kind(tensor);
    facts.add_all(tensor.sizes());
    facts.add_all(tensor.strides());
    facts.add(is_aligned(tensor));
    facts.add(records && tensor.requires_grad());
  }
  return PyBytes_FromStringAndSize(facts.bytes.data(), facts.bytes.size());
  END_HANDLE_TH_ERRORS
}

}  // namespace fused_act
