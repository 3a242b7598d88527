// A warp's 16-bit matrix products, on Ampere and later. Lane l holds columns 2 * (l % 4) and the
// next of row l / 4 of each 8 x 8 matrix.
#pragma once

#include "ops/row_group.h"

namespace allreduce::ops {

using Fragment = Several<u32, 4>;  // Four 8 x 8 matrices.

// Lanes 8i to 8i + 7 give the rows of matrix i, in shared memory.
template <bool kTransposes>
INLINE Fragment load_fragment(const void* row) {
  const u32 address = in_shared(row);
  Fragment loaded;
  if constexpr (kTransposes) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(loaded[0]), "=r"(loaded[1]), "=r"(loaded[2]), "=r"(loaded[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(loaded[0]), "=r"(loaded[1]), "=r"(loaded[2]), "=r"(loaded[3])
                 : "r"(address)
                 : "memory");
  }
  return loaded;
}

// Adds a 16 x 16 matrix times a 16 x 8 one to `sums`, of which the last two are 8 rows further
// down.
template <class Element>
INLINE void multiply_add(Floats<4>& sums, const Fragment& left, u32 upper, u32 lower) {
  if constexpr (kIsSame<Element, float16>) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(upper), "r"(lower));
  } else {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(upper), "r"(lower));
  }
}

}  // namespace allreduce::ops
