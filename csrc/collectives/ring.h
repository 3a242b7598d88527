// Ring: a reduce-scatter, then an allgather, each slice hopping from a rank to the next.
// 2 steps a tile, 2 (R-1)/R x size bytes a rank, over one link. Channels run out of step
// with each other, which keeps that link busy.
#pragma once

#include "collectives/array.h"
#include "collectives/channel.h"

namespace allreduce {

// Slots are used in rotation, and R need no acknowledgement: when we send step n, step n-1 has
// reached us round the ring, so the next rank has sent step n-R+1, and hence has read step n-R.
class RingLink {
 public:
  INLINE explicit RingLink(Channel& channel) : channel_(channel) {}

  INLINE void send(u32 index, const Pack& pack, int bank = 0) const {
    store_slot(channel_.flagged_slot(after(channel_.rank), bank, after(slot_), index), pack);
  }

  INLINE Pack receive(u32 index, int bank = 0) const {
    return load_slot(channel_.flagged_slot(channel_.rank, bank, slot_, index));
  }

  // A total of 16-bit floats is two vectors, and takes both banks.
  template <class Numbers, int kWidth>
  INLINE void send_total(u32 index, const Several<Numbers, kWidth>& total) const {
    send(index, bit_cast<Pack>(total[0]));
    if constexpr (kWidth == 2) send(index, bit_cast<Pack>(total[1]), 1);
  }

  template <class Numbers, int kWidth>
  INLINE void receive_total(u32 index, Several<Numbers, kWidth>& total) const {
    total[0] = bit_cast<Numbers>(receive(index));
    if constexpr (kWidth == 2) total[1] = bit_cast<Numbers>(receive(index, 1));
  }

  INLINE bool hop() {
    slot_ = after(slot_);
    channel_.signal(after(channel_.rank), 1);
    return channel_.await(before(channel_.rank), 1);
  }

  INLINE int after(int place) const { return place + 1 == channel_.ranks ? 0 : place + 1; }
  INLINE int before(int place) const { return (place == 0 ? channel_.ranks : place) - 1; }

 private:
  Channel& channel_;
  int slot_ = 0;
};

template <class Reduction, class View>
INLINE void ring(Channel& channel) {
  using Total = typename Reduction::Total;
  struct Operands {
    Total partial;
    Pack own;
  };
  const Call& call = channel.call;
  RingLink link(channel);
  // The headers also show that every peer has ended its last call, so all slots are free.
  if (!channel.open() || !channel.agree()) return;

  NO_UNROLL
  for (u32 round = 0; round < call.rounds; ++round) {
    int slice = channel.rank;
    const View tile(call.array, call.array.base, channel.tile(round, channel.ranks));
    const auto place = [&](u32 index) { return slice * call.slice_packs + index; };

    transfer<Pack>(
        call.slice_packs, [&](u32 index, Pack& own) { own = tile.load(place(index)); },
        [&](u32 index, const Pack& own) { link.send_total(index, Reduction::widen(own)); });

    NO_UNROLL
    for (int hops_left = channel.ranks - 2; hops_left >= 0; --hops_left) {
      if (!link.hop()) return;
      slice = link.before(slice);
      transfer<Operands>(
          call.slice_packs,
          [&](u32 index, Operands& operands) {
            operands.own = tile.load(place(index));
            link.receive_total(index, operands.partial);
          },
          [&](u32 index, const Operands& operands) {
            const Total total = Reduction::combine(operands.partial, operands.own);
            if (hops_left > 0) return link.send_total(index, total);
            const Pack result = Reduction::finish(total, channel.ranks);
            link.send(index, result);
            tile.store(place(index), result);
          });
    }

    NO_UNROLL
    for (int hops_left = channel.ranks - 2; hops_left >= 0; --hops_left) {
      if (!link.hop()) return;
      slice = link.before(slice);
      transfer<Pack>(
          call.slice_packs, [&](u32 index, Pack& result) { result = link.receive(index); },
          [&](u32 index, const Pack& result) {
            if (hops_left > 0) link.send(index, result);
            tile.store(place(index), result);
          });
    }
  }
  // The next call may be a two-shot, which writes these slots before it has seen our header.
  channel.barrier();
}

}  // namespace allreduce
