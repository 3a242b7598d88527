// All that the harness knows of the kernels, so that a mutant needs only variants.cpp built again.
#pragma once

#include "layout.h"

namespace allreduce::races {

struct Variant {
  Kernel kernel;
  Collective collective;
  DType dtype;
  bool can_be_direct;
  void (*run)(const Call&);  // Null if this build leaves the kernel out.
};

extern const Variant kVariants[];
extern const u32 kVariantCount;

// Does for a call's pairs what the executor does. Its segments are set.
void tile_exchange(Call& call, Pair* pairs, u32 channels, u32 max_ll_units);

inline bool replies_in_place;
inline bool interleaves_slices;

}  // namespace allreduce::races
