// Q1_0: an F16 scale, and 128 bits, each set for plus the scale and clear for minus it.
#pragma once

#include "quant/piece.h"

namespace allreduce::ops {

struct q1_0 {
  static constexpr int kValues = 128, kBytes = 18;

  struct Signs {
    u32 bits;
    float scale;

    INLINE float value(int i) const { return bits >> i & 1 ? scale : -scale; }

    // One instruction a value: an addition under a predicate.
    INLINE float dot(int half, const HalfPiece& x, float sum_of_x, float total) const {
      float positives = 0;
      UNROLL
      for (int i = 0; i < kHalfPiece; ++i) {
        asm("{ .reg .pred is_set; setp.ne.u32 is_set, %2, 0; @is_set add.rn.f32 %0, %0, %1; }"
            : "+f"(positives)
            : "f"(x[i]), "r"(bits & 1u << (half * kHalfPiece + i)));
      }
      return fmaf(scale, fmaf(2, positives, -sum_of_x), total);
    }
  };

  template <int kAlignment>
  static INLINE Signs decode(Bytes<kAlignment> bytes, int piece) {
    return {bytes.template words<1, 2>(2 + 4 * piece)[0], bytes.half(0)};
  }

  static INLINE Encoded<kBytes> encode(const Several<float, kValues>& values) {
    Encoded<kBytes> block = {};
    float sum = 0;
    UNROLL
    for (int i = 0; i < kValues; ++i) {
      sum += fabsf(values[i]);
      block[2 + i / 8] |= (values[i] >= 0) << i % 8;
    }
    block.set_half(0, sum / kValues);
    return block;
  }
};

}  // namespace allreduce::ops
