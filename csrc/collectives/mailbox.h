// The two protocols by which every rank hands a slice to every other. As in NCCL, they are LL (low
// latency), in which each word says by its stamp that it has come, and Simple, in which one flag
// says so for the whole slice.
//
// Both have one interface. A step is: `send` a slice to each peer, `publish` one to all, or `reply`
// to all that have just sent one; then `deliver`; then `receive`.
//
// Two banks of slots suffice: a rank sends step n+2 only after it has received step n+1, which each
// peer sent after it had read step n. So the first step may leave before the headers are checked,
// and the check costs no round trip.
#pragma once

#include "collectives/channel.h"
#include "collectives/feedback.h"
#include "collectives/slots.h"
#include "collectives/transfer.h"

namespace allreduce {

constexpr int kPeerCapacity = kRankCapacity - 1;

// One unit from each peer, in the order of `Channel::peer`.
template <class Unit>
using PeerUnits = Several<Unit, kPeerCapacity>;

// How a slice was handed over.
enum class Mail { sent, published, replied };

// Calls `visit(nth, rank)` for each peer.
template <class Visit>
INLINE void for_peers(const Channel& channel, Visit visit) {
  UNROLL
  for (int nth = 0; nth < channel.ranks() - 1; ++nth) {
    visit(nth, channel.peer(nth));
  }
}

// What a rank publishes is either *pushed* into the workspace of each reader, or written once into
// its own, from where the readers *pull* it.
template <class Mailbox>
INLINE void push(const Mailbox& mailbox, u32 index, const typename Mailbox::Unit& unit) {
  for_peers(mailbox.channel, [&](int, int peer) { mailbox.send(peer, index, unit); });
}

// LL: every word carries its own stamp. Twice the bytes, but no fence. For small messages.
template <class Content>
struct LLMailbox {
  using Unit = Content;
  static constexpr bool kIsLL = true;
  Channel& channel;

  // A receive is a wait, and waits cannot overlap.
  static constexpr int unroll(int) { return 1; }

  INLINE void send(int peer, u32 index, const Unit& unit) const {
    const u64 step = channel.step() + 1;
    Line* lines = channel.ll_slot(peer, step % 2, channel.rank, first_line(index));
    const Words words = bit_cast<Words>(unit);
    UNROLL
    for (int i = 0; i < kLines; ++i) {
      const Line line{{ll_word(words[2 * i], step), ll_word(words[second_word(i)], step)}};
      store_line(lines + i * kLockstepLanes, line);
    }
  }

  INLINE void publish(u32 index, const Unit& unit) const {
    is_pulled() ? send(channel.rank, index, unit) : push(*this, index, unit);
  }

  INLINE bool deliver() const {
    channel.advance();
    return compares_on_receive() ? channel.healthy() : channel.agree();
  }

  // Polling for the headers and the data at once saves a trip to memory.
  INLINE bool compares_on_receive() const { return kIsOnePass || channel.ranks() == 2; }

  // Comparing the headers takes every thread, even one with no unit to receive.
  INLINE u32 receive_count() const {
    const u32 units = channel.call.slice_units;
    const bool takes_all = kIsOnePass || (compares_on_receive() && units < kThreadGroupSize);
    return takes_all ? thread_group_size() : units;
  }

  INLINE void receive(Mail mail, u32 index, PeerUnits<Unit>& units) const {
    await(index, [&] {
      u32 missing = 0;
      for_peers(channel,
                [&](int nth, int peer) { missing |= look(mail, peer, index, units[nth]); });
      return missing;
    });
  }

  INLINE void receive_from(Mail mail, int sender, u32 index, Unit& unit) const {
    await(index, [&] { return look(mail, sender, index, unit); });
  }

  // Reads a unit, and returns its sender's bit if it has not come whole.
  INLINE u32 look(Mail mail, int sender, u32 index, Unit& unit) const {
    const u64 step = channel.step();
    const int owner = mail != Mail::sent && is_pulled() ? sender : channel.rank;
    const Line* lines = channel.ll_slot(owner, step % 2, sender, first_line(index));
    Words words;
    bool fresh = true;
    UNROLL
    for (int i = 0; i < kLines; ++i) {
      const Line line = load_line(lines + i * kLockstepLanes);
      words[2 * i] = u32(line.words[0]);
      words[second_word(i)] = u32(line.words[1]);
      fresh &= has_stamp(line.words[0], step) & has_stamp(line.words[1], step);
    }
    unit = bit_cast<Unit>(words);
    return fresh ? 0 : 1u << sender;
  }

  INLINE void reply(u32 index, const Unit& unit) const { publish(index, unit); }

