// Attention for a few rows, in any type and layout. Each row group takes every so many keys, with a
// slice of the dim in each lane, and keeps its own softmax until the end.
#pragma once

#include "ops/attention.h"

namespace allreduce::ops {

template <class Cached, int kRowGroupSize, int kWidth, int kPacks, int kRows>
struct ScalarAttention {
  static constexpr int kRowGroups = kThreads / kRowGroupSize, kSlice = kPacks * kWidth;
  static constexpr int kInFlight = kPacks > 2 ? 1 : 4 / kPacks;  // Keys, and as many values.
  static constexpr int kResidentBlocks = 4;
  using Slice = Floats<kSlice>;
  using Loaded = Several<Pack<Cached, kWidth>, kPacks>;

  struct Shared {
    float sums[kRowGroups][kRows][kRowGroupSize * kSlice];
    float largest[kRowGroups][kRows];
    float weights[kRowGroups][kRows];
  };

  struct Softmax {
    float largest = kLowestFloat;
    float weight = 0;
    Slice sums = {};

    INLINE void add(const Floats<kInFlight>& scores, const Several<Slice, kInFlight>& values) {
      const float larger = max_of(scores, largest), fade = fast_exp2(largest - larger);
      const auto powers = generate<kInFlight>([&](int i) { return fast_exp2(scores[i] - larger); });
      largest = larger;
      weight = fmaf(weight, fade, sum_of(powers));
      UNROLL
      for (int j = 0; j < kSlice; ++j) {
        sums[j] *= fade;
        UNROLL
        for (int i = 0; i < kInFlight; ++i)
          sums[j] = fmaf(powers[i], values[i][j], sums[j]);
      }
    }
  };

  static INLINE i32 element_of(int place) {
    return (place / kWidth * kRowGroupSize + lane_in<kRowGroupSize>()) * kWidth + place % kWidth;
  }

  static INLINE Loaded load_slice(const u8* head, i64 step, i32 dim) {
    return generate<kPacks>([&](int i) {
      const i32 element = element_of(i * kWidth);
      const u8* const address = head + element * (kWidth > 1 ? kSizeOf<Cached> : step);
      return element < dim ? read<Pack<Cached, kWidth>>(address) : Pack<Cached, kWidth>{};
    });
  }

  static INLINE Several<Slice, kInFlight> widen(const Several<Loaded, kInFlight>& loaded) {
    return bit_cast<Several<Slice, kInFlight>>(generate<kInFlight * kPacks>(
        [&](int i) { return loaded[i / kPacks][i % kPacks].widen(); }));
  }

  template <class Work>
  static INLINE void run(const Work& work) {
    const AttentionSettings& settings = work.settings;
    const auto queries = generate<kRows>([&](int row) {
      const u8* const head = work.query(row);
      return generate<kSlice>([&](int i) {
        const i32 element = min(element_of(i), settings.dim - 1);
        const float query = load<typename Work::Query>(head + element * settings.queries.element);
        return element_of(i) < settings.dim ? query * settings.log2_scale : 0;
      });
    });
    const auto [begin, end] = work.template part<kRowGroups * kInFlight>(kRows);
    const auto ends =
        generate<kRows>([&, end = end](int row) { return min(work.visible(row), end); });

    Several<Softmax, kRows> softmaxes;
    for (i32 base = begin; base < end; base += kRowGroups * kInFlight) {
      const i32 first = base + threadIdx.x / kRowGroupSize, last = end - 1;
      const auto loaded_keys = generate<kInFlight>([&](int i) {
        return load_slice(work.key(min(first + i * kRowGroups, last)), settings.keys.element,
                          settings.dim);
      });
      const auto loaded_values = generate<kInFlight>([&](int i) {
        return load_slice(work.value(min(first + i * kRowGroups, last)), settings.values.element,
                          settings.dim);
      });
      const auto keys = widen(loaded_keys);
      const auto dots = row_group_sum<kRowGroupSize>(generate<kRows * kInFlight>([&](int i) {
        float dot = 0;
        UNROLL
        for (int j = 0; j < kSlice; ++j)
          dot = fmaf(queries[i / kInFlight][j], keys[i % kInFlight][j], dot);
        return dot;
      }));
      const auto values = widen(loaded_values);
      UNROLL
      for (int row = 0; row < kRows; ++row) {
        const auto scores = generate<kInFlight>([&](int i) {
          return first + i * kRowGroups < ends[row] ? dots[row * kInFlight + i] : -infinity();
        });
        softmaxes[row].add(scores, values);
      }
    }
    join_row_groups(work, softmaxes);
  }

  template <class Work>
  static INLINE void join_row_groups(const Work& work, const Several<Softmax, kRows>& softmaxes) {
    Shared& shared = shared_memory<Shared>();
    const u32 own = threadIdx.x / kRowGroupSize;
    UNROLL
    for (int row = 0; row < kRows; ++row) {
      UNROLL
      for (int i = 0; i < kSlice; ++i)
        shared.sums[own][row][element_of(i)] = softmaxes[row].sums[i];
      if (lane_in<kRowGroupSize>()) continue;
      shared.largest[own][row] = softmaxes[row].largest;
      shared.weights[own][row] = softmaxes[row].weight;
    }
    __syncthreads();
    for (i32 element = threadIdx.x; element < work.settings.dim; element += kThreads) {
      UNROLL
      for (int row = 0; row < kRows; ++row) {
        if (row >= work.rows()) break;
        Weighted all;
        for (int first = 0; first < kRowGroups; first += 4) {
          all.add(generate<4>([&](int i) {
            return Weighted{shared.largest[first + i][row], shared.weights[first + i][row],
                            shared.sums[first + i][row][element]};
          }));
        }
        store<typename Work::Result>(work.result(row) + element * work.settings.result.element,
                                     all.sum * work.normalizer(all.weight));
        if (element == 0) work.set_weight(row, all.largest, all.weight);
      }
    }
  }
};

}  // namespace allreduce::ops
