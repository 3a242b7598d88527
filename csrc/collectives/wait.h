// The one wait. It ends when its peers are heard from, and else at an abort or the deadline.
#pragma once

#include "platform/platform.h"

namespace allreduce {

INLINE ChannelHead* channel_head(const Call& call, int rank, u32 channel) {
  return reinterpret_cast<ChannelHead*>(call.workspaces[rank] + channel * call.channel_bytes);
}

INLINE ChannelState* channel_state(const Call& call, u32 channel = thread_group_index()) {
  if (is_pinned(call)) return call.states + channel;
  // A rank's own workspace begins with its states, which spares looking it up.
  u8* const workspace = reinterpret_cast<u8*>(call.states);
  return reinterpret_cast<ChannelState*>(workspace + channel * call.channel_bytes);
}

INLINE Status& status_of(const Call& call, u32 rank) {
  return call.statuses[rank ^ call.local_ranks[rank]];
}

INLINE u64* workspace_failure(const Call& call) {
  return &call.states->failure;
}

// For a kernel that follows those that wait. Its call may have no workspace.
INLINE bool has_failed(const Call& call) {
  return call.states && load_word(workspace_failure(call));
}

// Fails the workspace for good. Only its first fault is kept: the others follow from it.
COLD void record_fault(const Call& call, Fault fault, u32 missing) {
  fetch_or(&channel_state(call)->missing, missing);
  set_if_zero(workspace_failure(call), u64{thread_group_index()} << 32 | u32(fault));
}

INLINE bool is_gone(const Status& status) {
  return load_acquire(&status.departed) || load_acquire(&status.lifeline) == kOwnerDied;
}

// Why a wait for the ranks in `missing` should end, if it should. This reads host memory.
COLD Fault reason_to_stop(const Call& call, u32 missing, u64 since_ns) {
  if (load_word(workspace_failure(call)) || load_acquire(call.abort)) return Fault::aborted;
  NO_UNROLL
  for (u32 peer = 0; peer < call.ranks; ++peer) {
    if ((missing >> peer & 1) && is_gone(status_of(call, peer))) return Fault::departed;
  }
  if (interrupted()) return Fault::interrupted;
  const Status& own = status_of(call, call.rank);
  return awake_ns(own) - since_ns > load_word(&own.timeout_ns) ? Fault::timeout : Fault::none;
}

// What a long wait has found so far.
struct WaitState {
  u64 since_ns = 0;
  u32 blamed = 0;  // The ranks that were missing when there was last a reason to stop.
  bool has_failed = false;
};

COLD WaitState check_wait(const Call& call, u32 missing, WaitState last) {
  const u64 since_ns = last.since_ns ? last.since_ns : awake_ns(status_of(call, call.rank));
  const Fault fault = reason_to_stop(call, missing, since_ns);
  if (fault == Fault::none) return {since_ns};
  // It takes one more poll in vain, since a peer may deliver and then leave.
  const bool has_failed = fault == Fault::interrupted || missing == last.blamed;
  if (has_failed) record_fault(call, fault, missing);
  return {since_ns, missing, has_failed};
}

// Polls until `poll()`, which returns a bit for each rank still missing, gives 0. On a fault it
// returns false; it never traps, which would ruin the caller's CUDA context.
template <class Poll>
INLINE bool wait_for(const Call& call, Poll poll) {
  WaitState state;
  NO_UNROLL
  for (u32 spins = 1;; ++spins) {
    const u32 missing = poll();
    if (missing == 0) return true;
    if (state.blamed || spins % kSpinsPerCheck == 0) {
      state = check_wait(call, missing, state);
      if (state.has_failed) return false;
    }
    pause(spins);
  }
}

// Polls only for as long as a peer that is on time takes, in a loop with nothing else in it.
template <class HasCome>
INLINE bool comes_soon(HasCome has_come) {
  NO_UNROLL
  for (u32 polls = kQuickPolls; polls > 0; --polls) {
    if (has_come()) return true;
  }
  return false;
}

}  // namespace allreduce
