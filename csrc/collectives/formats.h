// How the elements of each dtype are widened for arithmetic, and rounded again.
#pragma once

#include "platform/platform.h"

namespace allreduce {

// A *chunk* is the elements of an array that a thread takes at once, and a *unit* is what travels
// for them. A format says how a unit becomes a *total*, the vectors in which it is added, and back.
// `Bits` is the unsigned type of an element's size.

// The array's own bytes travel.
struct ExactFormat {
  using Chunk = Pack;
  using Unit = Pack;
  static constexpr bool kIsExact = true;

  static INLINE Unit encode(const Chunk& chunk) { return chunk; }
  static INLINE const Chunk& decode(const Unit& unit) { return unit; }
};

template <class Element, class Unsigned>
struct PlainFormat : ExactFormat {
  using Number = Element;
  using Bits = Unsigned;
  using Total = Several<Vector<Number>, 1>;

  static INLINE Total widen(const Pack& pack) { return {{bit_cast<Vector<Number>>(pack)}}; }
  static INLINE Pack narrow(const Total& total) { return bit_cast<Pack>(total[0]); }
};

// Integers are combined as unsigned, where wrapping is defined.
template <class Unsigned, class SignedOfItsSize>
struct IntegerFormat : PlainFormat<Unsigned, Unsigned> {
  using Signed = SignedOfItsSize;
};

struct HalfFormat : ExactFormat {
  using Number = float;
  using Bits = u16;
  using Total = Widened;
};

// The lossy wires are in wire.h.
template <DType, Wire = Wire::exact>
struct Format;

// Says which dtypes a wire takes.
template <Wire>
struct WireDTypes;

template <>
struct WireDTypes<Wire::exact> {
  template <DType>
  static constexpr bool kHas = true;
};

template <>
struct Format<DType::float32> : PlainFormat<float, u32> {};
template <>
struct Format<DType::float64> : PlainFormat<double, u64> {};
template <>
struct Format<DType::uint8> : IntegerFormat<u8, signed char> {};
template <>
struct Format<DType::uint16> : IntegerFormat<u16, short> {};
template <>
struct Format<DType::uint32> : IntegerFormat<u32, i32> {};
template <>
struct Format<DType::uint64> : IntegerFormat<u64, i64> {};

template <>
struct Format<DType::float16> : HalfFormat {
  static INLINE Total widen(const Pack& pack) { return widen_float16(pack); }
  static INLINE Pack narrow(const Total& total) { return narrow_float16(total); }
};

// The total holds the even elements, then the odd ones, which needs no shuffle.
template <>
struct Format<DType::bfloat16> : HalfFormat {
  static INLINE Total widen(const Pack& pack) {
    const Pack even = elementwise([](auto pair) { return pair << 16; }, pack);
    const Pack odd = elementwise([](auto pair) { return pair & 0xFFFF0000; }, pack);
    return {{bit_cast<Vector<float>>(even), bit_cast<Vector<float>>(odd)}};
  }

  static INLINE Pack narrow(const Total& total) {
    return elementwise([](auto even, auto odd) { return narrow_bfloat16(even, odd); },
                       bit_cast<Pack>(total[0]), bit_cast<Pack>(total[1]));
  }
};

// `kOverflow` is the code after that of the largest number. The total holds each word's first
// bytes, then their second ones, and so on.
template <int kMantissaBits, u32 kOverflow>
struct Float8Format : ExactFormat {
  using Number = float;
  using Bits = u8;
  using Total = Several<Vector<float>, 4>;

  static INLINE_ON_GPU Total widen(const Pack& pack) {
    Total total;
    ALWAYS_UNROLL
    for (int i = 0; i < 4; ++i) {
      const auto widen_byte = [i](Words words) { return to_float(words >> 8 * i & 0xFF); };
      total[i] = bit_cast<Vector<float>>(elementwise(widen_byte, pack));
    }
    return total;
  }

  static INLINE_ON_GPU Pack narrow(const Total& total) {
    Pack pack{};
    ALWAYS_UNROLL
    for (int i = 0; i < 4; ++i) {
      const auto add_byte = [i](Words words, Words bits) { return words | to_code(bits) << 8 * i; };
      pack = elementwise(add_byte, pack, bit_cast<Pack>(total[i]));
    }
    return pack;
  }

 private:
  using Words = Register<u32>;
  static constexpr int kShift = 23 - kMantissaBits;
  static constexpr u32 kRebias = (128 - (64 >> kMantissaBits)) << 23;
  static constexpr u32 kSmallestNormal = kRebias + (1 << 23);
  static constexpr u32 kInfinity = 0x7F800000;

  static INLINE Words add_floats(Words bits, u32 other) {
    return bit_cast<Words>(bit_cast<Register<float>>(bits) + bit_cast<float>(other));
  }

  static INLINE Words to_float(Words code) {
    const Words size = code & 0x7F, shifted = size << kShift;
    const Words subnormal = add_floats(shifted + kSmallestNormal, kSmallestNormal | 1u << 31);
    const Words finite = size < 1 << kMantissaBits ? subnormal : shifted + kRebias;
    const Words special = (size & ((1 << kMantissaBits) - 1)) << kShift | kInfinity;
    return (size < kOverflow ? finite : special) | (code & 0x80) << 24;
  }

  // Rounds to nearest even.
  static INLINE Words to_code(Words bits) {
    // Floats just above this are as far apart as the subnormals, so an addition rounds to those.
    constexpr u32 kSpacer = kSmallestNormal + (kShift << 23);
    const Words size = bits & 0x7FFFFFFF, rebiased = size - kRebias;
    const Words normal =
        (rebiased + ((1 << (kShift - 1)) - 1) + (rebiased >> kShift & 1)) >> kShift;
    const Words code = size < kSmallestNormal ? add_floats(size, kSpacer) - kSpacer : normal;
    return (size > kInfinity ? 0x7F : code > kOverflow ? kOverflow : code) | (bits >> 24 & 0x80);
  }
};

template <>
struct Format<DType::float8_e4m3fn> : Float8Format<3, 0x7F> {};  // It overflows to NaN.
template <>
struct Format<DType::float8_e5m2> : Float8Format<2, 0x7C> {};  // It overflows to inf.

// For a view that gives an array's chunks as they are.
template <class Format>
struct Unencoded : Format {
  using Unit = typename Format::Chunk;

  static INLINE Unit encode(const Unit& chunk) { return chunk; }
  static INLINE const Unit& decode(const Unit& chunk) { return chunk; }
};

// The others borrow the kernels of their `computes_as` in allreduce/dtypes.py.
INLINE constexpr bool has_own_kernels(DType dtype) {
  return dtype != DType::bool_ && dtype != DType::int8 && dtype != DType::int16 &&
         dtype != DType::int32 && dtype != DType::int64 && dtype != DType::complex64 &&
         dtype != DType::complex128;
}

// The floats of training.
template <DType kDType>
constexpr bool kIsUsualFloat =
    kDType == DType::float32 || kDType == DType::float16 || kDType == DType::bfloat16;

}  // namespace allreduce
