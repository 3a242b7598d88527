// Two-shot: each rank reduces one slice of every tile, and sends the result to its peers.
// Two steps, 2 (R-1)/R x size bytes a rank.
#pragma once

#include "collectives/mailbox.h"

namespace allreduce {

template <class Reduction, class View, class Mailbox>
INLINE void twoshot_staged(Channel& channel) {
  const Call& call = channel.call;
  const Mailbox mailbox{channel};
  const auto slice_of = [&](int owner) { return owner * call.slice_packs; };

  NO_UNROLL
  for (u32 round = 0; round < call.rounds; ++round) {
    const View tile(call.array, call.array.base, channel.tile(round, channel.ranks));

    transfer<PeerPacks>(
        call.slice_packs,
        [&](u32 index, PeerPacks& packs) {
          for_peers(channel, [&](int number, int peer) {
            packs[number] = tile.load(slice_of(peer) + index);
          });
        },
        [&](u32 index, const PeerPacks& packs) {
          for_peers(channel,
                    [&](int number, int peer) { mailbox.send(peer, index, packs[number]); });
        });
    if (!mailbox.deliver()) return;

    reduce_delivered<Reduction>(
        mailbox, tile, slice_of(channel.rank), [&](u32 index, const Pack& result) {
          for_peers(channel, [&](int, int peer) { mailbox.reply(peer, index, result); });
        });
    if (!mailbox.deliver()) return;

    transfer<PeerPacks, Mailbox::unroll(kPeerCapacity)>(
        call.slice_packs,
        [&](u32 index, PeerPacks& packs) { mailbox.receive_replies(index, packs); },
        [&](u32 index, const PeerPacks& packs) {
          if (!mailbox.intact(index)) return;
          for_peers(channel, [&](int number, int peer) {
            tile.store(slice_of(peer) + index, packs[number]);
          });
        });
  }
}

// The short last pack of symmetric arrays.
template <class Reduction, class View>
INLINE void reduce_tail(const Call& call, u64 index) {
  const Pack result = Reduction::in_rank_order(rank_count(call), [&](int rank) {
    return View(call.array, call.peer_arrays[rank], index).load(0);
  });
  NO_UNROLL
  for (u32 rank = 0; rank < call.ranks; ++rank) {
    View(call.array, call.peer_arrays[rank], index).store(0, result);
  }
}

// With every array in the symmetric heap, a slice's owner reads and writes them all in place.
template <class Reduction, class View>
INLINE void twoshot_direct(Channel& channel) {
  using RankPacks = Several<Pack, kRankCapacity>;
  const Call& call = channel.call;
  const u64 whole_packs = call.array.count / Reduction::kElements;

  NO_UNROLL
  for (u32 round = 0; round < call.rounds; ++round) {
    const u64 first = channel.tile(round, channel.ranks) + channel.rank * call.slice_packs;
    const u32 left = packs_from(first, whole_packs);
    const auto address = [&](int rank, u32 index) {
      return call.peer_arrays[rank] + (first + index) * sizeof(Pack);
    };
    transfer<RankPacks>(
        left < call.slice_packs ? left : call.slice_packs,
        [&](u32 index, RankPacks& packs) {
          UNROLL
          for (int rank = 0; rank < channel.ranks; ++rank) {
            packs[rank] = load_streaming(address(rank, index));
          }
        },
        [&](u32 index, const RankPacks& packs) {
          const Pack result =
              Reduction::in_rank_order(channel.ranks, [&](int rank) { return packs[rank]; });
          UNROLL
          for (int rank = 0; rank < channel.ranks; ++rank) {
            store_streaming(address(rank, index), result);
          }
        });
  }
  const bool has_tail = call.array.count % Reduction::kElements != 0;
  if (has_tail && channel.rank == 0 && team_index() == 0 && lane() == 0) {
    reduce_tail<Reduction, View>(call, whole_packs);
  }
  channel.barrier();
}

// Small messages are always staged: stamps cost less than the fences of the direct way.
template <class Reduction, class View>
INLINE void twoshot_stamped(Channel& channel) {
  if (channel.open()) twoshot_staged<Reduction, View, StampedMailbox>(channel);
}

template <class Reduction, class View>
INLINE void twoshot_flagged(Channel& channel) {
  if (!channel.open()) return;
  // A rank with an ordinary array need not wait for the headers to know that all will stage.
  if (channel.call.header.location) {
    if (!channel.agree()) return;
    if (channel.same_location()) return twoshot_direct<Reduction, View>(channel);
  }
  twoshot_staged<Reduction, View, FlaggedMailbox>(channel);
}

}  // namespace allreduce
