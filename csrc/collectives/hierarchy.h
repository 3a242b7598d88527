// The local work of a hierarchical call, whose bytes NCCL or MPI moves between groups of ranks.
// allreduce/backends/hierarchical.py plans it.
//
// The first members of each group are its *gateways*, and like gateways of all groups form a
// *rail*. A chunk has a slice for each rail, and a slice has *pieces* of `call.units` units. It
// goes:
//
//   deal              array -> the gateways' boxes
//   combine_members   box -> messages                    then the rails trade those
//   combine_groups    messages -> a message, or boxes    and perhaps trade again
//   hand_on           messages -> the members' boxes
//   collect           box -> array
//
// `call.rank` and `call.ranks` are those of the group.
#pragma once

#include "collectives/array.h"
#include "collectives/feedback.h"
#include "collectives/groups.h"

namespace allreduce {

// Calls `visit(piece, index)` for this thread's share of the units of so many pieces.
template <class Visit>
INLINE void for_pieces(const Call& call, u32 pieces, Visit visit) {
  const u32 units = call.units, stride = thread_group_count() * kThreadGroupSize;
  NO_UNROLL
  for (u32 i = thread_group_index() * kThreadGroupSize + lane(); i < pieces * units; i += stride) {
    visit(i / units, i % units);
  }
}

// Pieces of values that are whole lines. Those of a warp interleave, so that neighbouring threads
// touch neighbouring bytes.
template <class Value>
struct Pieces {
  static constexpr int kLines = sizeof(Value) / sizeof(Line);
  u8* first;
  u32 units;

  INLINE Value load(u32 piece, u32 index) const {
    if constexpr (kLockstepLanes == 1) return read<Value>(lines_of(piece, index));
    Several<Line, kLines> lines;
    ALWAYS_UNROLL
    for (int i = 0; i < kLines; ++i) {
      lines[i] = read<Line>(lines_of(piece, index) + i * kLockstepLanes);
    }
    return bit_cast<Value>(lines);
  }

  INLINE void store(u32 piece, u32 index, const Value& value) const {
    if constexpr (kLockstepLanes == 1) return write(lines_of(piece, index), value);
    const auto lines = bit_cast<Several<Line, kLines>>(value);
    ALWAYS_UNROLL
    for (int i = 0; i < kLines; ++i) {
      write(lines_of(piece, index) + i * kLockstepLanes, lines[i]);
    }
  }

 private:
  INLINE Line* lines_of(u32 piece, u32 index) const {
    const u32 within_warp = index % kLockstepLanes;
    return reinterpret_cast<Line*>(first) + (piece * units + index - within_warp) * kLines +
           within_warp;
  }
};

// The pieces that follow a message's envelope: units, or partial sums.
template <class Reduction>
struct Content {
  using Unit = typename Reduction::Unit;
  using Total = typename Reduction::Total;
  u8* first;
  u32 units;

  INLINE Content(const Call& call, u8* message)
      : first(message + kEnvelopeBytes), units(call.units) {}

  INLINE Unit load(u32 piece, u32 index) const {
    Unit unit;
    load_unit(Slot{first, 0}, piece * units + index, unit);
    return unit;
  }

  INLINE void store(u32 piece, u32 index, const Unit& unit) const {
    store_unit(Slot{first, 0}, piece * units + index, unit);
  }

  INLINE Total load_sum(u32 piece, u32 index) const {
    if constexpr (Reduction::kIsExact) return Pieces<Total>{first, units}.load(piece, index);
    return Reduction::widen(load(piece, index));
  }

