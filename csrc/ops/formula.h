// Formulas of a kernel's operands. Each term gives a pack's values, and terms nest.
#pragma once

#include "ops/functions.h"
#include "ops/tensor_iterator.h"

namespace allreduce::ops {

template <class Type, int kOperand>
struct Input {
  template <int kWidth>
  static INLINE auto values(const Addresses& at) {
    return load<Type, kWidth>(at[kOperand]);
  }
};

template <int kOperand>
struct Number {
  template <int kWidth>
  static INLINE auto values(const Addresses& at) {
    return generate<kWidth>([&](int) { return bit_cast<float>(u32(at.count(kOperand))); });
  }
};

// An input that is broadcast along the pack.
template <class Term>
struct Splat {
  template <int kWidth>
  static INLINE auto values(const Addresses& at) {
    const auto value = Term::template values<1>(at)[0];
    return generate<kWidth>([&](int) { return value; });
  }
};

// A pack's addresses, and what a kernel has computed for it before its formula.
template <int kWidth, int kCount>
struct WithGiven : Addresses {
  Several<Floats<kWidth>, kCount> given;
};

template <int kIndex>
struct Given {
  template <int kWidth, class At>
  static INLINE Floats<kWidth> values(const At& at) {
    return at.given[kIndex];
  }
};

// The result of a fused op, with the bits that it would have had in memory.
template <class Type, class Term>
struct Rounded {
  template <int kWidth, class At>
  static INLINE auto values(const At& at) {
    return rounded<Type>(Term::template values<kWidth>(at));
  }
};

template <class Function, class... Terms>
struct Apply {
  template <int kWidth, class At>
  static INLINE auto values(const At& at) {
    return on_packs<kWidth>(Terms::template values<kWidth>(at)...);
  }

 private:
  template <int kWidth, class... Packs>
  static INLINE Floats<kWidth> on_packs(const Packs&... packs) {
    Floats<kWidth> results;
    UNROLL
    for (int i = 0; i < kWidth; ++i)
      results[i] = Function::of(packs[i]...);
    return results;
  }
};

}  // namespace allreduce::ops
