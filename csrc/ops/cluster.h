// Passes values between the blocks of a cluster, from Hopper on.
#pragma once

#include "ops/walk.h"

namespace allreduce::ops {

// Where the other blocks' values arrive. Its barrier counts their bytes, which spares the senders a
// fence.
template <int kBlocks, class Value>
class Inbox {
  static constexpr int kWords = sizeof(Value) / sizeof(u32);
  // Only broken hardware needs so many: every sender has just passed the same barrier.
  static constexpr u32 kMostTries = 1 << 28;

 public:
  // Each block offers a value, and the threads take them in turn. Every thread must call it.
  INLINE Value trade(const Value& offered) {
    if (threadIdx.x == 0) open();
    __syncthreads();
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
    asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
    if (threadIdx.x < kBlocks) send(offered, threadIdx.x);
    for (u32 tries = 0; !is_full();) {
      if (++tries == kMostTries) __trap();
    }
    const Value taken = values_[threadIdx.x % kBlocks];
    __syncthreads();
    if (threadIdx.x == 0)
      asm volatile("mbarrier.inval.shared.b64 [%0];" ::"r"(own(&barrier_)) : "memory");
    return taken;
  }

 private:
  static INLINE u32 own(const void* shared) { return __cvta_generic_to_shared(shared); }

  static INLINE u32 in_block(const void* shared, u32 block) {
    u32 address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(own(shared)), "r"(block));
    return address;
  }

  INLINE void open() {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(own(&barrier_)), "n"(kBlocks)
                 : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  // Also expects that block's value in return.
  INLINE void send(const Value& value, u32 block) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(own(&barrier_)),
                 "n"(kWords * 4)
                 : "memory");
    const u32 target = in_block(&values_[blockIdx.x % kBlocks], block);
    const auto words = bit_cast<Several<u32, kWords>>(value);
    UNROLL
    for (int i = 0; i < kWords; ++i) {
      asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
                   :
                   : "r"(target + 4 * i), "r"(words[i]), "r"(in_block(&barrier_, block))
                   : "memory");
    }
  }

  INLINE bool is_full() const {
    u32 is_done;
    asm volatile(
        "{ .reg .pred done; mbarrier.try_wait.parity.acquire.cluster.shared.b64 done, [%1], 0;"
        " selp.u32 %0, 1, 0, done; }"
        : "=r"(is_done)
        : "r"(own(&barrier_))
        : "memory");
    return is_done;
  }

  u64 barrier_;
  Value values_[kBlocks];
};

template <int kBlocks, class Value>
INLINE Value from_blocks(const Value& offered) {
  __shared__ Inbox<kBlocks, Value> inbox;
  return inbox.trade(offered);
}

}  // namespace allreduce::ops
