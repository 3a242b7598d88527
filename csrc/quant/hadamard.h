// The butterflies of the Walsh-Hadamard transform, on both targets. The op `fwht` and the wire
// format q4 share them.
#pragma once

#include "platform/bits.h"

namespace allreduce {

// One round: each two values that lie `distance` apart become their sum and their difference.
template <int kCount>
INLINE void butterflies(Several<float, kCount>& values, int distance) {
  ALWAYS_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if (i & distance) continue;
    const float low = values[i], high = values[i | distance];
    values[i] = low + high;
    values[i | distance] = low - high;
  }
}

}  // namespace allreduce
