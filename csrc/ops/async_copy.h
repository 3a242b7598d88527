// Copies from global to shared memory that pass no register. Before Ampere they are plain copies.
#pragma once

#include "ops/elements.h"

namespace allreduce::ops {

using Sixteen = Chunk<16>;

// If the source is not wanted, the target is cleared.
INLINE void copy_async(Sixteen& target, const u8* source, bool is_wanted = true) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(u32(__cvta_generic_to_shared(&target))),
      "l"(__cvta_generic_to_global(source)), "r"(is_wanted ? 16 : 0)
      : "memory");
#else
  target = is_wanted ? read<Sixteen>(source) : Sixteen{};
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
