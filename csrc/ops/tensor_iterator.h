// What every op kernel builds on: finding the operands of an item of work by a `TensorIterator`.
// The result is always operand 0.
#pragma once

#include "ops/elements.h"
#include "ops/parameters.h"

namespace allreduce::ops {

constexpr int kThreads = ALLREDUCE_THREADS;

// The base of every kernel class, with the defaults that one may override.
struct Kernel {
  using Shared = u8;
  static constexpr int kResidentBlocks = 0;  // On a multiprocessor, at least; 0 leaves it open.
  static constexpr bool kUsesPdl = false;    // If so, it calls `pdl_sync` itself.
};

// With PDL (programmatic dependent launch) a kernel starts while the one before it still runs, so
// this must come before its first use of global memory.
INLINE void pdl_sync() {
  pdl_wait();
  pdl_launch_dependents();
}

template <class Shared>
INLINE Shared& shared_memory() {
  extern __shared__ Chunk<kGpuPackBytes> memory[];
  return *reinterpret_cast<Shared*>(memory);
}

// Divides by a multiply and a shift. The dividend must be below 2^63.
INLINE u64 divide(u64 dividend, const Divisor& divisor) {
  return (__umul64hi(dividend, divisor.multiplier) + dividend) >> u32(divisor.shift);
}

// The operands of one item. Each is an address, or else a number: the bits of a float, or a counter
// that the iterator advances.
//
// They are pointers so that the compiler knows this to be global memory. Telling it so with
// __cvta_global_to_generic sends NVRTC 13.0 into an endless loop.
struct Addresses {
  u8* operands[kOperands];

  INLINE u8* operator[](int operand) const { return operands[operand]; }
  INLINE u64 count(int operand) const { return reinterpret_cast<u64>(operands[operand]); }

  INLINE Addresses after(u64 steps, const i64 (&strides)[kOperands]) const {
    Addresses moved;
    UNROLL
    for (int i = 0; i < kOperands; ++i)
      moved.operands[i] = operands[i] + steps * strides[i];
    return moved;
  }

  INLINE Addresses of(u64 item, const TensorIterator& iter) const {
    Addresses found = *this;
    UNROLL
    for (int axis = 0; axis < kAxes; ++axis) {
      const u64 rest = axis + 1 < kAxes ? divide(item, iter.extents[axis]) : 0;
      found = found.after(item - rest * iter.extents[axis].value, iter.strides[axis]);
      item = rest;
    }
    return found;
  }

  // Threads past the end redo the last item and store nothing, so that no load hides in a branch.
  INLINE Addresses of_or_last(u64 item, const TensorIterator& iter) const {
    return of(min(item, iter.count - 1), iter);
  }
};

// The item of a thread, where each kRowGroupSize threads take one.
template <int kRowGroupSize = 1>
INLINE u64 own_item() {
  return (u64{blockIdx.x} * kThreads + threadIdx.x) / kRowGroupSize;
}

// A lookup moves an operand by an index, and returns whether that was in range. If not, the operand
// stays at index 0, which is safe to read.

struct Direct {
  static constexpr bool kMovesResult = false;

  static INLINE bool follow(Addresses&, const LookupAxis&) { return true; }
};

template <class Index, int kMoved>
struct Indexed {
  static constexpr bool kMovesResult = kMoved == 0;

  static INLINE bool follow(Addresses& at, const LookupAxis& axis) {
    const u64 index = i64{load<Index>(at[kOperands - 1])};
    if (index < axis.extent) at.operands[kMoved] += index * axis.stride;
    return index < axis.extent;
  }
};

}  // namespace allreduce::ops
