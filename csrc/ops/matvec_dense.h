// The mat-vec for float weights, which go straight from memory to registers. Each row group takes
// kLines lines. With kIsSettled, the kernel before this one does not write them, so their first
// packs are loaded while it runs.
#pragma once

#include "ops/matvec.h"

namespace allreduce::ops {

template <class Weight, int kWidth, int kRowGroupSize, int kLines, int kInFlight, bool kIsSettled,
          int kBatch, class Work>
struct DenseMatVec : Kernel {
  using Settings = MatVecSettings;
  using Element = typename Work::Element;
  static constexpr int kSums = kBatch * kLines, kRowGroupWarps = kRowGroupSize / kWarpSize;
  static constexpr bool kUsesPdl = Work::kIsDirect && kIsSettled;
  using Shared = float[kThreads / kRowGroupSize][kRowGroupWarps][kSums];

  // A thread's share of the sums, row after row.
  static INLINE Floats<kSums> dots(const Work& work, const Settings& settings, u32 first_line) {
    const u64 columns = settings.columns;
    const i64 x_step = kWidth > 1 ? kSizeOf<Element> : settings.x_step;
    const i64 weight_step = kWidth > 1 ? kSizeOf<Weight> : settings.weight_step;
    Floats<kSums> sums = {};
    for (u64 first = lane_in<kRowGroupSize>() * kWidth; first < columns;
         first += kInFlight * kRowGroupSize * kWidth) {
      const auto column = [&](int turn) { return first + turn * kRowGroupSize * kWidth; };
      const auto packs = generate<kInFlight * kLines>([&](int i) {
        const u64 own = min(column(i / kLines), columns - kWidth);
        return read<Pack<Weight, kWidth>>(work.weights(first_line + i % kLines) +
                                          own * weight_step);
      });
      if constexpr (kUsesPdl) pdl_sync();
      UNROLL
      for (int turn = 0; turn < kInFlight; ++turn) {
        const bool is_inside = column(turn) < columns;
        UNROLL
        for (int row = 0; row < kBatch; ++row) {
          const auto x =
              load<Element, kWidth>(work.x(row) + min(column(turn), columns - kWidth) * x_step);
          UNROLL
          for (int line = 0; line < kLines; ++line) {
            const auto weights = packs[turn * kLines + line].widen();
            float sum = sums[row * kLines + line];
            UNROLL
            for (int i = 0; i < kWidth; ++i)
              sum = fmaf(weights[i], x[i], sum);
            if (is_inside) sums[row * kLines + line] = sum;
          }
        }
      }
    }
    if constexpr (kUsesPdl) pdl_sync();  // Some threads have no columns.
    return sums;
  }

  static INLINE void run(const Addresses& start, const TensorIterator& iter,
                         const Settings& settings) {
    const Work work(start, iter, settings);
    const u32 row_group = threadIdx.x / kRowGroupSize, lane = lane_in<kRowGroupSize>();
    auto& of_warps = shared_memory<Shared>()[row_group];
    const float sum = deal_sums(dots(work, settings, row_group * kLines));
    if (lane % (kWarpSize / kSums) == 0)
      of_warps[lane / kWarpSize][lane % kWarpSize / (kWarpSize / kSums)] = sum;
    __syncthreads();
    const u32 first = lane * Work::kFactors;
    if (first >= kSums) return;
    const auto sums = generate<Work::kFactors>([&](int factor) {
      return sum_of(
          generate<kRowGroupWarps>([&](int warp) { return of_warps[warp][first + factor]; }));
    });
    work.set_result(first / kLines, (row_group * kLines + first % kLines) / Work::kFactors, sums);
  }
};

}  // namespace allreduce::ops
