// What the kernels share that multiply a matrix of weights by a few rows of x. An item is a block's
// rows and outputs, and the counters are the first of each.
#pragma once

#include "ops/team.h"

namespace allreduce::ops {

// A block's work. Rows and outputs count from its first, and those past the end repeat the last.
template <class Lookup, class Element>
class Product {
 public:
  enum Operand { kResult, kX, kWeights, kFirstRow, kFirstOutput };

  INLINE Product(const Addresses& start, const Walk& walk, const MatVecSettings& settings)
      : settings_(settings),
        at_(start.of(blockIdx.x, walk)),
        is_found_(Lookup::follow(at_, settings.lookup)) {}

  INLINE u64 outputs() const { return settings_.outputs - at_.count(kFirstOutput); }

  INLINE const u8* x(u32 row) const {
    return at_[kX] + min(row_of(row), settings_.rows - 1) * settings_.row_steps[kX];
  }

  INLINE const u8* weights(u64 output) const {
    return at_[kWeights] +
           min(output_of(output), settings_.outputs - 1) * settings_.row_steps[kWeights];
  }

  INLINE void set_result(u32 row, u32 output, float sum) const {
    if (row_of(row) >= settings_.rows || output >= outputs()) return;
    u8* const address = at_[kResult] + row_of(row) * settings_.row_steps[kResult] +
                        output_of(output) * settings_.column_steps[kResult];
    store<Element>(address, is_found_ ? sum : missing<float>());
  }

 private:
  INLINE u32 row_of(u32 row) const { return at_.count(kFirstRow) + row; }
  INLINE u64 output_of(u64 output) const { return at_.count(kFirstOutput) + output; }

  const MatVecSettings& settings_;
  Addresses at_;
  const bool is_found_;
};

// Sums each of a power of two of values over the warp, with far fewer shuffles than one by one.
// The first kWarpSize / kCount lanes get the first sum, and so on.
template <int kDistance = kWarpSize / 2, int kCount>
INLINE float deal_sums(const Floats<kCount>& values) {
  if constexpr (kCount == 1) {
    return team_sum<2 * kDistance>(values[0]);
  } else {
    const bool is_upper = threadIdx.x & kDistance;
    return deal_sums<kDistance / 2>(generate<kCount / 2>([&](int i) {
      const float lower = values[i], upper = values[kCount / 2 + i];
      return (is_upper ? upper : lower) + from_partner(is_upper ? lower : upper, kDistance);
    }));
  }
}

}  // namespace allreduce::ops
