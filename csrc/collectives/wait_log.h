// How a rank tells the flight recorder for how long a call has waited, and for whom. That is one
// word in host memory, which is rewritten as the wait goes on. So it ends up naming the rank that
// came last, and a call that is on time writes nothing.
#pragma once

#include "platform/platform.h"

namespace allreduce {

// A call's *key* says which word is its own. An eager call's is its sequence number. A kernel in a
// graph knows none, and goes by its workspace's count of calls, in a second ring.
constexpr u32 kReplayed = 1 << 28;
constexpr u32 kInGroup = 1 << 27;

INLINE u32 eager_key(u64 number) {
  return number % kReplayed;
}

INLINE u32 replay_key(Path path, u64 kernel_call) {
  return kReplayed | (path == Path::hierarchical ? kInGroup : 0) | kernel_call % kInGroup;
}

// Tells a call's word from those that earlier calls have left in its place.
INLINE u16 tag_of(u32 key) {
  return key / kLogEntries;
}

INLINE u64* wait_word(Status& status, u32 key) {
  return &status.waits[key / kReplayed][key % kLogEntries];
}

INLINE void log_wait(Status& status, u32 key, u32 rank, u32 ticks) {
  store_word(wait_word(status, key), u64{u32{tag_of(key)} << 16 | rank} << 32 | ticks);
}

}  // namespace allreduce
