// Warm methods, and those of pipelines, which `warm_method` in allreduce/comm/ makes.
//
// Their class is one of Python's C API, since nanobind's would be called with a tuple and a dict.
#include "host/warm_method.h"

#include <nanobind/stl/vector.h>
#include <structmember.h>

#include <algorithm>
#include <array>

#include "host/module.h"
#include "host/warm_calls.h"

namespace allreduce::host {
namespace {

constexpr size_t kMaxValues = 16;

// A call's arguments by parameter, and then the method's constants.
using Values = std::array<PyObject*, kMaxValues>;

// The fields of `MethodLayout` in allreduce/comm/warm_method.py, where they are explained.
struct MethodLayout {
  explicit MethodLayout(nb::handle layout)
      : source(nb::borrow(layout)),
        names(nb::cast<std::vector<nb::handle>>(layout.attr("names"))),
        positional(nb::cast<size_t>(layout.attr("positional"))),
        required(nb::cast<size_t>(layout.attr("required"))),
        call(nb::cast<std::vector<u8>>(layout.attr("call"))),
        operands(nb::cast<std::vector<u8>>(layout.attr("operands"))),
        counts(nb::cast<std::vector<u8>>(layout.attr("counts"))),
        results(nb::cast<std::vector<u8>>(layout.attr("results"))),
        stream(nb::cast<u8>(layout.attr("stream"))),
        is_async(nb::cast<bool>(layout.attr("is_async"))) {
    size_t index = required;
    for (const nb::handle value : nb::tuple(layout.attr("defaults")))
      defaults.at(index++) = value.ptr();
  }

  // False unless the arguments fit.
  bool bind(PyObject* const* arguments, size_t count, PyObject* keywords, Values& values) const {
    if (count > positional) return false;
    values = defaults;
    std::copy_n(arguments, count, values.begin());
    for (Py_ssize_t index = 0; keywords && index < PyTuple_GET_SIZE(keywords); ++index) {
      PyObject* const keyword = PyTuple_GET_ITEM(keywords, index);
      const auto is_it = [&](nb::handle name) {
        if (PyUnicode_CHECK_INTERNED(keyword)) return name.is(keyword);  // As the names are.
        return PyUnicode_Compare(name.ptr(), keyword) == 0;
      };
      const auto found = std::find_if(names.begin() + count, names.end(), is_it);
      if (found == names.end()) return false;
      values[found - names.begin()] = arguments[count + index];
    }
    return std::count(values.begin(), values.begin() + required, nullptr) == 0;
  }

