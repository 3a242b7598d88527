// The lossy wire formats. Every rank's input is encoded, its own included, and so is the result:
// all ranks decode the same units, and so get the same bits.
//
// Each also has `total_of` and `chunk_of`, which go between a chunk and a total with no encoding.
#pragma once

#include "collectives/reduction.h"
#include "quant/codes.h"
#include "quant/hadamard.h"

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

  static INLINE Total total_of(const Chunk& chunk) { return bit_cast<Total>(chunk); }
  static INLINE Chunk chunk_of(const Total& total) { return bit_cast<Chunk>(total); }
  static INLINE Unit encode(const Chunk& chunk) { return narrow(total_of(chunk)); }
  static INLINE Chunk decode(const Unit& unit) { return chunk_of(widen(unit)); }
};

constexpr int kBlockElements = kQ8Elements;
constexpr u32 kInfinityBits = 0x7F800000, kNanBits = 0x7FFFFFFF;
// Adding this to a small number rounds it to the nearest integer, and leaves that in the low bits.
constexpr float kRounder = 0x1.8p23f;

using BlockValues = Several<float, kBlockElements>;

INLINE bool is_finite(float value) {
  return magnitude(value) < kInfinityBits;
}

// A code of `kBits` for each value, and 16 bits for the magnitude that the largest code stands for.
template <int kBits>
struct Block {
  Several<u32, kBlockElements * kBits / 32> codes;
  u32 bound;
};

template <class Unit>
constexpr bool kIsBlock = false;
template <int kBits>
constexpr bool kIsBlock<Block<kBits>> = true;

// What the formats of blocks have in common.
template <DType kDType, int kBits>
struct BlockFormat {
  using Bits = typename Format<kDType>::Bits;
  using Number = float;
  using Chunk = Several<Bits, kBlockElements>;
  using Unit = Block<kBits>;
  using Total = Several<Vector<float>, sizeof(BlockValues) / sizeof(Pack)>;
  static constexpr bool kIsExact = false;

 protected:
  static INLINE BlockValues to_floats(const Chunk& chunk) {
    BlockValues values;
    UNROLL
    for (int i = 0; i < kBlockElements; ++i) {
      values[i] = to_float(chunk[i]);
    }
    return values;
  }

