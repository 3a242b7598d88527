// NVFP4: four 8-bit float scales (E4M3, unsigned), and 16 4-bit floats for each.
#pragma once

#include "quant/fp4.h"

namespace allreduce::ops {

struct nvfp4 {
  static constexpr int kValues = 64, kBytes = 36;
  static constexpr u32 kLargestScale = 0x7E, kNanScale = 0x7F;

  // Halved, as the levels are doubled. Its bits are those of an F16 that is 2^8 too small.
  static INLINE float scale_of(u32 code) {
    return code == kNanScale ? 0 : widen_float16((code & 0x7F) << 7) * 0x1p7f;
  }

  // As in ggml, halves round up, but a subnormal never to a normal, and the top binade to its end.
  static INLINE u32 scale_code(float scale) {
    if (scale < 0x1p-6f) return min(u32(scale * 0x1p9f + 0.5f), 7u);
    const u32 code = ((bit_cast<u32>(scale) + (1 << 19)) >> 20) - ((127 - 7) << 3);
    return code >> 3 < 15 ? code : kLargestScale;
  }

  template <int kAlignment>
  static INLINE fp4::Levels decode(Bytes<kAlignment> bytes, int piece) {
    const auto words = bytes.template words<4, 4>(4 + 16 * piece);
    ByteCodes codes;
    UNROLL
    for (int i = 0; i < 4; ++i)
      fp4::expand(words[i], codes[i / 2 * 2 + i], codes[i / 2 * 2 + i + 2]);
    return {codes, {scale_of(bytes.byte(2 * piece)), scale_of(bytes.byte(2 * piece + 1))}};
  }

  static INLINE Encoded<kBytes> encode(const Several<float, kValues>& values) {
    const auto groups = bit_cast<Several<HalfPiece, 4>>(values);
    Encoded<kBytes> block;
    UNROLL
    for (int i = 0; i < 4; ++i) {
      block[i] = scale_code(bit_cast<float>(largest_magnitude(groups[i])) / 6);
      const float scale = scale_of(block[i]);
      block.set_nibbles(4 + 8 * i, groups[i],
                        [&](float value) { return fp4::nearest_code(value, scale); });
    }
    return block;
  }
};

}  // namespace allreduce::ops
