// Reductions within a *row group*: the threads that share one item of work, which is usually a row.
// It is a part of a warp, a warp, the whole block, or from Hopper on a cluster of blocks.
#pragma once

#include "ops/cluster.h"

namespace allreduce::ops {

template <int kRowGroupSize>
INLINE u32 lane_in() {
  return (kRowGroupSize > kThreads ? blockIdx.x * kThreads + threadIdx.x : threadIdx.x) %
         kRowGroupSize;
}

// The shuffle tells the compiler that all that follows from this is the same in each lane.
INLINE u32 own_warp() {
  return __shfl_sync(~0u, threadIdx.x / kWarpSize, 0);
}

template <class Value>
INLINE Value from_partner(Value value, int distance) {
  return __shfl_xor_sync(~0u, value, distance);
}

// Gives every thread the combination of its row group's values. Every thread of the block must call
// it.
template <int kRowGroupSize, class Value, int kCount, class Combine>
INLINE Several<Value, kCount> row_group_reduce(Several<Value, kCount> values, Combine combine) {
  if constexpr (kRowGroupSize > kThreads) {
    constexpr int kBlocks = kRowGroupSize / kThreads;
    values = from_blocks<kBlocks>(row_group_reduce<kThreads>(values, combine));
    return row_group_reduce<kBlocks>(values, combine);
  } else if constexpr (kRowGroupSize > kWarpSize) {
    static_assert(kRowGroupSize == kThreads);
    constexpr int kWarps = kRowGroupSize / kWarpSize;
    __shared__ Several<Value, kCount> of_warps[kWarps];
    values = row_group_reduce<kWarpSize>(values, combine);
    if (lane_in<kWarpSize>() == 0) of_warps[threadIdx.x / kWarpSize] = values;
    __syncthreads();
    values = of_warps[lane_in<kWarps>()];
    __syncthreads();  // The next call writes the same cells.
    return row_group_reduce<kWarps>(values, combine);
  } else {
    UNROLL
    for (int distance = kRowGroupSize / 2; distance; distance /= 2) {
      values = generate<kCount>(
          [&](int i) { return combine(values[i], from_partner(values[i], distance)); });
    }
    return values;
  }
}

template <int kRowGroupSize, class Value, class Combine>
INLINE Value row_group_combine(Value value, Combine combine) {
  return row_group_reduce<kRowGroupSize>(Several<Value, 1>{value}, combine)[0];
}

template <int kRowGroupSize, int kCount>
INLINE Floats<kCount> row_group_sum(const Floats<kCount>& values) {
  return row_group_reduce<kRowGroupSize>(values, [](float a, float b) { return a + b; });
}

template <int kRowGroupSize>
INLINE float row_group_sum(float value) {
  return row_group_sum<kRowGroupSize>(Floats<1>{value})[0];
}

template <int kRowGroupSize>
INLINE float row_group_max(float value) {
  return row_group_combine<kRowGroupSize>(value, [](float a, float b) { return fmaxf(a, b); });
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
