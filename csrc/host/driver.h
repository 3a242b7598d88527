// The few calls of the CUDA driver that warm calls make. They are found at run time, so that the
// package builds and loads on machines without CUDA.
#pragma once

#include "host/python.h"

namespace allreduce::host {

// The driver's handles are pointers, which Python knows as numbers.
using Context = u64;
using Stream = u64;

// A CUlaunchAttribute whose value is a few integers.
struct LaunchAttribute {
  u32 id;
  alignas(8) u32 value[16];
};

// Lets a kernel start before the one ahead of it has ended.
inline constexpr LaunchAttribute kPdl = {6, {1}};

// A CUlaunchConfig.
struct LaunchConfig {
  u32 grid[3];
  u32 block[3];
  u32 shared_bytes;
  Stream stream;
  const LaunchAttribute* attributes;
  u32 attribute_count;
};

// A CUDA_KERNEL_NODE_PARAMS_v2.
struct KernelNodeParameters {
  u64 function;
  u32 grid[3];
  u32 block[3];
  u32 shared_bytes;
  void** arguments;
  void** extra;
  u64 kernel;
  Context context;
};

// Each function returns a CUresult.
struct Driver {
  int (*current_context)(Context*);
  int (*push_context)(Context);
  int (*pop_context)(Context*);
  int (*exchange_capture_mode)(u32*);
  int (*priority_range)(int*, int*);
  int (*create_stream)(Stream*, u32 flags, int priority);
  int (*destroy_stream)(Stream);
  int (*stream_context)(Stream, Context*);
  int (*stream_flags)(Stream, u32*);
  int (*stream_id)(Stream, u64*);
  int (*capture_info)(Stream, u32* status, u64* id, void*, void*, void*);
  int (*query_stream)(Stream);
  int (*wait_event)(Stream, u64 event, u32 flags);
  int (*create_event)(u64*, u32 flags);
  int (*destroy_event)(u64);
  int (*record_event)(u64, Stream);
  int (*query_event)(u64);
  int (*pointer_attributes)(u32 count, const int* attributes, void* const* answers, u64 address);
  int (*copy)(u64 target, u64 source, size_t bytes, Stream);
  int (*launch)(const LaunchConfig*, u64 function, void** parameters, void**);
  int (*get_kernel_node)(u64 node, KernelNodeParameters*);
  int (*set_kernel_node)(u64 executable, u64 node, const KernelNodeParameters*);
  int (*launch_graph)(u64 executable, Stream);
};

const Driver& driver();

// Raises CudaError if a driver call has failed.
inline void require_success(int status) {
  if (status) raise_status("allreduce.devices.driver", "require_success", status);
}

// Makes a context current for a scope, and then the caller's again. The CPU's is 0.
class InContext {
 public:
  explicit InContext(Context context) {
    Context callers = 0;
    if (context) driver().current_context(&callers);
    has_pushed_ = callers != context;
    if (has_pushed_) require_success(driver().push_context(context));
  }
  InContext(const InContext&) = delete;
  ~InContext() {
    Context popped;
    if (has_pushed_) driver().pop_context(&popped);
  }

 private:
  bool has_pushed_;
};

// A scope for calls that may wait, and that must neither join nor spoil a capture.
class Aside {
 public:
  explicit Aside(Context context) : context_(context) {
    require_success(driver().exchange_capture_mode(&mode_));
  }
  ~Aside() { driver().exchange_capture_mode(&mode_); }

 private:
  const WithoutGil gil_;
  const InContext context_;
  u32 mode_ = 2;  // CU_STREAM_CAPTURE_MODE_RELAXED, and then the caller's.
};

// Finds a function of a shared library, or raises SetupError.
void* find_symbol(void* library, const char* name);

template <class Function>
void find_function(void* library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(find_symbol(library, name));
}

// Opens a shared library for good, or raises SetupError.
void* open_library(const char* name);

}  // namespace allreduce::host
