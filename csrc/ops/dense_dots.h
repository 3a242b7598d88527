// The method of `MatVec` for float weights, which go straight from memory to registers.
#pragma once

#include "ops/matvec.h"

namespace allreduce::ops {

template <class Weight, int kWidth, int kTeamSize, int kTeamOutputs, int kInFlight>
struct DenseDots {
  static constexpr int kTeam = kTeamSize, kOutputs = kTeamOutputs;

  template <int>
  using Shared = Kernel::Shared;

  template <int kBatch, class Element>
  static INLINE Floats<kBatch * kOutputs> dots(const Factors& factors) {
    const u64 columns = factors.settings.columns;
    const i64 x_step = kWidth > 1 ? kSizeOf<Element> : factors.settings.column_steps[Factors::kX];
    const i64 weight_step =
        kWidth > 1 ? kSizeOf<Weight> : factors.settings.column_steps[Factors::kWeights];
    Floats<kBatch * kOutputs> sums = {};
    for (u64 first = lane_in<kTeam>() * kWidth; first < columns;
         first += kInFlight * kTeam * kWidth) {
      const auto column = [&](int turn) { return first + turn * kTeam * kWidth; };
      const auto packs = generate<kInFlight * kOutputs>([&](int i) {
        const u64 own = min(column(i / kOutputs), columns - kWidth);
        return read<Pack<Weight, kWidth>>(factors.weights(i % kOutputs) + own * weight_step);
      });
      UNROLL
      for (int turn = 0; turn < kInFlight; ++turn) {
        const bool is_inside = column(turn) < columns;
        UNROLL
        for (int row = 0; row < kBatch; ++row) {
          const auto x =
              load<Element, kWidth>(factors.x(row) + min(column(turn), columns - kWidth) * x_step);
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
};

}  // namespace allreduce::ops
