// One-shot: every rank sends its whole array to every peer, and each adds them all up.
// One step, (R-1) x size bytes a rank: the least latency.
#pragma once

#include "collectives/mailbox.h"

namespace allreduce {

template <class Reduction, class View>
INLINE void oneshot(Channel& channel) {
  const Call& call = channel.call;
  const StampedMailbox mailbox{channel};
  const auto tile_of = [&](u32 round) {
    return View(call.array, call.array.base, channel.tile(round, 1));
  };
  // Loaded while the channel opens, so that the two trips to memory overlap.
  const Pack first = tile_of(0).load(lane());
  if (!channel.open()) return;

  NO_UNROLL
  for (u32 round = 0; round < call.rounds; ++round) {
    const View tile = tile_of(round);
    transfer<Pack, 1>(
        call.slice_packs,
        [&](u32 index, Pack& pack) {
          pack = round == 0 && index == lane() ? first : tile.load(index);
        },
        [&](u32 index, const Pack& pack) {
          for_peers(channel, [&](int, int peer) { mailbox.send(peer, index, pack); });
        });
    if (!mailbox.deliver()) return;
    reduce_delivered<Reduction>(mailbox, tile, 0, [](u32, const Pack&) {});
  }
}

}  // namespace allreduce
