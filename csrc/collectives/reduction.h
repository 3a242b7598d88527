// The arithmetic of every path: widen, combine, round once.
#pragma once

#include "platform/platform.h"

namespace allreduce {

// A format says how a pack becomes a *total*, the vectors in which it is added, and back.
// `Bits` is the unsigned type of an element's size.

template <class Element, class Unsigned>
struct PlainFormat {
  using Number = Element;
  using Bits = Unsigned;
  using Total = Several<Vector<Number>, 1>;

  static INLINE Total widen(const Pack& pack) { return {{bit_cast<Vector<Number>>(pack)}}; }
  static INLINE Pack narrow(const Total& total) { return bit_cast<Pack>(total[0]); }
};

struct HalfFormat {
  using Number = float;
  using Bits = u16;
  using Total = Widened;
};

template <DType>
struct Format;

template <>
struct Format<DType::float32> : PlainFormat<float, u32> {};
template <>
struct Format<DType::float64> : PlainFormat<double, u64> {};
template <>
struct Format<DType::int32> : PlainFormat<i32, u32> {};
template <>
struct Format<DType::int64> : PlainFormat<i64, u64> {};
template <>
struct Format<DType::uint8> : PlainFormat<u8, u8> {};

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

template <DType kDType, Op kOp>
struct Reduction : Format<kDType> {
  using Base = Format<kDType>;
  using Bits = typename Base::Bits;
  using Number = typename Base::Number;
  using Total = typename Base::Total;
  static constexpr int kElements = sizeof(Pack) / sizeof(Bits);
  static constexpr int kWidth = sizeof(Total) / sizeof(Pack);
  static constexpr bool kIsFloat = Number(0.5) != 0;

  static INLINE Total combine(const Total& total, const Pack& pack) {
    const Total next = Base::widen(pack);
    Total combined;
    combined[0] = apply(total[0], next[0]);
    if constexpr (kWidth == 2) combined[1] = apply(total[1], next[1]);
    return combined;
  }

  static INLINE Pack finish(Total total, int ranks) {
    if constexpr (kOp == Op::avg) {
      const auto divide = [ranks](auto sum) { return sum / Number(ranks); };
      total[0] = elementwise(divide, total[0]);
      if constexpr (kWidth == 2) total[1] = elementwise(divide, total[1]);
    }
    return Base::narrow(total);
  }

  // ((x0 + x1) + x2) + ..., where `pack_of(r)` is xr. It starts from x0, not 0, to keep -0.0.
  template <class PackOf>
  static INLINE Pack in_rank_order(int ranks, PackOf pack_of) {
    Total total = Base::widen(pack_of(0));
    UNROLL
    for (int rank = 1; rank < ranks; ++rank) {
      total = combine(total, pack_of(rank));
    }
    return finish(total, ranks);
  }

 private:
  using Numbers = Vector<Number>;

  static INLINE Numbers apply(const Numbers& lefts, const Numbers& rights) {
    const auto add = [](auto left, auto right) { return left + right; };
    if constexpr (kOp == Op::min || kOp == Op::max) {
      return elementwise([](auto left, auto right) { return extreme(left, right); }, lefts, rights);
    } else if constexpr (kIsFloat) {
      return elementwise(add, lefts, rights);
    } else {  // As unsigned, where wrapping is defined.
      return bit_cast<Numbers>(
          elementwise(add, bit_cast<Vector<Bits>>(lefts), bit_cast<Vector<Bits>>(rights)));
    }
  }

  // IEEE 754's minimum and maximum: NaN wins, and -0.0 is below 0.0, so order cannot matter.
  template <class Value>
  static INLINE Value extreme(Value left, Value right) {
    auto take_right = kOp == Op::min ? right < left : right > left;
    if constexpr (kIsFloat) {
      take_right |= (right != right) | ((right == left) & sign_bit(kOp == Op::min ? right : left));
    }
    return take_right ? right : left;
  }
};

}  // namespace allreduce
