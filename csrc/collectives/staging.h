// The local work of calls whose bytes NCCL, MPI or the copy engines move, in dense buffers.
// allreduce/backends/staged.py plans it. No kernel here waits.
#pragma once

#include "collectives/array.h"
#include "collectives/feedback.h"
#include "collectives/mark.h"
#include "collectives/slots.h"
#include "collectives/wait.h"

namespace allreduce {

template <class Visit>
INLINE void for_staged_units(const Call& call, Visit visit) {
  const u32 stride = thread_group_count() * kThreadGroupSize;
  NO_UNROLL
  for (u32 i = thread_group_index() * kThreadGroupSize + lane(); i < call.units; i += stride) {
    visit(i);
  }
}

template <class Unit>
INLINE Slot staged_slice(const Call& call, u32 slice) {
  return {call.buffer, slice * call.buffer_units * kUnitBytes<Unit>};
}

// Calls `visit(view, slice)` for the array and the buffer, or for each segment and its slice.
template <class Format, class View, class Visit>
INLINE void for_segments(const Call& call, Visit visit) {
  if (call.segments == 0) return visit(View(call, call.offset), Slot{call.buffer, 0});
  if constexpr (Format::kIsExact) {
    const Array& whole = array_of(call, call.segmented_array);
    NO_UNROLL
    for (u32 segment = 0; segment < call.segments; ++segment) {
      const StridedView<Format> view(whole, whole.base, call.offset, segment);
      visit(view, staged_slice<Pack>(call, segment));
    }
  }
}

template <class Format, class View>
INLINE void stage(const Call& call) {
  for_segments<Format, View>(call, [&](const auto& view, Slot slice) {
    for_staged_units(call, [&](u32 index) { store_unit(slice, index, view.load(index)); });
  });
}

// Copies and NCCL's kernels cannot be called off. So after a fault it is here, and in the two other
// kernels that write their results, that the array is spared.
template <class Format, class View>
INLINE void unstage(const Call& call) {
  if (call.mark == Mark::leave && thread_group_index() == 0 && lane() == 0) leave_nccl(call);
  if (has_failed(call)) return;
  for_segments<Format, View>(call, [&](const auto& view, Slot slice) {
    for_staged_units(call, [&](u32 index) {
      typename Format::Unit unit;
      load_unit(slice, index, unit);
      view.store(index, unit);
    });
  });
}

// Stages totals, for NCCL to add.
template <class Reduction, class View>
INLINE void stage_wide(const Call& call) {
  const View view(call, call.offset);
  for_staged_units(call, [&](u32 index) {
    const auto total = Reduction::widen(view.load(index));
    write(call.buffer + index * sizeof(total), total);
  });
}

template <class Reduction, class View>
INLINE void unstage_wide(const Call& call) {
  if (has_failed(call)) return;
  using Total = typename Reduction::Total;
  const View view(call, call.offset);
  for_staged_units(call, [&](u32 index) {
    const Total total = read<Total>(call.buffer + index * sizeof(Total));
    view.store(index, Reduction::finish(call, total));
  });
}

// The buffer holds a slice from each peer. Their reduction with our own replaces that.
template <class Reduction>
INLINE void reduce_staged(const Call& call) {
  using Unit = typename Reduction::Unit;
  const Slot own{call.own, 0};
  const SumEncoder<Reduction> encoder{call, call.offset};
  for_staged_units(call, [&](u32 index) {
    const auto total = Reduction::total_in_rank_order(call, [&](u32 rank) {
      Unit unit;
      load_unit(rank == call.rank ? own : staged_slice<Unit>(call, rank), index, unit);
      return unit;
    });
    store_unit(own, index, encoder.result(index, total));
  });
}

// One hop of a ring: adds part of the array to the partial sum in the buffer, if there is one yet.
template <class Reduction, class View>
INLINE void accumulate(const Call& call) {
  const View view(call, call.offset);
  const Slot first = staged_slice<Pack>(call, 0), second = staged_slice<Pack>(call, 1);
  const SumEncoder<Reduction> encoder{call, call.offset};
  for_staged_units(call, [&](u32 index) {
    const auto own = view.load(index);
    auto partial = Reduction::first_partial(own);
    if (call.hop > 0) {
      load_partial(first, second, index, partial);
      const auto total = Reduction::combine(call, Reduction::from_partial(partial), own);
      if (call.hop == call.ranks - 1) {
        return store_unit({call.own, 0}, index, encoder.result(index, total));
      }
      partial = encoder.partial(index, total);
    }
    store_partial(first, second, index, partial);
  });
}

// Turns part of an array of sums into averages.
template <class Reduction, class View>
INLINE void divide(const Call& call) {
  if (has_failed(call)) return;
  const View view(call, call.offset);
  for_staged_units(call, [&](u32 index) {
    view.store(index, Reduction::finish(call, Reduction::widen(view.load(index))));
  });
}

// These three are for an exchange, whose kernel's parameter then holds one pair.

template <class Format>
INLINE void stage_segment(const Call& call) {
  const auto source = source_view<Format>(call, pair_of(call, 0), call.offset);
  for_staged_units(call, [&](u32 i) { store_unit({call.buffer, 0}, i, source.load(i)); });
}

template <class Format>
INLINE void unstage_segment(const Call& call) {
  const auto target = target_view<Format>(call, pair_of(call, 0), call.offset);
  if (has_failed(call)) return;
  for_staged_units(call,
                   [&](u32 i) { target.store(i, load_slot(Slot{call.buffer, 0}.at<Pack>(i))); });
}

template <class Format>
INLINE void copy_segment(const Call& call) {
  const auto source = source_view<Format>(call, pair_of(call, 0), call.offset);
  const auto target = target_view<Format>(call, pair_of(call, 0), call.offset);
  for_staged_units(call, [&](u32 i) { target.store(i, source.load(i)); });
}

// The whole of a collective with two arrays, for a world of one.
template <class View>
INLINE void copy(const Call& call) {
  const View source(call, call.offset);
  const auto target = Segments<View>(call).view(0, call.offset);
  for_staged_units(call, [&](u32 index) { target.store(index, source.load(index)); });
}

}  // namespace allreduce