  // On a lossy wire, what that drops goes to the feedback, if the call has any.
  INLINE void store_sum(u32 piece, u32 index, const Total& total,
                        Feedback<Reduction> feedback) const {
    if constexpr (Reduction::kIsExact) {
      Pieces<Total>{first, units}.store(piece, index, total);
    } else {
      const Unit unit = Reduction::narrow(total);
      if (has_feedback(feedback.call)) feedback.add_dropped(index, total, unit);
      store(piece, index, unit);
    }
  }
};

// Calls `visit(rail, piece, index, view, unit)` for a chunk of an array. The pieces of a whole are
// those of its segments, one for each rank. Within a group its elements travel unencoded.
template <class Format, class Visit>
INLINE void for_chunk(const Call& call, u32 array, u32 pieces, bool is_whole, Visit visit) {
  const ListView<Unencoded<Format>> flat(call, call.offset, array);
  for_pieces(call, call.hierarchy.rails * pieces, [&](u32 nth, u32 index) {
    const u32 rail = nth / pieces, piece = nth % pieces;
    if constexpr (Format::kIsExact) {
      if (is_whole) {
        const Array& whole = array_of(call, 1);
        const StridedView<Format> segment(whole, whole.base, call.offset, piece);
        return visit(rail, piece, index, segment, rail * call.units + index);
      }
    }
    visit(rail, piece, index, flat, nth * call.units + index);
  });
}

INLINE bool is_collective(const Call& call, Collective collective) {
  return call.header.signature.collective == collective;
}

INLINE bool is_ordered(const Call& call) {
  return call.header.signature.arithmetic == Arithmetic::ordered;
}

enum class Box { dealt, results };

template <class Value>
INLINE Pieces<Value> box_of(const Call& call, u32 member, Box box) {
  u8* const own = call.hierarchy.boxes + (2 * u32(box) + call.turn) * call.hierarchy.box_bytes;
  return {at_member(call, member, own), call.units};
}

// A gateway's box gets its slice from each member, and with it that member's feedback.
template <class Reduction>
INLINE void deal(const Call& call) {
  using Chunk = typename Reduction::Chunk;
  const auto send = [&](u32 rail, u32 piece, u32 index, const auto& view, u32 unit) {
    const u32 place = call.rank * call.hierarchy.pieces + piece;
    if constexpr (!Reduction::kIsExact) {
      if (has_feedback(call)) {
        const Feedback<Reduction> feedback{call, call.offset};
        const auto total = feedback.hand_over(unit, Reduction::total_of(view.load(unit)));
        return box_of<typename Reduction::Total>(call, rail, Box::dealt).store(place, index, total);
      }
    }
    box_of<Chunk>(call, rail, Box::dealt).store(place, index, view.load(unit));
  };
  const bool is_whole = is_collective(call, Collective::reduce_scatter);
  for_chunk<Reduction>(call, source_array(call), call.hierarchy.pieces, is_whole, send);
}

// Who reduces a piece of a slice: a rank's group, one group, or every group for itself.
INLINE Place owner_of(const Call& call, u32 piece) {
  const Hierarchy& hierarchy = call.hierarchy;
  if (is_collective(call, Collective::reduce_scatter)) return hierarchy.places[piece];
  return {u16(hierarchy.pieces > 1 ? piece : hierarchy.group), 0, 1};
}

// The feedback of one piece of this gateway's slice.
template <class Reduction>
INLINE Feedback<Reduction> feedback_of(const Call& call, u32 piece) {
  return {call, call.offset + (call.rank * call.hierarchy.pieces + piece) * call.units};
}

// Adds up the members' pieces, unrounded. Where rank order must be kept, it lines them up instead.
template <class Reduction>
INLINE void combine_members(const Call& call) {
  using Total = typename Reduction::Total;
  const Hierarchy& hierarchy = call.hierarchy;
  const Messages messages(call, TradeOf::terms);
  const Range members = hierarchy.adding_members;
  const auto chunks = box_of<typename Reduction::Chunk>(call, call.rank, Box::dealt);

  for_pieces(call, members.count ? hierarchy.pieces : 0, [&](u32 piece, u32 index) {
    const Place owner = owner_of(call, piece);
    const Content<Reduction> content(call, messages.to(owner.group));
    const auto place_of = [&](u32 nth) { return (members.first + nth) * hierarchy.pieces + piece; };
    const auto total_of = [&](u32 nth) {
      const Pieces<Total> totals{chunks.first, call.units};
      if (feeds_back<Reduction>(call)) return totals.load(place_of(nth), index);
      return Reduction::total_of(chunks.load(place_of(nth), index));
    };
    Total total;
    NO_UNROLL
    for (u32 nth = 0; nth < members.count; ++nth) {
      const u32 term = is_ordered(call) ? nth * owner.members + owner.member : owner.member;
      if constexpr (Reduction::kIsExact) {
        if (is_ordered(call)) {
          content.store(term, index, chunks.load(place_of(nth), index));
          continue;
        }
      }
      const Total next = total_of(nth);
      total = nth == 0 || is_ordered(call) ? next : Reduction::combine_totals(call, total, next);
      if (is_ordered(call) || nth + 1 == members.count) {
        content.store_sum(term, index, total, feedback_of<Reduction>(call, piece));
      }
    }
  });
  if (thread_group_index() != 0) return;
  NO_UNROLL
  for (u32 group = control_lane(); group < hierarchy.groups; group += kThreadGroupSize) {
    seal(call, messages.to(group));
  }
}

// Gives a result to all members: it goes into the box of each, or they pull it out of ours.
template <class Chunk>
INLINE void publish_result(const Call& call, u32 piece, u32 index, const Chunk& chunk) {
  if (pulls(call)) return box_of<Chunk>(call, call.rank, Box::results).store(piece, index, chunk);
  NO_UNROLL
  for (int member = 0; member < rank_count(call); ++member) {
    box_of<Chunk>(call, member, Box::results).store(piece, index, chunk);
  }
}

// Adds up the groups' terms of one unit, of the `owned` pieces that this gateway finishes.
template <class Reduction>
INLINE auto total_of_terms(const Call& call, u32 owned, u32 piece, u32 index) {
  const Hierarchy& hierarchy = call.hierarchy;
  const Messages messages(call, TradeOf::terms);
  const auto term = [&](u32 nth) {
    if (!is_ordered(call)) {
      const u32 group = hierarchy.adding_groups.first + nth;
      return Content<Reduction>(call, messages.from(group)).load_sum(piece, index);
    }
    const Place place = hierarchy.places[nth];
    const Content<Reduction> content(call, messages.from(place.group));
    return Reduction::widen(content.load(place.member * owned + piece, index));
  };
  const u32 terms = is_ordered(call) ? hierarchy.ranks : hierarchy.adding_groups.count;
  auto total = term(0);
  NO_UNROLL
  for (u32 nth = 1; nth < terms; ++nth) {
    total = Reduction::combine_totals(call, total, term(nth));
  }
  return total;
}

// Finishes this gateway's pieces, for the other groups or for its own members.
template <class Reduction>
INLINE void combine_groups(const Call& call) {
  using Chunk = typename Reduction::Chunk;
  const Hierarchy& hierarchy = call.hierarchy;
  const bool scatters = is_collective(call, Collective::reduce_scatter);
  const bool trades_results = !scatters && hierarchy.pieces > 1;
  const u32 owned = scatters ? call.ranks : 1;
  u8* const reply = Messages(call, TradeOf::results).from(hierarchy.group);
  if (thread_group_index() == 0) check_envelopes(call, TradeOf::terms);

  for_pieces(call, owned, [&](u32 piece, u32 index) {
    const auto total = total_of_terms<Reduction>(call, owned, piece, index);
    const auto result = Reduction::averaged(call, total, hierarchy.ranks);
    if (trades_results) {
      const auto unit = Reduction::narrow(result);
      if constexpr (!Reduction::kIsExact) {
        const auto feedback = feedback_of<Reduction>(call, hierarchy.group);
        if (has_feedback(call)) feedback.add_dropped(index, total, unit, hierarchy.ranks);
      }
      return Content<Reduction>(call, reply).store(0, index, unit);
    }
    const Chunk chunk = Reduction::chunk_of(result);
    if (!scatters) return publish_result(call, call.rank, index, chunk);
    box_of<Chunk>(call, piece, Box::results).store(call.rank, index, chunk);
  });
  if (thread_group_index() != 0) return;
  thread_group_sync();  // Any fault has been recorded by now.
  if (trades_results && control_lane() == 0) seal(call, reply);
}

// Gives the members the pieces that all groups have sent: results, or the parts of an allgather.
template <class Format>
INLINE void hand_on(const Call& call) {
  const bool gathers = is_collective(call, Collective::allgather);
  const TradeOf trade = gathers ? TradeOf::terms : TradeOf::results;
  const Messages messages(call, trade);
  const u32 pieces = gathers ? call.hierarchy.ranks : call.hierarchy.groups;
  if (thread_group_index() == 0) check_envelopes(call, trade);
  for_pieces(call, pieces, [&](u32 piece, u32 index) {
    const Place place = gathers ? call.hierarchy.places[piece] : Place{u16(piece), 0, 1};
    const auto unit = Content<Format>(call, messages.from(place.group)).load(place.member, index);
    publish_result(call, call.rank * pieces + piece, index, Format::decode(unit));
  });
}

// The only kernel that writes the array, and so the one that spares it after a fault.
template <class Format>
INLINE void collect(const Call& call) {
  if (has_failed(call)) return;
  const bool is_whole = is_collective(call, Collective::allgather);
  const u32 dealt = is_collective(call, Collective::reduce_scatter) ? 1 : call.hierarchy.pieces;
  const u32 pieces = is_whole ? call.hierarchy.ranks : dealt;
  const auto receive = [&](u32 rail, u32 piece, u32 index, const auto& view, u32 unit) {
    const auto box =
        box_of<typename Format::Chunk>(call, pulls(call) ? rail : call.rank, Box::results);
    view.store(unit, box.load(rail * pieces + piece, index));
  };
  for_chunk<Format>(call, 0, pieces, is_whole, receive);
}

// A small call on a GPU is bound by its launches. So one thread group does all that comes before
// its one trade, and one all that follows.

template <class Reduction>
INLINE void before_trade(const Call& call) {
  if (call.hierarchy.deals) deal<Reduction>(call);
  group_barrier(call);
  if (call.rank < call.hierarchy.rails) combine_members<Reduction>(call);
}

template <class Reduction>
INLINE void after_trade(const Call& call) {
  if (call.rank < call.hierarchy.rails) {
    const bool gathers = is_collective(call, Collective::allgather);
    gathers ? hand_on<Reduction>(call) : combine_groups<Reduction>(call);
  }
  thread_group_sync();
  group_barrier(call);
  if (call.hierarchy.collects) collect<Reduction>(call);
}

}  // namespace allreduce
