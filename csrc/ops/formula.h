// Formulas of a kernel's operands. Each term gives a pack's values, and terms nest.
#pragma once

#include "ops/functions.h"
#include "ops/walk.h"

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

template <class Function, class... Terms>
struct Apply {
  template <int kWidth>
  static INLINE auto values(const Addresses& at) {
    const auto on_packs = [](const auto&... packs) {
      return generate<kWidth>([&](int i) { return Function::of(packs[i]...); });
    };
    return on_packs(Terms::template values<kWidth>(at)...);
  }
};

}  // namespace allreduce::ops
