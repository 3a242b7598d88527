// Two-shot: each rank reduces one slice of every tile, and hands the result to its peers.
// Two steps, 2 (R-1)/R x size bytes a rank.
#pragma once

#include "collectives/array.h"
#include "collectives/mailbox.h"

namespace allreduce {

template <class Reduction, class Mailbox, class View>
INLINE bool twoshot_tile(const Mailbox& mailbox, const View& tile) {
  using Unit = typename Reduction::Unit;
  const Channel& channel = mailbox.channel;
  const u32 slice_units = channel.call.slice_units;
  const auto slice_of = [&](int owner) { return SliceOf<View>{tile, owner * slice_units}; };
  if (!send_slices(mailbox, slice_of)) return false;

  const auto own = slice_of(channel.rank);
  reduce_delivered<Reduction>(
      mailbox, Mail::sent, [&](u32 index) { return own.load(index); },
      [&](u32 index, const Unit& result) {
        mailbox.reply(index, result);
        own.store(index, result);
      });
  if (!mailbox.deliver()) return false;
  receive_slices(mailbox, Mail::replied, slice_of);
  return true;
}

template <class Reduction, class View, class Mailbox>
INLINE void twoshot(Channel& channel) {
  const Mailbox mailbox{channel};
  NO_UNROLL
  for (u32 round = 0; round < channel.rounds(); ++round) {
    const View tile(channel.call, channel.tile(round, channel.ranks()));
    // Only an array's last tile need pay, in registers, for the look at where it ends.
    if constexpr (View::kIsAligned && !Mailbox::kIsLL) {
      if (tile.is_whole(channel.ranks() * channel.call.slice_units - 1)) {
        if (twoshot_tile<Reduction>(mailbox, tile.unchecked())) continue;
        return;
      }
    }
    if (!twoshot_tile<Reduction>(mailbox, tile)) return;
  }
}

}  // namespace allreduce
