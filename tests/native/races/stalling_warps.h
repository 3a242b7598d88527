// Stands in for csrc's platform/platform.h: the GPU target, but single warps stall at random,
// before they touch memory and after barriers. Warps that run in near lockstep hide a lost barrier.
#pragma once

#define thread_group_sync gpu_thread_group_sync
#define thread_group_all gpu_thread_group_all
#define load_streaming gpu_load_streaming
#define store_streaming gpu_store_streaming
#define load_slot gpu_load_slot
#define store_slot gpu_store_slot
#define load_word gpu_load_word
#define store_word gpu_store_word
#define load_line gpu_load_line
#define store_line gpu_store_line
#define load_acquire gpu_load_acquire
#define store_release gpu_store_release
#include "platform/gpu.h"
#undef thread_group_sync
#undef thread_group_all
#undef load_streaming
#undef store_streaming
#undef load_slot
#undef store_slot
#undef load_word
#undef store_word
#undef load_line
#undef store_line
#undef load_acquire
#undef store_release

namespace allreduce {

constexpr u32 kChancesPerStall = 32;
constexpr u32 kShortestStallNs = 20'000;
constexpr u32 kLongestStallNs = 200'000;

// The threads of a warp read the cycle counter at once, so they all draw the same number.
INLINE u32 warp_random() {
  const u32 warp = (thread_group_index() * kThreadGroupSize + lane()) / kWarpSize;
  u32 bits = u32(clock64()) + warp * 0x9E3779B9;
  bits = (bits ^ bits >> 16) * 0x85EBCA6B;
  bits = (bits ^ bits >> 13) * 0xC2B2AE35;
  return bits ^ bits >> 16;
}

OUTLINE void maybe_stall() {
  const u32 random = warp_random();
  if (random % kChancesPerStall != 0) return;
  const u32 extra_ns = random / kChancesPerStall % (kLongestStallNs - kShortestStallNs);
  // Unsigned, so that a clock that is set back ends the stall.
  for (const u64 start = clock_ns(); clock_ns() - start < kShortestStallNs + extra_ns;) {
    __nanosleep(1000);
  }
}

INLINE void thread_group_sync() {
  gpu_thread_group_sync();
  maybe_stall();
}

INLINE bool thread_group_all(bool vote) {
  const bool all = gpu_thread_group_all(vote);
  maybe_stall();
  return all;
}

#define STALL_BEFORE(primitive)                          \
  template <class... Arguments>                          \
  INLINE auto primitive(const Arguments&... arguments) { \
    maybe_stall();                                       \
    return gpu_##primitive(arguments...);                \
  }

STALL_BEFORE(load_streaming)
STALL_BEFORE(store_streaming)
STALL_BEFORE(load_slot)
STALL_BEFORE(store_slot)
STALL_BEFORE(load_word)
STALL_BEFORE(store_word)
STALL_BEFORE(load_acquire)
STALL_BEFORE(store_release)
STALL_BEFORE(load_line)

// Written out, since callers pass the line as a braced list.
INLINE void store_line(Line* address, const Line& line) {
  maybe_stall();
  gpu_store_line(address, line);
}

}  // namespace allreduce
