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

    // Seven bits of a byte load as predicates at once, and each adds its value to minus half of it.
    // The eighth becomes the sign of a factor of a half.
    static INLINE bool is_predicate(int i) { return i % 8 < 7; }

    static INLINE Several<float, 2> sums_of(const Several<float, kPieceValues>& x) {
      Several<float, 2> sums = {};
      UNROLL
      for (int i = 0; i < kPieceValues; ++i) {
        if (is_predicate(i)) sums[i % 2] = fmaf(x[i], -0.5f, sums[i % 2]);
      }
      return sums;
    }

    INLINE float dot(const Activations& x) const {
      Several<float, 2> sums = x.sums;
      const u32 top_bytes = (~bits & 0x80 * kEachByte) | 0x3F * kEachByte;
      UNROLL
      for (int i = 0; i < kPieceValues; ++i) {
        if (is_predicate(i)) {
          asm("{ .reg .pred is_set; setp.ne.u32 is_set, %2, 0; @is_set add.rn.f32 %0, %0, %1; }"
              : "+f"(sums[i % 2])
              : "f"(x.values[i]), "r"(bits & 1u << i));
        } else {
          const float half = bit_cast<float>(__byte_perm(top_bytes, 0, i / 8 << 12 | 0x444));
          sums[1] = fmaf(half, x.values[i], sums[1]);
        }
      }
      return scale * (sums[0] + sums[1]) * 2;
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
