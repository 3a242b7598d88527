// Q2_K: a 4-bit scale and minimum for each 16 of 256 2-bit codes, and an F16 factor for either.
#pragma once

#include "quant/piece.h"

namespace allreduce::ops {

struct q2_k {
  static constexpr int kValues = 256, kBytes = 84;

  template <int kAlignment>
  static INLINE Piece<0, true> decode(Bytes<kAlignment> bytes, int piece) {
    Piece<0, true> result = {bytes.template fields<2, 16>(16 + piece / 4 * 32, piece % 4 * 2)};
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const u32 pair = bytes.byte(2 * piece + half);
      result.scales[half] = bytes.half(80) * (pair & 15);
      result.minimums[half] = bytes.half(82) * (pair >> 4);
    }
    return result;
  }
};

}  // namespace allreduce::ops