  const nb::object source;  // It keeps the names and the defaults alive.
  const std::vector<nb::handle> names;
  const size_t positional, required;
  Values defaults = {};
  const std::vector<u8> call, operands, counts, results;
  const u8 stream;
  const bool is_async;
};

Items pick(const Values& values, const std::vector<u8>& indices, Values& room) {
  std::transform(indices.begin(), indices.end(), room.begin(), [&](u8 i) { return values[i]; });
  return {room.data(), indices.size()};
}

// Returns the method's result, or no object if the call is declined.
nb::object call_if_warm(const MethodLayout& layout, const Values& values) {
  static const nb::handle kWarm = interned("_warm_calls"), kWarmCalls = nb::type<WarmCalls>();
  const nb::object owner = nb::getattr(values[0], kWarm, nb::none());
  if (!owner.type().is(kWarmCalls) || !nb::inst_ready(owner)) return {};
  WarmCalls& warm = *nb::inst_ptr<WarmCalls>(owner);
  Values fields, operands, counts;
  const Arguments arguments{pick(values, layout.call, fields),
                            pick(values, layout.operands, operands), values[layout.stream],
                            pick(values, layout.counts, counts)};
  nb::object result = nb::none();
  for (const u8 index : layout.results) {
    if (result.is_none()) result = nb::borrow(values[index]);
  }
  if (!layout.is_async) return warm.run(arguments) ? std::move(result) : nb::object();
  std::optional<Handle> handle = warm.start(arguments, std::move(result));
  return handle ? nb::cast(std::move(*handle)) : nb::object();
}

// It is never freed.
struct WarmMethod {
  PyObject base;
  vectorcallfunc entry;
  PyObject* attributes;
  PyObject* weak_references;
  PyObject* function;
  const WarmAttempt* attempt;
};

PyObject* call_method(PyObject* self, PyObject* const* arguments, size_t count,
                      PyObject* keywords) {
  const WarmMethod& method = *reinterpret_cast<WarmMethod*>(self);
  PyObject* const result =
      for_python([&] { return (*method.attempt)(arguments, PyVectorcall_NARGS(count), keywords); });
  if (result || PyErr_Occurred()) return result;
  return PyObject_Vectorcall(method.function, arguments, count, keywords);
}

// With these two, it is bound and pickled as a function is.
PyObject* bind_method(PyObject* self, PyObject* instance, PyObject*) {
  return instance ? PyMethod_New(self, instance) : Py_NewRef(self);
}

PyObject* qualified_name(PyObject* self, PyObject*) {
  return PyObject_GetAttrString(self, "__qualname__");
}

PyMethodDef methods[] = {{"__reduce__", qualified_name, METH_NOARGS, nullptr}, {}};

PyMemberDef members[] = {
    {"__vectorcalloffset__", T_PYSSIZET, offsetof(WarmMethod, entry), READONLY, nullptr},
    {"__weaklistoffset__", T_PYSSIZET, offsetof(WarmMethod, weak_references), READONLY, nullptr},
    {"__dictoffset__", T_PYSSIZET, offsetof(WarmMethod, attributes), READONLY, nullptr},
    {}};

// With these it passes for its function with `inspect`, `unittest.mock` and `torch.compile`.
PyObject* of_function(PyObject* self, void* name) {
  return PyObject_GetAttrString(reinterpret_cast<WarmMethod*>(self)->function,
                                static_cast<char*>(name));
}

constexpr PyGetSetDef forwarded(const char* name) {
  return {name, of_function, nullptr, nullptr, const_cast<char*>(name)};
}

PyGetSetDef properties[] = {{"__dict__", PyObject_GenericGetDict, nullptr, nullptr, nullptr},
                            forwarded("__class__"),
                            forwarded("__code__"),
                            forwarded("__defaults__"),
                            forwarded("__kwdefaults__"),
                            forwarded("__globals__"),
                            forwarded("__closure__"),
                            {}};

PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                       {Py_tp_descr_get, reinterpret_cast<void*>(bind_method)},
                       {Py_tp_methods, methods},
                       {Py_tp_members, members},
                       {Py_tp_getset, properties},
                       {}};

PyType_Spec spec = {
    "allreduce._native.WarmMethod", sizeof(WarmMethod), 0,
    Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    slots};

nb::object make_warm_method(nb::callable function, nb::handle given) {
  return warm_method_of(function, [layout = MethodLayout(given)](auto... call) {
    Values values;
    return layout.bind(call..., values) ? call_if_warm(layout, values) : nb::object();
  });
}

}  // namespace

nb::object warm_method_of(nb::callable function, WarmAttempt attempt) {
  static const nb::handle type = checked(PyType_FromSpec(&spec)).release();
  nb::object made = checked(PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(type.ptr()), 0));
  WarmMethod& method = *reinterpret_cast<WarmMethod*>(made.ptr());
  method.entry = call_method;
  method.function = function.inc_ref().ptr();
  method.attempt = new WarmAttempt(std::move(attempt));
  nb::module_::import_("functools").attr("update_wrapper")(made, function);
  made.inc_ref();
  return made;
}

void bind_warm_method(nb::module_& module) {
  module.def("make_warm_method", make_warm_method);
}

}  // namespace allreduce::host
