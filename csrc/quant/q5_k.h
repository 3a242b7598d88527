// Q5_K: as Q4_K, with the codes' fifth bits before their nibbles.
#pragma once

#include "quant/q4_k.h"

namespace allreduce::ops {

struct q5_k {
  static constexpr int kValues = 256, kBytes = 176;

  template <int kAlignment>
  static INLINE Piece<0, true> decode(Bytes<kAlignment> bytes, int piece) {
    const ByteCodes low = bytes.template fields<4, 16>(48 + piece / 2 * 32, piece % 2 * 4);
    return q4_k::scaled(bytes, piece, with_high_bits(low, bytes.template fields<1, 16>(16, piece)));
  }
};

}  // namespace allreduce::ops
