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

inline bool replies_in_place;
inline bool interleaves_slices;

}  // namespace allreduce::races
