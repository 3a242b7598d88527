// The lossy wire formats. Every rank's input is encoded, its own included, and so is the result:
// all ranks decode the same units, and so get the same bits.
#pragma once

#include "collectives/reduction.h"
#include "quant/codes.h"

namespace allreduce {

template <>
struct WireDTypes<Wire::bf16> {
  template <DType kDType>
  static constexpr bool kHas = kDType == DType::float32;
};

template <>
struct Format<DType::float32, Wire::bf16> : Format<DType::bfloat16> {
  using Bits = u32;
  using Chunk = Several<Pack, 2>;
  static constexpr bool kIsExact = false;

  static INLINE Unit encode(const Chunk& chunk) { return narrow(bit_cast<Total>(chunk)); }
  static INLINE Chunk decode(const Unit& unit) { return bit_cast<Chunk>(widen(unit)); }
};

// A block of q8_0: each value is its code times `bound` / 127.
struct Block {
  ByteCodes codes;
  // The largest finite magnitude, rounded up to BF16: GGUF's F16 scale would turn small gradients
  // to 0, and large ones to inf. Its sign marks a block with codes for inf and NaN.
  u32 bound;
};

namespace q8 {

using Values = Several<float, kQ8Elements>;

constexpr u32 kInfinity = 0x7F800000;
constexpr u32 kHasSpecials = 0x8000;
constexpr u32 kLargestBound = 0x7F7F;
constexpr u32 kSmallestBound = 0x0400;  // 127 over less would overflow.
constexpr int kInfinityCode = 127;
constexpr int kNanCode = -128;

INLINE float levels(bool has_specials) {
  return has_specials ? kInfinityCode - 1 : kInfinityCode;
}

// Adding 1.5 x 2^23 rounds to the nearest integer, and leaves it in the low byte.
INLINE u32 code_of(float scaled) {
  return bit_cast<u32>(scaled + 0x1.8p23f) & 0xFF;
}

// The BF16 at or above a magnitude.
INLINE u32 bound_above(u32 largest) {
  const u32 bound = (largest + 0xFFFF) >> 16;
  return bound < kSmallestBound ? kSmallestBound : bound;
}

// For a block with inf or NaN, or so near to inf that its bound must be rounded down.
OUTLINE Block encode_extreme(Values values) {
  u32 largest = 0;
  NO_UNROLL
  for (int i = 0; i < kQ8Elements; ++i) {
    const u32 bits = magnitude(values[i]);
    if (bits < kInfinity && bits > largest) largest = bits;
  }
  const u32 bound = largest > kLargestBound << 16 ? kLargestBound : bound_above(largest);
  const float inverse = levels(true) / bit_cast<float>(bound << 16);
  Block block;
  block.bound = bound | kHasSpecials;
  block.codes = byte_codes(values, [&](float value) {
    if (magnitude(value) > kInfinity) return u32(u8(kNanCode));
    if (magnitude(value) == kInfinity) return u32(u8(value > 0 ? kInfinityCode : -kInfinityCode));
    return code_of(value * inverse);
  });
  return block;
}

COLD Block encode(const Values& values) {
  const u32 largest = largest_magnitude(values);
  if (largest > kLargestBound << 16) return encode_extreme(values);
  Block block;
  block.bound = bound_above(largest);
  const float inverse = levels(false) / bit_cast<float>(block.bound << 16);
  block.codes = byte_codes(values, [&](float value) { return code_of(value * inverse); });
  return block;
}

COLD Values decode(const Block& block) {
  const bool has_specials = block.bound & kHasSpecials;
  const float scale = bit_cast<float>((block.bound & ~kHasSpecials) << 16) / levels(has_specials);
  const auto code_at = [&](int i) { return signed_code(block.codes, i); };
  Values values;
  UNROLL
  for (int i = 0; i < kQ8Elements; ++i) {
    values[i] = float(code_at(i)) * scale;
  }
  if (!has_specials) return values;
  UNROLL
  for (int i = 0; i < kQ8Elements; ++i) {
    if (code_at(i) == kNanCode) values[i] = bit_cast<float>(0x7FFFFFFF);
    if (code_at(i) == kInfinityCode) values[i] = bit_cast<float>(kInfinity);
    if (code_at(i) == -kInfinityCode) values[i] = -bit_cast<float>(kInfinity);
  }
  return values;
}

}  // namespace q8

template <>
struct WireDTypes<Wire::q8_0> {
  template <DType kDType>
  static constexpr bool kHas = kIsUsualFloat<kDType>;
};

template <DType kDType>
struct Format<kDType, Wire::q8_0> {
  using Bits = typename Format<kDType>::Bits;
  using Number = float;
  using Chunk = Several<Bits, kQ8Elements>;
  using Unit = Block;
  using Total = Several<Vector<float>, sizeof(q8::Values) / sizeof(Pack)>;
  static constexpr bool kIsExact = false;

  static INLINE Total widen(const Block& block) { return bit_cast<Total>(q8::decode(block)); }
  static INLINE Block narrow(const Total& total) { return q8::encode(bit_cast<q8::Values>(total)); }

  static COLD Block encode(const Chunk& chunk) {
    q8::Values values;
    UNROLL
    for (int i = 0; i < kQ8Elements; ++i) {
      values[i] = to_float(chunk[i]);
    }
    return q8::encode(values);
  }

  static COLD Chunk decode(const Block& block) {
    const q8::Values values = q8::decode(block);
    Chunk chunk;
    UNROLL
    for (int i = 0; i < kQ8Elements; ++i) {
      chunk[i] = from_float(values[i]);
    }
    return chunk;
  }

 private:
  static INLINE float to_float(Bits bits) {
    if constexpr (kDType == DType::float16) return widen_float16(bits);
    return bit_cast<float>(u32{bits} << (32 - 8 * sizeof(Bits)));
  }

  static INLINE Bits from_float(float value) {
    if constexpr (kDType == DType::float16) {
      // F16's largest values have a bound of 65536, which must not pass for an overflow.
      const u32 bits = magnitude(value);
      const bool is_largest = bits > magnitude(65504.0f) && bits < magnitude(65600.0f);
      return narrow_float16(is_largest ? (value > 0 ? 65504.0f : -65504.0f) : value);
    }
    if constexpr (kDType == DType::bfloat16) return round_to_bfloat16(bit_cast<u32>(value));
    return bit_cast<u32>(value);
  }
};

}  // namespace allreduce
