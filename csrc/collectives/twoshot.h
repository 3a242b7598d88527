// Two-shot: each rank reduces one slice of every tile, and sends the result to its peers.
// Two steps, 2 (R-1)/R x size bytes a rank.
#pragma once

#include "collectives/array.h"
#include "collectives/mailbox.h"

namespace allreduce {

template <class Reduction, class View, template <class> class Mailbox>
INLINE void twoshot_staged(Channel& channel) {
  using Unit = typename Reduction::Unit;
  using Units = PeerUnits<Unit>;
  const Call& call = channel.call;
  const Mailbox<Unit> mailbox{channel};
  const auto in_slice = [&](int owner, u32 index) { return owner * call.slice_units + index; };

  NO_UNROLL
  for (u32 round = 0; round < call.rounds; ++round) {
    const View tile(call, channel.tile(round, channel.ranks));

    transfer<Units>(
        call.slice_units,
        [&](u32 index, Units& units) {
          for_peers(channel,
                    [&](int nth, int peer) { units[nth] = tile.load(in_slice(peer, index)); });
        },
        [&](u32 index, const Units& units) {
          for_peers(channel, [&](int nth, int peer) { mailbox.send(peer, index, units[nth]); });
        });
    if (!mailbox.deliver()) return;

    reduce_delivered<Reduction>(
        mailbox, Mail::sent, [&](u32 index) { return tile.load(in_slice(channel.rank, index)); },
        [&](u32 index, const Unit& result) {
          mailbox.reply(index, result);
          tile.store(in_slice(channel.rank, index), result);
        });
    if (!mailbox.deliver()) return;

    transfer<Units, Mailbox<Unit>::unroll(kPeerCapacity)>(
        call.slice_units, [&](u32 index, Units& units) { mailbox.receive_replies(index, units); },
        [&](u32 index, const Units& units) {
          if (!mailbox.intact(index)) return;
          for_peers(channel,
                    [&](int nth, int peer) { tile.store(in_slice(peer, index), units[nth]); });
        });
  }
}

// The short last pack of symmetric arrays.
template <class Reduction, class View>
INLINE void reduce_tail(const Call& call, u64 index) {
  const auto view_of = [&](int rank) {
    return typename View::Single(array_of(call), call.peer_arrays[rank], index);
  };
  const Pack result =
      Reduction::in_rank_order(call, [&](int rank) { return view_of(rank).load(0); });
  NO_UNROLL
  for (u32 rank = 0; rank < call.ranks; ++rank) {
    view_of(rank).store(0, result);
  }
}

// With every array in the symmetric heap, a slice's owner reads and writes them all in place.
template <class Reduction, class View>
INLINE void twoshot_direct(Channel& channel) {
  using RankPacks = Several<Pack, kRankCapacity>;
  const Call& call = channel.call;
  constexpr int kElements = sizeof(Pack) / sizeof(typename Reduction::Bits);
  const u64 whole_packs = array_of(call).count / kElements;

  NO_UNROLL
  for (u32 round = 0; round < call.rounds; ++round) {
    const u64 first = channel.tile(round, channel.ranks) + channel.rank * call.slice_units;
    const u32 left = units_from(first, whole_packs);
    const auto address = [&](int rank, u32 index) {
      return call.peer_arrays[rank] + (first + index) * sizeof(Pack);
    };
    transfer<RankPacks>(
        left < call.slice_units ? left : call.slice_units,
        [&](u32 index, RankPacks& packs) {
          UNROLL
          for (int rank = 0; rank < channel.ranks; ++rank) {
            packs[rank] = load_streaming(address(rank, index));
          }
        },
        [&](u32 index, const RankPacks& packs) {
          const Pack result = Reduction::in_rank_order(call, [&](int rank) { return packs[rank]; });
          UNROLL
          for (int rank = 0; rank < channel.ranks; ++rank) {
            store_streaming(address(rank, index), result);
          }
        });
  }
  const bool has_tail = array_of(call).count % kElements != 0;
  if (has_tail && channel.rank == 0 && thread_group_index() == 0 && lane() == 0) {
    reduce_tail<Reduction, View>(call, whole_packs);
  }
  channel.barrier();
}

// Small messages are always staged: LL's stamps cost less than the fences of `twoshot_direct`.
template <class Reduction, class View>
INLINE void twoshot_ll(Channel& channel) {
  if (channel.open()) twoshot_staged<Reduction, View, LLMailbox>(channel);
}

template <class Reduction, class View>
INLINE void twoshot_simple(Channel& channel) {
  if (!channel.open()) return;
  if constexpr (Reduction::kIsExact) {
    // A rank with an ordinary array need not wait for the headers to know that all will stage.
    if (!is_pinned(channel.call) && channel.call.header.hint.heap_location) {
      if (!channel.agree()) return;
      if (channel.same_location()) return twoshot_direct<Reduction, View>(channel);
    }
  }
  twoshot_staged<Reduction, View, SimpleMailbox>(channel);
}

}  // namespace allreduce
