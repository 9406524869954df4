// A pointwise op's call without options. It goes through the dispatcher as torch.ops' does, but is
// spared the matching of Python's arguments to the schema, which costs as much as a small kernel.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <torch/csrc/autograd/python_variable.h>

#include "boxed.h"

namespace fused_act {

struct PlainCall {
  c10::OperatorHandle op;
  torch::jit::Stack defaults;  // with None for each argument that has none
};

// Returns a built-in function of x and up, which gives None for what needs `__torch_function__`.
inline py::object plain_function(const std::string& name) {
  using FastCall = PyObject* (*)(PyObject*, PyObject* const*, Py_ssize_t);
  constexpr FastCall call = [](PyObject* capsule, PyObject* const* inputs,
                               Py_ssize_t count) -> PyObject* {
    HANDLE_TH_ERRORS
    TORCH_CHECK_TYPE(count == 2, "a plain function takes x and up");
    const bool has_up = inputs[1] != Py_None;
    if (!THPVariable_CheckExact(inputs[0]) || (has_up && !THPVariable_CheckExact(inputs[1])) ||
        at::impl::torch_function_mode_enabled()) {
      Py_RETURN_NONE;
    }
    const auto& plain = *static_cast<PlainCall*>(PyCapsule_GetPointer(capsule, nullptr));
    torch::jit::Stack stack = plain.defaults;
    for (int i = 0; i <= has_up; ++i) stack.at(i) = THPVariable_Unpack(inputs[i]);
    {
      const py::gil_scoped_release unlocked;
      plain.op.callBoxed(stack);
    }
    return THPVariable_Wrap(std::move(stack[0]).toTensor());
    END_HANDLE_TH_ERRORS
  };
  static PyMethodDef method{"plain_function", PyCFunction((void (*)())call), METH_FASTCALL};

  const auto op = find_op(name);
  auto* plain = new PlainCall{op, read_arguments(op, {})};
  const py::capsule owner(plain, [](void* held) { delete static_cast<PlainCall*>(held); });
  return py::reinterpret_steal<py::object>(PyCFunction_New(&method, owner.ptr()));
}

}  // namespace fused_act
