// First derivatives in reverse mode. Every other kind is fused_act/ops/autograd.py's.
#pragma once

#include <torch/csrc/autograd/custom_function.h>

#include "table.h"

namespace fused_act {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// What a forward op's autograd needs to know of its formula.
struct Derivative {
  c10::IValue backward_name;
  bool saves_output;
};

inline void run_below_autograd(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                               torch::jit::Stack& stack) {
  const at::AutoDispatchBelowADInplaceOrView below;
  op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, &stack);
}

struct Activation : torch::autograd::Function<Activation> {
  // For compiled autograd: the backward only calls an op, and all that it saves is plain data.
  static constexpr bool is_traceable = true;

  // `inputs` lead the call's arguments, without gaps.
  static at::Tensor forward(AutogradContext* ctx, at::TensorList inputs, const Call* call,
                            const Derivative* derivative, c10::function_ref<at::Tensor()> run) {
    c10::List<bool> needed;
    for (size_t i = 0; i < call->arguments.size() - call->options.size(); ++i) {
      needed.push_back(i < inputs.size() && inputs[i].requires_grad());
    }
    ctx->saved_data["op"] = derivative->backward_name;
    ctx->saved_data["options"] = c10::ivalue::Tuple::create(call->options.vec());
    ctx->saved_data["needed"] = std::move(needed);
    ctx->set_materialize_grads(false);
    auto output = run();
    ctx->save_for_backward(derivative->saves_output ? variable_list{output} : inputs.vec());
    return output;
  }

  static variable_list backward(AutogradContext* ctx, variable_list grads) {
    const auto saved = ctx->get_saved_variables();
    // An op that saves its output has one input. The last three are forward's other arguments.
    variable_list gradients(saved.size() + 3);
    if (!grads[0].defined()) return gradients;

    const auto needed = ctx->saved_data["needed"].toBoolList();
    const auto& options = ctx->saved_data["options"].toTupleRef().elements();
    torch::jit::Stack stack{std::move(grads[0])};
    stack.insert(stack.end(), saved.begin(), saved.end());
    stack.resize(1 + needed.size());
    stack.insert(stack.end(), options.begin(), options.end());
    torch::jit::push(stack, /*output_mask=*/needed, /*return_value=*/false);
    // From the top of the dispatcher, so that modes, the profiler and a second derivative see it.
    const auto& name = ctx->saved_data["op"].toStringRef();
    c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "").callBoxed(stack);

    const auto results = stack[0].toListRef();
    for (size_t i = 0, next = 0; i < saved.size(); ++i) {
      if (needed[i]) gradients[i] = results[next++].toTensor();
    }
    return gradients;
  }
};

class AutogradKernel final : public Kernel {
 public:
  // A backward op has no `derivative`: its own runs through ATen, from Python.
  AutogradKernel(const c10::OperatorHandle& op, c10::DispatchKey key, const AmbientBackend& ambient,
                 std::optional<Derivative> derivative)
      : Kernel(op, key, ambient), derivative_(std::move(derivative)) {}

 private:
  bool serve(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
             torch::jit::Stack& stack) override {
    // Anything else is a mode, a tensor subclass or a torch.func transform.
    const auto below = (keys & c10::after_autograd_keyset).highestPriorityTypeId();
    if (below != c10::DispatchKey::CPU && below != c10::DispatchKey::CUDA) return false;

    const Call call(schema_, stack);
    bool needs_gradient = false;
    for (const auto& tensor : call.tensors) {
      if (tensor._fw_grad(/*level=*/0).defined()) return false;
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
    stack.emplace_back(Activation::apply(at::TensorList(call.tensors), &call, &*derivative_,
                                         c10::function_ref<at::Tensor()>(run)));
    return true;
  }

  const std::optional<Derivative> derivative_;
};

}  // namespace fused_act
