// Seeded numbers. Each thread has its own: a shared generator would order the threads.
#pragma once

#include "layout.h"

namespace allreduce::races {

// SplitMix64's output function.
inline u64 scramble(u64 bits) {
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return bits ^ bits >> 31;
}

class Random {
 public:
  explicit Random(u64 seed) : state_(scramble(seed)) {}

  u64 next() { return scramble(state_ += 0x9E3779B97F4A7C15); }
  u32 below(u32 limit) { return next() % limit; }
  u32 between(u32 least, u32 most) { return least + below(most - least + 1); }
  bool one_in(u32 chances) { return below(chances) == 0; }

 private:
  u64 state_;
};

}  // namespace allreduce::races
