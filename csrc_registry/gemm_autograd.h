// The graph that linear_act and mlp record. fused_act/ops/gemm/backward.py has it in Python, and
// explains it. Both save the same tensors in the same order.
#pragma once

#include <ATen/SavedTensorHooks.h>
#include <ATen/ops/alias.h>
#include <torch/csrc/autograd/custom_function.h>

#include <list>

#include "gemm.h"

namespace fused_act {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using MaybeTensor = std::optional<at::Tensor>;

// Whether Python's graph saves an empty tensor that keeps its node alive.
inline bool python_saves_owner = false;

inline bool requires_grad(const at::Tensor& tensor) {
  return tensor.defined() && tensor.requires_grad();
}

// F.linear saves views, which keep their memory when something assigns to a tensor's .data.
inline at::Tensor alias_of(const at::Tensor& tensor) {
  return tensor.defined() ? at::alias(tensor) : tensor;
}

inline bool is_transposed(const at::Tensor& weight) {
  return weight.defined() && weight.stride(0) == 1 && weight.stride(1) != 1;
}

// In the weight's own layout, as autograd would otherwise copy it into that.
inline at::Tensor weight_gradient(const at::Tensor& grad, const at::Tensor& x, bool transposed) {
  return transposed ? at::mm(x.t(), grad).t() : at::mm(grad.t(), x);
}

inline at::Tensor placeholder(const at::Tensor& like, const at::Tensor& weight) {
  at::DimVector sizes(like.sizes());
  sizes.back() = weight.size(0);
  return like.new_empty_strided(sizes, at::DimVector(sizes.size(), 0));
}

// A bias's gradient is summed in the kernel that writes its pre-activation's. It waits here for the
// bias's own node, on the same thread. That thread may run other backward passes in between.
class ColumnSums {
 public:
  static void offer(const at::Tensor& gradient, at::Tensor sums) {
    if (gradient.is_inference()) return;  // It has no version.
    waiting().remove_if([](const Offer& each) { return each.gradient.expired(); });
    waiting().push_back({Weak(gradient.getIntrusivePtr()), gradient._version(), std::move(sums)});
  }

  static at::Tensor of(const at::Tensor& gradient) {
    for (auto each = waiting().begin(); each != waiting().end(); ++each) {
      if (each->gradient._unsafe_get_target() != gradient.unsafeGetTensorImpl()) continue;
      auto found = std::move(*each);
      waiting().erase(each);
      // Autograd may have added another gradient to this one in place.
      if (found.version == gradient._version()) return std::move(found.sums);
      break;
    }
    return as_matrix(gradient).sum(0);
  }

 private:
  using Weak = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  struct Offer {
    Weak gradient;
    int64_t version;
    at::Tensor sums;
  };

  // Never freed, since a thread may end after CUDA has.
  static std::list<Offer>& waiting() {
    thread_local auto* offers = new std::list<Offer>();
    return *offers;
  }
};

// Turns autocast off, and autograd too unless the gradients are differentiated. It must start after
// the saved tensors are unpacked, since that is when a checkpoint recomputes.
class BackwardScope {
 public:
  explicit BackwardScope(const variable_list& grads) {
    if (!at::GradMode::is_enabled() && std::none_of(grads.begin(), grads.end(), has_tangent)) {
      below_.emplace();
    }
  }

 private:
  const c10::impl::ExcludeDispatchKeyGuard no_autocast_{c10::autocast_dispatch_keyset};
  std::optional<at::AutoDispatchBelowADInplaceOrView> below_;
};

// Compiled autograd traces each backward. So all that a node saves besides tensors is in one tuple,
// whose numbers it leaves constant, and which has no list, as it could not hash one.
template <typename Node>
struct GemmNode : torch::autograd::Function<Node> {
  static constexpr bool is_traceable = true;
};

struct InputGradient : GemmNode<InputGradient> {
  static variable_list forward(AutogradContext* ctx, const at::Tensor& /*x*/,
                               const Tensors* results, const Tensors* weights,
                               const c10::IValue* backend) {
    ctx->save_for_backward({weights->begin(), weights->end()});
    ctx->saved_data["backend"] = *backend;
    ctx->set_materialize_grads(false);
    return {results->begin(), results->end()};
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const auto weights = ctx->get_saved_variables();
    const BackwardScope scope(grads);
    variable_list gradients(4);
    if (grads[0].defined() && grads[1].defined()) {
      gradients[0] =
          call_op(gemms->ops[kPairedMatmul], {grads[0], weights[0], grads[1], weights[1]},
                  {"linear", {}, "gate_up", "accurate", ctx->saved_data["backend"]})[0];
    } else if (const size_t i = grads[1].defined(); grads[i].defined()) {
      gradients[0] = with_rows_of(at::mm(as_matrix(grads[i]), weights[i]), grads[i]);
    }
    return gradients;
  }
};

struct Projection : GemmNode<Projection> {
  struct Known {
    at::Tensor result, x, weight;  // The last two are saved, if they are given.
    bool from_x;
  };

