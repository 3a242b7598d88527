// One-shot: every rank hands its data straight to those that need it, in one step.
// For allreduce that is the whole array to every peer, and each adds them all: the least latency.
#pragma once

#include "collectives/array.h"
#include "collectives/mailbox.h"

namespace allreduce {

template <class Reduction, class View, class Mailbox>
INLINE void oneshot_allreduce(Channel& channel) {
  using Unit = typename Reduction::Unit;
  const Call& call = channel.call;
  const Mailbox mailbox{channel};
  NO_UNROLL
  for (u32 round = 0; round < channel.rounds(); ++round) {
    const u64 first = channel.tile(round, 1);
    const View tile(call, first);
    const Rereadable<View> own(tile, call.slice_units);
    if constexpr (Reduction::kIsExact || kIsOnePass) {
      if (!publish_slice(mailbox, call.slice_units, own)) return;
    } else {
      if (!publish_slice(mailbox, call.slice_units, Preview<View>{tile})) return;
    }
    reduce_delivered<Reduction>(
        mailbox, Mail::published, [&](u32 index) { return own.load(index); },
        [&](u32 index, const Unit& result) { tile.store(index, result); }, first);
  }
}

template <class Reduction, class View, class Mailbox>
INLINE void oneshot_reduce(Channel& channel) {
  const Call& call = channel.call;
  const Mailbox mailbox{channel};
  const int root = call.header.signature.detail.root;

  NO_UNROLL
  for (u32 round = 0; round < channel.rounds(); ++round) {
    // With LL only the root hears anything, so only this tells the others that it has read a slot.
    if (Mailbox::kIsLL && round > 0 && !channel.barrier()) return;
    const View tile(call, channel.tile(round, 1));
    const Rereadable<View> own(tile, call.slice_units);
    const auto load = [&](u32 index, Pack& pack) { pack = own.load(index); };
    const auto send = [&](u32 index, const Pack& pack) { mailbox.send(root, index, pack); };
    if (!hand_out<Pack>(mailbox, channel.rank == root ? 0 : call.slice_units, load, send)) return;
    if (channel.rank == root) {
      reduce_delivered<Reduction>(
          mailbox, Mail::sent, [&](u32 index) { return own.load(index); },
          [&](u32 index, const Pack& result) { tile.store(index, result); });
    } else if (!channel.agree()) {
      return;
    } else if (Mailbox::kIsLL) {
      pdl_launch_dependents();
    }
  }
}

template <class Reduction, class View, class Mailbox>
INLINE void oneshot_reduce_scatter(Channel& channel) {
  const Call& call = channel.call;
  const Mailbox mailbox{channel};
  const Segments<View> whole(call);

  NO_UNROLL
  for (u32 round = 0; round < channel.rounds(); ++round) {
    const u64 first = channel.tile(round, 1);
    if (!send_slices(mailbox, [&](int peer) { return whole.view(peer, first); })) return;
    const auto own = whole.view(channel.rank, first);
    const View part(call, first);
    reduce_delivered<Reduction>(
        mailbox, Mail::sent, [&](u32 index) { return own.load(index); },
        [&](u32 index, const Pack& result) { part.store(index, result); });
  }
}

template <class Format, class View, class Mailbox>
INLINE void oneshot_allgather(Channel& channel) {
  const Call& call = channel.call;
  const Mailbox mailbox{channel};
  const Segments<View> whole(call);
  const bool in_place = View::kIsAligned && !Mailbox::kIsLL && is_in_place<Format>(call);

  NO_UNROLL
  for (u32 round = 0; round < channel.rounds(); ++round) {
    const u64 first = channel.tile(round, 1);
    const View tile(call, first);
    const Rereadable<View> part(tile, call.slice_units);
    const auto segment_of = [&](int rank) { return whole.view(rank, first); };
    // Writing the slot and our own segment at once saves reading the part again. But until the
    // first round has ended, ranks may disagree.
    const bool stores_on_sending = kInterleavesSlices && round > 0;
    const auto load = [&](u32 index, Pack& pack) { pack = part.load(index); };
    const auto send = [&](u32 index, const Pack& pack) {
      mailbox.publish(index, pack);
      if (stores_on_sending && !in_place) segment_of(channel.rank).store(index, pack);
    };
    if (!hand_out<Pack>(mailbox, call.slice_units, load, send)) return;
    receive_slices(mailbox, Mail::published, segment_of);
    if (!channel.healthy()) return;
    if (!stores_on_sending && !in_place)
      copy_slice(call.slice_units, part, segment_of(channel.rank));
  }
}

template <class View, class Mailbox>
INLINE void oneshot_broadcast(Channel& channel) {
  const Call& call = channel.call;
  const Mailbox mailbox{channel};
  const int root = call.header.signature.detail.root;

  NO_UNROLL
  for (u32 round = 0; round < channel.rounds(); ++round) {
    // With LL the root hears nothing back, so only this tells it that a slot has been read.
    if (Mailbox::kIsLL && round > 0 && !channel.barrier()) return;
    const View tile(call, channel.tile(round, 1));
    if (!publish_slice(mailbox, channel.rank == root ? call.slice_units : 0, tile)) return;
    if (channel.rank != root) receive_slice(mailbox, Mail::published, root, tile);
    if (channel.rank == root && !channel.agree()) return;
  }
}

}  // namespace allreduce
