// Bit-level helpers that both targets share. Include it after defining INLINE.
#pragma once

#include "layout.h"

namespace allreduce {

template <class Value, int kCount>
struct Several {
  Value values[kCount];

  INLINE Value& operator[](int index) { return values[index]; }
  INLINE const Value& operator[](int index) const { return values[index]; }
};

template <bool kFirst, class First, class Second>
struct Choose {
  using Type = First;
};

template <class First, class Second>
struct Choose<false, First, Second> {
  using Type = Second;
};

struct alignas(16) Line {
  u64 words[2];
};

template <class To, class From>
INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Rounds a float's bits to nearest even. NaN is set apart: the carry could make it a number.
template <class Bits>
INLINE Bits round_to_bfloat16(Bits bits) {
  return (bits & 0x7FFFFFFF) > 0x7F800000 ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

}  // namespace allreduce