  static at::Tensor forward(AutogradContext* ctx, const at::Tensor& /*source*/,
                            const at::Tensor& weight, const MaybeTensor& bias, const Known* known) {
    ctx->save_for_backward({known->x, known->weight});
    ctx->saved_data["flags"] =
        c10::ivalue::Tuple::create(known->from_x, bias->defined(), is_transposed(weight));
    ctx->set_materialize_grads(false);
    return known->result;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    variable_list gradients(4);
    const auto& grad = grads[0];
    if (!grad.defined()) return gradients;
    const auto saved = ctx->get_saved_variables();
    const BackwardScope scope(grads);
    const auto& flags = ctx->saved_data["flags"].toTupleRef().elements();
    const bool from_x = flags[0].toBool(), biased = flags[1].toBool();
    const auto matrix = as_matrix(grad);
    if (ctx->needs_input_grad(0)) {
      gradients[0] = from_x ? with_rows_of(at::mm(matrix, saved[1]), grad) : grad;
    }
    if (ctx->needs_input_grad(1)) {
      gradients[1] = weight_gradient(matrix, as_matrix(saved[0]), flags[2].toBool());
    }
    if (biased && ctx->needs_input_grad(2)) gradients[2] = ColumnSums::of(grad);
    return gradients;
  }
};

// What the activation's backward knows of its forward, besides the saved tensors.
struct Setup {
  std::vector<c10::IValue> options;  // the shared ones
  int64_t generation, weights;
  bool saves_output, recompute, has_last_bias, sums_biases, last_is_transposed;

  c10::IValue packed() const {
    auto items = options;
    if (items[1].isList()) items[1] = c10::ivalue::Tuple::create(items[1].toListRef().vec());
    torch::jit::push(items, generation, weights, saves_output, recompute, has_last_bias,
                     sums_biases, last_is_transposed);
    return c10::ivalue::Tuple::create(std::move(items));
  }

  static Setup unpacked(const c10::IValue& tuple) {
    const Options items = tuple.toTupleRef().elements().asArrayRef();
    auto options = items.slice(0, kSharedOptions).vec();
    if (options[1].isTuple()) {
      c10::List<double> scalars;
      for (const auto& each : options[1].toTupleRef().elements())
        scalars.push_back(each.toDouble());
      options[1] = std::move(scalars);
    }
    const auto own = items.slice(kSharedOptions);
    return {std::move(options), own[0].toInt(),  own[1].toInt(),  own[2].toBool(),
            own[3].toBool(),    own[4].toBool(), own[5].toBool(), own[6].toBool()};
  }
};

// The activation, and any last projection.
struct ActivationOutput : GemmNode<ActivationOutput> {
  struct Known {
    Setup setup;
    at::Tensor value, w_out;
    Tensors saved;
    bool hooked;  // whether saved-tensor hooks are on. The last matmul then has its own node.
  };

