// Large moves between CPU processes with one copy, where slots take two. A rank *lends* a peer the
// address of its bytes, and the peer has Linux read them straight into its own array.
//
// A rank whose array is strided declines, and a read can fail, as when a process has changed its
// user since set-up. So each rank then gives its peers a *receipt*, which says whether it got all.
// What was not got goes through the slots after all. No rank writes to another's array, so one that
// fails need not wait.
#pragma once

#include "collectives/array.h"
#include "collectives/channel.h"

namespace allreduce {

// What this rank has for one rank, and wants of it.
struct Loan {
  const u8* source;
  u8* target;
  u64 bytes;  // Of the target.
  bool is_contiguous;
};

// A bit for each rank.
using RankSet = u32;

INLINE bool has(RankSet ranks, int rank) {
  return ranks >> rank & 1;
}

// The single copies of a call. Its one channel must have advanced to a step of their own.
class SingleCopy {
 public:
  INLINE SingleCopy(Channel& channel, RankSet ranks) : channel_(channel), ranks_(ranks) {}

  // Returns the ranks with which nothing is left to stage. `loan_with(rank)` describes each move.
  // If `kAllOrNone`, one rank that declines stops all.
  template <Hints kHints, bool kAllOrNone, class LoanWith>
  INLINE RankSet run(LoanWith loan_with) {
    for_peers([&](int peer) {
      flag_at(peer).loan = loan_with(peer).source;
      tell(peer, &Flag::lends, loan_with(peer).is_contiguous);
    });
    if (!channel_.agree</*kAcquires=*/true, kHints>()) return withdraw();

    const int rank = channel_.rank;
    RankSet willing = ranks_ & RankSet(loan_with(rank).is_contiguous) << rank;
    for_peers([&](int peer) {
      willing |= RankSet(hear(peer, &Flag::lends) && loan_with(peer).is_contiguous) << peer;
    });
    if (kAllOrNone && willing != ranks_) willing = 0;

    for_peers([&](int peer) {
      if (!has(willing, peer) || !channel_.healthy()) return;
      if (!read_from(peer, loan_with(peer))) willing = 0;
    });
    if (!channel_.healthy()) return withdraw();
    for_peers([&](int peer) { tell(peer, &Flag::receipt, has(willing, peer)); });

    if (has(willing, rank)) copy_own(loan_with(rank));
    RankSet refusals = 0;
    for_peers([&](int peer) { refusals |= RankSet(!hear(peer, &Flag::receipt)) << peer; });
    return channel_.healthy() ? willing & ~refusals : withdraw();
  }

 private:
  INLINE Flag& flag_at(int peer) const { return channel_.head(peer)->flags[channel_.rank]; }
  INLINE const Flag& flag_from(int peer) const { return channel_.head(channel_.rank)->flags[peer]; }

  // Each rank starts at another peer.
  template <class Visit>
  INLINE void for_peers(Visit visit) const {
    for (int nth = 1; nth < channel_.ranks(); ++nth) {
      const int peer = (channel_.rank + nth) % channel_.ranks();
      if (has(ranks_, peer)) visit(peer);
    }
  }

  INLINE void tell(int peer, u64 Flag::* word, bool answer) const {
    store_release(&(flag_at(peer).*word), 2 * channel_.step() + answer);
  }

  // Each piece that the peer reads meanwhile begins a new wait, as each round of slots does.
  INLINE bool hear(int peer, u64 Flag::* word) const {
    const u64* const progress = &channel_.head(peer)->state.pieces_read;
    u64 heard = 0;
    const auto has_heard = [&] { return heard >= 2 * channel_.step(); };
    while (!has_heard() && channel_.healthy()) {
      const u64 before = load_acquire(progress);
      channel_.wait([&] {
        heard = load_acquire(&(flag_from(peer).*word));
        return u32(!has_heard() && load_acquire(progress) == before) << peer;
      });
    }
    return heard % 2;
  }

  static INLINE void copy_own(const Loan& loan) {
    if (loan.bytes > 0 && loan.target != loan.source) memcpy(loan.target, loan.source, loan.bytes);
  }

  // Once a peer has failed, its array may hold anything, and its process number may be another's.
  INLINE bool read_from(int peer, const Loan& loan) const {
    const u8* const source = flag_from(peer).loan;
    const u64 pid = channel_.head(peer)->state.pid;
    u64* const progress = &channel_.head(channel_.rank)->state.pieces_read;
    const auto still_lends = [&] {
      return !load_acquire(&flag_from(peer).has_withdrawn) &&
             !is_gone(status_of(channel_.call, peer));
    };
    if (!still_lends()) return false;
    for (u64 done = 0; done < loan.bytes; done += kSingleCopyPieceBytes) {
      const u64 left = loan.bytes - done;
      const u64 bytes = left < kSingleCopyPieceBytes ? left : kSingleCopyPieceBytes;
      if (!read_process(pid, source + done, loan.target + done, bytes) || !still_lends()) {
        return false;
      }
      store_release(progress, *progress + 1);
    }
    return true;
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

// Moves the long segments of an exchange's large pairs. Returns the ranks of those that it moved.
template <class Format>
INLINE RankSet single_copy_exchange(Channel& channel) {
  using View = StridedView<Format>;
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
  const Array &source = array_of(call, 0), &target = array_of(call, 1);
  return SingleCopy(channel, ranks).run<Hints::balance, /*kAllOrNone=*/false>([&](int rank) {
    const Pair& pair = pair_of(call, rank);
    const bool sends = pair.sent.slice_units > 0, receives = pair.received.slice_units > 0;
    return Loan{
        source.base + pair.sent.start, target.base + pair.received.start,
        receives ? pair.received.bytes : 0,
        (!sends || View::is_contiguous(source)) && (!receives || View::is_contiguous(target))};
  });
}

// Makes a large broadcast or allgather. Returns whether it is still to be staged, which takes all
// ranks or none: each sees every receipt.
template <Collective kCollective, class Format>
INLINE bool needs_staging_after_single_copy(Channel& channel) {
  using View = StridedView<Format>;
  const Call& call = channel.call;
  const Array& part = array_of(call);
  const u64 bytes = part.count * sizeof(typename Format::Bits);
  if (!is_worth_lending(call, bytes)) return true;
  const auto loan_with = [&](int rank) {
    if (kCollective == Collective::allgather) {
      const Array& whole = array_of(call, 1);
      return Loan{part.base, whole.base + rank * bytes, bytes,
                  View::is_contiguous(part) && View::is_contiguous(whole)};
    }
    const bool is_root = u32(rank) == call.header.signature.detail.root;
    return Loan{part.base, part.base, is_root ? bytes : 0, View::is_contiguous(part)};
  };
  const RankSet all = (RankSet{1} << channel.ranks()) - 1;
  channel.advance();
  const RankSet done = SingleCopy(channel, all).run<Hints::none, /*kAllOrNone=*/true>(loan_with);
  return channel.healthy() && done != all;
}

}  // namespace allreduce
