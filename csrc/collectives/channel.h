// A channel joins one thread group on each rank. It has its own step counter, headers, flags and
// slots, so a rank's thread groups never wait for each other: one moves data while another waits.
//
// A *step* is one exchange between the ranks. They all count steps alike, so the count says which
// step some data belongs to. The Simple protocol writes it to a *flag*, after the data. The LL
// protocol sends its low 32 bits, the *stamp*, in one word with 32 bits of data. mailbox.h has both
// protocols; headers always travel by LL.
#pragma once

#include "collectives/counters.h"
#include "collectives/slots.h"
#include "collectives/wait.h"

namespace allreduce {

// Whose workspace holds the header and the flag of `sender`, for `reader`. Polling a peer's GPU is
// slow, so each reader gets a copy. Host memory is equally far from all, so the sender writes once.
INLINE int owner_rank(const Call& call, int sender, int reader) {
  return is_pinned(call) ? sender : reader;
}

// Threads see to headers and counters from the last one down. In a kernel of one pass the last
// warps have no data, and so do that beside the others.
INLINE u32 control_lane() {
  return thread_group_size() - 1 - lane();
}

constexpr int kSignatureWords = sizeof(Signature) / sizeof(u32);
constexpr int kLinesPerPack = 2 * sizeof(Pack) / sizeof(Line);

// Data and its stamp, which one atomic store delivers together.
INLINE u64 ll_word(u32 data, u64 step) {
  return step << 32 | data;
}

INLINE bool has_stamp(u64 word, u64 step) {
  return u32(word >> 32) == u32(step);
}

// The report of a channel that has failed, unless another channel, or kernel, knew it first.
INLINE Report* unwritten_report(const Call& call) {
  if (load_word(workspace_failure(call)) >> 32 != thread_group_index()) return nullptr;
  Report& report = status_of(call, call.rank).reports[int(call.header.signature.target)];
  return load_acquire(reinterpret_cast<u32*>(&report.fault)) ? nullptr : &report;
}

// Completes a report, if there is one to write, and aborts the node.
INLINE void publish_fault(const Call& call, Report* report) {
  if (!report) return;
  report->missing = u32(load_word(&channel_state(call)->missing));
  report->number = call.number;
  report->kernel_call = load_word(&channel_state(call)->counters.calls) + 1;
  store_release(reinterpret_cast<u32*>(&report->fault), u32(load_word(workspace_failure(call))));
  store_release(call.abort, u32{1});
}

// Tells the host why this channel failed. A wait that was aborted reports too: that clears this
// rank of the delay, and shows whom it was waiting for.
COLD void report_fault(const Call& call, u32 parity) {
  Report* const report = unwritten_report(call);
  if (!report) return;
  NO_UNROLL
  for (u32 i = 0; i < call.ranks * kSignatureWords; ++i) {
    const int peer = i / kSignatureWords;
    const ChannelHead* head =
        channel_head(call, owner_rank(call, peer, call.rank), thread_group_index());
    const u32 word = load_word(&head->headers[parity][peer][i % kSignatureWords]);
    write(reinterpret_cast<u32*>(report->signatures) + i, word);
  }
  publish_fault(call, report);
}

// What a kernel posts after its signature: nothing; where the reader finds its array (offers.h); or
// the balance of its counts (pairs.h).
enum class Hints { none, offer, balance };

struct Offer {
  bool has_come;
  u8* address;  // Null if it offers none.
};

// One thread group's end of its channel, for the length of a kernel.
class Channel {
 public:
  const Call& call;
  const int rank;

  INLINE explicit Channel(const Call& call) : call(call), rank(call.rank) {}

  INLINE int ranks() const { return rank_count(call); }
  INLINE u64 step() const { return step_; }
  INLINE void advance() { ++step_; }

  // False once a wait of this thread has failed.
  INLINE bool healthy() const { return healthy_; }

  // The same for the whole thread group, which this synchronises.
  INLINE bool is_healthy_throughout() { return healthy_ = thread_group_all(healthy_); }

  // The same for its movers alone. The others must hear of a failure at the next vote.
  INLINE bool are_movers_healthy() { return healthy_ = movers_all(healthy_); }

  template <class Poll>
  INLINE void wait(Poll poll) {
    healthy_ = healthy_ && wait_for(call, poll);
  }

  INLINE u32 rounds() const { return kIsOnePass ? 1 : call.rounds; }

  // The first unit of this channel's tile of `slices` slices in a round.
  INLINE u64 tile(u32 round, int slices) const {
    return (u64{round} * thread_group_count() + thread_group_index()) * slices * call.slice_units;
  }

