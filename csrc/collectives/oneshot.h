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
    const View tile(call, channel.tile(round, 1));
    const Rereadable<View> own(tile);
    if (!publish_slice(mailbox, call.slice_units, own)) return;
    reduce_delivered<Reduction>(
        mailbox, Mail::published, [&](u32 index) { return own.load(index); },
        [&](u32 index, const Unit& result) { tile.store(index, result); });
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
    NO_UNROLL
    for (int distance = 1; distance < channel.ranks(); ++distance) {
      const int peer = channel.ahead(distance);
      const auto segment = whole.view(peer, first);
      transfer<Pack>(
          call.slice_units, [&](u32 index, Pack& pack) { pack = segment.load(index); },
          [&](u32 index, const Pack& pack) { mailbox.send(peer, index, pack); });
    }
    if (!mailbox.deliver()) return;
    const auto own = whole.view(channel.rank, first);
    const View part(call, first);
    reduce_delivered<Reduction>(
        mailbox, Mail::sent, [&](u32 index) { return own.load(index); },
        [&](u32 index, const Pack& result) { part.store(index, result); });
  }
}

template <class Mailbox, class View>
INLINE void receive_slice(const Mailbox& mailbox, int sender, const View& target) {
  transfer<Pack, Mailbox::unroll(1)>(
      mailbox.receive_count(),
      [&](u32 index, Pack& pack) { mailbox.receive_from(sender, index, pack); },
      [&](u32 index, const Pack& pack) {
        if (mailbox.intact(index)) target.store(index, pack);
      });
}

template <class View, class Mailbox>
INLINE void oneshot_allgather(Channel& channel) {
  const Call& call = channel.call;
  const Mailbox mailbox{channel};
  const Segments<View> whole(call);

  NO_UNROLL
  for (u32 round = 0; round < channel.rounds(); ++round) {
    const u64 first = channel.tile(round, 1);
    const View part(call, first);
    if (!publish_slice(mailbox, call.slice_units, part)) return;
    copy_slice(call.slice_units, part, whole.view(channel.rank, first));
    NO_UNROLL
    for (int distance = 1; distance < channel.ranks(); ++distance) {
      const int peer = channel.ahead(distance);
      receive_slice(mailbox, peer, whole.view(peer, first));
    }
  }
}

// With LL, waits cannot overlap, and a small call is all latency. So in these two, each thread
// deals with all the peers at once.

template <class Reduction, class View>
INLINE void ll_reduce_scatter(Channel& channel) {
  const Call& call = channel.call;
  const LLMailbox<Pack> mailbox{channel};
  const Segments<View> whole(call);

  NO_UNROLL
  for (u32 round = 0; round < channel.rounds(); ++round) {
    const u64 first = channel.tile(round, 1);
    if (!send_slices(mailbox, [&](int peer) { return whole.view(peer, first); })) return;
    const View part(call, first);
    reduce_delivered<Reduction>(
        mailbox, Mail::sent, [&](u32 index) { return whole.view(channel.rank, first).load(index); },
        [&](u32 index, const Pack& result) { part.store(index, result); });
  }
}

template <class View>
INLINE void ll_allgather(Channel& channel) {
  struct Parts {
    Pack own;
    PeerUnits<Pack> received;
  };
  const Call& call = channel.call;
  const LLMailbox<Pack> mailbox{channel};
  const Segments<View> whole(call);

  NO_UNROLL
  for (u32 round = 0; round < channel.rounds(); ++round) {
    const u64 first = channel.tile(round, 1);
    const View part(call, first);
    if (!publish_slice(mailbox, call.slice_units, part)) return;
    transfer<Parts, 1>(
        mailbox.receive_count(),
        [&](u32 index, Parts& parts) {
          parts.own = part.load(index);
          mailbox.receive(Mail::published, index, parts.received);
        },
        [&](u32 index, const Parts& parts) {
          if (!mailbox.intact(index)) return;
          whole.view(channel.rank, first).store(index, parts.own);
          for_peers(channel, [&](int nth, int peer) {
            whole.view(peer, first).store(index, parts.received[nth]);
          });
        });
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
    if (channel.rank != root) receive_slice(mailbox, root, tile);
    if (channel.rank == root && !channel.agree()) return;
  }
}

}  // namespace allreduce
