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
template <int kBits>
constexpr u32 kUnitBytes<Block<kBits>> = sizeof(Block<kBits>::codes) + sizeof(u16);
static_assert(kUnitBytes<Block<8>> == kQ8Bytes);

INLINE void load_unit(Slot slot, u32 index, Pack& pack) {
  pack = load_slot(slot.at<Pack>(index));
}

INLINE void store_unit(Slot slot, u32 index, const Pack& pack) {
  store_slot(slot.at<Pack>(index), pack);
}

// A warp's blocks lie together: their first lines, any second lines, and then their bounds. So
// neighbouring threads touch neighbouring bytes, and none is padding.
template <int kBits>
struct BlockAddresses {
  static constexpr int kLines = sizeof(Block<kBits>::codes) / sizeof(Line);
  Line* lines;
  u16* bound;

  INLINE BlockAddresses(Slot slot, u32 index) {
    const u32 member = index % kWarpSize, warp_offset = (index - member) * kUnitBytes<Block<kBits>>;
    lines = slot.at<Line>(member, warp_offset);
    bound = slot.at<u16>(member, warp_offset + kWarpSize * kLines * sizeof(Line));
  }
};

template <int kBits>
INLINE void load_unit(Slot slot, u32 index, Block<kBits>& block) {
  const BlockAddresses<kBits> at(slot, index);
  Several<Line, BlockAddresses<kBits>::kLines> lines;
  ALWAYS_UNROLL
  for (int i = 0; i < at.kLines; ++i) {
    lines[i] = read<Line>(at.lines + i * kWarpSize);
  }
  block = {bit_cast<decltype(block.codes)>(lines), read<u16>(at.bound)};
}

template <int kBits>
INLINE void store_unit(Slot slot, u32 index, const Block<kBits>& block) {
  const BlockAddresses<kBits> at(slot, index);
  const auto lines = bit_cast<Several<Line, BlockAddresses<kBits>::kLines>>(block.codes);
  ALWAYS_UNROLL
  for (int i = 0; i < at.kLines; ++i) {
    write(at.lines + i * kWarpSize, lines[i]);
  }
  write(at.bound, u16(block.bound));
}

// A partial sum is a unit, or a total, which may also need the `other` slot.

template <class Unit>
INLINE void load_partial(Slot slot, Slot, u32 index, Unit& unit) {
  load_unit(slot, index, unit);
}

template <class Unit>
INLINE void store_partial(Slot slot, Slot, u32 index, const Unit& unit) {
  store_unit(slot, index, unit);
}

// The vectors of a total take turns between the two slots.
template <int kWidth>
INLINE Pack* vector_of_partial(Slot slot, Slot other, u32 index, int vector) {
  return (vector % 2 ? other : slot).at<Pack>(index * ((kWidth + 1) / 2) + vector / 2);
}

template <class Number, int kWidth>
INLINE void load_partial(Slot slot, Slot other, u32 index, Several<Vector<Number>, kWidth>& total) {
  ALWAYS_UNROLL
  for (int i = 0; i < kWidth; ++i) {
    total[i] =
        bit_cast<Vector<Number>>(load_slot(vector_of_partial<kWidth>(slot, other, index, i)));
  }
}

template <class Number, int kWidth>
INLINE void store_partial(Slot slot, Slot other, u32 index,
                          const Several<Vector<Number>, kWidth>& total) {
  ALWAYS_UNROLL
  for (int i = 0; i < kWidth; ++i) {
    store_slot(vector_of_partial<kWidth>(slot, other, index, i), bit_cast<Pack>(total[i]));
  }
}

}  // namespace allreduce
