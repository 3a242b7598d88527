// Each file of the extension module `allreduce._native` adds its own part to it.
// allreduce/_native.pyi declares what Python then sees.
#pragma once

#include "host/python.h"

namespace allreduce::host {

void bind_layout(nb::module_& module);
void bind_source_lines(nb::module_& module);
void bind_control(nb::module_& module);
void bind_arrays(nb::module_& module);
void bind_streams(nb::module_& module);
void bind_launches(nb::module_& module);
void bind_plans(nb::module_& module);
void bind_exchange(nb::module_& module);
void bind_nccl(nb::module_& module);
void bind_work_queue(nb::module_& module);
void bind_handle(nb::module_& module);
void bind_executor(nb::module_& module);
void bind_warm_calls(nb::module_& module);
void bind_warm_method(nb::module_& module);
void bind_warm_torch(nb::module_& module);
void bind_op_layout(nb::module_& module);
void bind_op_steps(nb::module_& module);
void bind_warm_ops(nb::module_& module);
void bind_pytrees(nb::module_& module);
void bind_warm_traces(nb::module_& module);

}  // namespace allreduce::host
