// A call's arguments, as the dispatcher passes them, and the key of the kernel that serves it.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/llvmMathExtras.h>

#include <algorithm>
#include <numeric>
#include <string>

namespace fused_act {

using Tensors = c10::SmallVector<at::Tensor, 8>;

inline bool is_given(const c10::IValue& argument) {
  return argument.isTensor() && argument.toTensor().defined();
}

inline bool is_aligned(const at::Tensor& tensor) {
  return reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0;
}

// Whether only the device's kernel lies below autograd: no mode, tensor subclass or transform.
inline bool is_plain(c10::DispatchKeySet keys) {
  const auto below = (keys & c10::after_autograd_keyset).highestPriorityTypeId();
  return below == c10::DispatchKey::CPU || below == c10::DispatchKey::CUDA;
}

inline bool has_tangent(const at::Tensor& tensor) {
  return tensor.defined() && tensor._fw_grad(/*level=*/0).defined();
}

// Whether the tensor is what its memory holds, and no mode or transform would see an op of it.
inline bool is_unwatched(const at::Tensor& tensor, c10::impl::LocalDispatchKeySet thread) {
  using c10::DispatchKey;
  constexpr c10::DispatchKeySet ordinary(
      {DispatchKey::CPU, DispatchKey::CUDA, DispatchKey::AutogradCPU, DispatchKey::AutogradCUDA,
       DispatchKey::AutocastCPU, DispatchKey::AutocastCUDA, DispatchKey::ADInplaceOrView,
       DispatchKey::BackendSelect});
  return ordinary.isSupersetOf((tensor.key_set() | thread.included_) - thread.excluded_) &&
         tensor.const_data_ptr() && !has_tangent(tensor);
}

// Every schema has its tensors first. A pointwise op's end in the learnable ones, `bias` and
// `row_scale`. Keyword-only options follow, of which one is `backend`.
struct Schema {
  size_t size, tensors = 0, learnable, backend;

  Schema(const c10::FunctionSchema& schema, size_t learnable)
      : size(schema.arguments().size()),
        learnable(learnable),
        backend(schema.argumentIndexWithName("backend").value()) {
    while (!schema.arguments()[tensors].kwarg_only()) ++tensors;
  }
};

struct Call {
  c10::ArrayRef<c10::IValue> arguments, options;
  c10::ArrayRef<c10::IValue> slots;    // the tensors, and None for each that is absent
  c10::ArrayRef<c10::IValue> vectors;  // the learnable tensors and the bias
  const c10::IValue& row_scale;
  Tensors tensors;  // those that are given

  Call(const Schema& schema, const torch::jit::Stack& stack)
      : arguments(torch::jit::last(stack, schema.size)),
        options(arguments.slice(schema.tensors)),
        slots(arguments.slice(0, schema.tensors)),
        vectors(slots.slice(slots.size() - 2 - schema.learnable, schema.learnable + 1)),
        row_scale(slots.back()) {
    for (const auto& argument : slots) {
      if (is_given(argument)) tensors.push_back(argument.toTensor());
    }
  }

  bool has_shared_tensors() const {
    return is_given(row_scale) || std::any_of(vectors.begin(), vectors.end(), is_given);
  }

  bool is_vector(const c10::IValue& slot) const {
    return &slot >= vectors.begin() && &slot < vectors.end();
  }
};

// The leading dimensions that no vector runs along and all other tensors share, evenly spaced and
// outermost in memory. A kernel takes their count at run time, so one entry serves every number
// of tokens near it.
struct Rows {
  size_t dims = 0;
  int64_t count = 1;

  explicit Rows(const Call& call) {
    const auto leading = call.tensors[0].sizes();
    const auto agrees = [&](const c10::IValue& slot) {
      if (!is_given(slot)) return true;
      if (call.is_vector(slot)) return is_constant_over_rows(slot.toTensor(), leading.size());
      const size_t rank = slot.toTensor().dim();
      const bool lacks_last = &slot == &call.row_scale && rank + 1 == leading.size();
      return (rank == leading.size() || lacks_last) && has_rows(slot.toTensor(), leading);
    };
    for (dims = leading.empty() ? 0 : leading.size() - 1; dims > 0; --dims) {
      if (std::all_of(call.slots.begin(), call.slots.end(), agrees)) break;
    }
    count = c10::multiply_integers(leading.slice(0, dims));
  }

