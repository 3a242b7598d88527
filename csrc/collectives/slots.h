// How units lie in a slot, or in a staging buffer.
#pragma once

#include "collectives/wire.h"

namespace allreduce {

INLINE void load_unit(const void* slot, u32 index, Pack& pack) {
  pack = load_slot(static_cast<const Pack*>(slot) + index);
}

INLINE void store_unit(void* slot, u32 index, const Pack& pack) {
  store_slot(static_cast<Pack*>(slot) + index, pack);
}

template <class Unit>
constexpr int kUnitBytes = sizeof(Unit);
template <>
constexpr int kUnitBytes<Block> = kQ8Bytes;

// A warp's blocks lie together: their first lines, their second lines, and then their bounds. So
// neighbouring threads touch neighbouring bytes, and none is padding.
struct BlockPlace {
  u32 lines[2];
  u32 bound;

  INLINE explicit BlockPlace(u32 index) {
    const u32 group = index / kWarpSize * kWarpSize * kQ8Bytes, member = index % kWarpSize;
    lines[0] = group + member * sizeof(Line);
    lines[1] = lines[0] + kWarpSize * sizeof(Line);
    bound = group + kWarpSize * kQ8Elements + member * sizeof(u16);
  }
};

INLINE void load_unit(const void* slot, u32 index, Block& block) {
  const BlockPlace place(index);
  const u8* bytes = static_cast<const u8*>(slot);
  const Several<Line, 2> lines{
      {read<Line>(bytes + place.lines[0]), read<Line>(bytes + place.lines[1])}};
  block = {bit_cast<decltype(block.codes)>(lines), read<u16>(bytes + place.bound)};
}

INLINE void store_unit(void* slot, u32 index, const Block& block) {
  const BlockPlace place(index);
  u8* bytes = static_cast<u8*>(slot);
  const auto lines = bit_cast<Several<Line, 2>>(block.codes);
  write(bytes + place.lines[0], lines[0]);
  write(bytes + place.lines[1], lines[1]);
  write(bytes + place.bound, u16(block.bound));
}

// A partial sum of 16-bit floats is two vectors, the second of which lies in the `other` slot.
template <class Unit>
INLINE void load_partial(const void* slot, const void*, u32 index, Unit& unit) {
  load_unit(slot, index, unit);
}

template <class Unit>
INLINE void store_partial(void* slot, void*, u32 index, const Unit& unit) {
  store_unit(slot, index, unit);
}

template <class Numbers, int kWidth>
INLINE void load_partial(const void* slot, const void* other, u32 index,
                         Several<Numbers, kWidth>& total) {
  total[0] = bit_cast<Numbers>(load_slot(static_cast<const Pack*>(slot) + index));
  if constexpr (kWidth == 2) {
    total[1] = bit_cast<Numbers>(load_slot(static_cast<const Pack*>(other) + index));
  }
}

template <class Numbers, int kWidth>
INLINE void store_partial(void* slot, void* other, u32 index,
                          const Several<Numbers, kWidth>& total) {
  store_unit(slot, index, bit_cast<Pack>(total[0]));
  if constexpr (kWidth == 2) store_unit(other, index, bit_cast<Pack>(total[1]));
}

}  // namespace allreduce
