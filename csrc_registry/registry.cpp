// Takes Python out of a repeated call of any elementwise op. It knows no formula and no op by name.
// For the linear functions, it has the guard of an eager call and the launch of a few tokens.

#include <torch/library.h>

#include "autograd.h"
#include "fingerprint.h"
#include "gemm.h"

namespace fused_act {
namespace {

// Never freed: a graph's backward may come after any number of new definitions, and Python's
// objects must not be freed after Python is.
struct Attached {
  Served served;
  std::optional<Derivative> derivative;
  std::optional<torch::Library> library;
};

Attached* attach(const std::string& name, py::object make_entry,
                 std::optional<std::tuple<std::string, bool, py::object>> derivative,
                 size_t capacity, size_t learnable, py::object scope, std::string variable,
                 const std::vector<std::string>& backend_names) {
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "");
  auto* attached = new Attached{{op,
                                 {op.schema(), learnable},
                                 {std::move(scope), std::move(variable), backend_names},
                                 {std::move(make_entry), capacity}}};
  auto& served = attached->served;
  const Derivative* own = nullptr;
  if (derivative) {
    const auto& [backward_name, saves_output, earlier] = *derivative;
    own = &attached->derivative.emplace(
        Derivative{backward_name, saves_output, earlier, served.table});
  }

  auto& library = attached->library.emplace(torch::Library::IMPL, name.substr(0, name.find(':')),
                                            std::nullopt, __FILE__, __LINE__);
  const auto add = [&](c10::DispatchKey key, auto kernel) {
    auto function = torch::CppFunction::makeFromBoxedFunctor(std::move(kernel));
    library.impl(name.c_str(), torch::dispatch(key, std::move(function)));
  };
  for (const auto device : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA}) {
    const auto autograd = c10::getAutogradKeyFromBackend(c10::toBackendComponent(device));
    add(autograd, std::make_unique<AutogradKernel>(served, autograd, own));
    add(device, std::make_unique<DeviceKernel>(served, device));
  }
  return attached;
}

}  // namespace
}  // namespace fused_act

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  using fused_act::Attached;
  py::class_<Attached>(module, "Attached", py::module_local())
      .def("redefine", [](Attached& self) { self.served.table.forget(); })
      .def("detach", [](Attached& self) { self.library.reset(); });
  static PyMethodDef functions[] = {{"fingerprint", fused_act::fingerprint, METH_O}, {}};
  PyModule_AddFunctions(module.ptr(), functions);
  module.def("gemm_plan", &fused_act::gemm_plan);
  module.def("attach", &fused_act::attach, py::arg("name"), py::arg("make_entry"),
             py::arg("derivative"), py::arg("capacity"), py::arg("learnable"), py::arg("scope"),
             py::arg("variable"), py::arg("backend_names"), py::return_value_policy::reference);
}
