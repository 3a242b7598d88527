// Ring: slices hop from each rank to the next, over one link. An allreduce is a reduce-scatter and
// an allgather, 2 steps a tile. The protocol is Simple. Channels drift apart, which keeps
// the link busy. The ranks stand round the ring in the order of their links, each at a *position*.
#pragma once

#include "collectives/array.h"
#include "collectives/channel.h"
#include "collectives/feedback.h"
#include "collectives/slots.h"
#include "collectives/transfer.h"

namespace allreduce {

// A channel's link from the rank before this one, and to the rank after it.
//
// Slots are used in rotation, and R need no acknowledgement: when we send step n, step n-1 has
// reached us round the ring, so the next rank has sent step n-R+1, and hence has read step n-R.
class RingLink {
 public:
  Channel& channel;
  const int own_position;

  INLINE explicit RingLink(Channel& channel)
      : channel(channel), own_position(position_of(channel.rank)) {}

  // The headers also show that every peer has ended its last call, so all slots are free.
  INLINE bool open() const { return channel.agree<true>(); }

  // The next call may write these slots before it has seen our header.
  INLINE void close() const { channel.barrier(); }

  template <class Value>
  INLINE void send(u32 index, const Value& value) const {
    const int next = rank_at(after(own_position)), slot = after(slot_);
    store_partial(channel.simple_slot(next, 0, slot), channel.simple_slot(next, 1, slot), index,
                  value);
  }

  template <class Value>
  INLINE void receive(u32 index, Value& value) const {
    load_partial(channel.simple_slot(channel.rank, 0, slot_),
                 channel.simple_slot(channel.rank, 1, slot_), index, value);
  }

  INLINE bool hop() {
    slot_ = after(slot_);
    channel.signal(rank_at(after(own_position)), 1);
    return channel.await(rank_at(before(own_position)), 1);
  }

  INLINE int rank_at(int position) const {
    return position ^ (channel.call.ring_order >> 4 * position & 15);
  }

  INLINE int position_of(int rank) const {
    int position = 0;
    while (rank_at(position) != rank)
      ++position;
    return position;
  }

  INLINE int root_position() const {
    return position_of(channel.call.header.signature.detail.root);
  }

  INLINE int after(int position) const {
    return position + 1 == channel.ranks() ? 0 : position + 1;
  }
  INLINE int before(int position) const { return (position == 0 ? channel.ranks() : position) - 1; }

