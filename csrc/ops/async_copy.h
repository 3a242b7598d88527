// Copies from global to shared memory that pass no register. Before Ampere they are plain copies.
#pragma once

#include "ops/elements.h"

namespace allreduce::ops {

using Sixteen = Chunk<16>;

// Reads `count` of the 16 bytes, and clears the others.
INLINE void copy_async(Sixteen& target, const u8* source, u32 count = sizeof(Sixteen)) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(u32(__cvta_generic_to_shared(&target))),
      "l"(__cvta_generic_to_global(source)), "r"(count)
      : "memory");
#else
  target = count == sizeof(Sixteen) ? read<Sixteen>(source) : Sixteen{};
  for (u32 i = 0; i < count % sizeof(Sixteen); ++i)
    reinterpret_cast<u8*>(&target)[i] = source[i];
#endif
}

INLINE void end_batch_of_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of this thread's batches but the last few.
template <int kPending>
INLINE void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

}  // namespace allreduce::ops
