// The counters of `Pipeline.stats`: calls, bytes, and the time spent waiting for each late peer.
#pragma once

#include "platform/platform.h"

namespace allreduce {

INLINE void count_call(const Call& call, Counters& counters) {
  add_to(&counters.calls, 1);
  add_to(&counters.bytes, call.bytes);
}

// Times a wait for peers, at no cost to a call that is on time.
class Stopwatch {
 public:
  // After a poll in vain: charges the time since the last to the ranks in `late`, a bit each.
  INLINE void charge(const Call& call, u32 late) {
    if (++polls_ < kUntimedPolls) return;
    const u32 now_ns = clock_ns();
    const i32 elapsed_ns = now_ns - last_ns_;  // Signed, because the GPU's clock can be set back.
    last_ns_ = now_ns;
    if (polls_ == kUntimedPolls || elapsed_ns <= 0) return;
    NO_UNROLL
    for (u64* waited = call.states->counters.waited_ns; late; late >>= 1, ++waited) {
      if (late & 1) add_to(waited, elapsed_ns);
    }
  }

 private:
  static constexpr u32 kUntimedPolls = 8;

  u32 polls_ = 0;
  u32 last_ns_ = 0;
};

}  // namespace allreduce
