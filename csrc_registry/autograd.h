// A pointwise op's first derivative in reverse mode. Every other kind is left to Python.
#pragma once

#include <torch/csrc/autograd/custom_function.h>

#include "table.h"

namespace fused_act {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// What a forward op's autograd needs to know of its formula.
struct Derivative {
  std::string backward_name;
  bool saves_output;
  py::object earlier_backward;  // takes a formula's number, and the backward op's arguments
  const Table<Program>& table;

  variable_list run(int64_t formula, torch::jit::Stack& stack) const {
    if (formula != table.generation()) {  // the op was defined again after its forward
      const py::gil_scoped_acquire locked;
      return earlier_backward(formula, to_python(stack)).cast<variable_list>();
    }
    // From the top of the dispatcher, so that modes, the profiler and a second derivative see it.
    find_op(backward_name).callBoxed(stack);
    return stack[0].toTensorVector();
  }
};

inline void run_below_autograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                               torch::jit::Stack& stack) {
  const at::AutoDispatchBelowADInplaceOrView below;
  op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, &stack);
}

struct Activation : torch::autograd::Function<Activation> {
  // For compiled autograd: the backward only calls an op, and all that it saves is plain data.
  static constexpr bool is_traceable = true;

  static at::Tensor forward(AutogradContext* ctx, at::TensorList inputs, const Call* call,
                            const Derivative* derivative, c10::function_ref<at::Tensor()> run) {
    c10::List<bool> given, needed;
    for (const auto& slot : call->slots) {
      given.push_back(is_given(slot));
      needed.push_back(is_given(slot) && slot.toTensor().requires_grad());
    }
    // In a tuple, or compiled autograd would make the numbers symbolic.
    ctx->saved_data["formula"] = c10::ivalue::Tuple::create(reinterpret_cast<int64_t>(derivative),
                                                            derivative->table.generation());
    ctx->saved_data["options"] = c10::ivalue::Tuple::create(call->options.vec());
    ctx->saved_data["given"] = std::move(given);
    ctx->saved_data["needed"] = std::move(needed);
    ctx->set_materialize_grads(false);
    const bool needs_output = derivative->saves_output && !is_given(call->row_scale);

    auto output = run();  // which takes the call's arguments off the stack
    auto saved = inputs.vec();
    if (needs_output) saved[0] = output;
    ctx->save_for_backward(std::move(saved));
    return output;
  }

  static variable_list backward(AutogradContext* ctx, variable_list grads) {
    const auto saved = ctx->get_saved_variables();
    variable_list gradients(saved.size() + 3);  // the last three for forward's other arguments
    if (!grads[0].defined()) return gradients;

    const auto given = ctx->saved_data["given"].toBoolList();
    const auto needed = ctx->saved_data["needed"].toBoolList();
    const auto& options = ctx->saved_data["options"].toTupleRef().elements();
    torch::jit::Stack stack{std::move(grads[0])};
    for (size_t slot = 0, input = 0; slot < given.size(); ++slot) {
      stack.push_back(given[slot] ? c10::IValue(saved[input++]) : c10::IValue());
    }
    stack.insert(stack.end(), options.begin(), options.end());
    torch::jit::push(stack, /*output_mask=*/needed, /*return_value=*/false);
    const auto& formula = ctx->saved_data["formula"].toTupleRef().elements();
    const auto* derivative = reinterpret_cast<const Derivative*>(formula[0].toInt());

    const auto results = derivative->run(formula[1].toInt(), stack);
    for (size_t slot = 0, input = 0, result = 0; slot < given.size(); input += given[slot++]) {
      if (needed[slot]) gradients[input] = results[result++];
    }
    return gradients;
  }
};

class AutogradKernel final : public Kernel {
 public:
  // A backward op has no `derivative`: its own runs through ATen, from Python.
  AutogradKernel(const Served& served, c10::DispatchKey key, const Derivative* derivative)
      : Kernel(served, key), derivative_(derivative) {}

 private:
  bool serve(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
             torch::jit::Stack& stack) override {
    if (!is_plain(keys)) return false;
    const Call call(schema_, stack);
    bool needs_gradient = false;
    for (const auto& tensor : call.tensors) {
      if (has_tangent(tensor)) return false;
      needs_gradient |= tensor.requires_grad();
    }
    if (!needs_gradient || !at::GradMode::is_enabled()) {
      run_below_autograd(op, keys, stack);
      return true;
    }

    // The back end is settled here: the backward may run on another thread, or after a block.
    if (!derivative_ || !ambient_.settle(schema_, stack)) return false;
    const auto run = [&] {
      run_below_autograd(op, keys, stack);
      return torch::jit::pop(stack).toTensor();
    };
    stack.emplace_back(Activation::apply(at::TensorList(call.tensors), &call, derivative_,
                                         c10::function_ref<at::Tensor()>(run)));
    return true;
  }

  const Derivative* const derivative_;
};

}  // namespace fused_act