  // The rank of a peer. They count from 0 to R-2 in rank order, so a loop over them skips nothing.
  INLINE int peer(int nth) const { return nth + (nth >= rank); }

  INLINE ChannelHead* head(int owner) const {
    return channel_head(call, owner, thread_group_index());
  }

  // Each rank has two banks of slots for each protocol, with a slot for every rank in a bank.
  INLINE Line* ll_slot(int owner, u32 bank, u32 slot, u32 line = 0) const {
    const u32 slot_bytes = call.ll_slot_packs * kLinesPerPack * sizeof(Line);
    return slots_of(owner, bank * ranks() * slot_bytes).at<Line>(line, slot * slot_bytes);
  }

  INLINE Slot simple_slot(int owner, u32 bank, u32 slot) const {
    const u32 ll_packs = 2 * ranks() * 2 * call.ll_slot_packs;
    // Multiplying by `bank` would spill registers with 8 ranks.
    const u32 bank_packs = bank ? ranks() * call.simple_slot_packs : 0;
    const u32 packs = ll_packs + bank_packs + slot * call.simple_slot_packs;
    return slots_of(owner, packs * sizeof(Pack));
  }

  // Posts our header. False if the workspace has failed.
  //
  // With `kPostsEarly`, the threads that post it read the step counter for themselves. The header
  // then leaves sooner, and any data later, which pays with many ranks.
  template <Hints kHints = Hints::none, bool kPostsEarly = false>
  INLINE bool open() {
    if (kPostsEarly && control_lane() - kPostingLane < u32(ranks() * kHeaderWords)) {
      counter_ = load_counter();
      if (!(counter_ & kBusy)) post_header<kHints>();
    }
    if (!begin()) return false;
    if (!kPostsEarly) post_header<kHints>();
    return true;
  }

  // Goes on with a call that an earlier kernel opened, and left by `suspend`.
  INLINE bool resume() {
    has_compared_ = true;
    return begin</*kIsClaimed=*/true>();
  }

  // A wait that, the first time, also waits for every header and compares it, and claims the
  // channel. With `headers_first`, no thread polls before that is done. The whole thread group must
  // take part that first time, and may write an array only if the channel is healthy afterwards,
  // and in an exchange after `check_balance` too.
  //
  // In a kernel of one pass all take part each time, and so `close` need not hear from them again.
  template <bool kAcquires = false, Hints kHints = Hints::none, class Poll>
  INLINE void wait_and_agree(Poll poll, bool headers_first = false) {
    if (!has_compared_) {
      if (control_lane() == kPostingLane && fetch_or(&state()->counter, kBusy) != counter_) {
        healthy_ = declare_overlap();
      }
      if (!headers_match_soon<kAcquires, kHints>()) {
        healthy_ = await_headers<kAcquires, kHints>(*this);
      }
      if (headers_first) is_healthy_throughout();
    }
    wait(poll);
    if (!has_compared_ || kIsOnePass) is_healthy_throughout();
    has_compared_ = true;
  }

  // With `kAcquires`, all that peers did in their earlier calls comes before what follows.
  template <bool kAcquires = false, Hints kHints = Hints::none>
  INLINE bool agree() {
    if (!has_compared_) wait_and_agree<kAcquires, kHints>([] { return 0u; });
    if (kHints == Hints::balance) check_balance();
    has_compared_ = true;  // Or the compiler would keep the comparison in every later step.
    return healthy_;
  }

  // Once the headers have come. The balances of an exchange add up to 0 if each pair of ranks
  // agrees on its counts, and else the channel fails.
  INLINE bool check_balance() {
    u64 sum = 0;
    UNROLL
    for (int peer = 0; peer < ranks(); ++peer) {
      sum += bit_cast<u64>(balances()[peer]);
    }
    if (!healthy_ || sum == 0) return healthy_;
    if (control_lane() == 0) record_fault(call, Fault::mismatch, 0);
    return healthy_ = false;
  }

  INLINE Offer offer_from(int peer) const {
    const u64* const words = header_from(peer) + kSignatureWords;
    const u64 low = load_word(words), high = load_word(words + 1);
    const bool has_come = has_stamp(low, header_stamp()) && has_stamp(high, header_stamp());
    return {has_come, reinterpret_cast<u8*>(high << 32 | u32(low))};
  }

  // Ends a step, and publishes all that the thread group wrote to `count` ranks, from `first` on.
  INLINE void signal(int first, int count) {
    advance();
    thread_group_sync();
    if (is_pinned(call)) {
      if (lane() == 0) store_release(&head(rank)->flags[rank].step, step_);
      return;
    }
    NO_UNROLL
    for (int peer = first + lane(); peer < first + count; peer += kThreadGroupSize) {
      if (peer != rank) store_release(&head(peer)->flags[rank].step, step_);
    }
  }

