// The local work of the nccl and mpi paths, whose libraries move dense buffers. No kernel here
// waits.
#pragma once

#include "collectives/array.h"

namespace allreduce {

template <class Visit>
INLINE void for_staged_packs(const Call& call, Visit visit) {
  const u32 stride = team_count() * kTeamSize;
  for (u32 i = team_index() * kTeamSize + lane(); i < call.bytes / sizeof(Pack); i += stride) {
    visit(i);
  }
}

template <class Reduction>
INLINE StridedView<typename Reduction::Bits> staged_part(const Call& call) {
  return {call.array, call.array.base, call.offset / sizeof(Pack)};
}

// Copies part of the array to the buffer; if `kWide`, as totals.
template <class Reduction, bool kWide>
INLINE void stage(const Call& call) {
  using Total = typename Reduction::Total;
  const auto array = staged_part<Reduction>(call);
  for_staged_packs(call, [&](u32 index) {
    const Pack pack = array.load(index);
    if constexpr (kWide) {
      write(call.buffer + index * sizeof(Total), Reduction::widen(pack));
    } else {
      write(call.buffer + index * sizeof(Pack), pack);
    }
  });
}

// Copies the buffer back; if `kWide`, it holds totals, which are rounded on the way.
template <class Reduction, bool kWide>
INLINE void unstage(const Call& call) {
  using Total = typename Reduction::Total;
  const auto array = staged_part<Reduction>(call);
  for_staged_packs(call, [&](u32 index) {
    Pack pack;
    if constexpr (kWide) {
      const Total total = read<Total>(call.buffer + index * sizeof(Total));
      pack = Reduction::finish(total, call.ranks);
    } else {
      pack = read<Pack>(call.buffer + index * sizeof(Pack));
    }
    array.store(index, pack);
  });
}

// The buffer holds a slice of `bytes` bytes from each rank. Their reduction replaces the first.
template <class Reduction>
INLINE void fold(const Call& call) {
  for_staged_packs(call, [&](u32 index) {
    u8* first = call.buffer + index * sizeof(Pack);
    write(first, Reduction::in_rank_order(
                     call.ranks, [&](int rank) { return read<Pack>(first + rank * call.bytes); }));
  });
}

// Turns part of an array of sums into averages.
template <class Reduction>
INLINE void divide(const Call& call) {
  const auto array = staged_part<Reduction>(call);
  for_staged_packs(call, [&](u32 index) {
    array.store(index, Reduction::finish(Reduction::widen(array.load(index)), call.ranks));
  });
}

}  // namespace allreduce
