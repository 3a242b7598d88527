// The kernel that runs before and after an NCCL call, on its stream, to time it and to count it.
// For a trace it encloses every call. Here `call.rank` is the local rank.
//
// An aborted NCCL kernel passes on whatever its buffers hold. Its own node has the abort word to
// tell it so, but another would take that for a result. So between nodes the ranks then sum a vote.
#pragma once

#include "collectives/counters.h"

namespace allreduce {

// Differs from call to call, and so from any sum of stale votes.
INLINE u64 vote_for(const Call& call) {
  const auto words = bit_cast<Several<u64, sizeof(Signature) / sizeof(u64)>>(call.header.signature);
  u64 vote = load_word(&call.states->counters.calls);
  for (const u64 word : words.values) {
    vote = (vote + word + 1) * 0x9E3779B97F4A7C15;
    vote ^= vote >> 32;
  }
  return vote;
}

INLINE void count_votes(const Call& call) {
  if (read<u64>(call.buffer) == call.ranks * vote_for(call) || load_acquire(call.abort)) return;
  Report& report = call.statuses[call.rank].reports[int(Target::gpu)];
  report.number = call.number;
  report.kernel_call = load_word(&call.states->counters.calls) + 1;
  store_release(reinterpret_cast<u32*>(&report.fault), u32(Fault::spoilt));
  store_release(call.abort, u32{1});
}

// By this the watchdog times the call, without calling CUDA.
INLINE void enter_nccl(const Call& call) {
  RunningCall& running = call.statuses[call.rank].running[int(Target::gpu)];
  store_word(&running.number, call.number);
  store_word(&running.since_ns, clock_ns());
}

INLINE void leave_nccl(const Call& call) {
  count_call(call, call.states->counters);
  store_word(&call.statuses[call.rank].running[int(Target::gpu)].since_ns, 0);
}

INLINE GpuSpan& span_of(const Call& call) {
  return call.statuses[call.rank].spans[call.number % kLogEntries];
}

INLINE void mark(const Call& call) {
  if (lane() != 0) return;
  switch (call.mark) {
    case Mark::enter:
      return enter_nccl(call);
    case Mark::vote:
      return write(call.buffer, load_acquire(call.abort) ? u64{0} : vote_for(call));
    case Mark::count_votes:
      return count_votes(call);
    case Mark::leave:
      return leave_nccl(call);
    case Mark::span_begins:
      return store_word(&span_of(call).began_ns, clock_ns());
    case Mark::span_ends:
      return store_word(&span_of(call).ended_ns, clock_ns());
  }
}

}  // namespace allreduce
