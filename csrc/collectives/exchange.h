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
#include "collectives/single_copy.h"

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

// A slice of a long segment.
struct Slice {
  u64 first;
  u32 units;
};

// Where a slice comes from and goes to. Finding that takes many more instructions than moving a
// thread's share, so one thread does it for all.
struct Move {
  Pack* source;
  Pack* target;
  u32 whole_units;  // Those at its start that are whole, aligned packs at both ends.
  u32 units;
};

struct Moves {
  Move sent[kRankCapacity];
  Move received[kRankCapacity];  // That from this rank itself skips the slots.
};

struct SlotView {
  Pack* packs;

  INLINE Pack load(u32 index) const { return load_slot(packs + index); }
  INLINE void store(u32 index, const Pack& pack) const { store_slot(packs + index, pack); }
};

INLINE bool is_mover() {
  return i32(lane() - kSignallingLanes) >= 0;
}

// One round of the long segments. Only `signal` is for other threads than the movers.
template <class Reduction>
class Round {
 public:
  // It leaves out the pairs with the `copied` ranks.
  INLINE Round(Channel& channel, u32 number, RankSet copied)
      : channel_(channel), number_(number), copied_(copied) {}

  // Finds the round's moves, which the movers may use once they have synchronised.
  INLINE void prepare() const {
    NO_UNROLL
    for (u32 i = lane() - kSignallingLanes; i < 2u * channel_.ranks(); i += kMovers) {
      const int peer = i / 2;
      const bool is_sent = i % 2, is_own = peer == channel_.rank;
      const Pair& pair = pair_of(channel_.call, peer);
      const u32 units = is_copied(peer) ? 0 : slice_of(is_sent ? pair.sent : pair.received).units;
      Move move{slot(channel_.rank, peer), slot(peer, channel_.rank), units, units};
      if (is_sent || is_own) {
        move.source = source_of(peer).unchecked().packs;
        move.whole_units = smaller(move.whole_units, source_of(peer).whole_units());
      }
      if (!is_sent) {
        move.target = target_of(peer).unchecked().packs;
        move.whole_units = smaller(move.whole_units, target_of(peer).whole_units());
      }
      (is_sent ? moves().sent : moves().received)[peer] = move;
    }
  }

  INLINE void send() {
    for_moves(moves().sent, 1, [&](int peer, const Move& move) {
      copy<kPacksInFlight>(0, move.whole_units, UncheckedView{move.source}, SlotView{move.target});
      if (move.whole_units == move.units) return;
      copy<1>(move.whole_units, move.units, source_of(peer), SlotView{move.target});
    });
  }

  // Tells the peers that this round is sent, and the one before it read.
  INLINE void signal() const {
    for_active_peers(lane(),
                     [&](int peer) { store_release(flag(peer, channel_.rank), progress()); });
  }

  INLINE void copy_own() {
    const Move move = moves().received[channel_.rank];
    copy<kPacksInFlight>(0, move.whole_units, UncheckedView{move.source},
                         UncheckedView{move.target});
    if (move.whole_units == move.units) return;
    copy<1>(move.whole_units, move.units, source_of(channel_.rank), target_of(channel_.rank));
  }

  INLINE bool await() {
    for_active_peers(control_lane(), [&](int peer) {
      channel_.wait([&] {
        return u32(i64(load_acquire(flag(channel_.rank, peer)) - progress()) < 0) << peer;
      });
    });
    return channel_.are_movers_healthy();
  }

  INLINE void receive() {
    for_moves(moves().received, channel_.ranks() - 1, [&](int peer, const Move& move) {
      copy<kPacksInFlight>(0, move.whole_units, SlotView{move.source}, UncheckedView{move.target});
      if (move.whole_units == move.units) return;
      copy<1>(move.whole_units, move.units, SlotView{move.source}, target_of(peer));
    });
  }

  // For segments that are all as long as our own, and have one target.
  INLINE void reduce() {
    using Packs = Several<Pack, kRankCapacity>;
    const auto own = source_of(channel_.rank), target = target_of(channel_.rank);
    deal<Packs, unroll_for(kRankCapacity)>(
        0, moves().received[channel_.rank].units,
        [&](u32 index, Packs& packs) {
          UNROLL
          for (int rank = 0; rank < channel_.ranks(); ++rank) {
            const SlotView sent{slot(channel_.rank, rank)};
            packs[rank] = rank == channel_.rank ? own.load(index) : sent.load(index);
          }
        },
        [&](u32 index, const Packs& packs) {
          const auto pack_of = [&](int rank) { return packs[rank]; };
          target.store(index, Reduction::in_rank_order(channel_.call, pack_of));
        });
  }

 private:
  static constexpr u32 kMovers = kThreadGroupSize - kSignallingLanes;

  static INLINE u32 smaller(u32 one, u32 other) { return one < other ? one : other; }

  INLINE bool is_copied(int peer) const { return kCanReadProcesses && has(copied_, peer); }

  // A round's are prepared while those of the round before are still in use.
  INLINE Moves& moves() const { return thread_group_shared<Several<Moves, 2>>()[number_ % 2]; }

  INLINE Slice slice_of(const Segment& segment) const {
    const u64 tile = u64{number_} * thread_group_count() + thread_group_index();
    const u64 first = tile * segment.slice_units;
    const u32 left = units_from(first, (segment.bytes + sizeof(Pack) - 1) / sizeof(Pack));
    return {first, smaller(left, segment.slice_units)};
  }

