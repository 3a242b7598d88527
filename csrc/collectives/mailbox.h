// Two ways for every rank to hand a slice to every other: `send`, `deliver`, then `receive`.
// The step that answers one is `reply`, `deliver`, then `receive_replies`.
//
// Two banks of slots suffice: a rank sends step n+2 only after it has
// received step n+1, which each peer sent after it had read step n. So the first step may leave
// before the headers are checked, and the check costs no round trip.
#pragma once

#include "collectives/array.h"
#include "collectives/channel.h"
#include "collectives/reduction.h"

namespace allreduce {

constexpr int kPeerCapacity = kRankCapacity - 1;

// One pack from each peer, by the peer's number.
using PeerPacks = Several<Pack, kPeerCapacity>;

// Calls `visit(number, rank)` for each peer.
template <class Visit>
INLINE void for_peers(const Channel& channel, Visit visit) {
  UNROLL
  for (int number = 0; number < channel.ranks - 1; ++number) {
    visit(number, channel.peer(number));
  }
}

// Every word carries its own stamp: twice the bytes, but no fence. For small messages.
struct StampedMailbox {
  using Words = Several<u32, sizeof(Pack) / sizeof(u32)>;
  Channel& channel;

  // A receive is a wait, and waits cannot overlap.
  static constexpr int unroll(int) { return 1; }

  INLINE void send(int peer, u32 index, const Pack& pack) const {
    const u64 step = channel.step() + 1;
    Line* lines = channel.stamped_slot(peer, step % 2, channel.rank, first_line(index));
    const Words words = bit_cast<Words>(pack);
    UNROLL
    for (int i = 0; i < kLinesPerPack; ++i) {
      const Line line{{stamped(words[2 * i], step), stamped(words[2 * i + 1], step)}};
      store_line(lines + i * kLockstepLanes, line);
    }
  }

  INLINE bool deliver() const {
    channel.advance();
    return compares_on_receive() ? channel.healthy() : channel.agree();
  }

  // With more peers, polling all their data in vain costs more than the trip that it saves.
  INLINE bool compares_on_receive() const { return channel.ranks == 2; }

  // Comparing the headers takes every lane, even one with no pack to receive.
  INLINE u32 receive_count() const {
    const u32 packs = channel.call.slice_packs;
    return compares_on_receive() && packs < kTeamSize ? kTeamSize : packs;
  }

  INLINE void receive(u32 index, PeerPacks& packs) const {
    const u64 step = channel.step();
    const auto poll = [&] {
      u32 missing = 0;
      if (compares_on_receive() && index >= channel.call.slice_packs) return missing;
      for_peers(channel, [&](int number, int peer) {
        const Line* lines = channel.stamped_slot(channel.rank, step % 2, peer, first_line(index));
        Words words;
        bool fresh = true;
        UNROLL
        for (int i = 0; i < kLinesPerPack; ++i) {
          const Line line = load_line(lines + i * kLockstepLanes);
          words[2 * i] = u32(line.words[0]);
          words[2 * i + 1] = u32(line.words[1]);
          fresh &= has_stamp(line.words[0], step) & has_stamp(line.words[1], step);
        }
        packs[number] = bit_cast<Pack>(words);
        missing |= u32(!fresh) << peer;
      });
      return missing;
    };
    compares_on_receive() ? channel.wait_and_agree(poll) : channel.wait(poll);
    // Not before: until our peers' blocks are running, the next kernel's could take their place.
    admit_next_kernel();
  }

  INLINE void reply(int peer, u32 index, const Pack& pack) const { send(peer, index, pack); }
  INLINE void receive_replies(u32 index, PeerPacks& packs) const { receive(index, packs); }

  // Whether what `receive` gave may be used.
  INLINE bool intact(u32 index) const {
    return channel.healthy() && index < channel.call.slice_packs;
  }

  // The lines of a warp's packs interleave, so that neighbouring threads write neighbouring lines.
  static INLINE u32 first_line(u32 index) {
    const u32 within_warp = index % kLockstepLanes;
    return (index - within_warp) * kLinesPerPack + within_warp;
  }
};

// Plain data, then one released flag for the whole slice. For large messages.
// Questions use bank 0 and replies bank 1, or the very slots of their questions.
struct FlaggedMailbox {
  Channel& channel;

  static constexpr int unroll(int packs) { return unroll_for(packs); }

  INLINE void send(int peer, u32 index, const Pack& pack) const {
    store_slot(question(channel.rank, peer, index), pack);
  }

  INLINE bool deliver() const {
    channel.signal(0, channel.ranks);
    return channel.agree() && channel.await(0, channel.ranks);
  }

  INLINE void receive(u32 index, PeerPacks& packs) const {
    for_peers(channel, [&](int number, int peer) {
      packs[number] = load_slot(question(peer, channel.rank, index));
    });
  }

  INLINE void reply(int peer, u32 index, const Pack& pack) const {
    store_slot(answer(channel.rank, peer, index), pack);
  }

  INLINE void receive_replies(u32 index, PeerPacks& packs) const {
    for_peers(channel, [&](int number, int peer) {
      packs[number] = load_slot(answer(peer, channel.rank, index));
    });
  }

  INLINE u32 receive_count() const { return channel.call.slice_packs; }
  INLINE bool intact(u32) const { return true; }

  INLINE Pack* question(int from, int to, u32 index) const {
    return channel.flagged_slot(to, 0, from, index);
  }

  INLINE Pack* answer(int from, int to, u32 index) const {
    return kReplyInPlace ? question(to, from, index) : channel.flagged_slot(to, 1, from, index);
  }
};

// Reduces the slice at `first` in `tile` with those that peers have delivered, writes the result
// back, and passes each pack of it to `forward(index, pack)`.
template <class Reduction, class Mailbox, class View, class Forward>
INLINE void reduce_delivered(const Mailbox& mailbox, const View& tile, u32 first, Forward forward) {
  struct Operands {
    Pack own;
    PeerPacks received;
  };
  const Channel& channel = mailbox.channel;
  transfer<Operands, Mailbox::unroll(kRankCapacity)>(
      mailbox.receive_count(),
      [&](u32 index, Operands& operands) {
        operands.own = tile.load(first + index);
        mailbox.receive(index, operands.received);
      },
      [&](u32 index, const Operands& operands) {
        if (!mailbox.intact(index)) return;
        // Each index is a constant once this is unrolled, so the packs stay in registers.
        const Pack result = Reduction::in_rank_order(channel.ranks, [&](int rank) {
          Pack pack = operands.own;
          if (rank < kPeerCapacity && rank < channel.rank) pack = operands.received[rank];
          if (rank > 0 && rank > channel.rank) pack = operands.received[rank - 1];
          return pack;
        });
        forward(index, result);
        tile.store(first + index, result);
      });
}

}  // namespace allreduce
