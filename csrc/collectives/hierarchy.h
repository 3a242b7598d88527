// The local work of a hierarchical call, whose bytes NCCL or MPI moves between groups of ranks.
// allreduce/backends/hierarchical.py plans it. No kernel here waits.
//
// The first members of each group are its *carriers*, and like carriers of all groups form a
// *rail*. A chunk has a slice for each rail, and a slice has *pieces* of `call.units` units. It
// goes:
//
//   deal              array -> the carriers' boxes
//   combine_members   box -> messages                    then the rails trade those
//   combine_groups    messages -> a message, or boxes    and perhaps trade again
//   hand_on           messages -> the members' boxes
//   collect           box -> array
//
// A kernel reads `call.buffer` and writes `call.own`. `call.rank` is a rank's place in its group,
// and `call.ranks` counts the whole job.
#pragma once

#include "collectives/array.h"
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

  INLINE void store_sum(u32 piece, u32 index, const Total& total) const {
    if constexpr (Reduction::kIsExact)
      return Pieces<Total>{first, units}.store(piece, index, total);
    store(piece, index, Reduction::narrow(total));
  }
};

// Within a group the array's own elements travel, whatever the wire.
template <class Format>
struct Unencoded : Format {
  using Unit = typename Format::Chunk;

  static INLINE Unit encode(const Unit& chunk) { return chunk; }
  static INLINE const Unit& decode(const Unit& chunk) { return chunk; }
};

// Calls `visit(rail, piece, index, view, unit)` for a chunk of an array. The pieces of a whole are
// those of its segments, one for each rank.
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

// A carrier's box gets its slice from each member.
template <class Format>
INLINE void deal(const Call& call) {
  const u32 pieces = call.hierarchy.pieces;
  const bool is_whole = call.header.signature.collective == Collective::reduce_scatter;
  const auto send = [&](u32 rail, u32 piece, u32 index, const auto& view, u32 unit) {
    const Pieces<typename Format::Chunk> box{at_member(call, rail, call.own), call.units};
    box.store(call.rank * pieces + piece, index, view.load(unit));
  };
  for_chunk<Format>(call, source_array(call), pieces, is_whole, send);
}

// Who reduces a piece of a slice: a rank's group, one group, or every group for itself.
INLINE Place owner_of(const Call& call, u32 piece) {
  const Hierarchy& hierarchy = call.hierarchy;
  if (call.header.signature.collective == Collective::reduce_scatter)
    return hierarchy.places[piece];
  return {u16(hierarchy.pieces > 1 ? piece : hierarchy.group), 0, 1};
}

// Adds up the members' pieces, unrounded. Where rank order must be kept, it lines them up instead.
template <class Reduction>
INLINE void combine_members(const Call& call) {
  const Hierarchy& hierarchy = call.hierarchy;
  const Pieces<typename Reduction::Chunk> box{call.buffer, call.units};
  const Messages messages{call, call.own};
  const Range members = hierarchy.adding_members;
  for_pieces(call, members.count ? hierarchy.pieces : 0, [&](u32 piece, u32 index) {
    const Place owner = owner_of(call, piece);
    const Content<Reduction> content(call, messages.to(owner.group));
    const auto chunk_of = [&](u32 nth) {
      return box.load((members.first + nth) * hierarchy.pieces + piece, index);
    };
    if (call.header.signature.arithmetic == Arithmetic::ordered) {
      NO_UNROLL
      for (u32 nth = 0; nth < members.count; ++nth) {
        content.store(nth * owner.members + owner.member, index, Reduction::encode(chunk_of(nth)));
      }
      return;
    }
    auto total = Reduction::total_of(chunk_of(0));
    NO_UNROLL
    for (u32 nth = 1; nth < members.count; ++nth) {
      total = Reduction::combine_totals(call, total, Reduction::total_of(chunk_of(nth)));
    }
    content.store_sum(owner.member, index, total);
  });
  if (thread_group_index() != 0) return;
  NO_UNROLL
  for (u32 group = lane(); group < hierarchy.groups; group += kThreadGroupSize) {
    seal(call, messages.to(group));
  }
}

