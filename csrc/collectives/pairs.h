// What a host works out for each call of an exchange, from its counts. exchange.h has the kernel.
//
// No rank knows all the counts, yet all must find out at once if any two disagree. So each posts a
// *balance*: a hash of each count that it sends, less that of each count that it expects. The
// balances add up to 0 if all pairs agree. They never do if one pair disagrees, and for several
// only by a chance of 2^-64.
#pragma once

#include "layout.h"

namespace allreduce {

// It is one to one in `bytes`.
inline u64 hash_of_count(u32 sender, u32 receiver, u64 bytes) {
  const auto mix = [](u64 word) {
    word = (word ^ word >> 32) * 0x9E3779B97F4A7C15;
    word = (word ^ word >> 29) * 0xBF58476D1CE4E5B9;
    return word ^ word >> 32;
  };
  return mix(mix(u64{sender} << 32 | receiver) + bytes);
}

inline u64 balance_of(const Pair* pairs, u32 rank, u32 ranks) {
  u64 balance = 0;
  for (u32 peer = 0; peer < ranks; ++peer) {
    balance += hash_of_count(rank, peer, pairs[peer].sent.bytes) -
               hash_of_count(peer, rank, pairs[peer].received.bytes);
  }
  return balance;
}

// What the slices of an exchange depend on. It is the same on all ranks.
struct ExchangeTiling {
  u32 channels;
  u32 pack_bytes;
  u32 lockstep_lanes;
  u32 max_ll_units;  // Of a segment.
  u32 slot_units;    // Of the Simple protocol.
  // The most for two ranks that send each other equally much. All pairs are then likely to be as
  // busy, and their slots must share the cache. If that makes it less than `slot_units`, they are
  // also discarded once read. Elsewhere few rounds matter more.
  u32 even_slot_units;

  // Cuts the pairs' segments into slices, and gives the call its `rounds`, and as its `slice_units`
  // the most that a channel has of any short segment.
  void cut(Call& call, Pair* pairs) const {
    u32 ll_units = call.rounds = 0;
    for (Pair* pair = pairs; pair != pairs + call.ranks; ++pair) {
      const bool is_even = pair != pairs + call.rank && pair->sent.bytes == pair->received.bytes;
      pair->discards_slots = is_even && even_slot_units < slot_units;
      const u32 most = is_even ? even_slot_units : slot_units;
      pair->rounds = larger(cut(pair->sent, most), cut(pair->received, most));
      call.rounds = larger(call.rounds, pair->rounds);
      ll_units = larger(ll_units, larger(pair->sent.ll_units, pair->received.ll_units));
    }
    call.slice_units = share_of(ll_units);
  }

 private:
  static u32 larger(u32 one, u32 other) { return one > other ? one : other; }
  static u64 ceil_div(u64 number, u64 divisor) { return (number + divisor - 1) / divisor; }

  u64 share_of(u64 units) const {
    return ceil_div(units, channels * lockstep_lanes) * lockstep_lanes;
  }

  // Returns its rounds, which are odd: see exchange.h.
  u32 cut(Segment& segment, u32 max_slice_units) const {
    const u64 units = ceil_div(segment.bytes, pack_bytes);
    segment.ll_units = units <= max_ll_units ? units : 0;
    segment.slice_units = 0;
    if (units <= max_ll_units) return 0;
    const u32 rounds = ceil_div(units, u64{channels} * max_slice_units) | 1;
    segment.slice_units = share_of(ceil_div(units, rounds));
    return rounds;
  }
};

}  // namespace allreduce
