// The call of a patched module whose whole forward is one bucketed op, with the module's guards.
//
// Between two of a model's MLPs the host's caches lose our code. In Python these tests would then
// cost a small call all that fusion saves. Any call that fails one takes Python's general way.
#pragma once

#include "eager.h"

namespace fused_act {

// Its description is all tuples, which Python's garbage collector can follow.
class PatchedModule {
 public:
  explicit PatchedModule(PyObject* description) : fields_(items(description)) {}

  PyObject* run(PyObject* module, PyObject* x) const {
    // A checkpoint must record each choice, for its recomputation.
    if (at::SavedTensorDefaultHooks::get_hooks()) Py_RETURN_NONE;
    const auto& call = EagerCall::in(fields_[kCall]);
    Operands held(call.is_cast.size());
    held[0] = py::reinterpret_borrow<py::object>(x);
    if (!globals_hold() || !read_module(module, held)) Py_RETURN_NONE;
    c10::SmallVector<PyObject*, 32> objects;
    for (const auto& each : held) objects.push_back(each ? each.ptr() : Py_None);
    auto arguments = call.unwatched_arguments(objects);
    if (!arguments) Py_RETURN_NONE;
    const uint64_t transposed = PyLong_AsSize_t(fields_[kTransposed]);
    for (size_t i = 0; transposed >> i; ++i) {
      if (!(transposed >> i & 1)) continue;
      if ((*arguments)[i].toTensor().dim() != 2 || objects[i + 1] == Py_None) Py_RETURN_NONE;
    }
    // Under a profiler, the call must still be the one that runs without it.
    RECORD_FUNCTION(PyUnicode_AsUTF8(fields_[kLabel]), c10::ArrayRef<const c10::IValue>());
    auto results = call.run(std::move(*arguments), transposed);
    if (!results) Py_RETURN_NONE;
    return THPVariable_Wrap(std::move(results->front()));
  }

 private:
  using Operands = c10::SmallVector<py::object, 32>;

  // The fields of `_Description` in fused_act/patching/whole_mlp.py, and those of its `_Child`.
  enum {
    kCall,
    kLabel,
    kBindings,
    kValues,
    kChildren,
    kTransposed,
    kOthersHold,
    kSame,
    kAbsent,
    kTables
  };
  enum { kName, kKind, kChildValues, kWeightPosition };
  // Those of `ModuleTables` in fused_act/internals/nn_modules.py.
  enum { kChildTable, kParameterTable, kHookTables, kGlobalHooks };

  PyObject* table(size_t which) const { return items(fields_[kTables])[which]; }

  static py::object state_of(PyObject* module) {
    PyObject* state = PyObject_GenericGetDict(module, nullptr);
    if (!state) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(state);
  }

  // Null if there is no such entry, or no such table.
  static PyObject* find(PyObject* table, PyObject* key) {
    return table ? PyDict_GetItem(table, key) : nullptr;
  }

  static bool is_empty(PyObject* table) { return table && !PyObject_Length(table); }

  bool has_value(PyObject* owner, PyObject* name, PyObject* expected) const {
    const auto value = py::getattr(owner, name, fields_[kAbsent]);
    return value.ptr() == expected ||
           py::handle(fields_[kSame])(value, py::handle(expected)).cast<bool>();
  }

  bool has_values(PyObject* owner, PyObject* values) const {
    for (PyObject* value : items(values)) {
      if (!has_value(owner, items(value)[0], items(value)[1])) return false;
    }
    return true;
  }

  bool globals_hold() const {
    for (PyObject* binding : items(fields_[kBindings])) {
      if (!has_value(items(binding)[0], items(binding)[1], items(binding)[2])) return false;
    }
    const auto hooks = items(table(kGlobalHooks));
    return std::all_of(hooks.begin(), hooks.end(), is_empty);
  }

  bool is_untouched(PyObject* state) const {
    static PyObject* const forward = PyUnicode_InternFromString("forward");
    for (PyObject* name : items(table(kHookTables))) {
      if (!is_empty(find(state, name))) return false;
    }
    return !find(state, forward);
  }

  // Tests the guards on the module, and finds the projections' weights and biases.
  bool read_module(PyObject* module, Operands& operands) const {
    static PyObject* const tensors[] = {PyUnicode_InternFromString("weight"),
                                        PyUnicode_InternFromString("bias")};
    for (PyObject* each : items(fields_[kChildren])) {
      const auto expected = items(each);
      const auto child = py::reinterpret_borrow<py::object>(
          find(find(state_of(module).ptr(), table(kChildTable)), expected[kName]));
      if (!child || !py::type::handle_of(child).is(py::handle(expected[kKind]))) return false;
      const auto state = state_of(child.ptr());
      if (!is_untouched(state.ptr())) return false;
      if (!has_values(child.ptr(), expected[kChildValues])) return false;
      for (size_t i = 0; i < 2 && expected[kWeightPosition] != Py_None; ++i) {
        PyObject* tensor = find(state.ptr(), tensors[i]);  // as FSDP and pruning set it
        if (!tensor) tensor = find(find(state.ptr(), table(kParameterTable)), tensors[i]);
        if (!tensor || (!i && tensor == Py_None)) return false;
        operands[PyLong_AsSize_t(expected[kWeightPosition]) + i] =
            py::reinterpret_borrow<py::object>(tensor);
      }
    }
    const py::handle others_hold = fields_[kOthersHold];
    return has_values(module, fields_[kValues]) &&
           (others_hold.is_none() || others_hold(py::handle(module)).cast<bool>());
  }

  const c10::ArrayRef<PyObject*> fields_;
};

// Returns a built-in function of a module and its input. That returns None if it cannot serve.
inline py::object module_function(const py::tuple& description) {
  const auto call = +[](PyObject* self, PyObject* const* arguments, Py_ssize_t count) -> PyObject* {
    HANDLE_TH_ERRORS
    TORCH_CHECK_TYPE(count == 2, "it takes a module and its input");
    return PatchedModule(self).run(arguments[0], arguments[1]);
    END_HANDLE_TH_ERRORS
  };
  static PyMethodDef method{"module_function", reinterpret_cast<PyCFunction>(call), METH_FASTCALL};
  return py::reinterpret_steal<py::object>(PyCFunction_New(&method, description.ptr()));
}

}  // namespace fused_act
