// The GEMM ops below autograd, as fused_act/ops/gemm/gemm_ops.py has them in Python.
#pragma once

#include <ATen/ops/linear.h>
#include <ATen/ops/matmul.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/sum.h>

#include "table.h"

namespace fused_act {

enum GemmKind { kLinearAct, kMlp, kForBackward, kBackward, kBackwardSums, kPairedMatmul };
// Positions in `MlpOperands`, in `BackwardOperands` and in `PairedOperands`.
enum : size_t { kX, kWIn, kBIn, kWUp, kBUp, kWOut, kBOut, kMlpOperands };
enum : size_t { kGrad, kBackwardWeight, kSavedX, kSavedUp };
enum : size_t { kGateWeight = 1, kGradUp, kUpWeight };
// Every op's options start with activation, scalars, layout, precision and backend.
enum : size_t { kBackend = 4, kSharedOptions, kRecompute = 5, kReturnValue = 5, kOutputMask };
using Options = c10::ArrayRef<c10::IValue>;

// As `GemmProblem.m_bucket`.
inline int64_t bucket_of(int64_t rows) {
  const int64_t step = rows <= 16 ? 16 : rows <= 1024 ? 32 : 128;
  return (rows + step - 1) / step * step;
}

inline at::Tensor as_matrix(const at::Tensor& tensor) {
  if (tensor.dim() == 2) return tensor;
  const auto width = tensor.sym_size(-1);  // never 0, since Python serves empty tensors
  return tensor.reshape_symint({tensor.sym_numel() / width, width});
}

inline at::Tensor with_rows_of(const at::Tensor& matrix, const at::Tensor& like) {
  if (like.dim() == 2) return matrix;
  c10::SymDimVector sizes(like.sym_sizes());
  sizes.back() = matrix.sym_size(1);
  return matrix.view_symint(sizes);
}

inline at::Tensor linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) {
  return at::linear(x, weight, bias.defined() ? bias.contiguous() : bias);
}

// Calls an op from the top of the dispatcher. Tensors that are not given become None.
inline Tensors call_op(const c10::OperatorHandle& op, c10::ArrayRef<at::Tensor> tensors,
                       Options options, Options more = {}) {
  torch::jit::Stack stack(op.schema().arguments().size() - options.size() - more.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i].defined()) stack[i] = tensors[i];
  }
  for (const auto group : {options, more}) stack.insert(stack.end(), group.begin(), group.end());
  op.callBoxed(stack);
  if (stack[0].isTensor()) return {std::move(stack[0]).toTensor()};
  const auto results = stack[0].toTensorVector();
  return {results.begin(), results.end()};
}

inline std::vector<c10::IValue> read_options(const c10::OperatorHandle& op, const py::dict& given) {
  std::vector<c10::IValue> options;
  for (const auto& argument : op.schema().arguments()) {
    if (!argument.kwarg_only()) continue;
    const char* name = argument.name().c_str();
    options.push_back(given.contains(name) ? torch::jit::toIValue(given[name], argument.type())
                                           : argument.default_value().value());
  }
  return options;
}

inline c10::OperatorHandle find_op(const std::string& name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "");
}

// The pointwise ops that a GEMM op's options name.
struct PointwiseOps {
  c10::OperatorHandle forward_op, backward_op;
  std::vector<c10::IValue> options;  // the forward's, with which the backward's start
  bool saves_output;

  at::Tensor forward(c10::ArrayRef<at::Tensor> inputs) const {
    return call_op(forward_op, inputs, options)[0];
  }

  Tensors backward(const at::Tensor& grad, c10::ArrayRef<at::Tensor> saved, bool value) const {
    Tensors tensors{grad};
    tensors.append(saved.begin(), saved.end());
    return call_op(backward_op, tensors, options, {/*output_mask=*/c10::IValue(), value});
  }
};

// A call that has passed its checks.
struct GemmEntry {
  std::optional<Launch> fused;
};

class Gemms {
 public:
  Gemms(py::object make_entry, py::object describe_activation, py::object check_formula,
        size_t capacity, AmbientBackend ambient)
      : ambient(std::move(ambient)),
        make_entry_(std::move(make_entry)),
        describe_activation_(std::move(describe_activation)),
        check_formula_(std::move(check_formula)),
        entries_(capacity),
        activations_(capacity) {}

  std::vector<c10::OperatorHandle> ops;  // by their kind
  const AmbientBackend ambient;

  void forget() {
    entries_.forget();
    activations_.forget();
  }

  int64_t generation() const { return entries_.generation(); }

  // Raises if the activation has changed since the forward.
  void check_formula(int64_t then, Options options) const {
    if (then == generation()) return;
    const py::gil_scoped_acquire locked;
    check_formula_(then, to_python(options));
  }

  std::shared_ptr<const PointwiseOps> activation(Options options) {
    Bytes key;
    const auto shared = options.slice(0, kSharedOptions);
    for (const auto& option : shared) key.add_option(option);
    return activations_.find_or_make(key, [&]() -> std::optional<PointwiseOps> {
      const py::object found = describe_activation_(to_python(shared));
      if (found.is_none()) return std::nullopt;
      const auto [forward, backward, given, saves_output] =
          found.cast<std::tuple<std::string, std::string, py::dict, bool>>();
      const auto op = find_op(forward);
      return PointwiseOps{op, find_op(backward), read_options(op, given), saves_output};
    });
  }

