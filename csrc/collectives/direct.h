// The collectives with no staging, for a call in which every rank has offered its array. They send
// what the staged kernels do, or read it in its place.
#pragma once

#include "collectives/array.h"
#include "collectives/offers.h"
#include "collectives/ring.h"

namespace allreduce {

using RankPacks = Several<Pack, kRankCapacity>;

// The ranks' offered arrays. They are contiguous and aligned, and so all like our own.
template <class Format, class View>
struct OfferedArrays {
  Channel& channel;
  const Offers& offers;

  // Calls `visit(first, count, view_of)` for those of these packs that the arrays have, where
  // `view_of(rank, segment)` shows them in a rank's. A short last pack has a visit of its own.
  template <class Visit>
  INLINE void visit_packs(u64 first, u32 count, Visit visit) const {
    const Array& array = array_of(channel.call);
    const u32 left = units_from(first, array.count / kElements);
    visit(first, left < count ? left : count, [&](int rank, u32 segment = 0) {
      u8* const start = offers[rank] + segment * array.count * sizeof(Bits);
      return UncheckedView{reinterpret_cast<Pack*>(start) + first};
    });
    const u64 last = array.count / kElements;
    if (View::kMayHaveTail && last - first < count && array.count % kElements != 0) {
      visit(last, 1, [&](int rank, u32 segment = 0) {
        return typename View::Single(array, offers[rank], last, segment);
      });
    }
  }

  // The ranks take turns at pieces of an array, or each takes a whole part.
  template <u32 kMaxPacks = kMaxDirectPacks, class Visit>
  INLINE void visit_share(bool take_turns, Visit visit) const {
    const u32 slice = channel.call.slice_units < kMaxPacks ? channel.call.slice_units : kMaxPacks;
    const u32 sharers = take_turns ? channel.ranks() : 1, turn = take_turns ? channel.rank : 0;
    const u64 stride = u64{thread_group_count()} * sharers * slice;
    NO_UNROLL
    for (u64 first = u64{thread_group_index() * sharers + turn} * slice;
         first * kElements < array_of(channel.call).count; first += stride) {
      visit_packs(first, slice, visit);
    }
  }

 private:
  using Bits = typename Format::Bits;
  static constexpr int kElements = sizeof(Pack) / sizeof(Bits);
};

template <class Visit>
INLINE void for_ranks(const Channel& channel, Visit visit) {
  UNROLL
  for (int rank = 0; rank < channel.ranks(); ++rank) {
    visit(rank);
  }
}

// Reduces `count` packs of the views that `view_of(rank)` gives, for `finish(index, pack)`.
template <class Reduction, class ViewOf, class Finish>
INLINE void reduce_views(const Channel& channel, u32 count, ViewOf view_of, Finish finish) {
  transfer<RankPacks>(
      count,
      [&](u32 index, RankPacks& packs) {
        for_ranks(channel, [&](int rank) { packs[rank] = view_of(rank).load(index); });
      },
      [&](u32 index, const RankPacks& packs) {
        finish(index,
               Reduction::in_rank_order(channel.call, [&](int rank) { return packs[rank]; }));
      });
}

// A piece's owner reads it from every array, and writes the result to them all.
template <class Reduction, class View>
INLINE void direct_allreduce(const OfferedArrays<Reduction, View>& arrays) {
  const Channel& channel = arrays.channel;
  arrays.template visit_share<kMaxDirectPacks / 2>(true, [&](u64, u32 count, auto view_of) {
    reduce_views<Reduction>(channel, count, view_of, [&](u32 index, const Pack& result) {
      for_ranks(channel, [&](int rank) { view_of(rank).store(index, result); });
    });
  });
}

template <class Reduction, class View>
INLINE void direct_reduce_scatter(const OfferedArrays<Reduction, View>& wholes) {
  const Channel& channel = wholes.channel;
  wholes.visit_share(false, [&](u64 first, u32 count, auto view_of) {
    const View part(channel.call, first);
    reduce_views<Reduction>(
        channel, count, [&](int rank) { return view_of(rank, channel.rank); },
        [&](u32 index, const Pack& result) { part.store(index, result); });
  });
}

template <class Format, class View>
INLINE void direct_allgather(const OfferedArrays<Format, View>& wholes) {
  const Channel& channel = wholes.channel;
  const bool in_place = is_in_place<Format>(channel.call);
  wholes.visit_share(false, [&](u64 first, u32 count, auto view_of) {
    const View part(channel.call, first);
    transfer<Pack>(
        count, [&](u32 index, Pack& pack) { pack = part.load(index); },
        [&](u32 index, const Pack& pack) {
          for_ranks(channel, [&](int rank) {
            if (rank != channel.rank || !in_place) view_of(rank, channel.rank).store(index, pack);
          });
        });
  });
}

// The root writes to all. Ranks that pull share that work with it.
template <class Format, class View>
INLINE void direct_broadcast(const OfferedArrays<Format, View>& arrays) {
  const Channel& channel = arrays.channel;
  const int root = channel.call.header.signature.detail.root;
  const bool is_shared = pulls(channel.call);
  if (!is_shared && channel.rank != root) return;
  arrays.visit_share(is_shared, [&](u64, u32 count, auto view_of) {
    transfer<Pack>(
        count, [&](u32 index, Pack& pack) { pack = view_of(root).load(index); },
        [&](u32 index, const Pack& pack) {
          for_ranks(channel, [&](int rank) {
            if (rank != root) view_of(rank).store(index, pack);
          });
        });
  });
}

// Each rank of the chain writes to the next one's array.
template <class Format, class View>
INLINE void direct_ring_broadcast(const OfferedArrays<Format, View>& arrays) {
  Channel& channel = arrays.channel;
  RingLink link(channel);
  const int next = link.rank_at(link.after(link.own_position));
  down_the_chain(link, link.root_position(), [&](u32 round, int distance) {
    if (distance == channel.ranks() - 1) return;
    arrays.visit_packs(channel.tile(round, 1), channel.call.slice_units,
                       [&](u64, u32 count, auto view_of) {
                         copy_slice(count, view_of(channel.rank), view_of(next));
                       });
  });
}

}  // namespace allreduce
