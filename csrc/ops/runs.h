// Sorted runs of a row. An *entry* is an element's key above its column: no two are equal, so any
// sort of them is stable.
#pragma once

#include "ops/row_group.h"

namespace allreduce::ops {

INLINE u64 make_entry(u32 key, u32 column) {
  return u64{key} << 32 | column;
}

// The last kernel of a sort stores only the columns.
template <bool kIsLast>
INLINE void store_entry(const Addresses& at, const SortSettings& settings, u32 place, u64 entry) {
  write<u64>(at[0] + place * settings.steps[0], kIsLast ? u32(entry) : entry);
}

}  // namespace allreduce::ops
