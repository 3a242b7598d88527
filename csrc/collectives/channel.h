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

// Whose workspace holds what `sender` has to say to everyone, `reader` among them. A peer's GPU is
// written better than read, so each reader gets a copy. Host memory is equally far from all, so the
// sender writes once.
INLINE int owner_rank(const Call& call, int sender, int reader) {
  return is_pinned(call) ? sender : reader;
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

// Tells the host why this channel failed, unless another channel knew it first. A wait that was
// aborted reports too: that clears this rank of the delay, and shows whom it was waiting for.
COLD void report_fault(const Call& call, u32 parity) {
  const u64 failure = load_word(workspace_failure(call));
  if (failure >> 32 != thread_group_index()) return;
  Report& report = call.statuses[call.rank].reports[int(call.header.signature.target)];
  u32* const fault = reinterpret_cast<u32*>(&report.fault);
  if (load_acquire(fault)) return;
  report.missing = u32(load_word(&channel_state(call)->missing));
  report.number = call.number;
  report.kernel_call = load_word(&channel_state(call)->counters.calls) + 1;
  NO_UNROLL
  for (u32 i = 0; i < call.ranks * kSignatureWords; ++i) {
    const int peer = i / kSignatureWords;
    const ChannelHead* head =
        channel_head(call, owner_rank(call, peer, call.rank), thread_group_index());
    const u32 word = load_word(&head->headers[parity][peer][i % kSignatureWords]);
    write(reinterpret_cast<u32*>(report.signatures) + i, word);
  }
  store_release(fault, u32(failure));
  store_release(call.abort, u32{1});
}

// One thread group's end of its channel, for the length of a kernel.
class Channel {
 public:
  const Call& call;
  const int rank;
  const int ranks;

  INLINE explicit Channel(const Call& call)
      : call(call), rank(call.rank), ranks(rank_count(call)) {}

  INLINE u64 step() const { return step_; }
  INLINE void advance() { ++step_; }

  // False once a wait of this thread has failed.
  INLINE bool healthy() const { return healthy_; }

  template <class Poll>
  INLINE void wait(Poll poll) {
    healthy_ = healthy_ && wait_for(call, poll);
  }

  // The first unit of this channel's tile of `slices` slices in a round.
  INLINE u64 tile(u32 round, int slices) const {
    return (u64{round} * thread_group_count() + thread_group_index()) * slices * call.slice_units;
  }

  // The rank of a peer. They count from 0 to R-2 in rank order, so a loop over them skips nothing.
  INLINE int peer(int nth) const { return nth + (nth >= rank); }

  // Ranks that visit their peers in this order do not all crowd on the same one.
  INLINE int ahead(int distance) const { return (rank + distance) % ranks; }

  // Each rank has two banks of slots for each protocol, with a slot for every rank in a bank.
  INLINE Line* ll_slot(int owner, u32 bank, u32 slot, u32 line = 0) const {
    const u32 lines = (bank * ranks + slot) * kLinesPerPack * call.ll_slot_packs + line;
    return slots_of(owner, 0).at<Line>(lines);
  }

  INLINE Slot simple_slot(int owner, u32 bank, u32 slot) const {
    const u32 ll_packs = 2 * ranks * 2 * call.ll_slot_packs;
    // Multiplying by `bank` would spill registers with 8 ranks.
    const u32 bank_packs = bank ? ranks * call.simple_slot_packs : 0;
    const u32 packs = ll_packs + bank_packs + slot * call.simple_slot_packs;
    return slots_of(owner, packs * sizeof(Pack));
  }

  // Claims the channel and posts our header. False if the workspace has failed.
  INLINE bool open() {
    if (!begin(lane() == 0 ? claim() : 0)) return false;
    for_header_words([&](int, int peer, int word) {
      if (peer != owner_rank(call, rank, peer)) return;
      u64* address = &head(peer)->headers[parity_][rank][word];
      const u64 value = ll_word(header_word(word), header_stamp_);
      // Peers may go on to read a symmetric array, so its header also publishes its contents.
      call.header.hint.heap_location ? store_release(address, value) : store_word(address, value);
    });
    return true;
  }

  // Goes on with a call that an earlier kernel opened, and left by `suspend`.
  INLINE bool resume() {
    has_compared_ = true;
    return begin(load_word(workspace_failure(call)) ? kBusy : load_word(&state()->counter) ^ kBusy);
  }

  // A wait that, the first time, also waits for every header and compares it: polling both at once
  // saves a trip to memory. The whole thread group must take part that first time, and no array may
  // be written unless the channel is healthy afterwards.
  template <bool kAcquires = false, class Poll>
  INLINE void wait_and_agree(Poll poll) {
    bool same = true;
    HeaderWords own;
    if (!has_compared_) {
      for_header_words([&](int turn, int, int word) { own[turn] = fetched(header_word(word)); });
    }
    Stopwatch stopwatch;
    wait([&] {
      HeaderWords words;
      if (!has_compared_) load_headers<kAcquires>(words);
      u32 missing = poll();
      if (!has_compared_) {
        const u32 late = compare_headers(words, own, same);
        if (late && keeps_time()) stopwatch.charge(call, late);
        missing |= late;
      }
      return same ? missing : 0;  // A rank that disagrees may never send what `poll` awaits.
    });
    if (has_compared_) return;
    has_compared_ = true;
    if (!same) declare_mismatch();
    healthy_ = thread_group_all(healthy_);
  }

  // With `kAcquires`, all that peers did in their earlier calls comes before what follows.
  template <bool kAcquires = false>
  INLINE bool agree() {
    if (!has_compared_) wait_and_agree<kAcquires>([] { return 0u; });
    return healthy_;
  }

  // After `agree`: whether every rank passed the same location in the symmetric heap.
  INLINE bool same_location() const {
    bool same = true;
    for_header_words([&](int, int peer, int word) {
      same &= u32(load_acquire(header_from(peer) + word)) == header_word(word);
    });
    return thread_group_all(same);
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
    return healthy_ = thread_group_all(healthy_);
  }

  INLINE bool barrier() {
    signal(0, ranks);
    return await(0, ranks);
  }

  // Every thread of the thread group must get here, failed or not.
  template <bool kCountsCall = true>
  INLINE void close() {
    if (!end()) return;
    if (kCountsCall) count_call(call, state()->counters);
    store_word(&state()->counter, step_ * kStep + (parity_ ? 0 : kOdd));
  }

  // Like `close`, but the call goes on, and the channel stays claimed.
  INLINE void suspend() {
    if (end()) store_word(&state()->counter, step_ * kStep + (parity_ ? kOdd : 0) + kBusy);
  }

 private:
  static constexpr u64 kBusy = 1;
  static constexpr u64 kOdd = 2;
  static constexpr u64 kStep = 4;
  using HeaderWords = Several<u64, (kRankCapacity * kHeaderWords - 1) / kThreadGroupSize + 1>;
  static_assert(sizeof(Header) <= kHeaderWords * sizeof(u32));

  INLINE Slot slots_of(int owner, u32 offset) const {
    const u32 first = thread_group_index() * call.channel_bytes + sizeof(ChannelHead);
    return {call.workspaces[owner], first + offset};
  }

  INLINE ChannelHead* head(int owner) const {
    return channel_head(call, owner, thread_group_index());
  }

  INLINE ChannelState* state() const { return channel_state(call); }

  INLINE const u64* header_from(int peer) const {
    return head(owner_rank(call, peer, rank))->headers[parity_][peer];
  }

  // Takes lane 0's step counter, in which kBusy forbids this kernel to run.
  INLINE bool begin(u64 counter) {
    counter = thread_group_broadcast(counter);
    if (counter & kBusy) return healthy_ = false;
    parity_ = (counter & kOdd) != 0;
    step_ = counter / kStep;
    header_stamp_ = step_ + 1;
    return true;
  }

  // True on the one thread that is to store the step counter, unless the channel has failed.
  INLINE bool end() {
    healthy_ = thread_group_all(healthy_);
    if (healthy_ && (u32(step_) ^ (header_stamp_ - 1)) >> kEpochBits) restamp();
    if (lane() != 0) return false;
    if (!healthy_) report_fault(call, parity_);
    return healthy_;
  }

  INLINE u32 header_word(int word) const {
    return read<u32>(reinterpret_cast<const u8*>(&call.header) + word * sizeof(u32));
  }

  // Calls `visit(turn, peer, word)` for this thread's share of the words of all headers.
  template <class Visit>
  INLINE void for_header_words(Visit visit) const {
    UNROLL
    for (int turn = 0; turn * kThreadGroupSize < ranks * kHeaderWords; ++turn) {
      const u32 index = turn * kThreadGroupSize + lane();
      const int peer = index / kHeaderWords, word = index % kHeaderWords;
      if (peer < ranks && word * sizeof(u32) < sizeof(Header)) visit(turn, peer, word);
    }
  }

  // One thread for each peer: that which polls the first word of its header.
  INLINE bool keeps_time() const { return thread_group_index() == 0 && lane() % kHeaderWords == 0; }

  template <bool kAcquires>
  INLINE void load_headers(HeaderWords& words) const {
    for_header_words([&](int turn, int peer, int word) {
      const u64* address = header_from(peer) + word;
      words[turn] = kAcquires ? load_acquire(address) : load_word(address);
    });
  }

  // Returns the ranks whose words have not come, and clears `same` if one that has differs.
  INLINE u32 compare_headers(const HeaderWords& words, const HeaderWords& own, bool& same) const {
    u32 missing = 0;
    for_header_words([&](int turn, int peer, int word) {
      const bool has_come = has_stamp(words[turn], header_stamp_);
      missing |= u32(!has_come) << peer;
      same &= !has_come || word >= kSignatureWords || u32(words[turn]) == u32(own[turn]);
    });
    return missing;
  }

  // Waits until the report can show every rank's call. The fault then ends the waits of the thread
  // group's other threads.
  INLINE void declare_mismatch() {
    NO_UNROLL
    for (int i = 0; i < ranks * kSignatureWords; ++i) {
      const int peer = i / kSignatureWords;
      const u64* word = header_from(peer) + i % kSignatureWords;
      wait([&] { return u32(!has_stamp(load_word(word), header_stamp_)) << peer; });
    }
    if (healthy_) record_fault(call, Fault::mismatch, 0);
    healthy_ = false;
  }

  // The step counter, with kBusy set if this kernel must not run.
  INLINE u64 claim() const {
    const u64 failure = load_word(workspace_failure(call));
    const u64 counter = fetch_or(&state()->counter, kBusy);
    if (failure) return kBusy;
    if (counter & kBusy) record_fault(call, Fault::overlap, 0);
    return counter;
  }

  // Stamps repeat every 2^32 steps. Renewing them all once an epoch keeps a word that no call has
  // touched since from passing for a fresh one. The barriers keep peers from writing meanwhile.
  INLINE void restamp() {
    if (!barrier()) return;
    const u64 word = ll_word(0, step_);
    const Line* end = ll_slot(rank, 2, 0);
    NO_UNROLL
    for (Line* line = ll_slot(rank, 0, 0) + lane(); line < end; line += kThreadGroupSize) {
      store_line(line, {{word, word}});
    }
    barrier();
  }

  u64 step_ = 0;
  u32 header_stamp_ = 0;  // That of this kernel's first step.
  // Two sets of headers suffice: no rank starts call n+2 before every peer has ended call n.
  u32 parity_ = 0;
  bool has_compared_ = false;
  bool healthy_ = true;
};

}  // namespace allreduce
