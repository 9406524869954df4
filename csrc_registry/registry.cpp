// Takes Python out of a repeated call of any pointwise or GEMM op, and of experts on a few tokens.
// It knows no formula.

#include <torch/library.h>

#include "autograd.h"
#include "experts.h"
#include "plain_call.h"
#include "whole_mlp.h"

namespace fused_act {
namespace {

// Registers `make(key, for_autograd)` for the CPU's and the GPU's keys. Each kernel notes the one
// that it replaces.
template <typename Make>
void register_kernels(torch::Library& library, const std::string& name, const Make& make) {
  for (const auto device : {c10::DispatchKey::CPU, c10::DispatchKey::CUDA}) {
    for (const auto key :
         {c10::getAutogradKeyFromBackend(c10::toBackendComponent(device)), device}) {
      std::unique_ptr<Kernel> kernel = make(key, key != device);
      auto function = torch::CppFunction::makeFromBoxedFunctor(std::move(kernel));
      library.impl(name.c_str(), torch::dispatch(key, std::move(function)));
    }
  }
}

// Never freed: a graph's backward may come after any number of new definitions, and Python's
// objects must not be freed after Python is.
struct Attached {
  Served served;
  py::object make_entry;
  Table<Launch> table;
  std::optional<Derivative> derivative;
  std::optional<torch::Library> library;
};

Attached* new_attached(const std::string& name, py::object make_entry, size_t capacity,
                       size_t learnable, const AmbientBackend& ambient) {
  const auto op = find_op(name);
  auto* self = new Attached{
      {op, {op.schema(), learnable}, ambient}, std::move(make_entry), Table<Launch>(capacity)};
  self->library.emplace(torch::Library::IMPL, name.substr(0, name.find(':')), std::nullopt,
                        __FILE__, __LINE__);
  return self;
}

Attached* attach(const std::string& name, py::object make_entry,
                 std::optional<std::tuple<std::string, bool, py::object>> derivative,
                 size_t capacity, size_t learnable, const AmbientBackend& ambient) {
  auto* self = new_attached(name, std::move(make_entry), capacity, learnable, ambient);
  const Derivative* own = nullptr;
  if (derivative) {
    const auto& [backward_name, saves_output, earlier] = *derivative;
    own = &self->derivative.emplace(Derivative{backward_name, saves_output, earlier, self->table});
  }
  auto& library = *self->library;
  register_kernels(library, name, [&](auto key, bool for_autograd) -> std::unique_ptr<Kernel> {
    if (for_autograd) return std::make_unique<AutogradKernel>(self->served, key, own);
    return std::make_unique<PointwiseKernel>(self->served, key, self->table, self->make_entry);
  });
  return self;
}

Attached* attach_experts(const std::string& name, py::object make_entry, size_t capacity,
                         int64_t max_tokens, const AmbientBackend& ambient) {
  auto* self = new_attached(name, std::move(make_entry), capacity, /*learnable=*/0, ambient);
  register_kernels(*self->library, name, [&](auto key, bool for_autograd) {
    return std::make_unique<ExpertsKernel>(self->served, key, for_autograd, max_tokens, self->table,
                                           self->make_entry);
  });
  return self;
}

// `ops` has each kind's name, and the positions of its schema's tensors among its operands.
void attach_gemms(const std::vector<std::pair<std::string, std::vector<size_t>>>& ops,
                  py::object make_entry, py::object describe_activation, py::object check_formula,
                  size_t capacity, bool saves_owner, const AmbientBackend& ambient) {
  gemms = new Gemms(make_entry, describe_activation, check_formula, capacity, ambient);
  python_saves_owner = saves_owner;
  auto* library = new torch::Library(torch::Library::IMPL, "fused_act", {}, __FILE__, __LINE__);
  for (const auto& each : ops) {
    const auto kind = static_cast<GemmKind>(gemms->ops.size());
    const auto& op = gemms->ops.emplace_back(find_op(each.first));
    const auto* served = new Served{op, {op.schema(), /*learnable=*/0}, ambient};
    register_kernels(*library, each.first, [&](auto key, bool for_autograd) {
      return std::make_unique<GemmKernel>(*served, key, for_autograd, kind, each.second);
    });
  }
}

}  // namespace
}  // namespace fused_act

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  using namespace fused_act;
  using namespace py::literals;
  py::class_<AmbientBackend>(module, "AmbientBackend", py::module_local())
      .def(py::init<py::object, std::string, const std::vector<std::string>&>());
  py::class_<Attached>(module, "Attached", py::module_local())
      .def("redefine", [](Attached& self) { self.table.forget(); })
      .def("detach", [](Attached& self) { self.library.reset(); });
  module.def("attach", &attach, "name"_a, "make_entry"_a, "derivative"_a, "capacity"_a,
             "learnable"_a, "ambient"_a, py::return_value_policy::reference);
  module.def("attach_experts", &attach_experts, "name"_a, "make_entry"_a, "capacity"_a,
             "max_tokens"_a, "ambient"_a, py::return_value_policy::reference);
  module.def("attach_gemms", &attach_gemms, "ops"_a, "make_entry"_a, "describe_activation"_a,
             "check_formula"_a, "capacity"_a, "saves_owner"_a, "ambient"_a);
  module.def("forget_gemms", [] { gemms->forget(); });
  module.def("eager_function", &eager_function);
  module.def("plain_function", &plain_function);
  module.def("mlp_options", &mlp_options);
  module.def("whole_mlp_function", &whole_mlp_function);
}