 private:
  bool is_constant_over_rows(const at::Tensor& vector, size_t rank) const {
    const auto sizes = vector.sizes();
    for (size_t dim = 0; dim < sizes.size() && dim + rank < dims + sizes.size(); ++dim) {
      if (sizes[dim] != 1) return false;
    }
    return true;
  }

  bool has_rows(const at::Tensor& tensor, c10::IntArrayRef leading) const {
    const auto sizes = tensor.sizes(), strides = tensor.strides();
    if (sizes.slice(0, dims) != leading.slice(0, dims)) return false;
    const int64_t row_stride = strides[dims - 1];
    for (size_t dim = 1; dim < sizes.size(); ++dim) {
      const int64_t span = strides[dim] * sizes[dim];
      if (dim < dims ? strides[dim - 1] != span : row_stride < span) return false;
    }
    return row_stride > 0;
  }
};

struct Bytes {
  std::string bytes;

  Bytes() { bytes.reserve(768); }

  template <typename Scalar>
  void add(Scalar value) {
    if constexpr (sizeof(value) == 1) return bytes.push_back(static_cast<char>(value));
    bytes.append(reinterpret_cast<const char*>(&value), sizeof(value));
  }

  template <typename Sequence>
  void add_all(const Sequence& values) {
    add(values.size());
    bytes.append(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(values[0]));
  }

  void add_kind(const at::Tensor& tensor) {
    add(tensor.scalar_type());
    add(tensor.device().type());
    add(tensor.device().index());
  }

  void add_option(const c10::IValue& option) {
    add(option.isNone() || option.isTensor() ? 'N' : 'V');
    if (option.isDouble()) {
      add(option.toDouble());
    } else if (option.isInt()) {
      add(option.toInt());
    } else if (option.isBool()) {
      add(option.toBool());
    } else if (option.isString()) {
      add_all(option.toStringRef());
    } else if (option.isList()) {
      add(option.toListRef().size());
      for (const auto& item : option.toListRef()) add_option(item);
    } else {
      TORCH_INTERNAL_ASSERT(option.isNone() || option.isTensor(), option.tagKind(), " has no key");
    }
  }
};

// Everything that a call's checks and its kernel depend on. The op is implied by the table.
class Key : public Bytes {
 public:
  Key(const Call& call, const Rows& rows, bool is_backward) {
    // The size bucket: tiles change only at powers of two, and vectors have up to 8 elements.
    add(c10::llvm::Log2_64_Ceil(call.tensors[0].numel()));
    add(has_whole_vectors(call) ? 0 : std::gcd(rows.count, int64_t{8}));
    // The kernel that sums gradients also sizes its grid by the rows, whatever their width.
    const auto sizes = call.tensors[0].sizes();
    if (is_backward && call.has_shared_tensors() && !sizes.empty()) {
      add(c10::llvm::Log2_64_Ceil(c10::multiply_integers(sizes.slice(0, sizes.size() - 1))));
    }
    if (call.vectors.size() > 1) add(rows.dims);  // the rank decides what a learnable one means
    for (const auto& argument : call.arguments) {
      if (is_given(argument)) {
        add_tensor(argument.toTensor(), call.is_vector(argument) ? 0 : rows.dims);
      } else {
        add_option(argument);
      }
    }
  }

 private:
  // Whether any number of these rows makes whole vectors, as do their gate and up halves.
  static bool has_whole_vectors(const Call& call) {
    const auto is_dense = [](const at::Tensor& tensor) {
      return tensor.dim() && tensor.size(-1) % 16 == 0 && tensor.is_contiguous();
    };
    return !call.has_shared_tensors() &&
           std::all_of(call.tensors.begin(), call.tensors.end(), is_dense);
  }

  void add_tensor(const at::Tensor& tensor, size_t row_dims) {
    add('T');
    add_kind(tensor);
    add(is_aligned(tensor));
    add_all(tensor.sizes().slice(row_dims));
    add_all(tensor.strides().slice(row_dims ? row_dims - 1 : 0));
  }
};

}  // namespace fused_act
