// An op's table of compiled kernels, and the dispatcher's kernel that launches from it.
#pragma once

#include <atomic>
#include <mutex>
#include <unordered_map>

#include "python.h"

namespace fused_act {

class Table {
 public:
  Table(py::object make_entry, size_t capacity)
      : make_entry_(std::move(make_entry)), capacity_(capacity) {}

  std::shared_ptr<const Launch> find_or_compile(const Call& call, const Rows& rows) {
    const Key key(call, rows);
    std::unique_lock lock(mutex_);
    if (const auto found = launches_.find(key.bytes); found != launches_.end()) {
      return found->second;
    }
    // Never held while waiting for the interpreter, whose holder may be waiting for this lock.
    const int64_t formula = formula_;
    lock.unlock();
    auto launch = compile(make_entry_, call, rows);
    lock.lock();
    if (launches_.size() >= capacity_) launches_.clear();
    if (formula == formula_) launches_.emplace(key.bytes, launch);
    return launch;
  }

  // For a new formula. A kernel of the old one that is still being compiled is not entered either.
  void forget() {
    const std::lock_guard lock(mutex_);
    launches_.clear();
    ++formula_;
  }

  // Counts the op's definitions from 0.
  int64_t formula() const { return formula_; }

 private:
  const py::object make_entry_;
  const size_t capacity_;
  std::mutex mutex_;
  std::unordered_map<std::string, std::shared_ptr<const Launch>> launches_;
  std::atomic<int64_t> formula_ = 0;
};

// What the kernels of one op share.
struct Served {
  c10::OperatorHandle op;
  Schema schema;
  AmbientBackend ambient;
  Table table;
};

// Takes a dispatch key over from an op's Python kernel, to which it leaves all that it cannot do.
class Kernel : public c10::OperatorKernel {
 public:
  Kernel(const Served& served, c10::DispatchKey key)
      : schema_(served.schema),
        python_(served.op.getComputedKernelForDispatchKey(key)),
        ambient_(served.ambient) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    if (!serve(op, keys, *stack)) python_.callBoxed(op, keys, stack);
  }

 protected:
  // Replaces the arguments on the stack with the result, or returns false.
  virtual bool serve(const c10::OperatorHandle&, c10::DispatchKeySet, torch::jit::Stack&) = 0;

  const Schema schema_;
  const c10::SafeKernelFunction python_;
  const AmbientBackend& ambient_;
};

class DeviceKernel final : public Kernel {
 public:
  DeviceKernel(Served& served, c10::DispatchKey key)
      : Kernel(served, key),
        table_(served.table),
        returns_list_(served.op.schema().returns()[0].type()->kind() == c10::TypeKind::ListType) {}

 private:
  bool serve(const c10::OperatorHandle&, c10::DispatchKeySet, torch::jit::Stack& stack) override {
    const Call call(schema_, stack);
    if (call.tensors.empty() || !ambient_.settle(schema_, stack)) return false;
    const Rows rows(call);
    const auto launch = table_.find_or_compile(call, rows);
    // Python repeats a refused launch: it gives a new thread its CUDA context, and words any error.
    auto outputs = launch ? launch->run(call, rows) : std::nullopt;
    if (!outputs) return false;
    torch::jit::drop(stack, schema_.size);
    if (returns_list_) {
      stack.emplace_back(at::TensorList(*outputs));
    } else {
      stack.emplace_back(std::move(outputs->front()));
    }
    return true;
  }

  Table& table_;
  const bool returns_list_;
};

}  // namespace fused_act
