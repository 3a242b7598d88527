// Q4_K: two F16 factors, a 6-bit scale and minimum for each 32 values, and 256 nibbles.
#pragma once

#include "quant/piece.h"

namespace allreduce::ops {

struct q4_k {
  static constexpr int kValues = 256, kBytes = 144;

  template <int kAlignment>
  static INLINE Piece<0, true> decode(Bytes<kAlignment> bytes, int piece) {
    return scaled(bytes, piece, bytes.template fields<4, 16>(16 + piece / 2 * 32, piece % 2 * 4));
  }

  // The first four scales and minimums have a byte each. The top two bits of those bytes join a
  // nibble of the last four bytes, and make the other four.
  template <int kAlignment>
  static INLINE Piece<0, true> scaled(Bytes<kAlignment> bytes, int piece, const ByteCodes& codes) {
    const auto head = bytes.template words<4, 16>(0);
    const auto factor = [&](int which) {
      const u32 own = head[1 + which] >> piece % 4 * 8,
                rest = head[3] >> (piece % 4 * 8 + 4 * which);
      const u32 level = piece < 4 ? own & 63 : (rest & 15) | (own >> 2 & 48);
      return widen_float16(head[0] >> 16 * which) * level;
    };
    return {codes, {factor(0), factor(0)}, {factor(1), factor(1)}};
  }
};

}  // namespace allreduce::ops
