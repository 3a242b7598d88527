// Computes a formula for each element. An item is a pack.
#pragma once

#include "ops/formula.h"

namespace allreduce::ops {

template <int kWidth, int kInFlight, class Lookup, class Result, class Formula>
struct Map : Kernel {
  using Settings = MapSettings;
  using Stored = Pack<Result, kWidth>;

  static INLINE void run(const Addresses& start, const TensorIterator& iter,
                         const Settings& settings) {
    const u64 first = u64{blockIdx.x} * kThreads * kInFlight + threadIdx.x;
    Several<u8*, kInFlight> targets;
    Several<Stored, kInFlight> results;
    Several<bool, kInFlight> is_found;
    UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      Addresses at = start.of_or_last(first + i * kThreads, iter);
      is_found[i] = Lookup::follow(at, settings.lookup);
      targets[i] = at[0];
      results[i] = Stored::of(Formula::template values<kWidth>(at));
    }
    UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kThreads >= iter.count || (Lookup::kMovesResult && !is_found[i])) continue;
      write(targets[i], is_found[i] ? results[i] : missing<Stored>());
    }
  }
};

}  // namespace allreduce::ops
