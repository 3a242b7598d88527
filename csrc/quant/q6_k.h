// Q6_K: 256 nibbles, two more bits for each, a signed byte as the scale of each 16, an F16 factor.
#pragma once

#include "quant/piece.h"

namespace allreduce::ops {

struct q6_k {
  static constexpr int kValues = 256, kBytes = 210;

  template <int kAlignment>
  static INLINE Piece<32> decode(Bytes<kAlignment> bytes, int piece) {
    const int group = piece / 4, place = piece % 4;
    const ByteCodes low = bytes.template fields<4, 16>(64 * group + place % 2 * 32, place / 2 * 4);
    const ByteCodes high = bytes.template fields<2, 16>(128 + 32 * group, 2 * place);
    const auto scale = [&](int half) {
      return bytes.half(208) * static_cast<signed char>(bytes.byte(192 + 2 * piece + half));
    };
    return {with_high_bits(low, high), {scale(0), scale(1)}};
  }
};

}  // namespace allreduce::ops
