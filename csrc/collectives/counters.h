// The counters of `Pipeline.stats`: calls, bytes, and the time spent waiting for each late peer.
#pragma once

#include "collectives/wait.h"
#include "collectives/wait_log.h"

namespace allreduce {

INLINE void count_call(const Call& call, Counters& counters) {
  add_to(&counters.calls, 1);
  add_to(&counters.bytes, call.bytes);
}

// Counted from 1, with the replays of graphs.
INLINE u64 kernel_call(const Call& call) {
  return load_word(&call.states->counters.calls) + 1;
}

INLINE u32 key_of(const Call& call) {
  if (call.number) return eager_key(call.number);
  return replay_key(call.header.signature.path, kernel_call(call));
}

// Times a wait for peers, at no cost to a call that is on time.
class Stopwatch {
 public:
  // After a poll in vain: charges the time since the last to the ranks in `late`, a bit each.
  INLINE void charge(const Call& call, u32 late) {
    if (count_ < kUntimedPolls) {
      if (++count_ == kUntimedPolls) last_ns_ = clock_ns();
      return;
    }
    const u32 now_ns = clock_ns();
    const i32 elapsed_ns = now_ns - last_ns_;  // Signed, because the GPU's clock can be set back.
    const u32 ticks = (last_ns_ % kTickNs + elapsed_ns) / kTickNs;
    last_ns_ = now_ns;
    if (elapsed_ns <= 0) return;
    count_ += ticks;
    // The log names one rank. Writing it in the loop takes registers from a kernel's transfers.
    const u32 peer = highest_bit(late);
    if (ticks && count_ >= kUntimedPolls + kMinTicks) {
      const u32 rank = kIsLocalRank | (peer ^ call.local_ranks[peer]);
      log_wait(status_of(call, call.rank), key_of(call), rank, count_ - kUntimedPolls);
    }
    NO_UNROLL
    for (u64* waited = call.states->counters.waited_ns; late; late >>= 1, ++waited) {
      if (late & 1) add_to(waited, elapsed_ns);
    }
  }

 private:
  static constexpr u32 kUntimedPolls = 8;
  // A GPU's next fence waits for a write to the host, which a short wait must not pay for.
  static constexpr u32 kMinTicks = 2;

  u32 count_ = 0;  // The untimed polls, and then the ticks as well: registers are scarce.
  u32 last_ns_ = 0;
};

}  // namespace allreduce
