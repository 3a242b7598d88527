// How units lie in a slot, or in a staging buffer.
#pragma once

#include "collectives/wire.h"

namespace allreduce {

// Offsets stay 32-bit until the last addition, which saves registers.
struct Slot {
  u8* base;
  u32 offset;

  template <class Value>
  INLINE Value* at(u32 index, u32 skipped_bytes = 0) const {
    return reinterpret_cast<Value*>(base + (offset + skipped_bytes + index * u32(sizeof(Value))));
  }
};

template <class Unit>
constexpr u32 kUnitBytes = sizeof(Unit);
template <>
constexpr u32 kUnitBytes<Block> = kQ8Bytes;

INLINE void load_unit(Slot slot, u32 index, Pack& pack) {
  pack = load_slot(slot.at<Pack>(index));
}

INLINE void store_unit(Slot slot, u32 index, const Pack& pack) {
  store_slot(slot.at<Pack>(index), pack);
}

// A warp's blocks lie together: their first lines, their second lines, and then their bounds. So
// neighbouring threads touch neighbouring bytes, and none is padding.
struct BlockAddresses {
  Line* lines;
  u16* bound;

  INLINE BlockAddresses(Slot slot, u32 index) {
    const u32 member = index % kWarpSize, warp_offset = (index - member) * kQ8Bytes;
    lines = slot.at<Line>(member, warp_offset);
    bound = slot.at<u16>(member, warp_offset + kWarpSize * kQ8Elements);
  }
};

INLINE void load_unit(Slot slot, u32 index, Block& block) {
  const BlockAddresses at(slot, index);
  const Several<Line, 2> lines{{read<Line>(at.lines), read<Line>(at.lines + kWarpSize)}};
  block = {bit_cast<decltype(block.codes)>(lines), read<u16>(at.bound)};
}

INLINE void store_unit(Slot slot, u32 index, const Block& block) {
  const BlockAddresses at(slot, index);
  const auto lines = bit_cast<Several<Line, 2>>(block.codes);
  write(at.lines, lines[0]);
  write(at.lines + kWarpSize, lines[1]);
  write(at.bound, u16(block.bound));
}

// A partial sum is a unit, or a total. A total's second vector, if it has one, lies in `other`.

template <class Unit>
INLINE void load_partial(Slot slot, Slot, u32 index, Unit& unit) {
  load_unit(slot, index, unit);
}

template <class Unit>
INLINE void store_partial(Slot slot, Slot, u32 index, const Unit& unit) {
  store_unit(slot, index, unit);
}

template <class Number, int kWidth>
INLINE void load_partial(Slot slot, Slot other, u32 index, Several<Vector<Number>, kWidth>& total) {
  static_assert(kWidth <= 2, "a partial sum has two slots at most");
  total[0] = bit_cast<Vector<Number>>(load_slot(slot.at<Pack>(index)));
  if constexpr (kWidth == 2) total[1] = bit_cast<Vector<Number>>(load_slot(other.at<Pack>(index)));
}

template <class Number, int kWidth>
INLINE void store_partial(Slot slot, Slot other, u32 index,
                          const Several<Vector<Number>, kWidth>& total) {
  store_unit(slot, index, bit_cast<Pack>(total[0]));
  if constexpr (kWidth == 2) store_unit(other, index, bit_cast<Pack>(total[1]));
}

}  // namespace allreduce
