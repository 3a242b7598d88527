// Passes values between the blocks of a cluster, from Hopper on.
#pragma once

#include "ops/barrier.h"
#include "ops/tensor_iterator.h"

namespace allreduce::ops {

// Where the other blocks' values arrive. Its barrier counts their bytes, which spares the senders a
// fence.
template <int kBlocks, class Value>
class Inbox {
  static constexpr int kWords = sizeof(Value) / sizeof(u32);

 public:
  // Each block offers a value, and the threads take them in turn. Every thread must call it.
  INLINE Value trade(const Value& offered) {
    if (threadIdx.x == 0) barrier_.open(kBlocks);
    __syncthreads();
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
    asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
    if (threadIdx.x < kBlocks) send(offered, threadIdx.x);
    barrier_.await<true>(0);
    const Value taken = values_[threadIdx.x % kBlocks];
    __syncthreads();
    if (threadIdx.x == 0) barrier_.close();
    return taken;
  }

 private:
  static INLINE u32 in_block(const void* shared, u32 block) {
    u32 address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(address)
        : "r"(in_shared(shared)), "r"(block));
    return address;
  }

  // Also expects that block's value in return.
  INLINE void send(const Value& value, u32 block) {
    barrier_.arrive_and_expect(sizeof(Value));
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

  Barrier barrier_;
  Value values_[kBlocks];
};

template <int kBlocks, class Value>
INLINE Value from_blocks(const Value& offered) {
  __shared__ Inbox<kBlocks, Value> inbox;
  return inbox.trade(offered);
}

}  // namespace allreduce::ops
