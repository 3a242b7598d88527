// The arithmetic of every path: widen, combine, round once.
#pragma once

#include "collectives/formats.h"

namespace allreduce {

template <DType kDType, Wire kWire>
struct Reduction : Format<kDType, kWire> {
  using Base = Format<kDType, kWire>;
  using ForFloat32 = Format<DType::float32, kWire>;
  using Bits = typename Base::Bits;
  using Chunk = typename Base::Chunk;
  using Number = typename Base::Number;
  using Total = typename Base::Total;
  using Unit = typename Base::Unit;
  // How an unfinished sum travels round a ring. A lossy wire would save little if it sent totals.
  using Partial = typename Choose<Base::kIsExact, Total, Unit>::Type;
  static constexpr int kWidth = sizeof(Total) / sizeof(Pack);
  static constexpr bool kIsFloat = Number(0.5) != 0;

  static INLINE Total combine(const Call& call, const Total& total, const Unit& unit) {
    return combine_totals(call, total, Base::widen(unit));
  }

  static INLINE Total combine_totals(const Call& call, const Total& total, const Total& next) {
    Total combined;
    ALWAYS_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      combined[i] = apply(op_of(call), total[i], next[i]);
    }
    return combined;
  }

  // A chunk's own values as a total, and back. No wire's encoding comes between.
  static INLINE Total total_of(const Chunk& chunk) {
    if constexpr (Base::kIsExact) {
      return Base::widen(chunk);
    } else {
      return Base::total_of(chunk);
    }
  }

  static INLINE Chunk chunk_of(const Total& total) {
    if constexpr (Base::kIsExact) {
      return Base::narrow(total);
    } else {
      return Base::chunk_of(total);
    }
  }

  static INLINE Total averaged(const Call& call, Total total, int count) {
    if constexpr (kIsFloat) {
      if (op_of(call) == Op::avg) {
        const Number ranks = count;
        ALWAYS_UNROLL
        for (int i = 0; i < kWidth; ++i) {
          total[i] = elementwise([ranks](auto sum) { return sum / ranks; }, total[i]);
        }
      }
    }
    return total;
  }

  static INLINE Unit finish(const Call& call, const Total& total) {
    return Base::narrow(averaged(call, total, rank_count(call)));
  }

  // ((x0 + x1) + x2) + ..., where `unit_of(r)` is xr. It starts from x0, not 0, to keep -0.0.
  template <class UnitOf>
  static INLINE Total total_in_rank_order(const Call& call, UnitOf unit_of) {
    Total total = Base::widen(unit_of(0));
    UNROLL
    for (int rank = 1; rank < rank_count(call); ++rank) {
      total = combine(call, total, unit_of(rank));
    }
    return total;
  }

  template <class UnitOf>
  static INLINE Unit in_rank_order(const Call& call, UnitOf unit_of) {
    return finish(call, total_in_rank_order(call, unit_of));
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
      if (op != Op::sum && op != Op::avg) return apply_rarer(op, lefts, rights);
    }
    return elementwise([](auto left, auto right) { return left + right; }, lefts, rights);
  }

  // A CPU kernel serves every op, and so shares this one copy of them with the others.
  static INLINE_ON_GPU Numbers apply_rarer(Op op, Numbers lefts, Numbers rights) {
    const auto each = [&](auto function) { return elementwise(function, lefts, rights); };
    if (op == Op::min) return extremes<Op::min, Number>(lefts, rights);
    if (op == Op::max) return extremes<Op::max, Number>(lefts, rights);
    if constexpr (kIsFloat) {
      if (op == Op::complex_prod) return complex_products(lefts, rights);
      return each([](auto left, auto right) { return left * right; });
    } else {
      const auto truth = [](auto value) { return value != 0 ? 1 : value; };
      if (op >= Op::logical_and && op <= Op::logical_xor) {
        lefts = elementwise(truth, lefts);
        rights = elementwise(truth, rights);
      }
      switch (op) {
        case Op::bit_and:
        case Op::logical_and:
          return each([](auto left, auto right) { return left & right; });
        case Op::bit_or:
        case Op::logical_or:
          return each([](auto left, auto right) { return left | right; });
        case Op::bit_xor:
        case Op::logical_xor:
          return each([](auto left, auto right) { return left ^ right; });
        case Op::signed_min:
          return extremes<Op::min, typename Base::Signed>(lefts, rights);
        case Op::signed_max:
          return extremes<Op::max, typename Base::Signed>(lefts, rights);
        default:  // The 1u keeps a narrow integer from being multiplied as a signed one.
          return each([](auto left, auto right) { return left * 1u * right; });
      }
    }
  }

  // Each two neighbours are a real and an imaginary part.
  static INLINE Numbers complex_products(const Numbers& lefts, const Numbers& rights) {
    using Parts = Several<Number, sizeof(Numbers) / sizeof(Number)>;
    const Parts left = bit_cast<Parts>(lefts), right = bit_cast<Parts>(rights);
    Parts product;
    UNROLL
    for (u32 i = 0; i < sizeof(Numbers) / sizeof(Number); i += 2) {
      product[i] = left[i] * right[i] - left[i + 1] * right[i + 1];
      product[i + 1] = left[i] * right[i + 1] + left[i + 1] * right[i];
    }
    return bit_cast<Numbers>(product);
  }

  template <Op kOp, class ComparedAs>
  static INLINE Numbers extremes(const Numbers& lefts, const Numbers& rights) {
    return bit_cast<Numbers>(
        elementwise([](auto left, auto right) { return extreme<kOp>(left, right); },
                    bit_cast<Vector<ComparedAs>>(lefts), bit_cast<Vector<ComparedAs>>(rights)));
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
