// The 4-bit floats (E2M1) of MXFP4 and NVFP4, doubled so that they are whole numbers.
#pragma once

#include "quant/piece.h"

namespace allreduce::ops {

namespace fp4 {

constexpr int kLargest = 12;
using Levels = Piece<kLargest>;

// Each of four nibbles picks a byte of `low` and `high`. From 8 up it picks that byte's sign
// instead, which in our tables is 0.
INLINE u32 look_up(u32 low, u32 high, u32 nibbles) {
  u32 bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(nibbles));
  return bytes;
}

// Fills two words of codes, from a word's low nibbles and from its high ones.
INLINE void expand(u32 word, u32& low, u32& high) {
  const auto codes_of = [](u32 nibbles) {
    return look_up(0x0F0E0D0C, 0x18141210, nibbles) |
           look_up(0x090A0B0C, 0x00040608, nibbles ^ 0x8888);
  };
  const u32 first = codes_of(word), second = codes_of(word >> 16);
  low = __byte_perm(first, second, 0x6420);
  high = __byte_perm(first, second, 0x7531);
}

// Of two codes that are equally near, the lower wins.
INLINE u32 nearest_code(float value, float scale) {
  constexpr float kLevels[] = {0, 1, 2, 3, 4, 6, 8, kLargest};
  u32 best = 0;
  float least = fabsf(value);
  UNROLL
  for (int code = 1; code < 8; ++code) {
    const float error = fabsf(kLevels[code] * scale - fabsf(value));
    if (error < least) best = code;
    least = fminf(least, error);
  }
  return best && value < 0 ? best | 8 : best;
}

}  // namespace fp4

}  // namespace allreduce::ops
