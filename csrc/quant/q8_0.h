// Q8_0: an F16 scale, and 32 signed bytes.
#pragma once

#include "quant/piece.h"

namespace allreduce::ops {

struct q8_0 {
  static constexpr int kValues = kQ8Elements, kBytes = kQ8Bytes;

  template <int kAlignment>
  static INLINE Piece<128> decode(Bytes<kAlignment> bytes, int) {
    ByteCodes codes = bytes.template words<8, 2>(2);
    UNROLL
    for (int i = 0; i < 8; ++i)
      codes[i] ^= 128 * kEachByte;
    return {codes, {bytes.half(0), bytes.half(0)}};
  }

  static INLINE Encoded<kBytes> encode(const Several<float, kValues>& values) {
    const float scale = bit_cast<float>(largest_magnitude(values)) / 127;
    const float inverse = reciprocal(scale);
    const ByteCodes codes =
        byte_codes(values, [&](float value) { return u32(i32(roundf(value * inverse)) & 0xFF); });
    Encoded<kBytes> block;
    block.set_half(0, scale);
    UNROLL
    for (int i = 0; i < kValues; ++i)
      block[2 + i] = signed_code(codes, i);
    return block;
  }
};

}  // namespace allreduce::ops
