// Queues GPU calls in host order, and links and queries streams, for allreduce/devices/streams.py.
// It is native because an eager call needs six driver calls, and from Python they would cost more
// than the kernel. Every function returns a CUresult.
#include <dlfcn.h>

#include "host/flight_recorder.h"

namespace allreduce {
namespace {

// Found at run time, so that the package builds and loads on machines without CUDA.
template <class... Parameters>
auto driver_function(const char* name) {
  void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  return reinterpret_cast<int (*)(Parameters...)>(dlsym(driver, name));
}

using Handle = u8*;

struct Driver {
  int (*current_context)(Handle*) = driver_function<Handle*>("cuCtxGetCurrent");
  int (*push_context)(Handle) = driver_function<Handle>("cuCtxPushCurrent_v2");
  int (*pop_context)(Handle*) = driver_function<Handle*>("cuCtxPopCurrent_v2");
  int (*capture_of)(Handle, u32*, u64*, void*, void*, void*) =
      driver_function<Handle, u32*, u64*, void*, void*, void*>("cuStreamGetCaptureInfo_v2");
  int (*stream_id)(Handle, u64*) = driver_function<Handle, u64*>("cuStreamGetId");
  int (*wait)(Handle, Handle, u32) = driver_function<Handle, Handle, u32>("cuStreamWaitEvent");
  int (*record)(Handle, Handle) = driver_function<Handle, Handle>("cuEventRecord");
  int (*query_stream)(Handle) = driver_function<Handle>("cuStreamQuery");
  int (*query_event)(Handle) = driver_function<Handle>("cuEventQuery");
  int (*exchange_capture_mode)(u32*) = driver_function<u32*>("cuThreadExchangeStreamCaptureMode");
  int (*launch)(void*, Handle, void*,
                void*) = driver_function<void*, Handle, void*, void*>("cuLaunchKernelEx");
};

const Driver& driver() {
  static const Driver functions;
  return functions;
}

// Leaves the caller's context as it was.
template <class Work>
int in_context(Handle context, Work work) {
  Handle callers = nullptr;
  driver().current_context(&callers);
  if (callers == context) return work();
  if (const int error = driver().push_context(context)) return error;
  const int error = work();
  driver().pop_context(&callers);
  return error;
}

// As `in_context`, for work that would spoil a capture unless the thread's mode is relaxed.
template <class Work>
int aside(Handle context, Work work) {
  return in_context(context, [&] {
    u32 mode = 2;  // CU_STREAM_CAPTURE_MODE_RELAXED, and then the caller's.
    if (const int error = driver().exchange_capture_mode(&mode)) return error;
    const int error = work();
    driver().exchange_capture_mode(&mode);
    return error;
  });
}

// Finds out whether `stream` is capturing, and orders it after the last call: the last eager one,
// or the last of the same capture.
int enter(Queue* queue, Handle stream) {
  u64 capture = 0;
  if (const int error =
          driver().capture_of(stream, &queue->is_capturing, &capture, nullptr, nullptr, nullptr))
    return error;
  if (queue->is_capturing) {
    const bool has_predecessor = queue->has_captured && capture == queue->last_capture &&
                                 stream != queue->last_captured_stream;
    queue->has_captured = true;
    queue->last_capture = capture;
    queue->last_captured_stream = stream;
    return has_predecessor ? driver().wait(stream, queue->last_captured_call, 0) : 0;
  }
  // A handle may be reused, and the per-thread stream has one for all threads; ids are unique.
  u64 id = 0;
  if (const int error = driver().stream_id(stream, &id)) return error;
  if (id + 1 == queue->last_stream) return 0;
  queue->last_stream = id + 1;
  return driver().wait(stream, queue->last_call, 0);
}

int leave(Queue* queue, Handle stream) {
  return driver().record(queue->is_capturing ? queue->last_captured_call : queue->last_call,
                         stream);
}

}  // namespace

#pragma GCC visibility push(default)

extern "C" int record_event(Handle context, Handle event, Handle stream) {
  return in_context(context, [&] { return driver().record(event, stream); });
}

extern "C" int wait_event(Handle context, Handle event, Handle stream) {
  return in_context(context, [&] { return driver().wait(stream, event, 0); });
}

extern "C" int link_streams(Handle context, Handle event, Handle source, Handle target_context,
                            Handle target) {
  const int error = record_event(context, event, source);
  return error ? error : wait_event(target_context, event, target);
}

extern "C" int query_event(Handle context, Handle event) {
  return aside(context, [&] { return driver().query_event(event); });
}

extern "C" int query_stream(Handle context, Handle stream) {
  return aside(context, [&] { return driver().query_stream(stream); });
}

extern "C" int capture_status(Handle context, Handle stream, u32* status) {
  return in_context(context, [&] {
    return driver().capture_of(stream, status, nullptr, nullptr, nullptr, nullptr);
  });
}

extern "C" int queue_enter(Queue* queue, Handle stream) {
  return in_context(queue->context, [&] { return enter(queue, stream); });
}

extern "C" int queue_leave(Queue* queue, Handle stream) {
  return in_context(queue->context, [&] { return leave(queue, stream); });
}

// This one needs the context to be current.
extern "C" int launch_kernel(Launch* launch) {
  Launch* const entry_barrier = reinterpret_cast<Launch*>(launch->entry_barrier);
  if (const int error = entry_barrier ? launch_kernel(entry_barrier) : 0) return error;
  return driver().launch(launch->config, launch->function, &launch->call, nullptr);
}

// A whole call of one kernel: orders it, logs it in the flight recorder, and launches it.
extern "C" int queue_kernel(Queue* queue, Launch* launch, Handle stream) {
  return in_context(queue->context, [&] {
    int error = enter(queue, stream);
    Call& call = *launch->call;
    if (!error) call.number = queue->is_capturing ? 0 : append(*queue->log, &call.header);
    if (!error) error = launch_kernel(launch);
    return error ? error : leave(queue, stream);
  });
}

extern "C" int launch_op(const OpLaunch* op, u8* addresses, Handle stream) {
  u8* parameters[] = {addresses, op->iterator, op->settings};
  struct {  // A CUlaunchConfig.
    u32 grid[3], block[3], shared_bytes;
    Handle stream;
    u8* attributes;
    u32 attribute_count;
  } config = {{op->blocks, 1, 1}, {op->threads, 1, 1},     op->shared_bytes, stream,
              op->attribute,      op->attribute != nullptr};
  return in_context(op->context,
                    [&] { return driver().launch(&config, op->function, parameters, nullptr); });
}

#pragma GCC visibility pop

}  // namespace allreduce