  // For options that have passed their checks before.
  std::shared_ptr<const PointwiseOps> checked_activation(Options options) {
    auto pointwise = activation(options);
    TORCH_CHECK(pointwise, options[0], " was defined again. Repeat the forward.");
    return pointwise;
  }

  // Null if the call is bad or unusual. Makes the operands that have the call's rows dense.
  std::shared_ptr<const GemmEntry> entry(GemmKind kind, Tensors& operands, Options options,
                                         bool under_autocast = false, bool checks_only = false) {
    if (!operands[0].defined() || !operands[0].dim()) return nullptr;
    const at::DimVector leading(operands[0].sizes().slice(0, operands[0].dim() - 1));
    const int64_t rows = c10::multiply_integers(leading);
    Bytes key;
    key.add(kind), key.add(under_autocast), key.add(checks_only), key.add(bucket_of(rows));
    for (size_t i = 0; i < operands.size(); ++i) {
      auto& tensor = operands[i];
      key.add(tensor.defined());
      if (!tensor.defined()) continue;
      if (!tensor.numel()) return nullptr;
      key.add_kind(tensor);
      if (has_rows(kind, i)) {
        const auto sizes = tensor.sizes();
        if (sizes.size() != leading.size() + 1) return nullptr;
        if (!std::equal(leading.begin(), leading.end(), sizes.begin())) return nullptr;
        key.add(sizes.back());
        if (!tensor.is_contiguous() || !is_aligned(tensor)) {
          tensor = tensor.clone(at::MemoryFormat::Contiguous);
        }
      } else {
        key.add_all(tensor.sizes()), key.add_all(tensor.strides()), key.add(is_aligned(tensor));
      }
    }
    for (const auto& option : options) key.add_option(option);
    return entries_.find_or_make(key, [&]() -> std::optional<GemmEntry> {
      // As a matrix, so that the entry serves every rank.
      std::vector<at::Tensor> examples(operands.begin(), operands.end());
      for (size_t i = 0; i < examples.size(); ++i) {
        if (examples[i].defined() && has_rows(kind, i)) examples[i] = examples[i].view({rows, -1});
      }
      const py::object found =
          make_entry_(int{kind}, examples, to_python(options), under_autocast, checks_only);
      if (found.is_none()) return std::nullopt;
      if (py::isinstance<py::bool_>(found)) return GemmEntry{};
      return GemmEntry{read_launch(found, rows)};
    });
  }

  // The outputs of a checked call. Those of `kMlp` are linear_act's.
  std::optional<Tensors> run(GemmKind kind, const GemmEntry& entry, const Tensors& operands,
                             Options options) {
    if (entry.fused) return entry.fused->run(operands, operands[0].dim() - 1);
    auto outputs = unfused(kind, operands, options);
    for (auto& output : outputs) output = output.contiguous();
    return outputs;
  }

 private:
  static bool has_rows(GemmKind kind, size_t position) {
    if (kind == kPairedMatmul) return position == kGrad || position == kGradUp;
    return kind >= kBackward ? position != kBackwardWeight : position == kX;
  }

  Tensors unfused(GemmKind kind, const Tensors& operands, Options options) {
    if (kind == kPairedMatmul) {
      auto total = at::mm(as_matrix(operands[kGrad]), operands[kGateWeight]);
      total.addmm_(as_matrix(operands[kGradUp]), operands[kUpWeight]);
      return {with_rows_of(total, operands[kGrad])};
    }
    const auto pointwise = checked_activation(options);
    if (kind >= kBackward) {
      const auto saved =
          c10::ArrayRef<at::Tensor>(operands).slice(kSavedX, 1 + operands[kSavedUp].defined());
      auto results = pointwise->backward(at::matmul(operands[kGrad], operands[kBackwardWeight]),
                                         saved, options[kReturnValue].toBool());
      const bool biased = kind == kBackwardSums && options[kOutputMask].toListRef()[0].toBool();
      for (size_t i = 0; biased && i < saved.size(); ++i) {
        results.push_back(as_matrix(results[i]).sum(0));
      }
      return results;
    }
    Tensors results{linear(operands[kX], operands[kWIn], operands[kBIn])};
    if (operands[kWUp].defined()) {
      results.push_back(linear(operands[kX], operands[kWUp], operands[kBUp]));
    }
    auto value = pointwise->forward(results);
    if (kind != kForBackward) results.clear();
    results.push_back(std::move(value));
    return results;
  }

  const py::object make_entry_, describe_activation_, check_formula_;
  Table<GemmEntry> entries_;
  Table<PointwiseOps> activations_;
};

// Set once, before any call. It is never freed, since it holds Python's objects.
inline Gemms* gemms = nullptr;

// A GEMM's own matmuls run below autograd and autocast.
struct BelowAutograd {
  const at::AutoDispatchBelowADInplaceOrView below;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
};

}  // namespace fused_act
