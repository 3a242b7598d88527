// MXFP4: a power of two as the scale (E8M0), and 32 4-bit floats.
#pragma once

#include "quant/fp4.h"

namespace allreduce::ops {

struct mxfp4 {
  static constexpr int kValues = 32, kBytes = 17;

  // Halved, as the levels are doubled.
  static INLINE float scale_of(u32 exponent) {
    return bit_cast<float>(exponent < 2 ? 0x00200000 << exponent : (exponent - 1) << 23);
  }

  template <int kAlignment>
  static INLINE fp4::Levels decode(Bytes<kAlignment> bytes, int) {
    const auto words = bytes.template words<4, 1>(1);
    ByteCodes codes;
    UNROLL
    for (int i = 0; i < 4; ++i)
      fp4::expand(words[i], codes[i], codes[4 + i]);
    return {codes, {scale_of(bytes.byte(0)), scale_of(bytes.byte(0))}};
  }

  static INLINE Encoded<kBytes> encode(const Several<float, kValues>& values) {
    // Not the float's own exponent: ggml's logarithm rounds up just below a power of two.
    const float logarithm = log2(double(bit_cast<float>(largest_magnitude(values))));
    Encoded<kBytes> block;
    block[0] = fminf(fmaxf(floorf(logarithm) - 2 + 127, 0), 254);
    const float scale = scale_of(block[0]);
    block.set_nibbles(1, values, [&](float value) { return fp4::nearest_code(value, scale); });
    return block;
  }
};

}  // namespace allreduce::ops
