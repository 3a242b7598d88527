// Copies from global to shared memory that pass no register. Before Ampere they are plain copies.
#pragma once

#include "ops/barrier.h"

namespace allreduce::ops {

using Sixteen = Chunk<16>;

// Starts a copy of 16 bytes. If the source is not wanted, the target is cleared.
INLINE void copy_async(Sixteen& target, const u8* source, bool is_wanted = true) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(in_shared(&target)),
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

// Copies with TMA, from Hopper on. The source is not needed again soon, so the L2 cache drops it
// first. Both addresses and the length are multiples of 16 bytes, which the barrier counts.
INLINE void tma_copy(Sixteen* target, const u8* source, u32 bytes, Barrier& barrier) {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(in_shared(target)),
      "l"(__cvta_generic_to_global(source)), "r"(bytes), "r"(in_shared(&barrier)), "l"(policy)
      : "memory");
}

}  // namespace allreduce::ops