  static variable_list forward(AutogradContext* ctx, at::TensorList /*preactivations*/,
                               const MaybeTensor& w_out, const MaybeTensor& b_out,
                               const Known* known) {
    const auto& [setup, value, saved_w_out, saved, hooked] = *known;
    const bool owner = hooked && python_saves_owner;
    variable_list to_save{saved_w_out, owner ? saved[0].new_empty({0}) : at::Tensor()};
    to_save.insert(to_save.end(), saved.begin(), saved.end());
    ctx->save_for_backward(std::move(to_save));
    ctx->saved_data["setup"] = setup.packed();
    ctx->set_materialize_grads(false);
    if (!w_out->defined()) return {value};
    const BelowAutograd below;
    variable_list outputs{hooked ? placeholder(value, *w_out) : linear(value, *w_out, *b_out)};
    // As an output, a saved value has the history that a second derivative needs.
    if (setup.saves_output && !setup.recompute) outputs.push_back(value);
    return outputs;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const auto setup = Setup::unpacked(ctx->saved_data["setup"]);
    variable_list gradients(setup.weights + 3);
    const bool through_value = grads.size() > 1 && grads[1].defined();
    if (!grads[0].defined() && !through_value) return gradients;
    const auto all = ctx->get_saved_variables();
    const BackwardScope scope(grads);
    const auto& w_out = all[0];
    const Tensors saved(all.begin() + 2, all.end());
    gemms->check_formula(setup.generation, setup.options);
    if (w_out.defined() && grads[0].defined()) {
      through_last_projection(ctx, setup, grads[0].contiguous(), w_out, saved, gradients);
    }
    if (!w_out.defined() || through_value) {
      const auto own =
          gemms->checked_activation(setup.options)->backward(grads.back(), saved, false);
      for (size_t i = 0; i < own.size(); ++i) {
        gradients[i] = gradients[i].defined() ? gradients[i] + own[i] : own[i];
      }
    }
    return gradients;
  }

 private:
  static void through_last_projection(AutogradContext* ctx, const Setup& setup,
                                      const at::Tensor& grad, const at::Tensor& w_out,
                                      Tensors saved, variable_list& gradients) {
    const size_t weights = setup.weights;
    const bool needs_inputs = ctx->needs_input_grad({{0, weights}});
    const bool needs_w_out = ctx->needs_input_grad(weights);
    at::Tensor value = setup.saves_output ? saved[0] : at::Tensor();
    if (setup.recompute && (needs_inputs || needs_w_out)) {
      saved.push_back(/*after=*/grad);
      saved = call_op(gemms->ops[kForBackward], saved, setup.options);
      value = saved.pop_back_val();
      if (setup.saves_output) saved = {value};
    }
    if (needs_inputs) {
      const bool return_value = needs_w_out && !value.defined();
      // A second derivative needs sums with a history.
      const bool biased = setup.sums_biases && !at::GradMode::is_enabled();
      Tensors operands{grad, w_out};
      operands.append(saved.begin(), saved.end());
      auto results = biased
                         ? call_op(gemms->ops[kBackwardSums], operands, setup.options,
                                   {return_value, c10::List<bool>({true})})
                         : call_op(gemms->ops[kBackward], operands, setup.options, {return_value});
      if (return_value) value = results[weights];
      for (size_t i = 0; i < weights; ++i) {
        gradients[i] = results[i];
        if (biased) ColumnSums::offer(results[i], results[weights + return_value + i]);
      }
    }
    const auto matrix = as_matrix(grad);
    if (needs_w_out) {
      if (!value.defined()) value = gemms->checked_activation(setup.options)->forward(saved);
      gradients[weights] = weight_gradient(matrix, as_matrix(value), setup.last_is_transposed);
    }
    if (setup.has_last_bias && ctx->needs_input_grad(weights + 1)) {
      gradients[weights + 1] = matrix.sum(0);
    }
  }
};

struct LastMatmul : GemmNode<LastMatmul> {
  static at::Tensor forward(AutogradContext*, const at::Tensor& /*placeholder*/,
                            const Tensors* known) {
    const BelowAutograd below;
    return linear((*known)[0], (*known)[1], (*known)[2]);
  }

