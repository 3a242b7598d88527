// What every GPU kernel uses. It includes no CUDA header, so NVRTC alone compiles it, and quickly.
#pragma once

#define INLINE __device__ __forceinline__
#define OUTLINE __device__ __noinline__
// Even a call that is never made costs registers. A kernel of one pass has enough, and would wait
// for its instructions if cold ones lay between them.
#if ALLREDUCE_ONE_PASS
#define COLD OUTLINE
#else
#define COLD INLINE
#endif
#define INLINE_ON_GPU INLINE
#define UNROLL _Pragma("unroll")
#define ALWAYS_UNROLL UNROLL
#define NO_UNROLL _Pragma("unroll 1")

#include "platform/bits.h"

namespace allreduce {

// PDL (programmatic dependent launch): a kernel may start while the one before it in its stream
// still runs.

// Waits until that one has ended. A kernel launched with PDL must touch no memory before this.
INLINE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start, if it is launched with PDL.
INLINE void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

template <class Value>
INLINE Value read(const void* address) {
  return *static_cast<const Value*>(address);
}

template <class Value>
INLINE void write(void* address, const Value& value) {
  *static_cast<Value*>(address) = value;
}

INLINE float widen_float16(u16 half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}

INLINE u16 narrow_float16(float value) {
  u16 half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
  return half;
}

// Rounds the bits of two floats, and joins them in one word.
INLINE u32 narrow_bfloat16(u32 low, u32 high) {
#if __CUDA_ARCH__ >= 800
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;"
      : "=r"(pair)
      : "f"(bit_cast<float>(high)), "f"(bit_cast<float>(low)));
  return pair;
#else
  return round_to_bfloat16(low) | round_to_bfloat16(high) << 16;
#endif
}

}  // namespace allreduce
