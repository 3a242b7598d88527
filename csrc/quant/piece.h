// What the block formats share on a GPU. A format is a struct with:
//
//   kValues, kBytes         the size of a block
//   decode(bytes, piece)    one of the block's *pieces*: 32 consecutive values, still as codes
//   encode(values)          an `Encoded` block, if the format can be written
//
// A piece has `value(i)`, and `dot`, the sum of its products with some `Activations`. Those come
// with two sums that every row needs, which the piece's `sums_of` computes.
#pragma once

#include "platform/gpu_basics.h"
#include "quant/codes.h"

namespace allreduce::ops {

constexpr int kPieceValues = 32;
constexpr int kHalfPiece = kPieceValues / 2;
constexpr u32 kEachByte = 0x01010101;

using HalfPiece = Several<float, kHalfPiece>;

struct Activations {
  Several<float, kPieceValues> values;
  Several<float, 2> sums;
};

// Reads a block whose address is a multiple of kAlignment, in aligned words.
template <int kAlignment>
struct Bytes {
  const u8* block;
  u32 misalignment;  // From a word.

  INLINE explicit Bytes(const u8* address) : block(address), misalignment(u64(address) % 4) {}

  // This way the compiler sees that blocks at one offset from several words are misaligned alike.
  INLINE Bytes(const void* word, u32 offset)
      : block(static_cast<const u8*>(word) + offset), misalignment(offset % 4) {}

  INLINE u32 byte(int offset) const { return block[offset]; }

  INLINE float half(int offset) const {
    if constexpr (kAlignment >= 2) return widen_float16(read<u16>(block + offset));
    return widen_float16(byte(offset) | byte(offset + 1) << 8);
  }

  // `offset` is a multiple of kStep.
  template <int kCount, int kStep>
  INLINE Several<u32, kCount> words(int offset) const {
    constexpr int kAligned = kAlignment < kStep ? kAlignment : kStep;
    using Words = Several<u32, kCount>;
    const u8* const start = block + offset;
    if constexpr (kAligned >= 4) {
      struct alignas(kAligned < sizeof(Words) ? kAligned : sizeof(Words)) Aligned : Words {};
      return read<Aligned>(start);
    }
    const u32 skew = (misalignment + offset) % 4;
    Words raw, shifted;
    UNROLL
    for (int i = 0; i < kCount; ++i)
      raw[i] = read<u32>(start - skew + 4 * i);
    UNROLL
    for (int i = 0; i + 1 < kCount; ++i)
      shifted[i] = __funnelshift_r(raw[i], raw[i + 1], 8 * skew);
    // The next word may reach past the array.
    const u8* const last = start + 4 * (kCount - 1);
    if constexpr (kAligned == 2) {
      shifted[kCount - 1] = __funnelshift_r(raw[kCount - 1], read<u16>(last + 2), 8 * skew);
    } else {
      shifted[kCount - 1] = last[0] | last[1] << 8 | last[2] << 16 | u32{last[3]} << 24;
    }
    return shifted;
  }

  // A field of each of 32 bytes.
  template <int kBits, int kStep>
  INLINE ByteCodes fields(int offset, int shift) const {
    ByteCodes codes = words<8, kStep>(offset);
    UNROLL
    for (int i = 0; i < 8; ++i)
      codes[i] = codes[i] >> shift & ((1 << kBits) - 1) * kEachByte;
    return codes;
  }
};

// The low nibbles of 16 bytes, then their high ones.
INLINE ByteCodes nibbles(const Several<u32, 4>& words) {
  ByteCodes codes;
  UNROLL
  for (int i = 0; i < 8; ++i)
    codes[i] = words[i % 4] >> i / 4 * 4 & 15 * kEachByte;
  return codes;
}

INLINE ByteCodes with_high_bits(ByteCodes low, const ByteCodes& high) {
  UNROLL
  for (int i = 0; i < 8; ++i)
    low[i] |= high[i] << 4;
  return low;
}

// A value is `scale * (code - kZero) - minimum`, with the scale and the minimum of its half.
template <int kZero, bool kHasMinimums = false>
struct Piece {
  ByteCodes codes;
  Several<float, 2> scales;
  Several<float, 2> minimums;

  // A byte under the exponent of 2^23 is a float already. A conversion would be four times slower.
  INLINE float level(int i) const {
    return bit_cast<float>(__byte_perm(codes[i / 4], 0x4B000000, 0x7440 | i % 4)) -
           (0x1p23f + kZero);
  }

  INLINE float value(int i) const {
    const float scaled = scales[i / kHalfPiece] * level(i);
    return kHasMinimums ? scaled - minimums[i / kHalfPiece] : scaled;
  }

  // Of each half.
  static INLINE Several<float, 2> sums_of(const Several<float, kPieceValues>& x) {
    Several<float, 2> sums = {};
    UNROLL
    for (int i = 0; kHasMinimums && i < kPieceValues; ++i)
      sums[i / kHalfPiece] += x[i];
    return sums;
  }

  INLINE float dot(const Activations& x) const {
    float total = -0.0f;
    UNROLL
    for (int half = 0; half < 2; ++half) {
      float sum = -0.0f;
      UNROLL
      for (int i = half * kHalfPiece; i < (half + 1) * kHalfPiece; ++i)
        sum = fmaf(level(i), x.values[i], sum);
      total = fmaf(scales[half], sum, total);
      if constexpr (kHasMinimums) total = fmaf(-minimums[half], x.sums[half], total);
    }
    return total;
  }
};

template <int kBytes>
struct Encoded : Several<u8, kBytes> {
  INLINE void set_half(int offset, float value) {
    const u16 half = narrow_float16(value);
    // If it stored the low byte directly, ptxas 13.0 would convert the float to an integer.
    (*this)[offset] = __byte_perm(half, 0, 0x4440);
    (*this)[offset + 1] = half >> 8;
  }

  // The first half of some values goes into low nibbles, and the second into high ones.
  template <int kCount, class CodeOf>
  INLINE void set_nibbles(int offset, const Several<float, kCount>& values, CodeOf code_of) {
    UNROLL
    for (int i = 0; i < kCount / 2; ++i) {
      (*this)[offset + i] = code_of(values[i]) | code_of(values[kCount / 2 + i]) << 4;
    }
  }
};

// ggml multiplies by this. Where it overflows, NaN gives every value the code 0, as ggml does on
// x86.
INLINE float reciprocal(float scale) {
  const float inverse = scale == 0 ? 0 : 1 / scale;
  return isinf(inverse) ? nanf("") : inverse;
}

}  // namespace allreduce::ops
