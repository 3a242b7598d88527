// The loop in which a thread group moves data.
#pragma once

#include "platform/platform.h"

namespace allreduce {

// How many iterations of a loop to start together, if each loads `packs` packs.
INLINE constexpr int unroll_for(int packs) {
  return 0 < packs && packs < kPacksInFlight ? kPacksInFlight / packs : 1;
}

// The thread group runs `load(i, loaded)`, then `store(i, loaded)`, for each i below `count`. A
// thread issues `kUnroll` loads before its first store, which is what hides the latency of memory.
template <class Loaded, int kUnroll = unroll_for(sizeof(Loaded) / sizeof(Pack)), class Load,
          class Store>
INLINE void transfer(u32 count, Load load, Store store) {
  NO_UNROLL
  for (u32 first = lane(); first < count; first += kUnroll * kThreadGroupSize) {
    Loaded loaded[kUnroll];
    UNROLL
    for (int turn = 0; turn < kUnroll; ++turn) {
      const int i = kLoadsBackwards ? kUnroll - 1 - turn : turn;
      if (i == 0 || first + i * kThreadGroupSize < count) {
        load(first + i * kThreadGroupSize, loaded[i]);
      }
    }
    UNROLL
    for (int i = 0; i < kUnroll; ++i) {
      if (i == 0 || first + i * kThreadGroupSize < count) {
        store(first + i * kThreadGroupSize, loaded[i]);
      }
    }
  }
}

template <class Source, class Target>
INLINE void copy_slice(u32 count, const Source& source, const Target& target) {
  transfer<Pack>(
      count, [&](u32 index, Pack& pack) { pack = source.load(index); },
      [&](u32 index, const Pack& pack) { target.store(index, pack); });
}

}  // namespace allreduce