 private:
  int slot_ = 0;
};

template <class Reduction, class View>
INLINE void start_sum(const RingLink& link, const View& view) {
  using Unit = typename Reduction::Unit;
  transfer<Unit>(
      link.channel.call.slice_units, [&](u32 index, Unit& own) { own = view.load(index); },
      [&](u32 index, const Unit& own) { link.send(index, Reduction::first_partial(own)); });
}

// Adds a slice to the partial sum that has come, and passes that on, or to `finish(index, unit)`.
// Only feedback needs to know the slice's `first` unit.
template <class Reduction, class View, class Finish>
INLINE void add_to_sum(const RingLink& link, const View& view, bool is_last, Finish finish,
                       u64 first = 0) {
  struct Operands {
    typename Reduction::Partial partial;
    typename Reduction::Unit own;
  };
  const Call& call = link.channel.call;
  const SumEncoder<Reduction> encoder{call, first};
  transfer<Operands>(
      call.slice_units,
      [&](u32 index, Operands& operands) {
        operands.own = view.load(index);
        link.receive(index, operands.partial);
      },
      [&](u32 index, const Operands& operands) {
        const auto total =
            Reduction::combine(call, Reduction::from_partial(operands.partial), operands.own);
        if (!is_last) return link.send(index, encoder.partial(index, total));
        finish(index, encoder.result(index, total));
      });
}

// Sends `slice` on its way, and adds this rank's part to each slice that comes by. The last of
// them, the one after `slice`, goes to `finish(view, index, unit)`.
template <class Reduction, class ViewOf, class Finish>
INLINE bool reduce_round_ring(RingLink& link, int slice, ViewOf view_of, Finish finish,
                              u64 first_of_tile = 0) {
  start_sum<Reduction>(link, view_of(slice));
  NO_UNROLL
  for (int hops_left = link.channel.ranks() - 2; hops_left >= 0; --hops_left) {
    if (!link.hop()) return false;
    slice = link.before(slice);
    const auto view = view_of(slice);
    add_to_sum<Reduction>(
        link, view, hops_left == 0,
        [&](u32 index, const auto& result) { finish(view, index, result); },
        first_of_tile + slice * link.channel.call.slice_units);
  }
  return true;
}

// After this rank has sent `slice`: stores the others as they come, and passes them on.
template <class Unit, class ViewOf>
INLINE bool gather_round_ring(RingLink& link, int slice, ViewOf view_of) {
  NO_UNROLL
  for (int hops_left = link.channel.ranks() - 2; hops_left >= 0; --hops_left) {
    if (!link.hop()) return false;
    slice = link.before(slice);
    const auto view = view_of(slice);
    transfer<Unit>(
        link.channel.call.slice_units, [&](u32 index, Unit& unit) { link.receive(index, unit); },
        [&](u32 index, const Unit& unit) {
          if (hops_left > 0) link.send(index, unit);
          view.store(index, unit);
        });
  }
  return true;
}

template <class Reduction, class View>
INLINE void ring_allreduce(Channel& channel) {
  using Unit = typename Reduction::Unit;
  const Call& call = channel.call;
  RingLink link(channel);
  if (!link.open()) return;

  NO_UNROLL
  for (u32 round = 0; round < call.rounds; ++round) {
    const u64 first = channel.tile(round, channel.ranks());
    const View tile(call, first);
    const auto view_of = [&](int slice) { return SliceOf<View>{tile, slice * call.slice_units}; };
    const auto finish = [&](const auto& view, u32 index, const Unit& result) {
      link.send(index, result);
      view.store(index, result);
    };
    if (!reduce_round_ring<Reduction>(link, link.own_position, view_of, finish, first)) return;
    if (!gather_round_ring<Unit>(link, link.after(link.own_position), view_of)) return;
  }
  link.close();
}

template <class Reduction, class View>
INLINE void ring_reduce_scatter(Channel& channel) {
  const Call& call = channel.call;
  const Segments<View> whole(call);
  RingLink link(channel);
  if (!link.open()) return;

  NO_UNROLL
  for (u32 round = 0; round < call.rounds; ++round) {
    const u64 first = channel.tile(round, 1);
    const View part(call, first);
    const auto view_of = [&](int slice) { return whole.view(link.rank_at(slice), first); };
    const auto finish = [&](const auto&, u32 index, const Pack& sum) { part.store(index, sum); };
    const int slice = link.before(link.own_position);
    if (!reduce_round_ring<Reduction>(link, slice, view_of, finish)) return;
  }
  link.close();
}

template <class View>
INLINE void ring_allgather(Channel& channel) {
  const Call& call = channel.call;
  const Segments<View> whole(call);
  RingLink link(channel);
  if (!link.open()) return;

  NO_UNROLL
  for (u32 round = 0; round < call.rounds; ++round) {
    const u64 first = channel.tile(round, 1);
    const auto view_of = [&](int slice) { return whole.view(link.rank_at(slice), first); };
    const View part(call, first);
    const auto own = view_of(link.own_position);
    transfer<Pack>(
        call.slice_units, [&](u32 index, Pack& pack) { pack = part.load(index); },
        [&](u32 index, const Pack& pack) {
          link.send(index, pack);
          own.store(index, pack);
        });
    if (!gather_round_ring<Pack>(link, link.own_position, view_of)) return;
  }
  link.close();
}

// Tiles follow each other down the chain from a position. Each rank calls `pass_on(round,
// distance)` once a tile has reached it. All take part in every hop, even with nothing to pass on,
// since that is what frees the slots.
template <class PassOn>
INLINE bool down_the_chain(RingLink& link, int start, PassOn pass_on) {
  const Channel& channel = link.channel;
  const int distance = (link.own_position + channel.ranks() - start) % channel.ranks();
  NO_UNROLL
  for (u32 step = 0; step < channel.call.rounds + channel.ranks() - 1; ++step) {
    if (step > 0 && !link.hop()) return false;
    if (step - distance < channel.call.rounds) pass_on(step - distance, distance);
  }
  return true;
}

template <class View>
INLINE void ring_broadcast(Channel& channel) {
  RingLink link(channel);
  const auto pass_on = [&](u32 round, int distance) {
    const View tile(channel.call, channel.tile(round, 1));
    const u32 units = channel.call.slice_units;
    const auto load = [&](u32 index, Pack& pack) { pack = tile.load(index); };
    const auto store = [&](u32 index, const Pack& pack) { tile.store(index, pack); };
    const auto receive = [&](u32 index, Pack& pack) { link.receive(index, pack); };
    const auto send = [&](u32 index, const Pack& pack) { link.send(index, pack); };
    if (distance == 0) return transfer<Pack>(units, load, send);
    if (distance == channel.ranks() - 1) return transfer<Pack>(units, receive, store);
    transfer<Pack>(units, receive, [&](u32 index, const Pack& pack) {
      send(index, pack);
      store(index, pack);
    });
  };
  if (link.open() && down_the_chain(link, link.root_position(), pass_on)) link.close();
}

// The chain ends at the root.
template <class Reduction, class View>
INLINE void ring_reduce(Channel& channel) {
  const Call& call = channel.call;
  RingLink link(channel);
  const auto pass_on = [&](u32 round, int distance) {
    const View tile(call, channel.tile(round, 1));
    if (distance == 0) return start_sum<Reduction>(link, tile);
    add_to_sum<Reduction>(link, tile, distance == channel.ranks() - 1,
                          [&](u32 index, const Pack& result) { tile.store(index, result); });
  };
  if (link.open() && down_the_chain(link, link.after(link.root_position()), pass_on)) link.close();
}

}  // namespace allreduce
