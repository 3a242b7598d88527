// The way of a process group's calls into the warm path. It declines those that PyTorch's
// dispatcher must see, which in Python would take as long as the rest of a small call.
// `Runner` in allreduce/torch/runner.py derives from it.
#include "host/module.h"
#include "host/warm_calls.h"
#include "host/warm_method.h"

namespace allreduce::host {
namespace {

bool is_true(nb::handle value) {
  return value.is(Py_True) || (!value.is(Py_False) && bool(nb::bool_(value)));
}

struct WarmTorchCalls {
  // Whether a call has no timeout of its own, and neither a callback nor PyTorch has a say in it.
  bool is_plain(nb::handle opts, nb::handle outputs) const {
    static const nb::handle kTimeout = interned("timeout");
    static Attribute requires_grad("requires_grad");
    if (callbacks.size() || !opts.attr(kTimeout).equal(no_timeout)) return false;
    for (const nb::handle is_watching : items_of(watchers)) {
      if (is_true(checked(PyObject_CallNoArgs(is_watching.ptr())))) return false;
    }
    for (size_t index = 0; index < length_of(outputs); ++index) {
      if (is_true(requires_grad.of(item_of(outputs, index))) && is_true(is_grad_enabled())) {
        return false;
      }
    }
    return true;
  }

  const Shared<WarmCalls> warm;
  const nb::list callbacks;
  const nb::object completed, no_timeout, is_grad_enabled;
  const nb::tuple watchers;  // Functions that tell whether the profiler, or a mode, is on.
  bool is_batching = false;
  u64 sequence_number = 0;
};

nb::object run_if_warm(nb::pointer_and_handle<WarmTorchCalls> self, nb::handle opts,
                       const nb::tuple& call, nb::handle tensors, nb::handle outputs,
                       const nb::tuple& counts) {
  static const nb::handle kIsAsync = interned("asyncOp"), kStart = interned("_start_if_warm");
  WarmTorchCalls& calls = *self.p;
  nb::object work = nb::none();
  if (!is_sequence(tensors) || !is_sequence(outputs) || !calls.is_plain(opts, outputs)) return work;
  if (!calls.is_batching && is_true(opts.attr(kIsAsync))) {
    work = self.h.attr(kStart)(call, tensors, outputs, counts);
  } else if (calls.warm->run(
                 {items_of(call), items_of(nb::tuple(tensors)), Py_None, items_of(counts)})) {
    work = calls.completed;
  }
  calls.sequence_number += !work.is_none();
  return work;
}

// Wraps a group's `allreduce(tensors, opts)`. `calls` has the call for the hash of each `ReduceOp`.
nb::object make_warm_allreduce(nb::callable function, nb::type_object options, nb::dict calls) {
  return warm_method_of(function, [=](PyObject* const* given, size_t count, PyObject* keywords) {
    static const nb::handle kRunner = interned("runner"), kOp = interned("reduceOp");
    if (count != 3 || keywords || !nb::handle(given[2]).type().is(options)) return nb::object();
    const nb::handle group = given[0], tensors = given[1], opts = given[2];
    const nb::object runner = group.attr(kRunner);
    const nb::object call = calls.get(nb::int_(nb::hash(opts.attr(kOp))), nb::none());
    if (call.is_none()) return nb::object();
    nb::object work = run_if_warm({nb::cast<WarmTorchCalls*>(runner), runner}, opts,
                                  nb::borrow<nb::tuple>(call), tensors, tensors, nb::tuple());
    return work.is_none() ? nb::object() : work;
  });
}

void initialize(WarmTorchCalls* self, nb::object warm, nb::list callbacks, nb::object completed,
                nb::object no_timeout, nb::callable is_grad_enabled, nb::tuple watchers) {
  new (self) WarmTorchCalls{Shared<WarmCalls>(warm), callbacks, completed, no_timeout,
                            is_grad_enabled,         watchers};
}

}  // namespace

void bind_warm_torch(nb::module_& module) {
  nb::class_<WarmTorchCalls>(module, "WarmTorchCalls")
      .def("__init__", initialize)
      .def_rw("is_batching", &WarmTorchCalls::is_batching)
      .def_rw("sequence_number", &WarmTorchCalls::sequence_number)
      .def("run_if_warm", run_if_warm);
  module.def("make_warm_allreduce", make_warm_allreduce);
}

}  // namespace allreduce::host