  // Waits until `count` ranks, from `first` on, have signalled the step that we last did.
  INLINE bool await(int first, int count) {
    NO_UNROLL
    for (int peer = first + lane(); peer < first + count; peer += kThreadGroupSize) {
      if (peer == rank) continue;
      const u64* flag = &head(owner_rank(call, peer, rank))->flags[peer].step;
      wait([&] { return load_acquire(flag) >= step_ ? 0 : 1u << peer; });
    }
    return is_healthy_throughout();
  }

  INLINE bool barrier() {
    signal(0, ranks());
    return await(0, ranks());
  }

  // Every thread of the thread group must get here, failed or not.
  template <bool kCountsCall = true>
  INLINE void close() {
    if (!end()) return;
    if (kCountsCall) count_call(call, state()->counters);
    store_word(&state()->counter, counter_of(step_, !parity()));
  }

  // Like `close`, but the call goes on, and the channel stays claimed.
  INLINE void suspend() {
    if (end()) store_word(&state()->counter, counter_of(step_, parity()) + kBusy);
  }

 private:
  static constexpr u64 kBusy = 1;
  static constexpr u64 kOdd = 2;
  static constexpr u64 kStep = 4;
  static constexpr u64 kRestampSteps = 2;
  // The first of the threads that post our header. If there are enough, others poll the peers'.
  // `one_pass_lanes` in allreduce/backends/tiling.py leaves room for both.
  static constexpr u32 kPostingLane =
      (kRankCapacity * kHeaderWords + kWarpSize - 1) / kWarpSize * kWarpSize % kThreadGroupSize;
  static_assert(sizeof(Header) <= kHeaderWords * sizeof(u32));

  static INLINE u64 counter_of(u64 step, u32 parity) { return step * kStep + parity * kOdd; }

  // Two sets of headers suffice: no rank starts call n+2 before every peer has ended call n.
  INLINE u32 parity() const { return u32(counter_) / kOdd % 2; }

  // That of this kernel's first step.
  INLINE u32 header_stamp() const { return counter_ / kStep + 1; }

  INLINE Slot slots_of(int owner, u32 offset) const {
    const u32 first = thread_group_index() * call.channel_bytes + sizeof(ChannelHead);
    return {call.workspaces[owner], first + offset};
  }

  INLINE ChannelState* state() const { return channel_state(call); }

  INLINE const u64* header_from(int peer) const {
    return head(owner_rank(call, peer, rank))->headers[parity()][peer];
  }

  // A workspace that has failed counts as busy.
  template <bool kIsClaimed = false>
  INLINE u64 load_counter() const {
    const u64 failure = load_word(workspace_failure(call));
    const u64 found = load_word(&state()->counter) ^ (kIsClaimed ? kBusy : 0);
    return failure ? kBusy : found;
  }

  // Reads the step counter, which must not say that another kernel is running. Claiming it takes
  // longer, and so is left until the header and any first data are on their way.
  template <bool kIsClaimed = false>
  INLINE bool begin() {
    u64& shared = thread_group_shared<u64>();
    if (control_lane() == 0) shared = load_counter<kIsClaimed>();
    thread_group_sync();
    counter_ = shared;
    step_ = counter_ / kStep;
    if (counter_ & kBusy) healthy_ = declare_overlap();
    return healthy_;
  }

  // True on the one thread that is to store the step counter, unless the channel has failed.
  INLINE bool end() {
    const bool ends_epoch = (u32(step_) ^ (header_stamp() - 1)) >> kEpochBits;
    if (!kIsOnePass) is_healthy_throughout();
    if (healthy_ && ends_epoch) {
      healthy_ = restamp(*this);
      step_ += kRestampSteps;
    }
    if (control_lane() != 0) return false;
    if (!healthy_) report_fault(call, parity());
    return healthy_;
  }

  INLINE u32 header_word(int word) const {
    return read<u32>(reinterpret_cast<const u8*>(&call.header) + word * sizeof(u32));
  }

  template <Hints kHints>
  INLINE void post_header() const {
    const auto post = [&](int peer, int word) {
      if (peer != owner_rank(call, rank, peer)) return;
      const u64 offer = kHints == Hints::offer ? call.offers[peer] : 0;
      const bool is_of_header = word < kSignatureWords || kHints == Hints::balance;
      const u32 value = is_of_header ? header_word(word) : offer >> word % 2 * 32;
      store_word(&head(peer)->headers[parity()][rank][word], ll_word(value, header_stamp()));
    };
    for_header_words(post, kPostingLane);
  }

