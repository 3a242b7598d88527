// How the groups of a hierarchical call keep in step, and check each other. hierarchy.h has the
// kernels that move its data.
//
// The members of a group compare their headers in a barrier. Between groups every message begins
// with an `Envelope`, so that check costs no message of its own.
#pragma once

#include "collectives/channel.h"

namespace allreduce {

static_assert(sizeof(Envelope) <= kEnvelopeBytes);

// Where a member has what lies at this address of our own workspace.
template <class Value>
INLINE Value* at_member(const Call& call, u32 member, Value* own) {
  const u64 offset = reinterpret_cast<const u8*>(own) - call.workspaces[call.rank];
  return reinterpret_cast<Value*>(call.workspaces[member] + offset);
}

INLINE RunningCall& running_call(const Call& call) {
  return status_of(call, call.rank).running[int(call.header.signature.target)];
}

// Tells the hosts which call this is. If it stalls or fails, they ask the other groups about it.
INLINE void enter_groups(const Call& call) {
  const auto signature = bit_cast<Several<u64, 3>>(call.header.signature);
  RunningCall& running = running_call(call);
  for (int i = 0; i < 3; ++i) {
    store_word(reinterpret_cast<u64*>(&running.signature) + i, signature[i]);
  }
  store_word(&running.number, call.number);
  store_word(&running.kernel_call, kernel_call(call));
  const u64 now_ns = clock_ns();
  store_word(&running.since_ns, now_ns);
  call.hierarchy.head->entered_ns = now_ns;
  call.hierarchy.head->key = key_of(call);
}

INLINE void leave_groups(const Call& call) {
  GroupHead* const head = call.hierarchy.head;
  const u32 spent_us = (clock_ns() - head->entered_ns) / 1000;
  head->last_key = head->key;
  NO_UNROLL
  for (int member = 0; member < rank_count(call); ++member) {
    at_member(call, member, head)->spent_us[call.rank] = spent_us;
  }
  store_word(&running_call(call).since_ns, 0);
  store_word(&running_call(call).kernel_call, 0);
}

// The only wait of such a call's kernels. The channel stays claimed from the first to the last.
INLINE void group_barrier(const Call& call) {
  Channel channel(call);
  const bool is_first = call.phase == Phase::opening, is_last = call.phase == Phase::closing;
  if (is_first ? channel.open() : channel.resume()) {
    channel.signal(0, channel.ranks());
    // Only now, or the signal's fence would wait for these writes to reach the host.
    if (is_first && control_lane() == 0) enter_groups(call);
    if (channel.agree()) channel.await(0, channel.ranks());
  }
  is_last ? channel.close() : channel.suspend();
  if (is_last && control_lane() == 0 && channel.healthy()) leave_groups(call);
}

// A chunk's first trade is of terms, and any second of results.
enum class TradeOf { terms, results };

// The messages of one trade, each in a place of its own: one from every group, and then one to
// every group. allreduce/backends/rails.py finds them in the same way.
class Messages {
 public:
  INLINE Messages(const Call& call, TradeOf trade)
      : hierarchy_(call.hierarchy), first_((2 * call.turn + u32(trade)) * 2 * hierarchy_.groups) {}

  INLINE u8* to(u32 group) const { return at(hierarchy_.groups + group); }

  // What a rank has for its own group stays where it is.
  INLINE u8* from(u32 group) const { return group == hierarchy_.group ? to(group) : at(group); }

 private:
  INLINE u8* at(u32 place) const {
    return hierarchy_.messages + u64{first_ + place} * hierarchy_.message_bytes;
  }

  const Hierarchy& hierarchy_;
  const u32 first_;
};

// It tells a replay from an eager call, whose messages may be cut in other places.
INLINE u64 vote_of(const Call& call) {
  return 2 * kernel_call(call) + (call.number == 0);
}

// A rank that has failed withholds its vote, since an aborted transfer may have left it anything.
INLINE void seal(const Call& call, u8* message) {
  Envelope& envelope = *reinterpret_cast<Envelope*>(message);
  envelope.signature = call.header.signature;
  envelope.vote = has_failed(call) ? 0 : vote_of(call);
  UNROLL
  for (int member = 0; member < kMaxRanks; ++member) {
    envelope.spent_us[member] = call.hierarchy.head->spent_us[member];
  }
}

INLINE bool is_vouched_for(const Call& call, const u8* message) {
  const Envelope& envelope = *reinterpret_cast<const Envelope*>(message);
  const auto theirs = bit_cast<Several<u64, 3>>(envelope.signature);
  const auto ours = bit_cast<Several<u64, 3>>(call.header.signature);
  return theirs[0] == ours[0] && theirs[1] == ours[1] && theirs[2] == ours[2] &&
         envelope.vote == vote_of(call);
}

// Whether no rank of the job spent less than this in the last call.
INLINE bool came_last(const Call& call, const Messages& messages, u32 spent_us) {
  const Hierarchy& hierarchy = call.hierarchy;
  NO_UNROLL
  for (u32 rank = 0; rank < hierarchy.ranks; ++rank) {
    const Place place = hierarchy.places[rank];
    const auto* envelope = reinterpret_cast<const Envelope*>(messages.from(place.group));
    const u32* spent =
        place.group == hierarchy.group ? hierarchy.head->spent_us : envelope->spent_us;
    if (spent[place.member] < spent_us) return false;
  }
  return true;
}

// All ranks end a call together, so one that spent less time in it came that much later. That needs
// no common clock. A gateway also keeps the accounts of the members that carry nothing.
INLINE void count_waits(const Call& call, const Messages& messages) {
  constexpr i32 kUntimedUs = 50;
  const Hierarchy& hierarchy = call.hierarchy;
  NO_UNROLL
  for (u32 rank = lane(); rank < hierarchy.ranks; rank += kThreadGroupSize) {
    const Place place = hierarchy.places[rank];
    if (place.group == hierarchy.group) continue;
    const auto* envelope = reinterpret_cast<const Envelope*>(messages.from(place.group));
    NO_UNROLL
    for (u32 member = call.rank; member < call.ranks; member += hierarchy.rails) {
      const i32 waited_us = hierarchy.head->spent_us[member] - envelope->spent_us[place.member];
      if (waited_us <= kUntimedUs) continue;
      reinterpret_cast<u64*>(at_member(call, member, hierarchy.head) + 1)[rank] += waited_us;
      if (!came_last(call, messages, envelope->spent_us[place.member])) continue;
      const u32 ticks = u64(waited_us) * 1000 / kTickNs;
      log_wait(status_of(call, member), hierarchy.head->last_key, rank, ticks);
    }
  }
}

// Fails the workspace unless every group has vouched for this very call. The next barrier then ends
// in a fault on all members, and no array is written. One thread group calls it.
INLINE void check_envelopes(const Call& call, TradeOf trade) {
  const Messages messages(call, trade);
  NO_UNROLL
  for (u32 group = control_lane(); group < call.hierarchy.groups; group += kThreadGroupSize) {
    const bool is_own = group == call.hierarchy.group;
    if (is_own ? !load_acquire(call.abort) : is_vouched_for(call, messages.from(group))) continue;
    record_fault(call, load_acquire(call.abort) ? Fault::aborted : Fault::spoilt, 0);
    publish_fault(call, unwritten_report(call));
  }
  if (trade == TradeOf::terms && call.offset == 0 && call.units) count_waits(call, messages);
}

}  // namespace allreduce
