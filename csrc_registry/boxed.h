// A call of an op through the dispatcher, of which some arguments are known in advance.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include "call.h"

namespace fused_act {

// The name may end in an overload's, as "aten::sum.dim_IntList" does.
inline c10::OperatorHandle find_op(const std::string& name) {
  const size_t dot = name.find('.');
  const auto overload = dot == std::string::npos ? "" : name.substr(dot + 1);
  return c10::Dispatcher::singleton().findSchemaOrThrow(name.substr(0, dot).c_str(),
                                                        overload.c_str());
}

// The op's arguments, with their defaults, or None. `is_later(position, value)` may take a value
// that stands for one which only each call has.
template <typename IsLater>
torch::jit::Stack read_arguments(const c10::OperatorHandle& op, const py::sequence& positional,
                                 const py::dict& keywords, const IsLater& is_later) {
  torch::jit::Stack stack;
  for (const auto& argument : op.schema().arguments()) {
    const size_t position = stack.size();
    const char* name = argument.name().c_str();
    stack.push_back(argument.default_value().value_or(c10::IValue()));
    if (position >= positional.size() && !keywords.contains(name)) continue;
    const py::object value = position < positional.size() ? py::object(positional[position])
                                                          : py::object(keywords[name]);
    if (!is_later(position, value)) {
      stack.back() = torch::jit::toIValue(value, argument.real_type(), argument.N());
    }
  }
  return stack;
}

inline torch::jit::Stack read_arguments(const c10::OperatorHandle& op, const py::dict& keywords) {
  return read_arguments(op, py::tuple(), keywords, [](size_t, py::handle) { return false; });
}

// What an op or a function returned: a tensor, a list of them, or nothing.
inline Tensors tensors_in(c10::IValue result) {
  if (result.isTensor()) return {std::move(result).toTensor()};
  if (!result.isList()) return {};
  Tensors tensors;
  for (const auto& each : result.toListRef()) tensors.push_back(each.toTensor());
  return tensors;
}

inline py::list to_python(c10::ArrayRef<c10::IValue> arguments) {
  py::list converted;
  for (const auto& argument : arguments) converted.append(torch::jit::toPyObject(argument));
  return converted;
}

// A program's own calls run below autograd and autocast.
struct BelowAutograd {
  const at::AutoDispatchBelowADInplaceOrView below;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
};

}  // namespace fused_act
