// What the kernels share that multiply matrices of weights by a few rows of x. An item is a block's
// rows and outputs, and the counters are the first of each.
//
// A launch has one or more *parts*, each with its own result and blocks. An output of a part is a
// formula of kFactors sums: one, or those of a gate and an up matrix. Their rows of weights take
// turns, and are then called *lines*.
#pragma once

#include "ops/formula.h"
#include "ops/row_group.h"

namespace allreduce::ops {

template <class Type, class Formula>
struct Part {
  template <class At>
  static INLINE void set(u8* address, const At& at) {
    store<Type, 1>(address, Formula::template values<1>(at));
  }
};

// A block's work. Rows and lines count from its first, and those past the end repeat the last.
template <class Lookup, class Number, int kFactorCount, class... Parts>
class Product {
  static constexpr int kParts = sizeof...(Parts);

 public:
  using Element = Number;
  static constexpr int kFactors = kFactorCount;
  static constexpr bool kIsDirect = kIsSame<Lookup, Direct>;

  INLINE Product(const Addresses& start, const TensorIterator& iter, const MatVecSettings& settings)
      : start_(start), settings_(settings), at_(start.of(blockIdx.x, iter)) {
    const u8* const unmoved = at_[kWeights];
    is_found_ = Lookup::follow(at_, settings.lookup);
    if constexpr (kFactors > 1) at_.operands[kWeights + 1] += at_[kWeights] - unmoved;
    UNROLL
    for (int part = 1; part < kParts; ++part)
      part_ += at_.count(kFirstOutput) >= settings.first_outputs[part];
  }

  INLINE u64 lines() const { return (outputs() - output_of(0)) * kFactors; }

  INLINE const u8* x(u32 row) const {
    return at_[kX] + min(row_of(row), settings_.rows - 1) * settings_.row_steps[kX];
  }

  INLINE const u8* weights(u32 line) const {
    return matrix(at_, line % kFactors) + min(output_of(line / kFactors), outputs() - 1) * pitch();
  }

  INLINE const u8* end_of_weights(int factor) const {
    return matrix(start_, factor) + settings_.weights_ends[part_ + factor];
  }

  INLINE i64 pitch() const { return settings_.output_steps[kWeights]; }

  INLINE void set_result(u32 row, u32 output, const Floats<kFactors>& sums) const {
    if (row_of(row) >= settings_.rows || output_of(output) >= outputs()) return;
    const WithGiven<1, kFactors> at{at_.after(row_of(row), settings_.row_steps)
                                        .after(output_of(output), settings_.output_steps),
                                    generate<kFactors>([&](int i) {
                                      return Floats<1>{is_found_ ? sums[i] : missing<float>()};
                                    })};
    u32 part = 0;
    ((part_ == part ? Parts::set(at[part], at) : void(), ++part), ...);
  }

 private:
  // The results come first, the formulas' inputs after x, and the experts last.
  static constexpr int kWeights = kParts, kX = kWeights + kParts * kFactors;
  static constexpr int kFirstRow = kOperands - 3, kFirstOutput = kOperands - 2;
  static_assert(kParts == 1 || (kFactors == 1 && kIsDirect));

  INLINE u64 outputs() const { return settings_.outputs[part_]; }
  INLINE u32 row_of(u32 row) const { return at_.count(kFirstRow) + row; }

  INLINE u64 output_of(u32 output) const {
    return at_.count(kFirstOutput) - (kParts > 1 ? settings_.first_outputs[part_] : 0) + output;
  }

  // The compiler would turn a plain choice into an index, which moves addresses out of registers.
  INLINE const u8* matrix(const Addresses& at, u32 factor) const {
    const u8* chosen = at[kWeights];
    UNROLL
    for (int i = 1; i < kParts * kFactors; ++i) {
      i64 distance = at[kWeights + i] - at[kWeights];
      asm("" : "+l"(distance));
      chosen += part_ + factor == i ? distance : 0;
    }
    return chosen;
  }

  const Addresses& start_;
  const MatVecSettings& settings_;
  Addresses at_;
  bool is_found_;
  u32 part_ = 0;
};

// Sums each of a power of two of values over the warp, with far fewer shuffles than one by one.
// The first kWarpSize / kCount lanes get the first sum, and so on.
template <int kDistance = kWarpSize / 2, int kCount>
INLINE float deal_sums(const Floats<kCount>& values) {
  if constexpr (kCount == 1) {
    return row_group_sum<2 * kDistance>(values[0]);
  } else {
    const bool is_upper = threadIdx.x & kDistance;
    return deal_sums<kDistance / 2>(generate<kCount / 2>([&](int i) {
      const float lower = values[i], upper = values[kCount / 2 + i];
      return (is_upper ? upper : lower) + from_partner(is_upper ? lower : upper, kDistance);
    }));
  }
}

}  // namespace allreduce::ops
