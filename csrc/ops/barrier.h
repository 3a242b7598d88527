// A barrier in shared memory that counts arrivals and bytes, from Hopper on. Once it has them all,
// it begins its next phase.
#pragma once

#include "ops/elements.h"

namespace allreduce::ops {

INLINE u32 in_shared(const void* address) {
  return __cvta_generic_to_shared(address);
}

class Barrier {
  // Only broken hardware needs so many: what is awaited must never depend on another kernel.
  static constexpr u32 kMaxTries = 1 << 28;

 public:
  // The threads must synchronise before they use it.
  INLINE void open(u32 arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(in_shared(this)), "r"(arrivals)
                 : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  INLINE void close() {
    asm volatile("mbarrier.inval.shared.b64 [%0];" ::"r"(in_shared(this)) : "memory");
  }

  INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(in_shared(this)) : "memory");
  }

  INLINE void arrive_and_expect(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(in_shared(this)),
                 "r"(bytes)
                 : "memory");
  }

  // Waits for the end of a phase, which is the current one or the last.
  template <bool kHasOtherBlocks = false>
  INLINE void await(u32 phase) const {
    for (u32 tries = 0; !has_ended<kHasOtherBlocks>(phase % 2);) {
      if (++tries == kMaxTries) __trap();
    }
  }

 private:
  template <bool kHasOtherBlocks>
  INLINE bool has_ended(u32 parity) const {
    u32 is_done;
    if constexpr (kHasOtherBlocks) {
      asm volatile(
          "{ .reg .pred done; mbarrier.try_wait.parity.acquire.cluster.shared.b64 done, [%1], %2;"
          " selp.u32 %0, 1, 0, done; }"
          : "=r"(is_done)
          : "r"(in_shared(this)), "r"(parity)
          : "memory");
    } else {
      asm volatile(
          "{ .reg .pred done; mbarrier.try_wait.parity.shared.b64 done, [%1], %2;"
          " selp.u32 %0, 1, 0, done; }"
          : "=r"(is_done)
          : "r"(in_shared(this)), "r"(parity)
          : "memory");
    }
    return is_done;
  }

  u64 word_;
};

}  // namespace allreduce::ops
