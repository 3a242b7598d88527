// The transposed convolution. An item is some channels of some positions; the counters are the
// first of each.
#pragma once

#include "ops/tensor_iterator.h"

namespace allreduce::ops {

template <int kChannels, int kPositions, class Element, class Weight>
struct ConvTranspose : Kernel {
  using Settings = ConvolutionSettings;
  using Sums = Several<Floats<kPositions>, kChannels>;
  enum Operand { kResult, kX, kWeights, kFirstChannel, kFirstPosition };

  // The input position that a tap carries to the first of ours, if `is_whole`.
  struct Source {
    i64 position;
    bool is_whole;
  };

  static INLINE Source source_of(i64 tap, const Addresses& at, const Settings& settings) {
    const i64 reach = at.count(kFirstPosition) + settings.padding - tap * settings.dilation;
    const i64 strides = divide(llabs(reach), settings.stride);
    return {reach < 0 ? -strides : strides, strides * settings.stride.value == llabs(reach)};
  }

  static INLINE void add_tap(Sums& sums, i64 tap, const Addresses& at, const Settings& settings) {
    const i64 first = source_of(tap, at, settings).position;
    for (i64 input = 0; input < settings.channels_in; ++input) {
      const auto weights = generate<kChannels>([&](int i) {
        const i64 channel = min(i64(at.count(kFirstChannel) + i), settings.channels_out - 1);
        const i64(&steps)[3] = settings.weight_steps;
        return load<Weight>(at[kWeights] + input * steps[0] + channel * steps[1] + tap * steps[2]);
      });
      UNROLL
      for (int j = 0; j < kPositions; ++j) {
        const i64 position = first + j * settings.spacing;
        if (position < 0 || position >= settings.positions_in) continue;
        const float x = load<Element>(at[kX] + input * settings.input_steps[0] +
                                      position * settings.input_steps[1]);
        UNROLL
        for (int i = 0; i < kChannels; ++i)
          sums[i][j] = fmaf(weights[i], x, sums[i][j]);
      }
    }
  }

  static INLINE void run(const Addresses& start, const TensorIterator& iter,
                         const Settings& settings) {
    if (own_item() >= iter.count) return;
    const Addresses at = start.of(own_item(), iter);
    // Each lane finds its own first tap, so that all then run the long loop together.
    i64 tap = 0;
    while (tap < settings.taps && !source_of(tap, at, settings).is_whole)
      ++tap;
    Sums sums = {};
    for (; tap < settings.taps; tap += settings.tap_period)
      add_tap(sums, tap, at, settings);

    UNROLL
    for (int i = 0; i < kChannels * kPositions; ++i) {
      const i64 channel = at.count(kFirstChannel) + i / kPositions;
      const i64 position =
          at.count(kFirstPosition) + i % kPositions * settings.spacing * settings.stride.value;
      if (channel >= settings.channels_out || position >= settings.positions_out) continue;
      store<Element>(
          at[kResult] + channel * settings.result_steps[0] + position * settings.result_steps[1],
          sums[i / kPositions][i % kPositions]);
    }
  }
};

}  // namespace allreduce::ops
