// Two-shot: each rank reduces one slice of every tile, and hands the result to its peers, or in a
// `reduce` to the root. An allreduce is two steps, and 2 (R-1)/R x size bytes a rank.
#pragma once

#include "collectives/array.h"
#include "collectives/mailbox.h"

namespace allreduce {

// Reduces this rank's slice of a tile, and delivers the result.
template <bool kHasRoot, class Reduction, class Mailbox, class View>
INLINE bool reduce_own_slice(const Mailbox& mailbox, const View& tile, u64 first) {
  using Unit = typename Reduction::Unit;
  const Channel& channel = mailbox.channel;
  const int root = channel.call.header.signature.detail.root;
  const bool keeps_result = !kHasRoot || channel.rank == root;
  const SliceOf<View> own{tile, channel.rank * channel.call.slice_units};
  reduce_delivered<Reduction>(
      mailbox, Mail::sent, [&](u32 index) { return own.load(index); },
      [&](u32 index, const Unit& result) {
        if (!kHasRoot) mailbox.reply(index, result);
        keeps_result ? own.store(index, result) : mailbox.send(root, index, result);
      },
      first + own.first);
  return mailbox.deliver();
}

template <bool kHasRoot, class Reduction, class Mailbox, class View>
INLINE bool twoshot_tile(const Mailbox& mailbox, const View& tile, u64 first) {
  const Channel& channel = mailbox.channel;
  const u32 slice_units = channel.call.slice_units;
  const int root = channel.call.header.signature.detail.root;
  const bool keeps_result = !kHasRoot || channel.rank == root;
  const auto slice_of = [&](int owner) { return SliceOf<View>{tile, owner * slice_units}; };
  if (!send_slices(mailbox, slice_of)) return false;
  if (!reduce_own_slice<kHasRoot, Reduction>(mailbox, tile, first)) return false;
  if (keeps_result) receive_slices(mailbox, kHasRoot ? Mail::sent : Mail::replied, slice_of);
  return true;
}

// An allreduce of quantised blocks, whose coding would leave the link idle. So one loop receives a
// tile's results and sends the next tile: a thread encodes a block while another is on its way.
template <class Reduction, class View>
INLINE void twoshot_overlapped(Channel& channel) {
  using Unit = typename Reduction::Unit;
  const Call& call = channel.call;
  const SimpleMailbox<Unit> mailbox{channel};
  const u32 peers = channel.ranks() - 1;
  NO_UNROLL
  for (u32 round = 0;; ++round) {
    const bool receives = round > 0, sends = round < channel.rounds();
    const u64 first = channel.tile(round, channel.ranks());
    const View tile(call, first), last_tile(call, channel.tile(round - receives, channel.ranks()));
    NO_UNROLL
    for (u32 i = lane(); i < peers * call.slice_units; i += kThreadGroupSize) {
      // The warps take the peers in turn, so that all links are busy.
      const u32 warp = i / kLockstepLanes, peer = channel.peer(warp % peers);
      const u32 index = warp / peers * kLockstepLanes + i % kLockstepLanes;
      const u32 in_tile = peer * call.slice_units + index;
      Unit result{};
      if (receives) mailbox.receive_from(Mail::replied, peer, index, result);
      if (sends) mailbox.send(peer, index, tile.load(in_tile));
      if (receives) last_tile.store(in_tile, result);
    }
    if (!sends || !mailbox.deliver()) return;
    if (!reduce_own_slice</*kHasRoot=*/false, Reduction>(mailbox, tile, first)) return;
  }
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
