// Two-shot: each rank reduces one slice of every tile, and hands the result to its peers, or in a
// `reduce` to the root. An allreduce is two steps, and 2 (R-1)/R x size bytes a rank.
#pragma once

#include "collectives/array.h"
#include "collectives/mailbox.h"

namespace allreduce {

template <bool kHasRoot, class Reduction, class Mailbox, class View>
INLINE bool twoshot_tile(const Mailbox& mailbox, const View& tile, u64 first) {
  using Unit = typename Reduction::Unit;
  const Channel& channel = mailbox.channel;
  const u32 slice_units = channel.call.slice_units;
  const int root = channel.call.header.signature.detail.root;
  const bool keeps_result = !kHasRoot || channel.rank == root;
  const auto slice_of = [&](int owner) { return SliceOf<View>{tile, owner * slice_units}; };
  if (!send_slices(mailbox, slice_of)) return false;

  const auto own = slice_of(channel.rank);
  reduce_delivered<Reduction>(
      mailbox, Mail::sent, [&](u32 index) { return own.load(index); },
      [&](u32 index, const Unit& result) {
        if (!kHasRoot) mailbox.reply(index, result);
        keeps_result ? own.store(index, result) : mailbox.send(root, index, result);
      },
      first + own.first);
  if (!mailbox.deliver()) return false;
  if (keeps_result) receive_slices(mailbox, kHasRoot ? Mail::sent : Mail::replied, slice_of);
  return true;
}

template <bool kHasRoot, class Reduction, class View, class Mailbox>
INLINE void twoshot(Channel& channel) {
  static_assert(!kHasRoot || !Mailbox::kIsLL, "no stamp would say that a slot has been read");
  const Mailbox mailbox{channel};
  NO_UNROLL
  for (u32 round = 0; round < channel.rounds(); ++round) {
    const u64 first = channel.tile(round, channel.ranks());
    const View tile(channel.call, first);
    // Only an array's last tile need pay, in registers, for the look at where it ends.
    if constexpr (View::kIsAligned && !Mailbox::kIsLL) {
      if (tile.is_whole(channel.ranks() * channel.call.slice_units - 1)) {
        if (twoshot_tile<kHasRoot, Reduction>(mailbox, tile.unchecked(), first)) continue;
        return;
      }
    }
    if (!twoshot_tile<kHasRoot, Reduction>(mailbox, tile, first)) return;
  }
}

}  // namespace allreduce
