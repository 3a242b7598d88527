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
  Pack* array;
  Pack* slot;       // In the first bank.
  u32 whole_units;  // Those at its start that are whole, aligned packs in the array.
  u32 units;
  bool discards_slot;
};

// By the distance to the peer, so that each rank starts at another, and no link is wanted by all at
// once. The first of each is this rank's own segment, which skips the slots.
struct Moves {
  Move sent[kRankCapacity];
  Move received[kRankCapacity];
};

struct SlotView {
  Pack* packs;

  INLINE Pack load(u32 index) const { return load_slot(packs + index); }
  INLINE void store(u32 index, const Pack& pack) const { store_slot(packs + index, pack); }
};

INLINE bool is_mover() {
  return i32(lane() - kSignallingLanes) >= 0;
}

// One round of the long segments. All but `prepare` and `signal` is for the movers.
template <class Reduction>
class Round {
 public:
  // It leaves out the pairs with the `copied` ranks.
  INLINE Round(Channel& channel, u32 number, RankSet copied)
      : channel_(channel), number_(number), copied_(copied) {}

  // Finds the round's moves, which the movers may use once the thread group has synchronised.
  INLINE void prepare() const {
    NO_UNROLL
    for (u32 i = lane(); i < 2u * channel_.ranks(); i += kThreadGroupSize) {
      const bool is_sent = i % 2;
      const int peer = is_sent ? receiver(i / 2) : sender(i / 2);
      const Pair& pair = pair_of(channel_.call, peer);
      const Segment& segment = is_sent ? pair.sent : pair.received;
      const Slice slice = slice_of(segment);
      const StridedView<Reduction> view(array_of(channel_.call, !is_sent), segment, slice.first);
      const u32 units = is_copied(peer) ? 0 : slice.units;
      const Slot slot =
          channel_.simple_slot(is_sent ? peer : channel_.rank, 0, is_sent ? channel_.rank : peer);
      const u32 whole_units = smaller(units, view.whole_units());
      const Move move{view.unchecked().packs, slot.at<Pack>(0), whole_units, units,
                      pair.discards_slots != 0};
      (is_sent ? moves().sent : moves().received)[i / 2] = move;
    }
  }

  INLINE void send() {
    for_moves(moves().sent, [&](int distance, const Move& move) {
      copy(move, UncheckedView{move.array}, slot_of(move), [&](u32 index) {
        slot_of(move).store(index, source_of(receiver(distance)).load(index));
      });
    });
  }

  // Tells the peers that this round is sent, and the one before it read.
  INLINE void signal() const {
    for_active_peers(lane(),
                     [&](int peer) { store_release(flag(peer, channel_.rank), progress()); });
  }

  INLINE void copy_own() {
    Move move = moves().sent[0];
    const Move target = moves().received[0];
    move.whole_units = smaller(move.whole_units, target.whole_units);
    copy(move, UncheckedView{move.array}, UncheckedView{target.array}, [&](u32 index) {
      target_of(channel_.rank).store(index, source_of(channel_.rank).load(index));
    });
    next_piece_ -= pieces_of<kPacksInFlight>(move.units);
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
    for_moves(moves().received, [&](int distance, const Move& move) {
      copy</*kIsFromSlot=*/true>(move, slot_of(move), UncheckedView{move.array}, [&](u32 index) {
        target_of(sender(distance)).store(index, slot_of(move).load(index));
      });
    });
  }

  // For segments that are all as long as our own, and have one target.
  INLINE void reduce() {
    constexpr u32 kBatch = unroll_for(kRankCapacity);
    using Packs = Several<Pack, kRankCapacity>;
    const auto own = source_of(channel_.rank), target = target_of(channel_.rank);
    const auto load = [&](u32 index, Packs& packs) {
      UNROLL
      for (int rank = 0; rank < channel_.ranks(); ++rank) {
        const SlotView sent{channel_.simple_slot(channel_.rank, bank(), rank).template at<Pack>(0)};
        packs[rank] = rank == channel_.rank ? own.load(index) : sent.load(index);
      }
    };
    const auto store = [&](u32 index, const Packs& packs) {
      const auto pack_of = [&](int rank) { return packs[rank]; };
      target.store(index, Reduction::in_rank_order(channel_.call, pack_of));
    };
    const u32 units = moves().received[0].units;
    for_pieces<kBatch>(units, [&](u32 first) { batch<Packs, kBatch>(first, units, load, store); });
  }

 private:
  static constexpr u32 kWarps = (kThreadGroupSize - kSignallingLanes) / kLockstepLanes;
  static constexpr u32 kPieceUnits = kPacksInFlight * kLockstepLanes;  // Of a move.

  static INLINE u32 smaller(u32 one, u32 other) { return one < other ? one : other; }

  INLINE int receiver(u32 distance) const { return (channel_.rank + distance) % channel_.ranks(); }
  INLINE int sender(u32 distance) const { return receiver(channel_.ranks() - distance); }
  INLINE bool is_copied(int peer) const { return kCanReadProcesses && has(copied_, peer); }

  // A round's are prepared while the movers may still be in either of the two before it.
  INLINE Moves& moves() const { return thread_group_shared<Several<Moves, 3>>()[number_ % 3]; }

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

  INLINE u32 bank() const { return (channel_.step() + number_) % 2; }

