// The kinds of `Rows` that rescale a row.
#pragma once

#include "ops/rows.h"

namespace allreduce::ops {

template <int kRowGroupSize, class Row>
INLINE float inverse_deviation(const Row& row, float center, const RowSettings& settings) {
  float squares = 0;
  row.each([&](const auto& values) {
    UNROLL
    for (const float value : values.values)
      squares = fmaf(value - center, value - center, squares);
  });
  return rsqrtf(row_group_sum<kRowGroupSize>(squares) / settings.columns + settings.eps);
}

template <class X, class Weight>
struct RmsNorm {
  using Source = X;

  template <int kRowGroupSize, int kWidth, class Row>
  static INLINE auto measure(const Row& row, const RowSettings& settings) {
    const float scale = inverse_deviation<kRowGroupSize>(row, 0, settings);
    return [=](const Floats<kWidth>& x, const Addresses& at) {
      const auto weights = Weight::template values<kWidth>(at);
      return generate<kWidth>([&](int i) { return x[i] * scale * weights[i]; });
    };
  }
};

// Another kind, whose results then pass through a formula.
template <class Kind, class Formula>
struct Then {
  using Source = typename Kind::Source;

  template <int kRowGroupSize, int kWidth, class Row>
  static INLINE auto measure(const Row& row, const RowSettings& settings) {
    const auto first = Kind::template measure<kRowGroupSize, kWidth>(row, settings);
    return [=](const Floats<kWidth>& x, const Addresses& at) {
      return Formula::template values<kWidth>(WithGiven<kWidth, 1>{at, {first(x, at)}});
    };
  }
};

template <class X, class Weight, class Bias>
struct LayerNorm {
  using Source = X;

  template <int kRowGroupSize, int kWidth, class Row>
  static INLINE auto measure(const Row& row, const RowSettings& settings) {
    float sum = 0;
    row.each([&](const Floats<kWidth>& x) { sum += sum_of(x); });
    const float mean = row_group_sum<kRowGroupSize>(sum) / settings.columns;
    const float scale = inverse_deviation<kRowGroupSize>(row, mean, settings);
    return [=](const Floats<kWidth>& x, const Addresses& at) {
      const auto weights = Weight::template values<kWidth>(at);
      const auto biases = Bias::template values<kWidth>(at);
      return generate<kWidth>(
          [&](int i) { return fmaf((x[i] - mean) * scale, weights[i], biases[i]); });
    };
  }
};

template <class Scores>
struct Softmax {
  using Source = Scores;

  template <int kWidth>
  static INLINE Floats<kWidth> powers(const Floats<kWidth>& scores, float largest) {
    return generate<kWidth>([&](int i) { return fast_exp2((scores[i] - largest) * kLog2E); });
  }

  // One pass finds the largest score and the sum, which is rescaled whenever a larger one comes.
  template <int kRowGroupSize, int kWidth, class Row>
  static INLINE auto measure(const Row& row, const RowSettings&) {
    float own_largest = kLowestFloat, sum = 0;
    const auto rescale = [&](float largest) {
      sum *= powers<1>({own_largest}, largest)[0];
      own_largest = largest;
    };
    row.each([&](const Floats<kWidth>& scores) {
      rescale(max_of(scores, own_largest));
      sum += sum_of(powers(scores, own_largest));
    });
    constexpr int kInBlock = kRowGroupSize < kThreads ? kRowGroupSize : kThreads,
                  kBlocks = kRowGroupSize / kInBlock;
    rescale(row_group_max<kInBlock>(own_largest));
    sum = row_group_sum<kInBlock>(sum);
    if constexpr (kBlocks > 1) {  // A cluster is slow to meet, so it trades both at once.
      const auto theirs = from_blocks<kBlocks>(Floats<2>{own_largest, sum});
      own_largest = theirs[0], sum = theirs[1];
      rescale(row_group_max<kBlocks>(own_largest));
      sum = row_group_sum<kBlocks>(sum);
    }
    return
        [largest = own_largest, scale = 1 / sum](const Floats<kWidth>& scores, const Addresses&) {
          const Floats<kWidth> unscaled = powers(scores, largest);
          return generate<kWidth>([&](int i) { return unscaled[i] * scale; });
        };
  }
};

}  // namespace allreduce::ops
