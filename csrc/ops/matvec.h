// A matrix of weights times up to kBatch rows of x. An item is a block's outputs.
#pragma once

#include "ops/team.h"

namespace allreduce::ops {

// What a team multiplies. Rows and outputs past the end repeat the last one.
struct Factors {
  enum Operand { kResult, kX, kWeights, kFirstOutput };

  const Addresses& at;
  const MatVecSettings& settings;
  const u64 first_output;

  INLINE const u8* x(u32 row) const {
    return at[kX] + min(row, settings.rows - 1) * settings.row_steps[kX];
  }

  INLINE const u8* weights(u32 output) const {
    return at[kWeights] +
           min(first_output + output, settings.outputs - 1) * settings.row_steps[kWeights];
  }
};

// In `Method`, each `kTeam` threads take `kOutputs` outputs, and `dots` returns a thread's share of
// their sums, row after row.
template <class Method, int kBatch, class Lookup, class Element>
struct MatVec : Kernel {
  using Settings = MatVecSettings;
  using Shared = typename Method::template Shared<kBatch>;
  static constexpr int kTeam = Method::kTeam, kOutputs = Method::kOutputs;

  static INLINE void run(const Addresses& start, const Walk& walk, const Settings& settings) {
    Addresses at = start.of(blockIdx.x, walk);
    const bool is_found = Lookup::follow(at, settings.lookup);
    const u64 first = at.count(Factors::kFirstOutput) + threadIdx.x / kTeam * kOutputs;
    const auto sums =
        team_sum<kTeam>(Method::template dots<kBatch, Element>({at, settings, first}));

    const u32 lane = lane_in<kTeam>();
    UNROLL
    for (int base = 0; base < kBatch * kOutputs; base += kTeam) {
      float own = 0;
      UNROLL
      for (int i = base; i < kBatch * kOutputs && i < base + kTeam; ++i)
        own = base + lane == i ? sums[i] : own;
      const u32 row = (base + lane) / kOutputs;
      const u64 output = first + (base + lane) % kOutputs;
      if (row >= settings.rows || output >= settings.outputs) return;
      store<Element>(at[0] + row * settings.row_steps[0] + output * settings.column_steps[0],
                     is_found ? own : missing<float>());
    }
  }
};

}  // namespace allreduce::ops
