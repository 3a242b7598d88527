// Stands in for libcuda.so.1 and libnccl.so.2. It runs nothing, but writes down each call, and
// refuses one that is made in the wrong context or with the GIL. fake_cuda.py reads what it wrote.
//
// A context is a small number c. Its streams are 100 * c and up; those that are created here begin
// at 100 * c + 50. Streams 0 and 1 are the current context's default stream.
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

extern "C" int PyGILState_Check();

namespace {

using u64 = uint64_t;

constexpr int kInvalidContext = 201, kInvalidHandle = 400, kNotReady = 600, kLaunchFailed = 719;
constexpr int kHoldsTheGil = 999;

struct Event {
  u64 context;
  bool is_captured;
};

struct LaunchConfig {
  unsigned dimensions[7];
  u64 stream;
};

thread_local std::vector<u64> contexts;
thread_local unsigned capture_mode = 0;
std::map<u64, Event> events;
std::map<u64, u64> created_streams;  // How many, by context.
std::set<u64> capturing;
u64 event_count = 0, failing_kernel = 0;
bool is_busy = false;
std::string calls, taken_calls;

u64 current() {
  return contexts.empty() ? 0 : contexts.back();
}

u64 resolve(u64 stream) {
  return stream <= 1 ? 100 * current() : stream;
}

// Writes down a call that queues something. A real one blocks while its stream is full.
int queue(const char* name, u64 stream, u64 argument) {
  if (PyGILState_Check()) return kHoldsTheGil;
  if (!current() || resolve(stream) / 100 != current()) return kInvalidContext;
  calls += std::string(name) + " " + std::to_string(resolve(stream)) + " " +
           std::to_string(argument) + "\n";
  return 0;
}

}  // namespace

extern "C" {

// For the tests.

const char* fake_take_calls() {
  taken_calls = calls;
  calls.clear();
  return taken_calls.c_str();
}

void fake_reset() {
  contexts.clear();
  capturing.clear();
  calls.clear();
  created_streams.clear();
  failing_kernel = 0;
  is_busy = false;
}

void fake_begin_capture(u64 stream) {
  capturing.insert(stream);
}

void fake_fail_kernel(u64 kernel) {
  failing_kernel = kernel;
}

void fake_set_busy(bool value) {
  is_busy = value;
}

int fake_context_depth() {
  return contexts.size();
}

int fake_capture_mode() {
  return capture_mode;
}

int fake_live_events() {
  return events.size();
}

// The driver.

int cuCtxGetCurrent(u64* context) {
  *context = current();
  return 0;
}

int cuCtxPushCurrent_v2(u64 context) {
  contexts.push_back(context);
  return 0;
}

int cuCtxPopCurrent_v2(u64* context) {
  *context = current();
  contexts.pop_back();
  return 0;
}

int cuThreadExchangeStreamCaptureMode(unsigned* mode) {
  std::swap(*mode, capture_mode);
  return 0;
}

int cuCtxGetStreamPriorityRange(int* lowest, int* highest) {
  *lowest = 0;
  *highest = -5;
  return 0;
}

int cuStreamCreateWithPriority(u64* stream, unsigned, int) {
  *stream = 100 * current() + 50 + created_streams[current()]++;
  return current() ? 0 : kInvalidContext;
}

int cuStreamDestroy_v2(u64) {
  return 0;
}

int cuStreamGetCtx(u64 stream, u64* context) {
  *context = resolve(stream) / 100;
  return *context ? 0 : kInvalidHandle;
}

int cuStreamGetFlags(u64 stream, unsigned* is_non_blocking) {
  *is_non_blocking = stream > 1 && stream % 100 / 10 != 4;
  return 0;
}

int cuStreamGetId(u64 stream, u64* id) {
  *id = resolve(stream);
  return 0;
}

int cuStreamGetCaptureInfo_v2(u64 stream, unsigned* status, u64* id, void*, void*, void*) {
  *id = *status = capturing.count(resolve(stream));
  return 0;
}

int cuStreamQuery(u64) {
  return is_busy ? kNotReady : 0;
}

// A stream joins a capture by waiting for one of its events.
int cuStreamWaitEvent(u64 stream, u64 event, unsigned) {
  if (!events.count(event)) return kInvalidHandle;
  if (events[event].is_captured) capturing.insert(resolve(stream));
  return queue("wait", stream, event);
}

int cuEventCreate(u64* event, unsigned) {
  *event = ++event_count;
  events[*event] = {current(), false};
  return current() ? 0 : kInvalidContext;
}

int cuEventDestroy_v2(u64 event) {
  return events.erase(event) ? 0 : kInvalidHandle;
}

int cuEventRecord(u64 event, u64 stream) {
  if (!events.count(event) || events[event].context != resolve(stream) / 100) return kInvalidHandle;
  events[event].is_captured = capturing.count(resolve(stream));
  return queue("record", stream, event);
}

int cuEventQuery(u64 event) {
  if (PyGILState_Check()) return kHoldsTheGil;
  if (!events.count(event)) return kInvalidHandle;
  return is_busy ? kNotReady : 0;
}

// Only the addresses below 2^32 are cudaMalloc's.
int cuPointerGetAttributes(unsigned, const int*, void* const* answers, u64 address) {
  *static_cast<unsigned*>(answers[0]) = address >> 32 == 0;
  return 0;
}

int cuMemcpyAsync(u64, u64, size_t bytes, u64 stream) {
  return queue("copy", stream, bytes);
}

int cuLaunchKernelEx(const LaunchConfig* config, u64 kernel, void**, void**) {
  return kernel == failing_kernel ? kLaunchFailed : queue("launch", config->stream, kernel);
}

int cuGraphKernelNodeGetParams_v2(u64, void*) {
  return 0;
}

int cuGraphExecKernelNodeSetParams_v2(u64, u64 node, const void*) {
  calls += "patch 0 " + std::to_string(node) + "\n";
  return 0;
}

int cuGraphLaunch(u64 executable, u64 stream) {
  calls += "replay " + std::to_string(stream) + " " + std::to_string(executable) + "\n";
  return 0;
}

// NCCL. A communicator knows its own GPU, and fails as a kernel of its number would.

int ncclGroupStart() {
  calls += "group_start 0 0\n";
  return 0;
}

int ncclGroupEnd() {
  calls += "group_end 0 0\n";
  return 0;
}

int ncclAllReduce(u64 source, u64, size_t, int, int, u64 comm, u64 stream) {
  if (PyGILState_Check()) return kHoldsTheGil;
  calls += "allreduce " + std::to_string(stream) + " " + std::to_string(source) + "\n";
  return comm == failing_kernel;
}

// The executor looks these up too.
void ncclReduce() {}
void ncclReduceScatter() {}
void ncclBroadcast() {}
void ncclAllGather() {}
void ncclSend() {}
void ncclRecv() {}
}