  // Whether what was received may be used.
  INLINE bool intact(u32 index) const {
    return channel.healthy() && index < channel.call.slice_units;
  }

 private:
  static constexpr int kWords = sizeof(Unit) / sizeof(u32);
  static constexpr int kLines = (kWords + 1) / 2;
  using Words = Several<u32, kWords>;

  // Polling more units than this in vain costs more than waiting for the headers first.
  static constexpr u32 kMaxEarlyUnits = 384;

  // Pulling would poll over the link.
  INLINE bool is_pulled() const { return is_pinned(channel.call); }

  template <class Poll>
  INLINE void await(u32 index, Poll poll) const {
    const u32 units = channel.call.slice_units;
    if (compares_on_receive()) {
      const bool headers_first = channel.ranks() > 2 && kPeerCapacity * units > kMaxEarlyUnits;
      channel.wait_and_agree([&] { return index < units ? poll() : 0; }, headers_first);
    } else {
      channel.wait(poll);
    }
    // Only now may PDL start the next kernel: until our peers' blocks are running, its blocks
    // could keep them off a GPU that we share.
    pdl_launch_dependents();
  }

  // An odd last word fills its line twice.
  static INLINE constexpr int second_word(int line) { return 2 * line + (2 * line + 1 < kWords); }

  // The lines of a warp's units interleave, so that neighbouring threads write neighbouring lines.
  static INLINE u32 first_line(u32 index) {
    const u32 within_warp = index % kLockstepLanes;
    return (index - within_warp) * kLines + within_warp;
  }
};

// Simple: plain data, then one released flag for the whole slice. For large messages.
template <class Content>
struct SimpleMailbox {
  using Unit = Content;
  static constexpr bool kIsLL = false;
  Channel& channel;

  static constexpr int unroll(int units) { return unroll_for(units); }

  INLINE void send(int peer, u32 index, const Unit& unit) const {
    store_unit(slot(peer, channel.step() + 1, channel.rank), index, unit);
  }

  INLINE void publish(u32 index, const Unit& unit) const {
    if (!is_pulled()) return push(*this, index, unit);
    store_unit(pulled_slot(channel.rank, channel.step() + 1), index, unit);
  }

  INLINE bool deliver() const {
    channel.signal(0, channel.ranks());
    return channel.agree() && channel.await(0, channel.ranks());
  }

  INLINE void receive(Mail mail, u32 index, PeerUnits<Unit>& units) const {
    for_peers(channel, [&](int nth, int peer) { receive_from(mail, peer, index, units[nth]); });
  }

  INLINE void receive_from(Mail mail, int sender, u32 index, Unit& unit) const {
    if (mail == Mail::replied && replies_in_place()) {
      return load_unit(slot(sender, channel.step() - 1, channel.rank), index, unit);
    }
    if (mail != Mail::sent && is_pulled()) {
      return load_unit(pulled_slot(sender, channel.step()), index, unit);
    }
    load_unit(slot(channel.rank, channel.step(), sender), index, unit);
  }

  INLINE void reply(u32 index, const Unit& unit) const {
    if (!replies_in_place()) return publish(index, unit);
    for_peers(channel, [&](int, int peer) {
      store_unit(slot(channel.rank, channel.step(), peer), index, unit);
    });
  }

  INLINE u32 receive_count() const { return channel.call.slice_units; }
  INLINE bool intact(u32) const { return true; }

 private:
  INLINE bool is_pulled() const {
    return is_pinned(channel.call) || (pulls(channel.call) && !kReplyInPlace);
  }

  // A reply then overwrites its question, whose sender is the next to write that slot.
  INLINE bool replies_in_place() const { return kReplyInPlace && !is_pinned(channel.call); }

  INLINE Slot slot(int owner, u32 step, int sender) const {
    return channel.simple_slot(owner, step % 2, sender);
  }

