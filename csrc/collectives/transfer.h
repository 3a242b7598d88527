// The loop in which a thread group moves data.
#pragma once

#include "platform/platform.h"

namespace allreduce {

// How many iterations of a loop to start together, if each loads `packs` packs.
INLINE constexpr int unroll_for(int packs) {
  return 0 < packs && packs < kPacksInFlight ? kPacksInFlight / packs : 1;
}

// A thread's turns of `transfer` from `first` on, in batches of `kBatch` and then in smaller ones.
// A batch is whole: a load that might be skipped would hold its registers throughout the loop.
template <class Loaded, int kBatch, class Load, class Store>
INLINE void transfer_in_batches(u32 first, u32 count, Load load, Store store) {
  NO_UNROLL
  for (; first + (kBatch - 1) * kThreadGroupSize < count; first += kBatch * kThreadGroupSize) {
    Loaded loaded[kBatch];
    UNROLL
    for (int i = 0; i < kBatch; ++i) {
      load(first + i * kThreadGroupSize, loaded[i]);
    }
    UNROLL
    for (int i = 0; i < kBatch; ++i) {
      store(first + i * kThreadGroupSize, loaded[i]);
    }
    if (kIsOnePass) return;
  }
  if constexpr (kBatch > 1) transfer_in_batches<Loaded, kBatch / 2>(first, count, load, store);
}

// The thread group runs `load(i, loaded)`, then `store(i, loaded)`, for each i below `count`. A
// thread issues `kUnroll` loads before its first store, which is what hides the latency of memory.
template <class Loaded, int kUnroll = unroll_for(sizeof(Loaded) / sizeof(Pack)), class Load,
          class Store>
INLINE void transfer(u32 count, Load load, Store store) {
  transfer_in_batches<Loaded, kUnroll>(lane(), count, load, store);
}

template <class Source, class Target>
INLINE void copy_slice(u32 count, const Source& source, const Target& target) {
  transfer<Pack>(
      count, [&](u32 index, Pack& pack) { pack = source.load(index); },
      [&](u32 index, const Pack& pack) { target.store(index, pack); });
}

}  // namespace allreduce
