// The plan of a few tokens' GEMM, as fused_act/ops/gemm/gemm_ops.py has it in Python.
#pragma once

#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/python_variable.h>

#include "python.h"

namespace fused_act {

struct GemmPlan {
  RawKernel kernel;
  unsigned programs;
  // Each pointer's tensor, among the arguments or if negative the outputs, and its byte offset.
  std::vector<std::pair<int, int64_t>> places;
  std::vector<int64_t> parameters;  // those after the pointers
  std::vector<std::vector<int64_t>> shapes;  // of the outputs, which are like the first argument
  py::object in_python;  // for a launch that the driver refuses

  py::object run(const py::tuple& arguments) const {
    const auto argument = [&](int i) -> const at::Tensor& {
      return THPVariable_Unpack(PyTuple_GET_ITEM(arguments.ptr(), i));
    };
    Tensors outputs;
    for (const auto& shape : shapes) outputs.push_back(at::empty(shape, argument(0).options()));
    Words words;
    for (const auto& [i, offset] : places) {
      const auto& tensor = i < 0 ? outputs.end()[i] : argument(i);
      words.push_back(reinterpret_cast<int64_t>(tensor.const_data_ptr()) + offset);
    }
    words.append(parameters.begin(), parameters.end());
    if (!launch(outputs[0].device(), words)) return in_python(arguments);
    py::list results;
    for (auto& output : outputs) results.append(std::move(output));
    return results;
  }

 private:
  bool launch(c10::Device device, Words& words) const {
    const py::gil_scoped_release unlocked;  // a full queue makes the driver wait
    return kernel.launch(device, {programs, 1, 1}, words);
  }
};

inline PyObject* run_gemm_plan(PyObject* capsule, PyObject* arguments) {
  HANDLE_TH_ERRORS
  const auto* plan = static_cast<GemmPlan*>(PyCapsule_GetPointer(capsule, nullptr));
  return plan->run(py::reinterpret_borrow<py::object>(arguments)).release().ptr();
  END_HANDLE_TH_ERRORS
}

// Returns a built-in function, which spares each call pybind11's dispatch.
inline py::object gemm_plan(py::handle kernel, unsigned programs,
                            std::vector<std::pair<int, int64_t>> places,
                            std::vector<std::vector<int64_t>> shapes, py::object in_python) {
  static PyMethodDef method{"plan", run_gemm_plan, METH_O};
  const py::capsule plan(
      new GemmPlan{read_kernel(kernel), programs, std::move(places),
                   kernel.attr("words").cast<std::vector<int64_t>>(), std::move(shapes),
                   std::move(in_python)},
      [](void* plan) { delete static_cast<GemmPlan*>(plan); });
  return py::reinterpret_steal<py::object>(PyCFunction_New(&method, plan.ptr()));
}

}  // namespace fused_act
