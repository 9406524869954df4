// Takes Python out of a repeated call of our ops. It runs the programs and records the graphs that
// Python describes, and so knows no formula and no MLP.

#include <torch/library.h>

#include "autograd.h"
#include "patched_module.h"
#include "plain_call.h"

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
  Table<Program> table;
  std::optional<Derivative> derivative;
  std::optional<torch::Library> library;
};

Attached* attach(const std::string& name, py::object make_entry,
                 std::optional<std::tuple<std::string, bool, py::object>> derivative,
                 size_t capacity, size_t learnable, const AmbientBackend& ambient) {
  const auto op = find_op(name);
  auto* self = new Attached{
      {op, {op.schema(), learnable}, ambient}, std::move(make_entry), Table<Program>(capacity)};
  self->library.emplace(torch::Library::IMPL, name.substr(0, name.find(':')), std::nullopt,
                        __FILE__, __LINE__);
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

void attach_bucketed(const std::string& name, py::object make_entry,
                     std::vector<int64_t> least_ranks, BucketWidths widths, size_t capacity,
                     const AmbientBackend& ambient) {
  const auto handle = find_op(name);
  auto* op = bucketed_ops[name] =
      new BucketedOp({handle, {handle.schema(), /*learnable=*/0}, ambient}, std::move(make_entry),
                     std::move(least_ranks), std::move(widths), capacity);
  auto* library = new torch::Library(torch::Library::IMPL, "fused_act", {}, __FILE__, __LINE__);
  register_kernels(*library, name, [&](auto key, bool for_autograd) {
    return std::make_unique<BucketedKernel>(*op, key, for_autograd);
  });
}

void forget_bucketed() {
  ++redefinitions;
  for (const auto& [name, op] : bucketed_ops) op->forget();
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
  module.def("attach_bucketed", &attach_bucketed, "name"_a, "make_entry"_a, "least_ranks"_a,
             "widths"_a, "capacity"_a, "ambient"_a);
  module.def("forget_bucketed", &forget_bucketed);
  module.def("eager_call", &EagerCall::make);
  module.def("eager_function", &eager_function);
  module.def("plain_function", &plain_function);
  module.def("module_function", &module_function);
}
