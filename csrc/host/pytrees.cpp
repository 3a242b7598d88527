#include "host/pytrees.h"

#include <nanobind/stl/vector.h>

#include "host/module.h"

namespace allreduce::host {
namespace {

constexpr int kMaxDepth = 32;

bool is_container(nb::handle tree) {
  static const nb::handle kFields = interned("_fields");
  PyObject* const object = tree.ptr();
  if (PyTuple_CheckExact(object) || PyList_CheckExact(object) || PyDict_CheckExact(object)) {
    return true;
  }
  return PyTuple_Check(object) && nb::hasattr(tree.type(), kFields);
}

// They are copied, since a finalizer or another thread may change the container.
nb::tuple children_of(nb::handle container) {
  if (!PyDict_CheckExact(container.ptr())) return nb::tuple(container);
  return nb::tuple(nb::borrow<nb::dict>(container).values());
}

nb::object with_items(nb::handle container, const nb::list& items) {
  if (PyList_CheckExact(container.ptr())) return items;
  if (PyTuple_Check(container.ptr())) {
    return nb::handle(reinterpret_cast<PyObject*>(&PyTuple_Type))
        .attr("__new__")(container.type(), items);
  }
  nb::dict copy;
  size_t index = 0;
  for (const nb::handle name : nb::borrow<nb::dict>(container).keys())
    copy[name] = items[index++];
  return std::move(copy);
}

// Raises RecursionError where Python would.
struct Recursion {
  Recursion() {
    if (Py_EnterRecursiveCall(" in a compiled function's result")) throw nb::python_error();
  }
  ~Recursion() { Py_LeaveRecursiveCall(); }
};

}  // namespace

bool CallSignature::add(nb::handle tree, int depth) {
  if (depth == kMaxDepth) return false;
  add_identity(tree.type());
  if (find_array_type(tree.type())) return add_array(tree);
  if (Quantized::is(tree)) {
    return key.add_value(Quantized::format(tree)) && add(Quantized::data(tree), depth + 1);
  }
  if (!is_container(tree)) return add_leaf(tree);
  if (PyDict_CheckExact(tree.ptr()) && !add_names(tree)) return false;
  const nb::tuple items = children_of(tree);
  key.add(items.size());
  for (const nb::handle item : items) {
    if (!add(item, depth + 1)) return false;
  }
  return true;
}

bool CallSignature::add_array(nb::handle array) {
  static const nb::handle kDict = interned("__dict__");
  const std::optional<ArrayView> view = read_op_array(array, key);
  if (!view) return false;
  arrays.push_back(nb::borrow(array));
  addresses.push_back(view->address);
  // A function can tell by `hasattr` which attributes an array has been given.
  return !Py_TYPE(array.ptr())->tp_dictoffset || add_names(nb::getattr(array, kDict));
}

bool CallSignature::add_leaf(nb::handle leaf) {
  if (key.add_value(leaf)) return true;
  const Py_hash_t hash = PyObject_Hash(leaf.ptr());  // It may follow the object's contents.
  if (hash == -1) {
    const nb::python_error error;  // Python hashes it again.
    if (!error.matches(PyExc_Exception)) throw error;
    return false;
  }
  add_identity(leaf);
  key.add(hash);
  return true;
}

bool CallSignature::add_names(nb::handle dict) {
  const nb::tuple names(dict);
  key.add(names.size());
  for (const nb::handle name : names) {
    if (!add_leaf(name)) return false;
  }
  return true;
}

void CallSignature::add_identity(nb::handle object) {
  key.add(reinterpret_cast<u64>(object.ptr()));
  others.push_back(nb::borrow(object));
}

nb::object ResultFiller::filled(nb::handle tree) const {
  static const nb::handle kIsMade = interned("is_made"), kIndex = interned("index"),
                          kRoute = interned("route");
  if (tree.type().is(placeholder)) {
    const auto& arrays = nb::getattr(tree, kIsMade).is(Py_True) ? made : arguments;
    nb::object array = arrays.at(nb::cast<size_t>(nb::getattr(tree, kIndex)));
    for (const nb::handle step : nb::tuple(nb::getattr(tree, kRoute)))
      array = step(array);
    return array;
  }
  if (Quantized::is(tree)) {
    const nb::object data = Quantized::data(tree), real = filled(data);
    return real.is(data) ? nb::borrow(tree) : Quantized::make(real, Quantized::format(tree));
  }
  if (!is_container(tree)) return nb::borrow(tree);
  const Recursion recursion;
  nb::list items;
  bool has_changed = false;
  for (const nb::handle item : children_of(tree)) {
    const nb::object real = filled(item);
    has_changed |= !real.is(item);
    items.append(real);
  }
  return has_changed ? with_items(tree, items) : nb::borrow(tree);
}

void bind_pytrees(nb::module_& module) {
  using Arrays = const std::vector<nb::object>&;
  module.def(
      "fill_result",
      [](nb::handle tree, nb::handle placeholder, Arrays arguments, Arrays made) {
        return ResultFiller{placeholder, arguments, made}.filled(tree);
      },
      nb::arg().none(), nb::arg(), nb::arg(), nb::arg());
}

}  // namespace allreduce::host
