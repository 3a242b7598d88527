// An *exchange*: each rank sends each other a segment of its source, of any length, and receives a
// segment of its target. That is alltoall, gather, scatter, and the collectives with counts.
//
// A rank knows only its own counts, so all take the same channels and one step, whatever those are.
// Within that step each pair goes its own way. A *short* segment travels by LL, beside the header.
// A *long* one travels by Simple, in rounds that only its two ranks count.
//
// Rounds take turns between the two banks, as steps do. A pair has an odd number of them, so it
// ends in the bank of the call's step, and the next call finds the other one free, as always.
#pragma once

#include "collectives/array.h"
#include "collectives/mailbox.h"

namespace allreduce {

// One unit of the short segments of one pair. Warps take turns at the pairs, and channels at a
// segment's units, so where a unit lies in its slot does not depend on any count.
template <class Format>
class ShortUnit {
 public:
  INLINE ShortUnit(Channel& channel, u32 number)
      : channel_(channel),
        peer_(number / kLockstepLanes % channel.ranks()),
        pair_(pair_of(channel.call, peer_)) {
    const u32 row = number / kLockstepLanes / channel.ranks(), column = number % kLockstepLanes;
    index_ = row * kLockstepLanes + column;
    unit_ = (row * thread_group_count() + thread_group_index()) * kLockstepLanes + column;
  }

  INLINE bool is_own() const { return peer_ == channel_.rank; }

  INLINE void load() {
    if (is_sent()) pack_ = source_view<Format>(channel_.call, pair_, unit_).load(0);
  }

  INLINE void send() const {
    if (is_sent() && !is_own()) mailbox().send(peer_, index_, pack_);
  }

  // Returns its sender's bit if it has yet to come.
  INLINE u32 look() {
    return is_received() && !is_own() ? mailbox().look(Mail::sent, peer_, index_, pack_) : 0;
  }

  INLINE void store() const {
    if (!is_received() || !channel_.healthy()) return;
    target_view<Format>(channel_.call, pair_, unit_).store(0, pack_);
  }

 private:
  INLINE LLMailbox<Pack> mailbox() const { return {channel_}; }
  INLINE bool is_sent() const { return unit_ < pair_.sent.ll_units; }
  INLINE bool is_received() const { return unit_ < pair_.received.ll_units; }

  Channel& channel_;
  const int peer_;
  const Pair& pair_;
  u32 index_;  // In the slot.
  u32 unit_;   // In the segment.
  Pack pack_{};
};

template <class Format, class Visit>
INLINE void for_short_units(Channel& channel, Visit visit) {
  const u32 count = channel.ranks() * channel.call.slice_units;
  NO_UNROLL
  for (u32 number = lane(); number < count; number += kThreadGroupSize) {
    ShortUnit<Format> unit(channel, number);
    visit(unit);
  }
}

// One round of the long segments.
template <class Reduction>
class Round {
 public:
  INLINE Round(Channel& channel, u32 number) : channel_(channel), number_(number) {}

  INLINE void send() {
    for_peers_in_turn(1, [&](int peer, const Pair& pair) {
      const Slice slice = slice_of(pair.sent);
      const auto source = source_view<Reduction>(channel_.call, pair, slice.first);
      copy(slice.units, source, SlotView{slot(peer, channel_.rank)});
    });
    thread_group_sync();
    for_active_peers([&](int peer) { store_release(flag(peer, channel_.rank), progress()); });
  }

  INLINE void copy_own() {
    const Pair& pair = pair_of(channel_.call, channel_.rank);
    const Slice slice = slice_of(pair.sent);
    copy(slice.units, source_view<Reduction>(channel_.call, pair, slice.first),
         target_view<Reduction>(channel_.call, pair, slice.first));
  }

  // Waits for the peers' slices. They send each only after they have read ours of the round before.
  INLINE bool await() {
    for_active_peers([&](int peer) {
      channel_.wait([&] {
        return u32(i64(load_acquire(flag(channel_.rank, peer)) - progress()) < 0) << peer;
      });
    });
    return channel_.is_healthy_throughout();
  }

  INLINE void receive() {
    for_peers_in_turn(channel_.ranks() - 1, [&](int peer, const Pair& pair) {
      const Slice slice = slice_of(pair.received);
      const auto target = target_view<Reduction>(channel_.call, pair, slice.first);
      copy(slice.units, SlotView{slot(channel_.rank, peer)}, target);
    });
  }

  // For segments that are all as long as our own, and have one target.
  INLINE void reduce() const {
    using Packs = Several<Pack, kRankCapacity>;
    const Call& call = channel_.call;
    const Pair& pair = pair_of(call, channel_.rank);
    const Slice slice = slice_of(pair.sent);
    const auto own = source_view<Reduction>(call, pair, slice.first);
    const auto target = target_view<Reduction>(call, pair, slice.first);
    transfer<Packs>(
        slice.units,
        [&](u32 index, Packs& packs) {
          UNROLL
          for (int rank = 0; rank < channel_.ranks(); ++rank) {
            const SlotView sent{slot(channel_.rank, rank)};
            packs[rank] = rank == channel_.rank ? own.load(index) : sent.load(index);
          }
        },
        [&](u32 index, const Packs& packs) {
          target.store(index, Reduction::in_rank_order(call, [&](int r) { return packs[r]; }));
        });
  }

 private:
  struct Slice {
    u64 first;
    u32 units;
  };

  struct SlotView {
    Slot slot;

    INLINE u32 whole_units() const { return ~u32{0}; }
    INLINE SlotView unchecked() const { return *this; }
    INLINE Pack load(u32 index) const { return load_slot(slot.at<Pack>(index)); }
    INLINE void store(u32 index, const Pack& pack) const { store_unit(slot, index, pack); }
  };

