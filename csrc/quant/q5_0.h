// Q5_0: an F16 scale, the fifth bits of 32 codes that count from -16, and their nibbles.
#pragma once

#include "quant/piece.h"

namespace allreduce::ops {

struct q5_0 {
  static constexpr int kValues = 32, kBytes = 22;

  template <int kAlignment>
  static INLINE Piece<16> decode(Bytes<kAlignment> bytes, int) {
    const auto words = bytes.template words<5, 2>(2);
    ByteCodes fifths;
    UNROLL
    for (int i = 0; i < 8; ++i) {
      fifths[i] = (words[0] >> 4 * i & 15) * 0x00204081 & kEachByte;  // Bit j moves to byte j.
    }
    const ByteCodes low = nibbles({words[1], words[2], words[3], words[4]});
    return {with_high_bits(low, fifths), {bytes.half(0), bytes.half(0)}};
  }
};

}  // namespace allreduce::ops
