// Codes of a byte for 32 values, on both targets. Q8_0 and the wire format q8_0 share them, and
// differ in how they round and store the scale.
#pragma once

#include "platform/bits.h"

namespace allreduce {

using ByteCodes = Several<u32, kQ8Elements / sizeof(u32)>;

// As integers, these order as magnitudes do, with NaN above inf.
INLINE u32 magnitude(float value) {
  return bit_cast<u32>(value) & 0x7FFFFFFF;
}

template <int kCount>
INLINE u32 largest_magnitude(const Several<float, kCount>& values) {
  u32 largest = 0;
  UNROLL
  for (int i = 0; i < kCount; ++i) {
    largest = magnitude(values[i]) > largest ? magnitude(values[i]) : largest;
  }
  return largest;
}

// `code_of` returns a byte.
template <class CodeOf>
INLINE ByteCodes byte_codes(const Several<float, kQ8Elements>& values, CodeOf code_of) {
  ByteCodes codes;
  UNROLL
  for (int i = 0; i < kQ8Elements; i += 4) {
    codes[i / 4] = code_of(values[i]) | code_of(values[i + 1]) << 8 | code_of(values[i + 2]) << 16 |
                   code_of(values[i + 3]) << 24;
  }
  return codes;
}

INLINE i32 signed_code(const ByteCodes& codes, int index) {
  return i32(codes[index / 4] << (24 - index % 4 * 8)) >> 24;
}

}  // namespace allreduce