  // Calls `visit(peer, word)` for this thread's share of the words of all headers.
  template <class Visit>
  INLINE void for_header_words(Visit visit, u32 first_lane = 0) const {
    UNROLL
    for (int first = 0; first < ranks() * kHeaderWords; first += kThreadGroupSize) {
      const u32 index = first + control_lane() - first_lane;
      if (index < u32(ranks() * kHeaderWords)) visit(index / kHeaderWords, index % kHeaderWords);
    }
  }

  struct alignas(u64) Balance : Several<u32, 2> {};

  // Each rank's, as the threads that poll its header last saw it.
  static INLINE Several<Balance, kRankCapacity>& balances() {
    return thread_group_shared<Several<Balance, kRankCapacity>>();
  }

  template <bool kAcquires, Hints kHints>
  INLINE u64 load_header_word(int peer, int word) const {
    const u64* const address = header_from(peer) + word;
    const u64 seen = kAcquires ? load_acquire(address) : load_word(address);
    if (kHints == Hints::balance && word >= kSignatureWords) balances()[peer][word % 2] = seen;
    return seen;
  }

  template <bool kAcquires, Hints kHints>
  INLINE bool headers_match_soon() const {
    bool match = true;
    for_header_words([&](int peer, int word) {
      const u64 own = ll_word(header_word(word), header_stamp());
      const u64 compared = word < kSignatureWords ? ~u64{0} : ll_word(0, ~u32{0});
      const auto matches = [&] {
        return !((load_header_word<kAcquires, kHints>(peer, word) ^ own) & compared);
      };
      match = match && comes_soon(matches);
    });
    return match;
  }

  // For headers that are late, or differ. Like `restamp`, it returns whether the channel is
  // healthy, and takes a copy, so that the caller's can stay in registers.
  template <bool kAcquires, Hints kHints>
  static COLD bool await_headers(Channel channel) {
    // One thread for each peer: that which polls the first word of its header.
    const bool keeps_time = thread_group_index() == 0 && control_lane() % kHeaderWords == 0;
    Stopwatch stopwatch;
    bool same = true;
    channel.wait([&] {
      u32 late = 0;
      channel.for_header_words([&](int peer, int word) {
        const u64 seen = channel.load_header_word<kAcquires, kHints>(peer, word);
        const bool has_come = has_stamp(seen, channel.header_stamp());
        late |= u32(!has_come) << peer;
        same &= !has_come || word >= kSignatureWords || u32(seen) == channel.header_word(word);
      });
      if (late && keeps_time) stopwatch.charge(channel.call, late);
      return same ? late : 0;
    });
    if (!same) channel.declare_mismatch();
    return channel.healthy_;
  }

  // Waits until the report can show every rank's call. The fault then ends the waits of the thread
  // group's other threads.
  INLINE void declare_mismatch() {
    NO_UNROLL
    for (int i = 0; i < ranks() * kSignatureWords; ++i) {
      const int peer = i / kSignatureWords;
      const u64* word = header_from(peer) + i % kSignatureWords;
      wait([&] { return u32(!has_stamp(load_word(word), header_stamp())) << peer; });
    }
    if (healthy_) record_fault(call, Fault::mismatch, 0);
    healthy_ = false;
  }

  // Returns false. If the workspace has failed before, that fault stays.
  INLINE bool declare_overlap() const {
    record_fault(call, Fault::overlap, 0);
    return false;
  }

  // Stamps repeat every 2^32 steps. Renewing them all once an epoch keeps a word that no call has
  // touched since from passing for a fresh one. The barriers keep peers from writing meanwhile.
  static COLD bool restamp(Channel channel) {
    if (!channel.barrier()) return false;
    const u64 word = ll_word(0, channel.step_);
    Line* const first = channel.ll_slot(channel.rank, 0, 0);
    const u32 count = channel.ll_slot(channel.rank, 2, 0) - first;
    NO_UNROLL
    for (u32 i = lane(); i < count; i += thread_group_size()) {
      store_line(first + i, {{word, word}});
    }
    NO_UNROLL
    for (int peer = lane(); peer < channel.ranks(); peer += thread_group_size()) {
      store_word(&channel.head(channel.rank)->flags[peer].progress, word);
    }
    return channel.barrier();
  }

  u64 step_ = 0;
  u64 counter_ = 0;  // As this kernel found it.
  bool has_compared_ = false;
  bool healthy_ = true;
};

}  // namespace allreduce
