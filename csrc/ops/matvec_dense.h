// The mat-vec for float weights, which go straight from memory to registers. Each team takes
// kOutputs outputs.
#pragma once

#include "ops/matvec.h"

namespace allreduce::ops {

template <class Weight, int kWidth, int kTeam, int kOutputs, int kInFlight, int kBatch,
          class Lookup, class Element>
struct DenseMatVec : Kernel {
  using Settings = MatVecSettings;
  using Work = Product<Lookup, Element>;
  static constexpr int kSums = kBatch * kOutputs, kTeamWarps = kTeam / kWarpSize;
  using Shared = float[kThreads / kTeam][kTeamWarps][kSums];

  // A thread's share of the sums, row after row.
  static INLINE Floats<kSums> dots(const Work& work, const Settings& settings, u32 first_output) {
    const u64 columns = settings.columns;
    const i64 x_step = kWidth > 1 ? kSizeOf<Element> : settings.column_steps[Work::kX];
    const i64 weight_step = kWidth > 1 ? kSizeOf<Weight> : settings.column_steps[Work::kWeights];
    Floats<kSums> sums = {};
    for (u64 first = lane_in<kTeam>() * kWidth; first < columns;
         first += kInFlight * kTeam * kWidth) {
      const auto column = [&](int turn) { return first + turn * kTeam * kWidth; };
      const auto packs = generate<kInFlight * kOutputs>([&](int i) {
        const u64 own = min(column(i / kOutputs), columns - kWidth);
        return read<Pack<Weight, kWidth>>(work.weights(first_output + i % kOutputs) +
                                          own * weight_step);
      });
      UNROLL
      for (int turn = 0; turn < kInFlight; ++turn) {
        const bool is_inside = column(turn) < columns;
        UNROLL
        for (int row = 0; row < kBatch; ++row) {
          const auto x =
              load<Element, kWidth>(work.x(row) + min(column(turn), columns - kWidth) * x_step);
          UNROLL
          for (int output = 0; output < kOutputs; ++output) {
            const auto weights = packs[turn * kOutputs + output].widen();
            float sum = sums[row * kOutputs + output];
            UNROLL
            for (int i = 0; i < kWidth; ++i)
              sum = fmaf(weights[i], x[i], sum);
            if (is_inside) sums[row * kOutputs + output] = sum;
          }
        }
      }
    }
    return sums;
  }

  static INLINE void run(const Addresses& start, const Walk& walk, const Settings& settings) {
    const Work work(start, walk, settings);
    const u32 team = threadIdx.x / kTeam, lane = lane_in<kTeam>();
    auto& of_warps = shared_memory<Shared>()[team];
    const float sum = deal_sums(dots(work, settings, team * kOutputs));
    if (lane % (kWarpSize / kSums) == 0)
      of_warps[lane / kWarpSize][lane % kWarpSize / (kWarpSize / kSums)] = sum;
    __syncthreads();
    if (lane >= kSums) return;
    work.set_result(lane / kOutputs, team * kOutputs + lane % kOutputs,
                    sum_of(generate<kTeamWarps>([&](int warp) { return of_warps[warp][lane]; })));
  }
};

}  // namespace allreduce::ops