  INLINE SlotView slot_of(const Move& move) const {
    return {move.slot + (bank() ? channel_.ranks() * channel_.call.simple_slot_packs : 0)};
  }

  INLINE u64* flag(int owner, int sender) const {
    return &channel_.head(owner)->flags[sender].progress;
  }

  INLINE u64 progress() const { return ll_word(number_ + 1, channel_.step()); }

  // A thread for each peer that has this round with us.
  template <class Visit>
  INLINE void for_active_peers(int first, Visit visit) const {
    NO_UNROLL
    for (int peer = first; peer < channel_.ranks(); peer += kThreadGroupSize) {
      if (is_copied(peer)) continue;
      if (peer != channel_.rank && number_ < pair_of(channel_.call, peer).rounds) visit(peer);
    }
  }

  template <u32 kBatch>
  static INLINE u32 pieces_of(u32 units) {
    return (units + kLockstepLanes * kBatch - 1) / (kLockstepLanes * kBatch);
  }

  // Warps take turns at pieces, and go on from slice to slice where they left off. So small slices
  // are moved at once, and a large one has all the movers.
  template <class Visit>
  INLINE void for_moves(const Move* moves, Visit visit) {
    NO_UNROLL
    for (int distance = 1; distance < channel_.ranks(); ++distance) {
      const u32 pieces = pieces_of<kPacksInFlight>(moves[distance].units);
      if (next_piece_ < pieces) visit(distance, Move(moves[distance]));
      next_piece_ -= pieces;
    }
  }

  // Calls `visit` with this thread's first unit in each of its warp's pieces. Before the next
  // slice, the caller takes this one's pieces off `next_piece_`.
  template <u32 kBatch, class Visit>
  INLINE void for_pieces(u32 units, Visit visit) {
    NO_UNROLL
    for (; next_piece_ < pieces_of<kBatch>(units); next_piece_ += kWarps) {
      visit(next_piece_ * kLockstepLanes * kBatch + lane() % kLockstepLanes);
    }
  }

  // Moves a slice: its whole units in batches, and any others by `copy_one(index)`.
  template <bool kIsFromSlot = false, class Source, class Target, class CopyOne>
  INLINE void copy(const Move& move, const Source& source, const Target& target, CopyOne copy_one) {
    for_pieces<kPacksInFlight>(move.units, [&](u32 first) {
      if (first < move.whole_units) {
        batch<Pack, kPacksInFlight>(
            first, move.whole_units, [&](u32 index, Pack& pack) { pack = source.load(index); },
            [&](u32 index, const Pack& pack) { target.store(index, pack); });
      }
      const u32 start = first - lane() % kLockstepLanes;
      if (kIsFromSlot && move.discards_slot && start < move.whole_units) {
        discard_slot(source.packs + start, smaller(move.whole_units - start, kPieceUnits));
      }
      if (move.whole_units == move.units) return;
      const u32 end = smaller(move.units, start + kPieceUnits);
      NO_UNROLL
      for (u32 index = first; index < end; index += kLockstepLanes) {
        if (index >= move.whole_units) copy_one(index);
      }
    });
  }

  // A thread's units of one piece. It loads them all before it stores any.
  template <class Loaded, u32 kBatch, class Load, class Store>
  static INLINE void batch(u32 first, u32 end, Load load, Store store) {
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

  Channel& channel_;
  const u32 number_;
  const RankSet copied_;
  u32 next_piece_ = (lane() - kSignallingLanes) / kLockstepLanes;  // Of this warp.
};

// For a rank whose segments are all short, with a thread for each of their units.
template <class Format>
INLINE void exchange_in_one_pass(Channel& channel) {
  ShortUnit<Format> unit(channel, lane());
  // The next kernel may start once the headers have come, so they go first, and are awaited first.
  if (!channel.open<Hints::balance, /*kPostsEarly=*/(kRankCapacity > 4)>()) return;
  unit.load();
  unit.send();
  channel.advance();
  channel.wait_and_agree</*kAcquires=*/false, Hints::balance>([] { return 0u; });
  if (!channel.healthy()) return;
  pdl_launch_dependents();
  if (!channel.check_balance()) return;  // Or a unit that we wait for might never come.
  if (!comes_soon([&] { return !unit.look(); })) channel.wait([&] { return unit.look(); });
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
  if (rounds > 0) Round<Reduction>(channel, 0, 0).prepare();  // `open` synchronises.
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
    if (copied) {
      rounds = rounds_without(channel.call, copied);
      Round<Reduction>(channel, 0, copied).prepare();  // One thread needs no barrier.
    }
  }
  NO_UNROLL
  for (u32 number = 0; number == 0 || number < rounds; ++number) {
    Round<Reduction> round(channel, number, copied);
    if (number + 1 < rounds) Round<Reduction>(channel, number + 1, copied).prepare();
    if (rounds > 0 && is_mover() && channel.healthy()) round.send();
    // The next round's slots are free only once every rank has ended its last call.
    const bool is_healthy = number == 0 ? channel.agree</*kAcquires=*/true, Hints::balance>()
                                        : channel.is_healthy_throughout();
    if (!is_healthy) return;
    round.signal();
    if (number + 1 >= rounds) pdl_launch_dependents();
    if (number == 0 && !kReduces) for_short_units<Reduction>(channel, receive_short);
    if (rounds == 0 || !is_mover()) continue;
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
