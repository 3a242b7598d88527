// `Handle` as Python sees it.
#include "host/handle.h"

#include "host/module.h"

namespace allreduce::host {
namespace {

// Users call these, so they are plain methods, whose signatures `inspect` can read.
template <auto kMethod>
PyObject* call_on_handle(PyObject* self, PyObject*) {
  return for_python([=] { return nb::cast((nb::cast<Handle&>(nb::handle(self)).*kMethod)()); });
}

PyMethodDef handle_methods[] = {
    {"done", call_on_handle<&Handle::done>, METH_NOARGS,
     "done($self, /)\n--\n\nWhether the call has ended. This never blocks."},
    {"wait", call_on_handle<&Handle::wait>, METH_NOARGS,
     "wait($self, /)\n--\n\nOrder the current stream after the call, or on the CPU block until it "
     "has ended. Returns the array."},
    {}};

// The attributes that a program has given a handle, if any.
PyObject*& attributes_of(PyObject* self) {
  return *reinterpret_cast<PyObject**>(reinterpret_cast<u8*>(self) + Py_TYPE(self)->tp_dictoffset);
}

int visit_references(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  Py_VISIT(attributes_of(self));
  if (nb::inst_ready(self)) Py_VISIT(nb::inst_ptr<Handle>(self)->result().ptr());
  return 0;
}

int drop_references(PyObject* self) {
  Py_CLEAR(attributes_of(self));
  if (nb::inst_ready(self)) nb::inst_ptr<Handle>(self)->drop_result();
  return 0;
}

const PyType_Slot handle_slots[] = {{Py_tp_methods, handle_methods},
                                    {Py_tp_traverse, reinterpret_cast<void*>(visit_references)},
                                    {Py_tp_clear, reinterpret_cast<void*>(drop_references)},
                                    {}};

void add_side_stream(Handle& handle, nb::object streams, Stream side, nb::handle kind, int gpu) {
  const Shared<SideStreams> shared(std::move(streams));
  const ArrayType* const type = find_array_type(kind);
  if (!type) throw nb::type_error("the array's class has not been registered");
  handle.add(shared, side, {type, gpu, shared->context});
}

}  // namespace

void bind_handle(nb::module_& module) {
  nb::class_<Handle>(module, "Handle", nb::dynamic_attr(), nb::is_weak_referenceable(),
                     nb::type_slots(handle_slots))
      .def(
          "__init__",
          [](Handle* self, nb::handle monitor, nb::object result) {
            new (self) Handle(Health(monitor), std::move(result));
          },
          "monitor"_a, "result"_a = nb::none());
  module.def("add_worker", [](Handle& handle, nb::object queue) {
    handle.add(Shared<WorkQueue>(std::move(queue)));
  });
  module.def("add_side_stream", add_side_stream);
}

}  // namespace allreduce::host
