// A table of what Python has checked and compiled, and the kernel that launches from it.
#pragma once

#include <atomic>
#include <mutex>
#include <unordered_map>

#include "python.h"

namespace fused_act {

// A null entry means that Python serves such calls.
template <typename Entry>
class Table {
 public:
  explicit Table(size_t capacity) : capacity_(capacity) {}

  // `make` returns an optional entry, and runs with the interpreter's lock.
  template <typename Make>
  std::shared_ptr<const Entry> find_or_make(const Bytes& key, const Make& make) {
    std::unique_lock lock(mutex_);
    if (const auto found = entries_.find(key.bytes); found != entries_.end()) return found->second;
    // Never held while waiting for the interpreter, whose holder may be waiting for this lock.
    const int64_t generation = generation_;
    lock.unlock();
    std::shared_ptr<const Entry> entry;
    {
      const py::gil_scoped_acquire locked;
      if (std::optional<Entry> made = make()) entry = std::make_shared<Entry>(std::move(*made));
    }
    Entries dropped;  // after the lock, since freeing a program may wait for the interpreter
    const std::lock_guard again(mutex_);
    if (entries_.size() >= capacity_) dropped.swap(entries_);
    if (generation == generation_) entries_.emplace(key.bytes, entry);
    return entry;
  }

  // For a new formula. A kernel of the old one that is still being compiled is not entered either.
  void forget() {
    Entries dropped;
    const std::lock_guard lock(mutex_);
    dropped.swap(entries_);
    ++generation_;
  }

  // Counts the calls of `forget`.
  int64_t generation() const { return generation_; }

 private:
  using Entries = std::unordered_map<std::string, std::shared_ptr<const Entry>>;

  const size_t capacity_;
  std::mutex mutex_;
  Entries entries_;
  std::atomic<int64_t> generation_ = 0;
};

// What the kernels of one op share.
struct Served {
  c10::OperatorHandle op;
  Schema schema;
  AmbientBackend ambient;
};

// Takes a dispatch key over from an op's Python kernel, to which it leaves all that it cannot do.
class Kernel : public c10::OperatorKernel {
 public:
  Kernel(const Served& served, c10::DispatchKey key)
      : schema_(served.schema),
        python_(served.op.getComputedKernelForDispatchKey(key)),
        ambient_(served.ambient),
        returns_list_(served.op.schema().returns()[0].type()->kind() == c10::TypeKind::ListType) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    if (!serve(op, keys, *stack)) python_.callBoxed(op, keys, stack);
  }

 protected:
  // Replaces the arguments on the stack with the result, or returns false.
  virtual bool serve(const c10::OperatorHandle&, c10::DispatchKeySet, torch::jit::Stack&) = 0;

  bool finish(torch::jit::Stack& stack, std::optional<Tensors> outputs) const {
    if (!outputs) return false;
    torch::jit::drop(stack, schema_.size);
    if (returns_list_) {
      stack.emplace_back(at::TensorList(*outputs));
    } else {
      stack.emplace_back(std::move(outputs->front()));
    }
    return true;
  }

  const Schema schema_;
  const c10::SafeKernelFunction python_;
  const AmbientBackend& ambient_;
  const bool returns_list_;
};

class PointwiseKernel final : public Kernel {
 public:
  PointwiseKernel(const Served& served, c10::DispatchKey key, Table<Program>& table,
                  const py::object& make_entry)
      : Kernel(served, key), table_(table), make_entry_(make_entry) {}

 private:
  bool serve(const c10::OperatorHandle&, c10::DispatchKeySet, torch::jit::Stack& stack) override {
    const Call call(schema_, stack);
    if (call.tensors.empty() || !ambient_.settle(schema_, stack)) return false;
    const Rows rows(call);
    const Key key(call, rows, /*is_backward=*/returns_list_);
    const auto program = table_.find_or_make(key, [&]() -> std::optional<Program> {
      const py::object entry = make_entry_(to_python(call.arguments), rows.dims);
      if (entry.is_none()) return std::nullopt;
      return read_program(entry);
    });
    // Python repeats a refused launch: it gives a new thread its CUDA context, and words any error.
    const auto& first = call.tensors[0];
    return program && finish(stack, program->run(call.tensors, first.device(),
                                                 first.sizes().slice(0, rows.dims)));
  }

  Table<Program>& table_;
  const py::object& make_entry_;
};

}  // namespace fused_act
