// An op that has a program for each bucket of token counts, and a graph if it needs gradients.
#pragma once

#include <ATen/Context.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/record_function.h>

#include "graph.h"
#include "table.h"

namespace fused_act {

// Up to each limit, so many token counts share a bucket.
using BucketWidths = std::vector<std::pair<int64_t, int64_t>>;

class BucketedOp {
 public:
  // `least_ranks` has, for each tensor, the rank from which it has a row for each token, or 0.
  BucketedOp(Served served, py::object make_entry, std::vector<int64_t> least_ranks,
             BucketWidths widths, size_t capacity)
      : served(std::move(served)),
        make_entry_(std::move(make_entry)),
        least_ranks_(std::move(least_ranks)),
        widths_(std::move(widths)),
        table_(capacity) {}

  const Served served;

  void forget() { table_.forget(); }

  // Returns nothing for a call that Python must serve. The backend must be settled.
  std::optional<Tensors> run(c10::ArrayRef<c10::IValue> arguments, bool records,
                             bool under_autocast = false) {
    Operands operands(least_ranks_.size());
    const at::Tensor* first = nullptr;  // that has a row for each token
    c10::IntArrayRef leading;
    bool learns = false;
    for (size_t i = 0; i < served.schema.tensors; ++i) {
      // An activation's own tensors may be on the CPU, or lie along any dimension.
      if (arguments[i].isList() && !arguments[i].toListRef().empty()) return {};
      if (!is_given(arguments[i])) continue;
      const auto& tensor = operands[i] = arguments[i].toTensor();
      learns |= records && tensor.requires_grad();
      if (first || !follows_tokens(i, tensor)) continue;
      first = &arguments[i].toTensor();
      leading = first->sizes().slice(0, first->dim() - least_ranks_[i]);
    }
    const bool hooked = learns && at::SavedTensorDefaultHooks::get_hooks().has_value();
    Bytes key;
    key.add(under_autocast), key.add(hooked);
    key.add(at::globalContext()._SMCarveout_EXPERIMENTAL().value_or(0));
    if (!first || !add_tensors(key, operands, leading, learns)) return {};
    for (const auto& option : arguments.slice(served.schema.tensors)) key.add_option(option);

    const auto entry = table_.find_or_make(key, [&]() -> std::optional<Entry> {
      const py::object found = make_entry_(with_dtypes(arguments), learns, hooked, under_autocast);
      if (found.is_none()) return std::nullopt;
      if (!learns) return Entry(read_program(found));
      auto& graph = graphs_[found.ptr()];  // Python keeps each description for good.
      return Entry(graph = graph ? graph : read_graph(found));
    });
    if (!entry) return {};
    if (learns) return record(*std::get<const Graph*>(*entry), arguments, hooked);
    const BelowAutograd below;
    for (size_t i = 0; i < operands.size(); ++i) {
      auto& tensor = operands[i];
      if (follows_tokens(i, tensor) && !(tensor.is_contiguous() && is_aligned(tensor))) {
        tensor = tensor.clone(at::MemoryFormat::Contiguous);
      }
    }
    return std::get<Program>(*entry).run(operands, first->device(), leading);
  }

 private:
  using Operands = c10::SmallVector<at::Tensor, 40>;
  using Entry = std::variant<Program, const Graph*>;

  // On the stack a dtype is a number.
  py::list with_dtypes(c10::ArrayRef<c10::IValue> arguments) const {
    auto values = to_python(arguments);
    for (size_t i = served.schema.tensors; i < arguments.size(); ++i) {
      const auto& type = served.op.schema().arguments()[i].real_type();
      if (arguments[i].isInt() && c10::ScalarTypeType::get()->isSubtypeOf(*type)) {
        values[i] = py::cast(arguments[i].toScalarType());
      }
    }
    return values;
  }

  bool follows_tokens(size_t position, const at::Tensor& tensor) const {
    return tensor.defined() && least_ranks_[position] && tensor.dim() >= least_ranks_[position];
  }

  // All that the checks and the program depend on. False if the tensors disagree on the tokens.
  bool add_tensors(Bytes& key, const Operands& operands, c10::IntArrayRef leading,
                   bool learns) const {
    const int64_t tokens = c10::multiply_integers(leading);
    if (!tokens) return false;
    const auto limit = std::find_if(widths_.begin(), widths_.end(),
                                    [&](const auto& each) { return tokens <= each.first; });
    key.add(limit->first), key.add((tokens - 1) / limit->second), key.add(leading.size());
    for (size_t i = 0; i < operands.size(); ++i) {
      const auto& tensor = operands[i];
      if (!tensor.defined()) continue;
      key.add<uint8_t>(2 * i + (learns && tensor.requires_grad())), key.add_kind(tensor);
      const auto sizes = tensor.sizes();
      if (!follows_tokens(i, tensor)) {
        key.add('F'), key.add_all(sizes), key.add_all(tensor.strides()),
            key.add(is_aligned(tensor));
      } else if (sizes.size() >= leading.size() && sizes.slice(0, leading.size()) == leading) {
        key.add('T'), key.add_all(sizes.slice(leading.size()));
      } else if (sizes[0] % tokens == 0) {  // It has several rows for each.
        key.add('R'), key.add(sizes[0] / tokens), key.add_all(sizes.slice(1));
      } else {
        return false;
      }
    }
    key.add<uint8_t>(255);
    return true;
  }

  const py::object make_entry_;
  const std::vector<int64_t> least_ranks_;
  const BucketWidths widths_;
  Table<Entry> table_;
  std::unordered_map<PyObject*, const Graph*> graphs_;  // under the interpreter's lock
};

// By their names. They are never freed, since they hold Python's objects.
inline std::unordered_map<std::string, BucketedOp*> bucketed_ops;

inline BucketedOp* find_bucketed(const std::string& name) { return bucketed_ops.at(name); }

inline std::optional<Tensors> run_unwatched(BucketedOp& op, const torch::jit::Stack& arguments) {
  if (at::hasCallbacks()) return {};
  const auto thread = c10::impl::tls_local_dispatch_key_set();
  for (const auto& each : arguments) {
    if (is_given(each) && !is_unwatched(each.toTensor(), thread)) return {};
  }
  return op.run(arguments, /*records=*/false);
}

class BucketedKernel final : public Kernel {
 public:
  BucketedKernel(BucketedOp& op, c10::DispatchKey key, bool for_autograd)
      : Kernel(op.served, key), op_(op), for_autograd_(for_autograd) {}

 private:
  bool serve(const c10::OperatorHandle&, c10::DispatchKeySet keys,
             torch::jit::Stack& stack) override {
    if ((for_autograd_ && !is_plain(keys)) || !ambient_.settle(schema_, stack)) return false;
    const auto arguments = torch::jit::last(stack, schema_.size);
    for (const auto& argument : arguments.slice(0, for_autograd_ ? schema_.tensors : 0)) {
      if (is_given(argument) && has_tangent(argument.toTensor())) return false;
    }
    return finish(stack, op_.run(arguments, for_autograd_ && at::GradMode::is_enabled()));
  }

  BucketedOp& op_;
  const bool for_autograd_;
};

}  // namespace fused_act