  INLINE auto source_of(int peer) const {
    const Pair& pair = pair_of(channel_.call, peer);
    return source_view<Reduction>(channel_.call, pair, slice_of(pair.sent).first);
  }

  INLINE auto target_of(int peer) const {
    const Pair& pair = pair_of(channel_.call, peer);
    return target_view<Reduction>(channel_.call, pair, slice_of(pair.received).first);
  }

  INLINE Pack* slot(int owner, int sender) const {
    const Slot found = channel_.simple_slot(owner, (channel_.step() + number_) % 2, sender);
    return found.at<Pack>(0);
  }

  INLINE u64* flag(int owner, int sender) const {
    return &channel_.head(owner)->flags[sender].progress;
  }

  INLINE u64 progress() const { return ll_word(number_ + 1, channel_.step()); }

  // Each rank starts at another peer, so that no link is wanted by all at once.
  template <class Visit>
  INLINE void for_moves(const Move* moves, int step, Visit visit) const {
    NO_UNROLL
    for (int nth = 1; nth < channel_.ranks(); ++nth) {
      const int peer = u32(channel_.rank + nth * step) % channel_.ranks();
      if (moves[peer].units) visit(peer, Move(moves[peer]));
    }
  }

  // A thread for each peer that has this round with us.
  template <class Visit>
  INLINE void for_active_peers(int first, Visit visit) const {
    NO_UNROLL
    for (int peer = first; peer < channel_.ranks(); peer += kThreadGroupSize) {
      if (is_copied(peer)) continue;
      if (peer != channel_.rank && number_ < pair_of(channel_.call, peer).rounds) visit(peer);
    }
  }

  template <u32 kBatch, class Source, class Target>
  INLINE void copy(u32 start, u32 end, const Source& source, const Target& target) {
    deal<Pack, kBatch>(
        start, end, [&](u32 index, Pack& pack) { pack = source.load(index); },
        [&](u32 index, const Pack& pack) { target.store(index, pack); });
  }

  // As `transfer`, but warps take turns at pieces, and go on from slice to slice where they left
  // off. So small slices are moved at once, and a large one has all the movers.
  template <class Loaded, u32 kBatch, class Load, class Store>
  INLINE void deal(u32 start, u32 end, Load load, Store store) {
    constexpr u32 kWarps = kMovers / kLockstepLanes, kPiece = kLockstepLanes * kBatch;
    const u32 pieces = (end - start + kPiece - 1) / kPiece;
    NO_UNROLL
    for (; next_piece_ < pieces; next_piece_ += kWarps) {
      const u32 first = start + next_piece_ * kPiece + lane() % kLockstepLanes;
      Loaded loaded[kBatch];
      UNROLL
      for (u32 i = 0; i < kBatch; ++i) {
        load(smaller(first + i * kLockstepLanes, end - 1), loaded[i]);
      }
      UNROLL
      for (u32 i = 0; i < kBatch; ++i) {
        if (first + i * kLockstepLanes < end) store(first + i * kLockstepLanes, loaded[i]);
      }
    }
    next_piece_ -= pieces;
  }

  Channel& channel_;
  const u32 number_;
  const RankSet copied_;
  u32 next_piece_ = (lane() - kSignallingLanes) / kLockstepLanes;  // Of this warp.
};

// For a rank whose segments are all short, with a thread for each of their units.
template <class Format>
INLINE void exchange_in_one_pass(Channel& channel) {
  ShortUnit<Format> unit(channel, lane());
  unit.load();
  if (!channel.open<Hints::balance>()) return;
  unit.send();
  channel.advance();
  // A unit that is late may never come, which only the balances can tell.
  const bool has_come = comes_soon([&] { return !unit.look(); });
  if (!channel.agree</*kAcquires=*/false, Hints::balance>()) return;
  pdl_launch_dependents();
  if (!has_come) channel.wait([&] { return unit.look(); });
  unit.store();
  channel.is_healthy_throughout();
}

INLINE u32 rounds_without(const Call& call, RankSet copied) {
  u32 rounds = 0;
  for (u32 peer = 0; peer < call.ranks; ++peer) {
    const u32 of_pair = has(copied, peer) ? 0 : pair_of(call, peer).rounds;
    rounds = of_pair > rounds ? of_pair : rounds;
  }
  return rounds;
}

// A kernel that reduces has no short segments.
template <bool kReduces, class Reduction>
INLINE void exchange_in_rounds(Channel& channel) {
  u32 rounds = channel.call.rounds;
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
  RankSet copied = 0;
  if constexpr (kCanReadProcesses && !kReduces) {
    if (rounds > 0) copied = single_copy_exchange<Reduction>(channel);
    if (copied) rounds = rounds_without(channel.call, copied);
  }
  if (rounds > 0) {
    Round<Reduction>(channel, 0, copied).prepare();
    thread_group_sync();
  }
  NO_UNROLL
  for (u32 number = 0; number == 0 || number < rounds; ++number) {
    Round<Reduction> round(channel, number, copied);
    if (rounds > 0) {
      if (is_mover() && channel.healthy()) round.send();
      if (!channel.is_healthy_throughout()) return;
      round.signal();
    }
    if (number == 0) {
      // The next round's slots are free only once every rank has ended its last call.
      if (!channel.agree</*kAcquires=*/true, Hints::balance>()) return;
      if (!kReduces) for_short_units<Reduction>(channel, receive_short);
    }
    if (rounds == 0 || !is_mover()) continue;
    if (number + 1 < rounds) Round<Reduction>(channel, number + 1, copied).prepare();
    if (!kReduces) round.copy_own();
    if (!round.await()) continue;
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