  // A slice that is pulled has its bank to itself, and so may be as large as all its slots.
  INLINE Slot pulled_slot(int sender, u32 step) const { return slot(sender, step, 0); }
};

// The first step of a round: a `transfer` of this rank's units to its peers, which are then
// delivered. A kernel of one pass opens its channel only here, so that two trips to memory overlap.
template <class Loaded, class Mailbox, class Load, class Send>
INLINE bool hand_out(const Mailbox& mailbox, u32 count, Load load, Send send) {
  if (kIsOnePass) {
    Loaded loaded;
    if (lane() < count) load(lane(), loaded);
    if (!mailbox.channel.open()) return false;
    if (lane() < count) send(lane(), loaded);
  } else {
    transfer<Loaded>(count, load, send);
  }
  return mailbox.deliver();
}

template <class Mailbox, class View>
INLINE bool publish_slice(const Mailbox& mailbox, u32 count, const View& source) {
  using Unit = typename Mailbox::Unit;
  return hand_out<Unit>(
      mailbox, count, [&](u32 index, Unit& unit) { unit = source.load(index); },
      [&](u32 index, const Unit& unit) { mailbox.publish(index, unit); });
}

// Sends each peer the slice that `view_for(peer)` shows.
template <class Mailbox, class ViewFor>
INLINE bool send_slices(const Mailbox& mailbox, ViewFor view_for) {
  using Unit = typename Mailbox::Unit;
  using Units = PeerUnits<Unit>;
  const Channel& channel = mailbox.channel;
  if (!Mailbox::kIsLL && !kInterleavesSlices) {
    for_peers(channel, [&](int, int peer) {
      const auto view = view_for(peer);
      transfer<Unit>(
          channel.call.slice_units, [&](u32 index, Unit& unit) { unit = view.load(index); },
          [&](u32 index, const Unit& unit) { mailbox.send(peer, index, unit); });
    });
    return mailbox.deliver();
  }
  return hand_out<Units>(
      mailbox, channel.call.slice_units,
      [&](u32 index, Units& units) {
        for_peers(channel, [&](int nth, int peer) { units[nth] = view_for(peer).load(index); });
      },
      [&](u32 index, const Units& units) {
        for_peers(channel, [&](int nth, int peer) { mailbox.send(peer, index, units[nth]); });
      });
}

template <class Mailbox, class View>
INLINE void receive_slice(const Mailbox& mailbox, Mail mail, int sender, const View& target) {
  using Unit = typename Mailbox::Unit;
  transfer<Unit, Mailbox::unroll(1)>(
      mailbox.receive_count(),
      [&](u32 index, Unit& unit) { mailbox.receive_from(mail, sender, index, unit); },
      [&](u32 index, const Unit& unit) {
        if (mailbox.intact(index)) target.store(index, unit);
      });
}

// Stores the slice that each peer has delivered in `view_for(peer)`.
template <class Mailbox, class ViewFor>
INLINE void receive_slices(const Mailbox& mailbox, Mail mail, ViewFor view_for) {
  using Units = PeerUnits<typename Mailbox::Unit>;
  const Channel& channel = mailbox.channel;
  if (!Mailbox::kIsLL && !kInterleavesSlices) {
    return for_peers(channel,
                     [&](int, int peer) { receive_slice(mailbox, mail, peer, view_for(peer)); });
  }
  transfer<Units, Mailbox::unroll(kPeerCapacity)>(
      mailbox.receive_count(),
      [&](u32 index, Units& units) { mailbox.receive(mail, index, units); },
      [&](u32 index, const Units& units) {
        if (!mailbox.intact(index)) return;
        for_peers(channel, [&](int nth, int peer) { view_for(peer).store(index, units[nth]); });
      });
}

// Reduces the slices that peers have delivered with this rank's, of which `own(index)` gives a
// unit, and passes each unit of the result to `finish(index, unit)`. Only feedback needs to know
// the slice's `first` unit.
template <class Reduction, class Mailbox, class Own, class Finish>
INLINE void reduce_delivered(const Mailbox& mailbox, Mail mail, Own own, Finish finish,
                             u64 first = 0) {
  using Unit = typename Reduction::Unit;
  struct Operands {
    Unit own;
    PeerUnits<Unit> received;
  };
  const Channel& channel = mailbox.channel;
  const SumEncoder<Reduction> encoder{channel.call, first};
  const bool may_load_beyond = !kIsOnePass && !feeds_back<Reduction>(channel.call);
  transfer<Operands, Mailbox::unroll(kRankCapacity)>(
      mailbox.receive_count(),
      [&](u32 index, Operands& operands) {
        if constexpr (!Reduction::kIsExact) operands.own = {};
        if (may_load_beyond || index < channel.call.slice_units) operands.own = own(index);
        mailbox.receive(mail, index, operands.received);
      },
      [&](u32 index, const Operands& operands) {
        if (!mailbox.intact(index)) return;
        // Each index is a constant once this is unrolled, so the units stay in registers.
        const auto total = Reduction::total_in_rank_order(channel.call, [&](int rank) {
          Unit unit = operands.own;
          if (rank < kPeerCapacity && rank < channel.rank) unit = operands.received[rank];
          if (rank > 0 && rank > channel.rank) unit = operands.received[rank - 1];
          return unit;
        });
        finish(index, encoder.result(index, total));
      });
}

}  // namespace allreduce