  INLINE Slice slice_of(const Segment& segment) const {
    const u64 tile = u64{number_} * thread_group_count() + thread_group_index();
    const u64 first = tile * segment.slice_units;
    const u32 left = units_from(first, (segment.bytes + sizeof(Pack) - 1) / sizeof(Pack));
    return {first, smaller(left, segment.slice_units)};
  }

  INLINE Slot slot(int owner, int sender) const {
    return channel_.simple_slot(owner, (channel_.step() + number_) % 2, sender);
  }

  INLINE u64* flag(int owner, int sender) const {
    return &channel_.head(owner)->flags[sender].progress;
  }

  INLINE u64 progress() const { return ll_word(number_ + 1, channel_.step()); }

  // Each rank starts at another peer, so that no link is wanted by all at once.
  template <class Visit>
  INLINE void for_peers_in_turn(int step, Visit visit) const {
    NO_UNROLL
    for (int nth = 1; nth < channel_.ranks(); ++nth) {
      const u32 peer = u32(channel_.rank + nth * step) % channel_.ranks();
      visit(peer, pair_of(channel_.call, peer));
    }
  }

  // A thread for each peer that has this round with us.
  template <class Visit>
  INLINE void for_active_peers(Visit visit) const {
    NO_UNROLL
    for (int peer = lane(); peer < channel_.ranks(); peer += kThreadGroupSize) {
      if (peer != channel_.rank && number_ < pair_of(channel_.call, peer).rounds) visit(peer);
    }
  }

  template <class Source, class Target>
  INLINE void copy(u32 units, const Source& source, const Target& target) {
    const u32 whole = smaller(units, smaller(source.whole_units(), target.whole_units()));
    deal<kPacksInFlight>(0, whole, source.unchecked(), target.unchecked());
    deal<1>(whole, units, source, target);
  }

  // Warps take turns at pieces, and go on from slice to slice where they left off. So small slices
  // are moved at once, and a large one has all the threads.
  template <u32 kBatch, class Source, class Target>
  INLINE void deal(u32 start, u32 end, const Source& source, const Target& target) {
    constexpr u32 kWarps = kThreadGroupSize / kLockstepLanes, kPiece = kLockstepLanes * kBatch;
    const u32 warp = (lane() / kLockstepLanes - pieces_) % kWarps;
    pieces_ += (end - start + kPiece - 1) / kPiece;
    NO_UNROLL
    for (u32 first = start + warp * kPiece + lane() % kLockstepLanes; first < end;
         first += kWarps * kPiece) {
      Pack packs[kBatch];
      UNROLL
      for (u32 i = 0; i < kBatch; ++i) {
        packs[i] = source.load(smaller(first + i * kLockstepLanes, end - 1));
      }
      UNROLL
      for (u32 i = 0; i < kBatch; ++i) {
        if (first + i * kLockstepLanes < end) target.store(first + i * kLockstepLanes, packs[i]);
      }
    }
  }

  static INLINE u32 smaller(u32 one, u32 other) { return one < other ? one : other; }

  Channel& channel_;
  const u32 number_;
  u32 pieces_ = 0;
};

// For a rank whose segments are all short, with a thread for each of their units.
template <class Format>
INLINE void exchange_in_one_pass(Channel& channel) {
  ShortUnit<Format> unit(channel, lane());
  unit.load();
  if (!channel.open<Hints::balance>()) return;
  unit.send();
  channel.advance();
  channel.wait_and_agree<false, Hints::balance>([&] { return unit.look(); });
  pdl_launch_dependents();
  unit.store();
}

// A kernel that reduces has no short segments.
template <bool kReduces, class Reduction>
INLINE void exchange_in_rounds(Channel& channel) {
  if (!channel.open<Hints::balance>()) return;
  const auto send_short = [](auto& unit) {
    if (!unit.is_own()) unit.load();
    unit.send();
  };
  const auto receive_short = [&](auto& unit) {
    if (unit.is_own()) unit.load();
    channel.wait([&] { return unit.look(); });
    unit.store();
  };
  if (!kReduces) for_short_units<Reduction>(channel, send_short);
  channel.advance();
  const u32 rounds = channel.call.rounds;
  NO_UNROLL
  for (u32 number = 0; number == 0 || number < rounds; ++number) {
    Round<Reduction> round(channel, number);
    if (rounds > 0) round.send();
    if (number == 0) {
      // The next round's slots are free only once every rank has ended its last call.
      channel.wait_and_agree</*kAcquires=*/true, Hints::balance>([] { return 0u; });
      if (!channel.healthy()) return;
      if (!kReduces) for_short_units<Reduction>(channel, receive_short);
      if (rounds == 0) return;
    }
    if (!kReduces) round.copy_own();
    if (!round.await()) return;
    if constexpr (kReduces) {
      round.reduce();
    } else {
      round.receive();
    }
  }
}

// So that the host can name the pair that disagrees.
COLD void report_counts(const Call& call) {
  Report* const report = unwritten_report(call);
  NO_UNROLL
  for (u32 peer = 0; report && peer < call.ranks; ++peer) {
    report->sent_bytes[peer] = pair_of(call, peer).sent.bytes;
    report->expected_bytes[peer] = pair_of(call, peer).received.bytes;
  }
}

template <bool kReduces, class Reduction>
INLINE void exchange(const Call& call) {
  Channel channel(call);
  if (kIsOnePass) {
    exchange_in_one_pass<Reduction>(channel);
  } else {
    exchange_in_rounds<kReduces, Reduction>(channel);
  }
  if (!channel.healthy() && control_lane() == 0) report_counts(call);
  channel.close();
}

}  // namespace allreduce
