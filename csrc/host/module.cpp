#include "host/module.h"

#include <pthread.h>

namespace allreduce::host {
namespace {

nb::handle tracing_state;

}  // namespace

bool is_tracing() {
  static const nb::handle tracer = interned("tracer");
  return !nb::getattr(tracing_state, tracer).is_none();
}

}  // namespace allreduce::host

NB_MODULE(_native, module) {
  using namespace allreduce::host;
  nb::set_leak_warnings(false);  // What a stuck kernel may still touch is kept for ever on purpose.
  pthread_atfork(nullptr, nullptr, OwnProcess::note_fork);
  tracing_state = nb::getattr(nb::module_::import_("allreduce.tracing_state"), "thread").release();

  nb::module_ layout = module.def_submodule("layout");
  bind_layout(layout);
  bind_control(module);
  bind_arrays(module);
  bind_streams(module);
  bind_launches(module);
  bind_plans(module);
  bind_nccl(module);
  bind_work_queue(module);
  bind_handle(module);
  bind_executor(module);
  bind_warm_calls(module);

  nb::module_ op_layout = module.def_submodule("op_layout");
  bind_op_layout(op_layout);
  bind_op_steps(module);
  bind_warm_ops(module);
  bind_pytrees(module);
  bind_warm_traces(module);
}