  static variable_list backward(AutogradContext*, const variable_list& grads) {
    return {grads[0], {}};
  }
};

// `computed` has any pre-activations, and then the value.
inline at::Tensor record(const Tensors& operands, Tensors computed, Setup setup) {
  const auto& x = operands[kX];
  const auto value = computed.pop_back_val();
  const bool paired = operands[kWUp].defined(), needs_x = x.requires_grad();
  const auto saved_x = x.dim() == 2 ? x : at::alias(x);
  Tensors weights, preactivations = std::move(computed);
  for (const size_t i : {kWIn, kWUp}) {
    if (!operands[i].defined()) continue;
    weights.push_back(needs_x || setup.recompute ? at::alias(operands[i]) : at::Tensor());
    if (preactivations.size() < weights.size()) {
      preactivations.push_back(placeholder(value, operands[i]));
    }
  }
  if (paired && needs_x) {
    const auto shares =
        InputGradient::apply(x, &preactivations, &weights, &setup.options[kBackend]);
    preactivations.assign(shares.begin(), shares.end());
  }
  for (size_t i = 0; i < weights.size(); ++i) {
    const auto &weight = operands[kWIn + 2 * i], &bias = operands[kBIn + 2 * i];
    if (paired && !weight.requires_grad() && !requires_grad(bias)) continue;
    const Projection::Known known{preactivations[i].tensor_data(),
                                  weight.requires_grad() ? saved_x : at::Tensor(),
                                  !paired && needs_x ? weights[i] : at::Tensor(), !paired};
    preactivations[i] =
        Projection::apply(paired ? preactivations[i] : x, weight, MaybeTensor(bias), &known);
  }

  Tensors saved = preactivations;
  if (setup.recompute) {
    saved = {saved_x, weights[0], alias_of(operands[kBIn]), paired ? weights[1] : at::Tensor(),
             alias_of(operands[kBUp])};
  } else if (setup.saves_output) {
    saved = {value};
  }
  const auto &w_out = operands[kWOut], &b_out = operands[kBOut];
  const bool hooked = at::SavedTensorDefaultHooks::get_hooks().has_value();
  const ActivationOutput::Known known{std::move(setup), value, alias_of(w_out), std::move(saved),
                                      hooked};
  const auto result = ActivationOutput::apply(at::TensorList(preactivations), MaybeTensor(w_out),
                                              MaybeTensor(b_out), &known)[0];
  if (!hooked || !w_out.defined()) return result;
  const Tensors last{value, w_out, b_out};
  return LastMatmul::apply(result, &last);
}

// linear_act or mlp, with its graph. Returns nothing for a call that Python must serve.
inline MaybeTensor differentiable(Tensors operands, Options options, bool records,
                                  bool under_autocast = false) {
  const bool last = operands[kWOut].defined();
  const auto needs = [&](size_t end) {
    return records && std::any_of(operands.begin(), operands.begin() + end, requires_grad);
  };
  const bool recompute = last && options[kRecompute].toBool();
  // If only the last projection requires grad, the value is all that the backward needs.
  const bool has_graph = needs(recompute ? kMlpOperands : kWOut);
  auto& x = operands[kX];
  if (has_graph && x.defined() && x.dim() > 2 && !x.is_contiguous()) {  // F.linear saves a copy too
    x = as_matrix(x).view(x.sizes());
  }

  const auto shared = options.slice(0, kSharedOptions);
  const int64_t generation = gemms->generation();
  std::shared_ptr<const PointwiseOps> pointwise;
  std::optional<Tensors> computed;
  {
    const BelowAutograd below;
    Tensors dense = operands;
    auto kind = last ? kMlp : kLinearAct;
    if (has_graph && !(pointwise = gemms->activation(shared))) return std::nullopt;
    const bool stores = has_graph && !recompute && !pointwise->saves_output;
    auto entry = gemms->entry(kind, dense, shared, under_autocast, /*checks_only=*/stores);
    if (entry && stores) {
      dense.resize(kWOut);
      entry = gemms->entry(kind = kForBackward, dense, shared);
    }
    if (!entry) return std::nullopt;
    if (!(computed = gemms->run(kind, *entry, dense, shared))) return std::nullopt;
    if (!needs(kMlpOperands)) {
      const auto& value = computed->back();
      return last ? linear(value, operands[kWOut], operands[kBOut]) : value;
    }
  }
  if (!has_graph) return linear(computed->back(), operands[kWOut], operands[kBOut]);
  return record(
      operands, std::move(*computed),
      {shared.vec(), generation, 1 + operands[kWUp].defined(), pointwise->saves_output, recompute,
       operands[kBOut].defined(), requires_grad(operands[kBIn]) || requires_grad(operands[kBUp]),
       is_transposed(operands[kWOut])});
}

}  // namespace fused_act
