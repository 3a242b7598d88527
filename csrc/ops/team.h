// A *team* is the threads that share an item: a part of a warp, a warp, the whole block, or from
// Hopper on a cluster of blocks.
#pragma once

#include "ops/cluster.h"

namespace allreduce::ops {

template <int kTeam>
INLINE u32 lane_in() {
  return (kTeam > kThreads ? blockIdx.x * kThreads + threadIdx.x : threadIdx.x) % kTeam;
}

// The shuffle tells the compiler that all that follows from this is the same in each lane.
INLINE u32 own_warp() {
  return __shfl_sync(~0u, threadIdx.x / kWarpSize, 0);
}

template <class Value>
INLINE Value from_partner(Value value, int distance) {
  return __shfl_xor_sync(~0u, value, distance);
}

// Gives every thread the combination of its team's values. Every thread of the block must call it.
template <int kTeam, class Value, int kCount, class Combine>
INLINE Several<Value, kCount> team_reduce(Several<Value, kCount> values, Combine combine) {
  if constexpr (kTeam > kThreads) {
    constexpr int kBlocks = kTeam / kThreads;
    values = from_blocks<kBlocks>(team_reduce<kThreads>(values, combine));
    return team_reduce<kBlocks>(values, combine);
  } else if constexpr (kTeam > kWarpSize) {
    static_assert(kTeam == kThreads);
    constexpr int kWarps = kTeam / kWarpSize;
    __shared__ Several<Value, kCount> of_warps[kWarps];
    values = team_reduce<kWarpSize>(values, combine);
    if (lane_in<kWarpSize>() == 0) of_warps[threadIdx.x / kWarpSize] = values;
    __syncthreads();
    values = of_warps[lane_in<kWarps>()];
    __syncthreads();  // The next call writes the same cells.
    return team_reduce<kWarps>(values, combine);
  } else {
    UNROLL
    for (int distance = kTeam / 2; distance; distance /= 2) {
      values = generate<kCount>(
          [&](int i) { return combine(values[i], from_partner(values[i], distance)); });
    }
    return values;
  }
}

template <int kTeam, class Value, class Combine>
INLINE Value team_combine(Value value, Combine combine) {
  return team_reduce<kTeam>(Several<Value, 1>{value}, combine)[0];
}

template <int kTeam, int kCount>
INLINE Floats<kCount> team_sum(const Floats<kCount>& values) {
  return team_reduce<kTeam>(values, [](float a, float b) { return a + b; });
}

template <int kTeam>
INLINE float team_sum(float value) {
  return team_sum<kTeam>(Floats<1>{value})[0];
}

template <int kTeam>
INLINE float team_max(float value) {
  return team_combine<kTeam>(value, [](float a, float b) { return fmaxf(a, b); });
}

template <int kCount>
INLINE float sum_of(const Floats<kCount>& values) {
  float sum = values[0];
  UNROLL
  for (int i = 1; i < kCount; ++i)
    sum += values[i];
  return sum;
}

template <int kCount>
INLINE float max_of(const Floats<kCount>& values, float largest) {
  UNROLL
  for (int i = 0; i < kCount; ++i)
    largest = fmaxf(largest, values[i]);
  return largest;
}

}  // namespace allreduce::ops
