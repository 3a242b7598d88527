// Large moves between CPU processes with one copy, where slots take two. A rank *lends* a peer the
// address of its bytes, and the peer has Linux read them straight into its own array.
//
// That can fail: an array may be strided, or a process may have changed its user since set-up. So
// each rank then gives its peers a *receipt*, which says whether it got all. What was not got goes
// through the slots after all. No rank writes to another's array, so one that fails need not wait.
#pragma once

#include "collectives/array.h"
#include "collectives/channel.h"

namespace allreduce {

// What this rank has for one rank, and wants of it. The address in a strided array is null.
struct Loan {
  const u8* source;
  u8* target;
  u64 bytes;  // Of the target.

  INLINE bool is_addressable() const { return bytes == 0 || (source && target); }
};

// A bit for each rank.
using RankSet = u32;

// The single copies of a call. Its one channel must have advanced to a step of their own.
class SingleCopy {
 public:
  INLINE SingleCopy(Channel& channel, RankSet ranks) : channel_(channel), ranks_(ranks) {}

  // Returns the ranks with which nothing is left to stage. `loan_with(rank)` describes each move.
  template <Hints kHints, class LoanWith>
  INLINE RankSet run(LoanWith loan_with) {
    const int rank = channel_.rank;
    for_peers([&](int peer) {
      flag_at(peer).loan = loan_with(peer).source;
      store_release(&flag_at(peer).loan_step, channel_.step());
    });
    if (!channel_.agree</*kAcquires=*/true, kHints>()) return withdraw();

    bool got_all = true;
    for_peers([&](int peer) {
      await(peer, &Flag::loan_step, channel_.step());
      got_all = got_all && channel_.healthy() && read_from(peer, loan_with(peer));
    });
    if (!channel_.healthy()) return withdraw();
    const u64 empty_receipt = 2 * channel_.step();
    for_peers([&](int peer) { store_release(&flag_at(peer).receipt, empty_receipt + got_all); });

    RankSet done = RankSet(ranks_ >> rank & 1 && copy_own(loan_with(rank))) << rank;
    for_peers([&](int peer) {
      done |= RankSet(await(peer, &Flag::receipt, empty_receipt) % 2 && got_all) << peer;
    });
    return channel_.healthy() ? done : withdraw();
  }

 private:
  INLINE Flag& flag_at(int peer) const { return channel_.head(peer)->flags[channel_.rank]; }
  INLINE const Flag& flag_from(int peer) const { return channel_.head(channel_.rank)->flags[peer]; }

  // Each rank starts at another peer.
  template <class Visit>
  INLINE void for_peers(Visit visit) const {
    for (int nth = 1; nth < channel_.ranks(); ++nth) {
      const int peer = (channel_.rank + nth) % channel_.ranks();
      if (ranks_ >> peer & 1) visit(peer);
    }
  }

  INLINE u64 await(int peer, u64 Flag::* word, u64 least) const {
    u64 seen = 0;
    channel_.wait(
        [&] { return u32((seen = load_acquire(&(flag_from(peer).*word))) < least) << peer; });
    return seen;
  }

  static INLINE bool copy_own(const Loan& loan) {
    if (!loan.is_addressable()) return false;
    if (loan.bytes > 0 && loan.target != loan.source) memcpy(loan.target, loan.source, loan.bytes);
    return true;
  }

  // Once a peer has failed, its array may hold anything, and its process number may be another's.
  INLINE bool read_from(int peer, Loan loan) const {
    const Call& call = channel_.call;
    loan.source = flag_from(peer).loan;
    const u64 pid = channel_.head(peer)->state.pid;
    const auto still_lends = [&] {
      return !load_acquire(&flag_from(peer).has_withdrawn) && !is_gone(call.statuses[peer]);
    };
    if (!loan.is_addressable()) return false;
    if (!still_lends()) return false;
    return read_process(pid, loan.source, loan.target, loan.bytes) && still_lends();
  }

  INLINE RankSet withdraw() const {
    for_peers([&](int peer) { store_release(&flag_at(peer).has_withdrawn, u64{1}); });
    order_stores();  // Whoever sees the array reused must see this too.
    return 0;
  }

  Channel& channel_;
  const RankSet ranks_;
};

// Several threads are quick enough through slots.
INLINE bool is_worth_lending(const Call& call, u64 bytes) {
  return bytes >= kMinSingleCopyBytes && thread_group_count() == 1 && call.states->pid != 0;
}

template <class Format>
INLINE u8* address_in(const Array& array, u64 start) {
  return StridedView<Format>::is_contiguous(array) ? array.base + start : nullptr;
}

// Moves the long segments of an exchange's large pairs. Returns the ranks of those that it moved.
template <class Format>
INLINE RankSet single_copy_exchange(Channel& channel) {
  const Call& call = channel.call;
  // Its root would do all the copying, of which slots give the senders a share.
  if (call.header.signature.collective == Collective::gather) return 0;
  RankSet ranks = 0;
  for (int rank = 0; rank < channel.ranks(); ++rank) {
    const Pair& pair = pair_of(call, rank);
    const u64 longest =
        pair.sent.bytes > pair.received.bytes ? pair.sent.bytes : pair.received.bytes;
    ranks |= RankSet(pair.rounds > 0 && is_worth_lending(call, longest)) << rank;
  }
  if (ranks == 0) return 0;
  return SingleCopy(channel, ranks).run<Hints::balance>([&](int rank) {
    const Pair& pair = pair_of(call, rank);
    const bool is_long = pair.received.slice_units > 0;
    return Loan{address_in<Format>(array_of(call, 0), pair.sent.start),
                address_in<Format>(array_of(call, 1), pair.received.start),
                is_long ? pair.received.bytes : 0};
  });
}

// Makes a large broadcast or allgather. Returns whether it is still to be staged, which takes all
// ranks or none: each sees every receipt.
template <Collective kCollective, class Format>
INLINE bool needs_staging_after_single_copy(Channel& channel) {
  const Call& call = channel.call;
  const Array& part = array_of(call);
  const u64 bytes = part.count * sizeof(typename Format::Bits);
  if (!is_worth_lending(call, bytes)) return true;
  u8* const own = address_in<Format>(part, 0);
  const RankSet all = (RankSet{1} << channel.ranks()) - 1, self = RankSet{1} << channel.rank;
  channel.advance();
  const RankSet done = SingleCopy(channel, all).run<Hints::none>([&](int rank) {
    if (kCollective == Collective::allgather) {
      return Loan{own, address_in<Format>(array_of(call, 1), rank * bytes), bytes};
    }
    const bool is_root = u32(rank) == call.header.signature.detail.root;
    return Loan{own, own, is_root ? bytes : 0};
  });
  return channel.healthy() && (done | self) != all;
}

}  // namespace allreduce
