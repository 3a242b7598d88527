// The one executor of plans: for eager, background, local and compiled calls alike. It knows the
// rules of ordering and logging. allreduce/comm/executor.py adds what is cold, and has the errors.
//
// 1. A rank's calls run in the order in which its host made them. So a call first lets those in the
//    background end, and on a GPU it waits for the last call's stream.
// 2. After an argument error, nothing is sent until all ranks are known to have had one.
// 3. A plan with a header is logged in the flight recorder before its first step. Unless its
//    kernels compare the ranks' headers, the hosts do so then. Its entry ends with its last step.
// 4. A captured call has no sequence number. It is logged at each replay, if the graph is our own.
#pragma once

#include "host/handle.h"
#include "host/plan.h"

namespace allreduce::host {

// What the executor keeps for one rank.
struct Executor {
  // `argument_errors` is the flight recorder's list of those that are not yet reconciled.
  Executor(nb::handle monitor, nb::list argument_errors)
      : health(monitor), argument_errors(std::move(argument_errors)) {}

  // Whether rules 1 and 2 let a call start without any wait. Python does the waiting.
  bool is_ready(bool goes_to_worker) const {
    if (argument_errors.size()) return false;
    if (goes_to_worker) return worker && health.is_well();
    return (!worker || worker->is_done(worker->submitted())) && health.is_well();
  }

  Context context() const { return order ? order->context : 0; }

  const Health health;
  const nb::list argument_errors;
  Counters host_counters = {};
  nb::object push_range, pop_range;  // NVTX's, if there is a library for that.
  Shared<WorkQueue> worker;          // Once it has been needed.

  // In a job in which every rank has a GPU.
  // Those queued on its workspace. Unknown once NCCL is used, some of whose calls count there too.
  std::optional<u64> kernel_calls = 0;
  Shared<Step> span_begins, span_ends;  // If its calls are traced.
  int gpu = kOnCpu;
  std::unique_ptr<StreamOrder> order;
  Shared<SideStreams> side_streams;
};

// One rank's part in a call.
struct RankCall {
  Shared<Executor> executor;
  Shared<PreparedCall> prepared;
  std::vector<u64> addresses;
  std::vector<HeldArray> arrays;   // None, for a rank that only stands in.
  Stream stream = 0;               // The caller's.
  const Executor* home = nullptr;  // That of a rank on whose GPU the stream is.
  bool is_foreign = false;         // Whether the stream is not the arrays' current one.

  // The state of its run. It is kept here, so that a warm call allocates nothing.
  SourceLine line = {};
  Frame frame;
  Cursor cursor;
  Stream side = 0;  // What it runs on, if it was forked from the caller's stream.

  Stream running_stream() const { return side ? side : stream; }
};

// A pipeline's ranks in this process: one, or all those of a `LocalPipeline`.
using RankCalls = std::vector<RankCall>;

// Makes a call: queues it on the GPUs' streams, or on the CPU runs it to its end. The ranks must be
// ready, and the GIL be held. It is let go of meanwhile.
void run(RankCalls& calls);

// Begins a call on the ranks' side streams or workers. If `own_streams` are given, they replace the
// side streams of a lone rank, and the caller keeps the arrays alive itself.
Handle start(RankCalls& calls, nb::object result, const Shared<SideStreams>& own_streams = {});

// Reads Python's `RankCall`s.
RankCalls read_calls(nb::handle given);

}  // namespace allreduce::host