// Gives a result to all members: it goes into the box of each, or they pull it out of ours.
template <class Chunk>
INLINE void publish_result(const Call& call, u32 piece, u32 index, const Chunk& chunk) {
  if (pulls(call)) return Pieces<Chunk>{call.own, call.units}.store(piece, index, chunk);
  NO_UNROLL
  for (u32 member = 0; member < call.hierarchy.members; ++member) {
    Pieces<Chunk>{at_member(call, member, call.own), call.units}.store(piece, index, chunk);
  }
}

// Finishes the pieces that this carrier owns.
template <class Reduction>
INLINE void combine_groups(const Call& call) {
  using Chunk = typename Reduction::Chunk;
  const Hierarchy& hierarchy = call.hierarchy;
  const Messages messages{call, call.buffer};
  const bool scatters = call.header.signature.collective == Collective::reduce_scatter;
  const bool is_ordered = call.header.signature.arithmetic == Arithmetic::ordered;
  const bool trades_results = !scatters && hierarchy.pieces > 1;
  const u32 owned = scatters ? hierarchy.members : 1;
  u8* const reply = Messages{call, call.own}.from(hierarchy.group);

  for_pieces(call, owned, [&](u32 piece, u32 index) {
    const auto term = [&](u32 nth) {
      if (!is_ordered) {
        const u32 group = hierarchy.adding_groups.first + nth;
        return Content<Reduction>(call, messages.from(group)).load_sum(piece, index);
      }
      const Place place = hierarchy.places[nth];
      const Content<Reduction> content(call, messages.from(place.group));
      return Reduction::widen(content.load(place.member * owned + piece, index));
    };
    auto total = term(0);
    NO_UNROLL
    for (u32 nth = 1; nth < (is_ordered ? call.ranks : hierarchy.adding_groups.count); ++nth) {
      total = Reduction::combine_totals(call, total, term(nth));
    }
    total = Reduction::averaged(call, total);
    if (trades_results) {
      return Content<Reduction>(call, reply).store(0, index, Reduction::narrow(total));
    }
    const Chunk result = Reduction::chunk_of(total);
    if (!scatters) return publish_result(call, call.rank, index, result);
    Pieces<Chunk>{at_member(call, piece, call.own), call.units}.store(call.rank, index, result);
  });
  if (thread_group_index() != 0) return;
  check_envelopes(call, messages);
  if (trades_results && lane() == 0) seal(call, reply);
}

// Gives the members the pieces that all groups have sent: results, or the parts of an allgather.
template <class Format>
INLINE void hand_on(const Call& call) {
  const Messages messages{call, call.buffer};
  const bool gathers = call.header.signature.collective == Collective::allgather;
  const u32 pieces = gathers ? call.ranks : call.hierarchy.groups;
  for_pieces(call, pieces, [&](u32 piece, u32 index) {
    const Place place = gathers ? call.hierarchy.places[piece] : Place{u16(piece), 0, 1};
    const auto unit = Content<Format>(call, messages.from(place.group)).load(place.member, index);
    publish_result(call, call.rank * pieces + piece, index, Format::decode(unit));
  });
  if (thread_group_index() == 0) check_envelopes(call, messages);
}

// The only kernel that writes the array, and so the one that spares it after a fault.
template <class Format>
INLINE void collect(const Call& call) {
  if (has_failed(call)) return;
  const Collective collective = call.header.signature.collective;
  const bool is_whole = collective == Collective::allgather;
  const u32 pieces = is_whole                                   ? call.ranks
                     : collective == Collective::reduce_scatter ? 1
                                                                : call.hierarchy.pieces;
  const auto receive = [&](u32 rail, u32 piece, u32 index, const auto& view, u32 unit) {
    u8* const box = pulls(call) ? at_member(call, rail, call.buffer) : call.buffer;
    view.store(unit,
               Pieces<typename Format::Chunk>{box, call.units}.load(rail * pieces + piece, index));
  };
  for_chunk<Format>(call, 0, pieces, is_whole, receive);
}

}  // namespace allreduce