  static INLINE Chunk from_floats(const BlockValues& values) {
    Chunk chunk;
    UNROLL
    for (int i = 0; i < kBlockElements; ++i) {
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

// q8_0: each value is its code times the bound over 127. The bound is the largest finite magnitude,
// rounded up to BF16: GGUF's F16 scale would turn small gradients to 0, and large ones to inf. Its
// sign marks a block with codes for inf and NaN.
namespace q8 {

constexpr u32 kHasSpecials = 0x8000;
constexpr u32 kLargestBound = 0x7F7F;
constexpr u32 kSmallestBound = 0x0400;  // 127 over less would overflow.
constexpr int kInfinityCode = 127;
constexpr int kNanCode = -128;

INLINE float levels(bool has_specials) {
  return has_specials ? kInfinityCode - 1 : kInfinityCode;
}

INLINE u32 code_of(float scaled) {
  return bit_cast<u32>(scaled + kRounder) & 0xFF;
}

// The BF16 at or above a magnitude.
INLINE u32 bound_above(u32 largest) {
  const u32 bound = (largest + 0xFFFF) >> 16;
  return bound < kSmallestBound ? kSmallestBound : bound;
}

// For a block with inf or NaN, or so near to inf that its bound must be rounded down.
OUTLINE Block<8> encode_extreme(BlockValues values) {
  u32 largest = 0;
  NO_UNROLL
  for (int i = 0; i < kBlockElements; ++i) {
    const u32 bits = magnitude(values[i]);
    if (bits < kInfinityBits && bits > largest) largest = bits;
  }
  const u32 bound = largest > kLargestBound << 16 ? kLargestBound : bound_above(largest);
  const float inverse = levels(true) / bit_cast<float>(bound << 16);
  Block<8> block;
  block.bound = bound | kHasSpecials;
  block.codes = byte_codes(values, [&](float value) {
    if (magnitude(value) > kInfinityBits) return u32(u8(kNanCode));
    if (magnitude(value) == kInfinityBits)
      return u32(u8(value > 0 ? kInfinityCode : -kInfinityCode));
    return code_of(value * inverse);
  });
  return block;
}

COLD Block<8> encode(const BlockValues& values) {
  const u32 largest = largest_magnitude(values);
  if (largest > kLargestBound << 16) return encode_extreme(values);
  Block<8> block;
  block.bound = bound_above(largest);
  const float inverse = levels(false) / bit_cast<float>(block.bound << 16);
  block.codes = byte_codes(values, [&](float value) { return code_of(value * inverse); });
  return block;
}

COLD BlockValues decode(const Block<8>& block) {
  const bool has_specials = block.bound & kHasSpecials;
  const float scale = bit_cast<float>((block.bound & ~kHasSpecials) << 16) / levels(has_specials);
  const auto code_at = [&](int i) { return signed_code(block.codes, i); };
  BlockValues values;
  UNROLL
  for (int i = 0; i < kBlockElements; ++i) {
    values[i] = float(code_at(i)) * scale;
  }
  if (!has_specials) return values;
  UNROLL
  for (int i = 0; i < kBlockElements; ++i) {
    if (code_at(i) == kNanCode) values[i] = bit_cast<float>(kNanBits);
    if (code_at(i) == kInfinityCode) values[i] = bit_cast<float>(kInfinityBits);
    if (code_at(i) == -kInfinityCode) values[i] = -bit_cast<float>(kInfinityBits);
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
struct Format<kDType, Wire::q8_0> : BlockFormat<kDType, 8> {
  using Base = BlockFormat<kDType, 8>;
  using Chunk = typename Base::Chunk;
  using Total = typename Base::Total;
  using Unit = typename Base::Unit;

  static INLINE Total widen(const Unit& unit) { return bit_cast<Total>(q8::decode(unit)); }
  static INLINE Unit narrow(const Total& total) { return q8::encode(bit_cast<BlockValues>(total)); }
  static COLD Total total_of(const Chunk& chunk) { return bit_cast<Total>(Base::to_floats(chunk)); }
  static COLD Chunk chunk_of(const Total& total) {
    return Base::from_floats(bit_cast<BlockValues>(total));
  }
  static COLD Unit encode(const Chunk& chunk) { return q8::encode(Base::to_floats(chunk)); }
  static COLD Chunk decode(const Unit& unit) { return Base::from_floats(q8::decode(unit)); }
};

// q4: a rotation spreads a block's outliers over all its values, each of which then is its code
// times the bound over 7. The rotation is linear, so totals stay rotated while they are added.
//
// It would also spread inf and NaN. So a block that has one is not rotated, and its finite values
// are given up. In a total, such values keep their places and kinds whatever is added to them.
namespace q4 {

constexpr int kLevels = 7, kZeroCode = 8;
constexpr int kBoundShift = 15;  // A bound is a float without its sign and its lowest bits.
// A block with inf or NaN has inf as its bound. Times that, 0 gives NaN, and 1 and -1 give inf.
constexpr u32 kSpecialBound = kInfinityBits >> kBoundShift;
constexpr int kFiniteLevel = 2;
constexpr int kWords = sizeof(Block<4>::codes) / sizeof(u32);
// The Rudin-Shapiro sequence, a bit for each minus. With these signs a constant block has one
// magnitude and zeros once it is rotated, and so loses nothing to its codes.
constexpr u32 kSigns = 0x4748B848;

INLINE bool are_finite(const BlockValues& values) {
  return largest_magnitude(values) < kInfinityBits;
}

INLINE void transform(BlockValues& values) {
  ALWAYS_UNROLL
  for (int round = 0; 1 << round < kBlockElements; ++round) {
    butterflies(values, 1 << round);
  }
}

// Adding 0 keeps a sign from turning 0 into -0.
INLINE float with_sign(float value, int index) {
  return (kSigns >> index & 1 ? -value : value) + 0.0f;
}

// It divides first, so that nothing overflows.
COLD BlockValues rotate(BlockValues values) {
  if (!are_finite(values)) return values;
  ALWAYS_UNROLL
  for (int i = 0; i < kBlockElements; ++i) {
    values[i] *= (kSigns >> i & 1 ? -1.0f : 1.0f) / kBlockElements;
  }
  transform(values);
  return values;
}

COLD BlockValues rotate_back(BlockValues values, bool has_specials) {
  if (has_specials) {
    UNROLL
    for (int i = 0; i < kBlockElements; ++i) {
      values[i] = is_finite(values[i]) ? bit_cast<float>(kNanBits) : values[i];
    }
    return values;
  }
  transform(values);
  ALWAYS_UNROLL
  for (int i = 0; i < kBlockElements; ++i) {
    values[i] = with_sign(values[i], i);
  }
  return values;
}

// Neighbouring values go to neighbouring words, so that the CPU makes all words at once.
template <class LevelOf>
INLINE Block<4> block_of(const BlockValues& values, u32 bound, LevelOf level_of) {
  Block<4> block{{}, bound};
  ALWAYS_UNROLL
  for (int nibble = 0; nibble < 8; ++nibble) {
    UNROLL
    for (int word = 0; word < kWords; ++word) {
      block.codes[word] += u32(level_of(values[nibble * kWords + word]) + kZeroCode) << 4 * nibble;
    }
  }
  return block;
}

COLD Block<4> encode(const BlockValues& values) {
  const u32 bound = (largest_magnitude(values) + (1 << kBoundShift) - 1) >> kBoundShift;
  if (bound >= kSpecialBound) {
    return block_of(values, kSpecialBound, [](float value) {
      return is_finite(value) ? kFiniteLevel : (value > 0) - (value < 0);
    });
  }
  const float largest = bit_cast<float>(bound << kBoundShift);
  const float boost = largest < 0x1p-64f ? 0x1p64f : 1;  // Else the inverse could overflow.
  const float inverse = kLevels / (bound ? largest * boost : 1);
  return block_of(values, bound, [=](float value) {
    return bit_cast<i32>(value * boost * inverse + kRounder) - bit_cast<i32>(kRounder);
  });
}

COLD BlockValues decode(const Block<4>& block) {
  const float step = bit_cast<float>(block.bound << kBoundShift) * (1.0f / kLevels);
  BlockValues levels, values;
  ALWAYS_UNROLL
  for (int nibble = 0; nibble < 8; ++nibble) {
    // A code becomes a float where it lies in its half of the word, under an exponent that suits.
    const int place = 4 * nibble % 16;
    const float base = 1 << (23 - place);
    UNROLL
    for (int word = 0; word < kWords; ++word) {
      const u32 code = block.codes[word] >> (4 * nibble - place) & 0xF << place;
      levels[nibble * kWords + word] =
          bit_cast<float>(code | bit_cast<u32>(base)) - (base + kZeroCode);
    }
  }
  UNROLL
  for (int i = 0; i < kBlockElements; ++i) {
    values[i] = levels[i] * step;
  }
  if (block.bound != kSpecialBound) return values;
  UNROLL
  for (int i = 0; i < kBlockElements; ++i) {
    values[i] = levels[i] == kFiniteLevel ? 0 : values[i];
  }
  return values;
}

}  // namespace q4

template <>
struct WireDTypes<Wire::q4> : WireDTypes<Wire::q8_0> {};

template <DType kDType>
struct Format<kDType, Wire::q4> : BlockFormat<kDType, 4> {
  using Base = BlockFormat<kDType, 4>;
  using Chunk = typename Base::Chunk;
  using Total = typename Base::Total;
  using Unit = typename Base::Unit;

  static INLINE Total widen(const Unit& unit) { return bit_cast<Total>(q4::decode(unit)); }
  static INLINE Unit narrow(const Total& total) { return q4::encode(bit_cast<BlockValues>(total)); }

  static COLD Total total_of(const Chunk& chunk) {
    return bit_cast<Total>(q4::rotate(Base::to_floats(chunk)));
  }

  static COLD Chunk chunk_of(const Total& total) {
    const auto values = bit_cast<BlockValues>(total);
    return Base::from_floats(q4::rotate_back(values, !q4::are_finite(values)));
  }

  static COLD Unit encode(const Chunk& chunk) { return narrow(total_of(chunk)); }

  static COLD Chunk decode(const Unit& unit) {
    return Base::from_floats(q4::rotate_back(q4::decode(unit), unit.bound == q4::kSpecialBound));
  }
};

}  // namespace allreduce
