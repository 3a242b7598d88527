// Finds the operands of an item of work. The result is always operand 0.
#pragma once

#include "ops/elements.h"
#include "ops/parameters.h"

namespace allreduce::ops {

constexpr int kThreads = ALLREDUCE_THREADS;

// What a kernel has unless it says otherwise.
struct Kernel {
  using Shared = u8;
  static constexpr int kResidentBlocks = 0;  // On a multiprocessor, at least; 0 leaves it open.
  static constexpr bool kUsesPdl = false;    // If so, it calls `take_turn` itself.
};

// Comes before a kernel's first use of global memory.
INLINE void take_turn() {
  await_previous_kernel();
  admit_next_kernel();
}

template <class Shared>
INLINE Shared& shared_memory() {
  extern __shared__ Chunk<kGpuPackBytes> memory[];
  return *reinterpret_cast<Shared*>(memory);
}

// For a dividend below 2^63.
INLINE u64 divide(u64 dividend, const Divisor& divisor) {
  return (__umul64hi(dividend, divisor.multiplier) + dividend) >> u32(divisor.shift);
}

// An operand is an address, or else a number: the bits of a float, or a counter of the walk.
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

  INLINE Addresses of(u64 item, const Walk& walk) const {
    Addresses found = *this;
    UNROLL
    for (int axis = 0; axis < kAxes; ++axis) {
      const u64 rest = axis + 1 < kAxes ? divide(item, walk.extents[axis]) : 0;
      found = found.after(item - rest * walk.extents[axis].value, walk.strides[axis]);
      item = rest;
    }
    return found;
  }

  // Threads past the end redo the last item and store nothing, so that no load hides in a branch.
  INLINE Addresses of_or_last(u64 item, const Walk& walk) const {
    return of(min(item, walk.count - 1), walk);
  }
};

// The item of a thread, where each kTeam threads take one.
template <int kTeam = 1>
INLINE u64 own_item() {
  return (u64{blockIdx.x} * kThreads + threadIdx.x) / kTeam;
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
