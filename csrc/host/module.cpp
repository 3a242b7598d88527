#include "host/module.h"

#include <pthread.h>

#include <string_view>

namespace allreduce::host {
namespace {

// Shows Python each thread's own `tracer`.
struct TracingState {};

void bind_tracing_state(nb::module_& module) {
  const auto get = [](TracingState) { return tracer ? nb::borrow(tracer) : nb::none(); };
  const auto set = [](TracingState, nb::object given) {
    Py_XDECREF(std::exchange(tracer, given.is_none() ? nullptr : given.release().ptr()));
  };
  nb::class_<TracingState>(module, "TracingState")
      .def(nb::init<>())
      .def_prop_rw("tracer", get, set, nb::for_setter(nb::arg().none()));
}

// Makes instance methods of the named methods of a module's classes. `torch.compile`, which traces
// our Python too, takes nanobind's own for plain attributes, and calls them without their object.
void wrap_methods(nb::handle module) {
  for (const nb::handle kind : module.attr("__dict__").attr("values")()) {
    if (!kind.is_type()) continue;
    const nb::dict members = nb::cast<nb::dict>(kind.attr("__dict__").attr("copy")());
    for (const auto [name, member] : members) {
      const std::string_view class_name = Py_TYPE(member.ptr())->tp_name;
      if (class_name != "nanobind.nb_method" || name.attr("startswith")("__").is(Py_True)) continue;
      nb::setattr(kind, name, checked(PyInstanceMethod_New(member.ptr())));
    }
  }
}

}  // namespace
}  // namespace allreduce::host

NB_MODULE(_native, module) {
  using namespace allreduce::host;
  nb::set_leak_warnings(false);  // What a stuck kernel may still touch is kept for ever on purpose.
  pthread_atfork(nullptr, nullptr, OwnProcess::note_fork);
  bind_tracing_state(module);

  nb::module_ layout = module.def_submodule("layout");
  bind_layout(layout);
  bind_source_lines(module);
  bind_control(module);
  bind_arrays(module);
  bind_streams(module);
  bind_launches(module);
  bind_plans(module);
  bind_exchange(module);
  bind_nccl(module);
  bind_work_queue(module);
  bind_handle(module);
  bind_executor(module);
  bind_warm_calls(module);
  bind_warm_method(module);
  bind_warm_torch(module);

  nb::module_ op_layout = module.def_submodule("op_layout");
  bind_op_layout(op_layout);
  bind_op_steps(module);
  bind_warm_ops(module);
  bind_pytrees(module);
  bind_warm_traces(module);

  for (const nb::module_& each : {module, layout, op_layout})
    wrap_methods(each);
}
