// Reads and makes the arrays of ops, with no Python frame. allreduce/ops/dispatch.py has the
// errors.
#pragma once

#include "host/arrays.h"

namespace allreduce::host {

// The class `Quantized` of allreduce/ops/quantized.py, which registers it.
struct Quantized {
  static inline nb::handle type;

  static bool is(nb::handle object) { return object.type().is(type); }
  static nb::object data(nb::handle quantized) { return nb::getattr(quantized, data_name()); }
  static nb::object format(nb::handle quantized) { return nb::getattr(quantized, format_name()); }

  // Makes one without its constructor's checks, which the same fields must have passed before.
  static nb::object make(nb::handle data, nb::handle format) {
    PyTypeObject* const kind = reinterpret_cast<PyTypeObject*>(type.ptr());
    const nb::object made = nb::steal(PyBaseObject_Type.tp_new(kind, nb::tuple().ptr(), nullptr));
    if (!made.is_valid() || PyObject_GenericSetAttr(made.ptr(), data_name().ptr(), data.ptr()) ||
        PyObject_GenericSetAttr(made.ptr(), format_name().ptr(), format.ptr())) {
      throw nb::python_error();
    }
    return made;
  }

 private:
  static nb::handle data_name() {
    static const nb::handle name = interned("data");
    return name;
  }

  static nb::handle format_name() {
    static const nb::handle name = interned("format");
    return name;
  }
};

// Reads an array, and adds to `key` all that is in its `OperandMeta` but a block format.
inline std::optional<ArrayView> read_op_array(nb::handle array, Key& key) {
  const std::optional<ArrayView> view = read_array(array, key);
  if (view && view->gpu != kOnCpu) key.add(view->address % kGpuPackBytes);
  return view;
}

struct NewArray {
  nb::object object;
  u64 address;
};

// Calls an `allocator` of allreduce/ops/memory.py. The array's context must be current. There is
// none if what it returns cannot be read, as under a mode of PyTorch's that makes fake tensors.
inline std::optional<NewArray> new_array(nb::handle allocator) {
  nb::object array = allocator();
  Key unused;
  const std::optional<ArrayView> view = read_array(array, unused);
  if (!view) return std::nullopt;
  return NewArray{std::move(array), view->address};
}

}  // namespace allreduce::host
