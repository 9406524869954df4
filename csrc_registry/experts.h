// A few tokens through their experts, as fused_act/ops/experts/few_rows.py has them in Python.
#pragma once

#include "table.h"

namespace fused_act {

class ExpertsKernel final : public Kernel {
 public:
  ExpertsKernel(const Served& served, c10::DispatchKey key, bool for_autograd, int64_t max_tokens,
                Table<Launch>& table, const py::object& make_entry)
      : Kernel(served, key),
        for_autograd_(for_autograd),
        max_tokens_(max_tokens),
        table_(table),
        make_entry_(make_entry) {}

 private:
  static constexpr size_t kStreamed = 3;  // x, the routing and the scales, which must be dense

  bool serve(const c10::OperatorHandle&, c10::DispatchKeySet keys,
             torch::jit::Stack& stack) override {
    if (for_autograd_ && !is_plain(keys)) return false;
    const auto arguments = torch::jit::last(stack, schema_.size);
    const size_t learnable = schema_.tensors - 1;
    if (!is_few(arguments[0]) || !arguments[learnable].toListRef().empty()) return false;
    if (!ambient_.settle(schema_, stack)) return false;
    Tensors operands(learnable);
    Bytes key;
    for (size_t i = 0; i < learnable; ++i) {
      key.add(is_given(arguments[i]));
      if (!is_given(arguments[i])) continue;
      const auto& tensor = operands[i] = arguments[i].toTensor();
      const bool records = at::GradMode::is_enabled() && tensor.requires_grad();
      if (for_autograd_ && (records || has_tangent(tensor))) return false;
      if (i < kStreamed && !(tensor.is_contiguous() && is_aligned(tensor))) return false;
      key.add_kind(tensor), key.add(is_aligned(tensor));
      key.add_all(tensor.sizes()), key.add_all(tensor.strides());
    }
    for (const auto& option : arguments.slice(schema_.tensors)) key.add_option(option);
    const auto launch = table_.find_or_make(key, [&]() -> std::optional<Launch> {
      const py::object entry = make_entry_(to_python(arguments));
      if (entry.is_none()) return std::nullopt;
      return read_launch(entry, /*rows=*/1);
    });
    return launch && finish(stack, launch->run(operands, /*row_dims=*/0));
  }

  // Larger calls stay out of the table, where each token count has an entry.
  bool is_few(const c10::IValue& argument) const {
    if (!is_given(argument)) return false;
    const auto& x = argument.toTensor();
    return x.dim() && x.numel() <= max_tokens_ * x.size(-1);
  }

  const bool for_autograd_;
  const int64_t max_tokens_;
  Table<Launch>& table_;
  const py::object& make_entry_;
};

}  // namespace fused_act
