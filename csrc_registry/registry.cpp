// Takes Python out of a repeated call of any elementwise op. It knows no formula and no op by name.

#include <torch/library.h>

#include "autograd.h"

namespace fused_act {
namespace {

// Returns a function that empties the op's table.
py::cpp_function attach(const std::string& name, py::object make_entry, size_t capacity,
                        const std::optional<std::string>& backward_name, bool saves_output,
                        py::object scope, std::string variable,
                        const std::vector<std::string>& backend_names) {
  // Never freed: an op lasts as long as the process, and these must not be freed after Python is.
  auto& ambient = *new AmbientBackend(std::move(scope), std::move(variable), backend_names);
  auto& table = *new Table(std::move(make_entry), capacity);
  auto& library = *new torch::Library(torch::Library::IMPL, name.substr(0, name.find(':')),
                                      std::nullopt, __FILE__, __LINE__);

  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "");
  const auto add = [&](c10::DispatchKey key, auto kernel) {
    auto function = torch::CppFunction::makeFromBoxedFunctor(std::move(kernel));
    library.impl(name.c_str(), torch::dispatch(key, std::move(function)));
  };
  std::optional<Derivative> derivative;
  if (backward_name) derivative = Derivative{*backward_name, saves_output};
  for (const auto device : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA}) {
    const auto autograd = c10::getAutogradKeyFromBackend(c10::toBackendComponent(device));
    add(autograd, std::make_unique<AutogradKernel>(op, autograd, ambient, derivative));
    add(device, std::make_unique<DeviceKernel>(op, device, ambient, table));
  }
  return py::cpp_function([&table] { table.forget(); });
}

}  // namespace
}  // namespace fused_act

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("attach", &fused_act::attach, py::arg("name"), py::arg("make_entry"),
             py::arg("capacity"), py::arg("backward_name"), py::arg("saves_output"),
             py::arg("scope"), py::arg("variable"), py::arg("backend_names"));
}
