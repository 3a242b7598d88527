// Reduces axes. An item is one result, or one part of it; the counter is that part's first pack.
#pragma once

#include "ops/row_group.h"

namespace allreduce::ops {

struct Sum {
  using Total = float;

  static INLINE float of(float value, u64) { return value; }
  static INLINE float combine(float a, float b) { return a + b; }
  static INLINE float finish(float total, float divisor) { return total / divisor; }
};

// A total is a value above the complement of its column, so that of equals the first is largest.
struct Largest {
  using Total = u64;

  static INLINE u64 of(float value, u64 column) { return u64{ordered(value)} << 32 | ~u32(column); }
  static INLINE u64 of(i64 partial, u64) { return partial; }
  static INLINE u64 combine(u64 a, u64 b) { return max(a, b); }
  static INLINE i64 finish(u64 total, float) { return total; }
};

struct Argmax : Largest {
  static INLINE i64 finish(u64 total, float) { return ~u32(total); }
};

template <class Policy, int kRowGroupSize, int kWidth, class Result, class Element>
struct Reduce : Kernel {
  using Settings = ReduceSettings;
  using Total = typename Policy::Total;
  static constexpr int kInFlight = kWidth > 1 ? 4 : 8;

  static INLINE void run(const Addresses& start, const TensorIterator& iter,
                         const Settings& settings) {
    const Addresses at = start.of_or_last(own_item<kRowGroupSize>(), iter);
    const u64 end = min(at.count(2) + settings.part_packs, settings.reduced.count);
    Total total = 0;
    for (u64 first = at.count(2) + lane_in<kRowGroupSize>(); first < end;
         first += kInFlight * kRowGroupSize) {
      const auto packs = generate<kInFlight>([&](int i) {
        return load<Element, kWidth>(
            at.of(min(first + i * kRowGroupSize, end - 1), settings.reduced)[1]);
      });
      Total batch = 0;
      UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const u64 pack = first + i * kRowGroupSize;
        Total own = Policy::of(packs[i][0], pack * kWidth);
        UNROLL
        for (int j = 1; j < kWidth; ++j) {
          own = Policy::combine(own, Policy::of(packs[i][j], pack * kWidth + j));
        }
        batch = Policy::combine(batch, pack < end ? own : 0);
      }
      total = Policy::combine(total, batch);
    }
    total = row_group_combine<kRowGroupSize>(
        total, [](Total a, Total b) { return Policy::combine(a, b); });
    if (lane_in<kRowGroupSize>() == 0 && own_item<kRowGroupSize>() < iter.count) {
      store<Result>(at[0], Policy::finish(total, settings.divisor));
    }
  }
};

}  // namespace allreduce::ops
