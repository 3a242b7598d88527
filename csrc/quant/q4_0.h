// Q4_0: an F16 scale, and 32 nibbles that count from -8.
#pragma once

#include "quant/piece.h"

namespace allreduce::ops {

struct q4_0 {
  static constexpr int kValues = 32, kBytes = 18;

  template <int kAlignment>
  static INLINE Piece<8> decode(Bytes<kAlignment> bytes, int) {
    return {nibbles(bytes.template words<4, 2>(2)), {bytes.half(0), bytes.half(0)}};
  }

  static INLINE Encoded<kBytes> encode(const Several<float, kValues>& values) {
    float extreme = 0;
    UNROLL
    for (int i = 0; i < kValues; ++i) {
      if (magnitude(values[i]) > magnitude(extreme)) extreme = values[i];
    }
    const float scale = extreme / -8, inverse = reciprocal(scale);
    Encoded<kBytes> block;
    block.set_half(0, scale);
    block.set_nibbles(2, values,
                      [&](float value) { return min(u32(value * inverse + 8.5f), 15u); });
    return block;
  }
};

}  // namespace allreduce::ops
