// Merges runs two at a time. An item is a tile of a merged run; the counters are that run's first
// column, and the tile's first place in it.
#pragma once

#include "ops/runs.h"

namespace allreduce::ops {

struct TwoRuns {
  const u64* left;
  const u64* right;
  u32 left_length;
  u32 right_length;

  // How many of the first `count` merged entries are the left run's. Each round, kRowGroupSize
  // threads probe as many places: a search in global memory is all latency.
  template <int kRowGroupSize>
  INLINE u32 left_share(u32 count) const {
    u32 low = count - min(count, right_length), high = min(count, left_length);
    while (low < high) {
      const u32 step = (high - low + kRowGroupSize) / (kRowGroupSize + 1);
      const u32 probe = low + (lane_in<kRowGroupSize>() + 1) * step - 1;
      const bool is_taken = probe < high && left[probe] < right[count - 1 - probe];
      const u32 taken = kRowGroupSize > 1 ? __popc(__ballot_sync(~0u, is_taken)) : is_taken;
      if (taken < kRowGroupSize) high = min(high, low + (taken + 1) * step - 1);
      low += taken * step;
    }
    return low;
  }
};

template <int kEntries, bool kIsLast>
struct MergeRuns : Kernel {
  using Settings = SortSettings;
  static constexpr u32 kTile = kThreads * kEntries;

  struct Shared {
    u64 entries[kTile];
    u32 left_shares[2];
  };

  // A thread's consecutive entries of the merged tile.
  static INLINE Several<u64, kEntries> merge(const TwoRuns& runs) {
    const u32 first = min(threadIdx.x * kEntries, runs.left_length + runs.right_length);
    u32 left = runs.left_share<1>(first), right = first - left;
    const auto next = [](const u64* run, u32 place, u32 length) {
      return place < length ? run[place] : ~u64{0};
    };
    u64 lefts = next(runs.left, left, runs.left_length);
    u64 rights = next(runs.right, right, runs.right_length);
    return generate<kEntries>([&](int) {
      const u64 smaller = min(lefts, rights);
      if (lefts < rights) {
        lefts = next(runs.left, ++left, runs.left_length);
      } else {
        rights = next(runs.right, ++right, runs.right_length);
      }
      return smaller;
    });
  }

  static INLINE void run(const Addresses& start, const TensorIterator& iter,
                         const Settings& settings) {
    const Addresses at = start.of(blockIdx.x, iter);
    const u32 column = at.count(2), rest = settings.columns - column;
    const u32 longest = min(settings.run, settings.kept);
    const u64* const left = reinterpret_cast<const u64*>(at[1]) + column;
    const TwoRuns runs = {left, left + settings.run, min(rest, longest),
                          min(rest - min(rest, settings.run), longest)};
    const u32 first = at.count(3);
    const u32 end = min(first + kTile, min(runs.left_length + runs.right_length, settings.kept));
    if (first >= end) return;

    Shared& shared = shared_memory<Shared>();
    if (const u32 warp = threadIdx.x / kWarpSize; warp < 2) {
      const u32 share = runs.left_share<kWarpSize>(warp ? end : first);
      if (lane_in<kWarpSize>() == 0) shared.left_shares[warp] = share;
    }
    __syncthreads();
    const u32 skipped = shared.left_shares[0], lefts = shared.left_shares[1] - skipped;
    const u32 length = end - first;
    const auto loaded = generate<kEntries>([&](int i) {
      const u32 place = min(i * kThreads + threadIdx.x, length - 1);
      return *(place < lefts ? runs.left + skipped + place
                             : runs.right + (first - skipped) + (place - lefts));
    });
    UNROLL
    for (int i = 0; i < kEntries; ++i)
      shared.entries[i * kThreads + threadIdx.x] = loaded[i];
    __syncthreads();

    const auto merged = merge({shared.entries, shared.entries + lefts, lefts, length - lefts});
    __syncthreads();
    UNROLL
    for (int i = 0; i < kEntries; ++i)
      shared.entries[threadIdx.x * kEntries + i] = merged[i];
    __syncthreads();
    UNROLL
    for (int i = 0; i < kEntries; ++i) {
      const u32 place = i * kThreads + threadIdx.x;
      if (place < length)
        store_entry<kIsLast>(at, settings, column + first + place, shared.entries[place]);
    }
  }
};

}  // namespace allreduce::ops
