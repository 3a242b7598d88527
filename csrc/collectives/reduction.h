// The arithmetic of every path: widen, combine, round once.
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

// F32, and the floats that are added in it.
template <DType kDType>
constexpr bool kAddsInFloat32 =
    sizeof(typename Format<kDType>::Number) == 4 && typename Format<kDType>::Number(0.5) != 0;

template <DType kDType, Wire kWire>
struct Reduction : Format<kDType, kWire> {
  using Base = Format<kDType, kWire>;
  using Bits = typename Base::Bits;
  using Number = typename Base::Number;
  using Total = typename Base::Total;
  using Unit = typename Base::Unit;
  // How an unfinished sum travels round a ring. A lossy wire would save little if it sent totals.
  using Partial = typename Choose<Base::kIsExact, Total, Unit>::Type;
  static constexpr int kWidth = sizeof(Total) / sizeof(Pack);
  static constexpr bool kIsFloat = Number(0.5) != 0;

  static INLINE Total combine(const Call& call, const Total& total, const Unit& unit) {
    const Total next = Base::widen(unit);
    Total combined;
    ALWAYS_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      combined[i] = apply(op_of(call), total[i], next[i]);
    }
    return combined;
  }

  static INLINE Unit finish(const Call& call, Total total) {
    if constexpr (kIsFloat) {
      if (op_of(call) == Op::avg) {
        const Number ranks = rank_count(call);
        ALWAYS_UNROLL
        for (int i = 0; i < kWidth; ++i) {
          total[i] = elementwise([ranks](auto sum) { return sum / ranks; }, total[i]);
        }
      }
    }
    return Base::narrow(total);
  }

  // ((x0 + x1) + x2) + ..., where `unit_of(r)` is xr. It starts from x0, not 0, to keep -0.0.
  template <class UnitOf>
  static INLINE Unit in_rank_order(const Call& call, UnitOf unit_of) {
    Total total = Base::widen(unit_of(0));
    UNROLL
    for (int rank = 1; rank < rank_count(call); ++rank) {
      total = combine(call, total, unit_of(rank));
    }
    return finish(call, total);
  }

  static INLINE Partial first_partial(const Unit& unit) {
    if constexpr (Base::kIsExact) {
      return Base::widen(unit);
    } else {
      return unit;
    }
  }

  static INLINE Partial to_partial(const Total& total) {
    if constexpr (Base::kIsExact) {
      return total;
    } else {
      return Base::narrow(total);
    }
  }

  static INLINE Total from_partial(const Partial& partial) {
    if constexpr (Base::kIsExact) {
      return partial;
    } else {
      return Base::widen(partial);
    }
  }

 private:
  using Numbers = Vector<Number>;

  static INLINE Numbers apply(Op op, const Numbers& lefts, const Numbers& rights) {
    if constexpr (Base::kIsExact) {
      if (op == Op::min) return extremes<Op::min>(lefts, rights);
      if (op == Op::max) return extremes<Op::max>(lefts, rights);
    }
    const auto add = [](auto left, auto right) { return left + right; };
    if constexpr (kIsFloat) {
      return elementwise(add, lefts, rights);
    } else {  // As unsigned, where wrapping is defined.
      return bit_cast<Numbers>(
          elementwise(add, bit_cast<Vector<Bits>>(lefts), bit_cast<Vector<Bits>>(rights)));
    }
  }

  template <Op kOp>
  static INLINE Numbers extremes(const Numbers& lefts, const Numbers& rights) {
    return elementwise([](auto left, auto right) { return extreme<kOp>(left, right); }, lefts,
                       rights);
  }

  // IEEE 754's minimum and maximum: NaN wins, and -0.0 is below 0.0, so order cannot matter.
  template <Op kOp, class Value>
  static INLINE Value extreme(Value left, Value right) {
    auto take_right = kOp == Op::min ? right < left : right > left;
    if constexpr (kIsFloat) {
      take_right |= (right != right) | ((right == left) & sign_bit(kOp == Op::min ? right : left));
    }
    return take_right ? right : left;
  }
};

}  // namespace allreduce
