#include "host/driver.h"

#include <dlfcn.h>

namespace allreduce::host {
namespace {

void* require_found(void* found) {
  if (found) return found;
  const char* const reason = dlerror();
  in_python([=] {
    const nb::object error = nb::module_::import_("allreduce.errors").attr("SetupError");
    PyErr_Format(error.ptr(), "%s", reason);
    throw nb::python_error();
  });
  return nullptr;
}

Driver load_driver() {
  void* const library = open_library("libcuda.so.1");
  Driver found;
  find_function(library, "cuCtxGetCurrent", found.current_context);
  find_function(library, "cuCtxPushCurrent_v2", found.push_context);
  find_function(library, "cuCtxPopCurrent_v2", found.pop_context);
  find_function(library, "cuThreadExchangeStreamCaptureMode", found.exchange_capture_mode);
  find_function(library, "cuCtxGetStreamPriorityRange", found.priority_range);
  find_function(library, "cuStreamCreateWithPriority", found.create_stream);
  find_function(library, "cuStreamDestroy_v2", found.destroy_stream);
  find_function(library, "cuStreamGetCtx", found.stream_context);
  find_function(library, "cuStreamGetFlags", found.stream_flags);
  find_function(library, "cuStreamGetId", found.stream_id);
  find_function(library, "cuStreamGetCaptureInfo_v2", found.capture_info);
  find_function(library, "cuStreamQuery", found.query_stream);
  find_function(library, "cuStreamWaitEvent", found.wait_event);
  find_function(library, "cuEventCreate", found.create_event);
  find_function(library, "cuEventDestroy_v2", found.destroy_event);
  find_function(library, "cuEventRecord", found.record_event);
  find_function(library, "cuEventQuery", found.query_event);
  find_function(library, "cuPointerGetAttributes", found.pointer_attributes);
  find_function(library, "cuMemcpyAsync", found.copy);
  find_function(library, "cuLaunchKernelEx", found.launch);
  find_function(library, "cuGraphKernelNodeGetParams_v2", found.get_kernel_node);
  find_function(library, "cuGraphExecKernelNodeSetParams_v2", found.set_kernel_node);
  find_function(library, "cuGraphLaunch", found.launch_graph);
  return found;
}

}  // namespace

const Driver& driver() {
  static const Driver functions = load_driver();
  return functions;
}

void* open_library(const char* name) {
  return require_found(dlopen(name, RTLD_NOW));
}

void* find_symbol(void* library, const char* name) {
  return require_found(dlsym(library, name));
}

}  // namespace allreduce::host
