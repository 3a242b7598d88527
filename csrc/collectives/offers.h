// How ranks let each other use their arrays in place, and how a rank that fails gets its own back.
//
// A rank *offers* an array that its peers can address: its header tells each of them where that
// peer finds it. A call is *direct* if every rank has offered. For allgather and reduce_scatter
// the array is the whole.
#pragma once

#include "collectives/channel.h"

namespace allreduce {

// Where this rank finds the array of each.
using Offers = Several<u8*, kRankCapacity>;

INLINE bool has_offered(const Call& call) {
  return call.offers[call.rank] != 0;
}

// A bit for each rank that has withdrawn.
INLINE u32 withdrawn_ranks(const Channel& channel) {
  u32 ranks = 0;
  UNROLL
  for (int rank = 0; rank < channel.ranks(); ++rank) {
    ranks |= u32(load_word(&channel.head(channel.rank)->flags[rank].has_withdrawn)) << rank;
  }
  return ranks;
}

// The offers, if the call is direct. Null if it is not, or has failed. A rank that made none need
// not wait for the headers to know.
INLINE const Offers* accept_offers(Channel& channel) {
  if (!has_offered(channel.call)) return nullptr;
  Offers& offers = thread_group_shared<Offers>();
  thread_group_sync();  // Our header is posted: see `withdraw_offer`.
  channel.wait_and_agree<true>([&] {
    u32 missing = 0;
    NO_UNROLL
    for (int peer = lane(); peer < channel.ranks(); peer += kThreadGroupSize) {
      const Offer offer = channel.offer_from(peer);
      offers[peer] = offer.address;
      // Whichever thread waits longest must see a withdrawal that came meanwhile. A peer that has
      // withdrawn has also reported its fault, which ends this wait.
      missing |= u32(!offer.has_come) << peer | withdrawn_ranks(channel);
    }
    return missing;
  });
  bool is_direct = channel.healthy();
  UNROLL
  for (int peer = 0; peer < channel.ranks(); ++peer) {
    is_direct = is_direct && offers[peer];
  }
  return is_direct ? &offers : nullptr;
}

constexpr u64 kNever = ~u64{0};

// Ends a direct call with a barrier. Returns its step, or kNever if the call failed before.
INLINE u64 give_back_offers(Channel& channel) {
  if (!channel.healthy()) return kNever;
  channel.barrier();
  return channel.step();
}

// Whether a peer may have accepted our offer, and has neither failed nor come to the closing
// barrier, whose step is `last_step`.
INLINE bool may_use_our_array(const Channel& channel, int peer, u64 last_step) {
  const Flag& flag = channel.head(channel.rank)->flags[peer];
  const Offer offer = channel.offer_from(peer);
  return offer.has_come && offer.address && !load_acquire(&flag.has_withdrawn) &&
         load_acquire(&flag.step) < last_step && !is_gone(status_of(channel.call, peer));
}

// For a channel that has failed and is closed. Once the kernel ends, the caller may free the array.
// So this turns away the peers that have yet to come, and gives the others a second to stop.
//
// A peer posts its header before it looks for our withdrawal, and we withdraw before we look for
// its header, so one sees the other. A pause here stands in for a fence there, which every call
// would pay for.
COLD void withdraw_offer(const Channel& channel, u64 last_step) {
  if (!has_offered(channel.call) || control_lane() != 0) return;
  constexpr u64 kPauseNs = 1'000'000, kLongestNs = 1'000'000'000;
  NO_UNROLL
  for (int peer = 0; peer < channel.ranks(); ++peer) {
    store_release(&channel.head(peer)->flags[channel.rank].has_withdrawn, u64{1});
  }
  const u64 start_ns = clock_ns();
  u32 spins = 0;
  NO_UNROLL
  for (int peer = 0; peer < channel.ranks(); pause(++spins)) {
    const u64 waited_ns = clock_ns() - start_ns;
    if (waited_ns > kLongestNs) return;
    peer += waited_ns > kPauseNs && !may_use_our_array(channel, peer, last_step);
  }
}

}  // namespace allreduce
