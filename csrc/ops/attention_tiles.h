// Attention on tensor cores, for arrays whose heads are contiguous and aligned. Each warp takes 16
// rows, and the block copies tiles of keys and values into shared memory, one while it multiplies
// the other.
#pragma once

#include "ops/async_copy.h"
#include "ops/attention.h"
#include "ops/tensor_cores.h"

namespace allreduce::ops {

template <class Element, int kDim>
struct TensorCoreAttention {
  static constexpr int kWarpRows = 16, kKeys = 64, kChunks = kDim / 8, kResidentBlocks = 3;

  // The padding spreads the rows of a matrix over the banks.
  using Tile = Sixteen[kKeys][kChunks + 1];

  struct Shared {
    Tile keys;
    Tile values;
  };

  // For each 8 columns, two of a lane's upper row and two of its lower one.
  template <int kColumns>
  using Sums = Several<Floats<4>, kColumns / 8>;

  static INLINE u32 lane() { return lane_in<kWarpSize>(); }
  static INLINE i32 own_row(int lower) {
    return threadIdx.x / kWarpSize * kWarpRows + lane() / 4 + 8 * lower;
  }
  static INLINE i32 own_column(int eighth, int second) {
    return 8 * eighth + lane() % 4 * 2 + second;
  }

  // Past the end, where the cache may hold anything, a tile is cleared.
  static INLINE void fetch(Tile& tile, const u8* first, i64 step, i32 count) {
    constexpr int kKeysATurn = kThreads / kChunks;
    const i32 key = threadIdx.x / kChunks, chunk = threadIdx.x % kChunks;
    const u8* source = first + key * step + chunk * sizeof(Sixteen);
    if (count >= kKeys) {
      UNROLL
      for (int i = 0; i < kKeys; i += kKeysATurn, source += kKeysATurn * step)
        copy_async(tile[key + i][chunk], source);
    } else if (count > 0) {
      NO_UNROLL
      for (int i = key; i < kKeys; i += kKeysATurn, source += kKeysATurn * step)
        copy_async(tile[i][chunk], i < count ? source : first, i < count);
    }
    end_batch_of_copies();
  }

  static INLINE Sums<kKeys> score(const Several<Fragment, kDim / 16>& queries, const Tile& keys) {
    Sums<kKeys> scores = {};
    UNROLL
    for (int depth = 0; depth < kDim / 16; ++depth) {
      UNROLL
      for (int i = 0; i < kKeys / 16; ++i) {
        const Fragment right = load_fragment<false>(
            &keys[16 * i + lane() / 16 * 8 + lane() % 8][2 * depth + lane() / 8 % 2]);
        multiply_add<Element>(scores[2 * i], queries[depth], right[0], right[1]);
        multiply_add<Element>(scores[2 * i + 1], queries[depth], right[2], right[3]);
      }
    }
    return scores;
  }

  static INLINE void mix(Sums<kDim>& sums, const Sums<kKeys>& powers, const Tile& values) {
    UNROLL
    for (int depth = 0; depth < kKeys / 16; ++depth) {
      const Fragment left = generate<4>([&](int i) {
        const Floats<4>& eighth = powers[2 * depth + i / 2];
        return Element::narrow(eighth[i % 2 * 2], eighth[i % 2 * 2 + 1]);
      });
      UNROLL
      for (int i = 0; i < kDim / 16; ++i) {
        const Fragment right =
            load_fragment<true>(&values[16 * depth + lane() % 16][2 * i + lane() / 16]);
        multiply_add<Element>(sums[2 * i], left, right[0], right[1]);
        multiply_add<Element>(sums[2 * i + 1], left, right[2], right[3]);
      }
    }
  }

  // One of a lane's two rows. Four lanes share it, and each has its own share of the weight.
  struct Softmax {
    float largest = kLowestFloat;
    float weight = 0;

    // Turns the row's scores into powers, and rescales its sums.
    INLINE void add(int lower, Sums<kKeys>& scores, Sums<kDim>& sums, i32 visible, float scale) {
      auto own =
          generate<kKeys / 4>([&](int i) { return scores[i / 2][2 * lower + i % 2] * scale; });
      if (visible < kKeys) {
        own = generate<kKeys / 4>(
            [&](int i) { return own_column(i / 2, i % 2) < visible ? own[i] : -infinity(); });
      }
      const float larger = row_group_max<4>(max_of(own, largest)),
                  fade = fast_exp2(largest - larger);
      own = generate<kKeys / 4>([&](int i) { return fast_exp2(own[i] - larger); });
      largest = larger;
      weight = fmaf(weight, fade, sum_of(own));
      UNROLL
      for (int i = 0; i < kKeys / 4; ++i)
        scores[i / 2][2 * lower + i % 2] = own[i];
      UNROLL
      for (int i = 0; i < kDim / 4; ++i)
        sums[i / 2][2 * lower + i % 2] *= fade;
    }
  };

  template <class Work>
  static INLINE void run(const Work& work) {
    const AttentionSettings& settings = work.settings;
    Shared& shared = shared_memory<Shared>();
    const auto [begin, end] = work.template part<kKeys>(kThreads / kWarpSize * kWarpRows);
    const auto fetch_keys = [&, end = end](i32 first) {
      fetch(shared.keys, work.key(first), settings.keys.token, end - first);
    };
    const auto fetch_values = [&, end = end](i32 first) {
      fetch(shared.values, work.value(first), settings.values.token, end - first);
    };
    fetch_keys(begin);
    const u8* const heads[] = {work.query(own_row(0)), work.query(own_row(1))};
    const auto queries = generate<kDim / 16>([&](int depth) {
      return generate<4>([&](int i) {
        return read<u32>(heads[i % 2] + own_column(2 * depth + i / 2, 0) * kSizeOf<Element>);
      });
    });
    const i32 visible[] = {work.visible(own_row(0)), work.visible(own_row(1))};

    Sums<kDim> sums = {};
    Softmax softmaxes[2];
    for (i32 first = begin; first < end; first += kKeys) {
      __syncthreads();
      fetch_values(first);
      await_copies<1>();
      __syncthreads();
      Sums<kKeys> scores = score(queries, shared.keys);
      __syncthreads();
      fetch_keys(first + kKeys);
      UNROLL
      for (int lower = 0; lower < 2; ++lower) {
        softmaxes[lower].add(lower, scores, sums, visible[lower] - first, settings.log2_scale);
      }
      await_copies<1>();
      __syncthreads();
      mix(sums, scores, shared.values);
    }

    UNROLL
    for (int lower = 0; lower < 2; ++lower) {
      const float weight = row_group_sum<4>(softmaxes[lower].weight),
                  scale = work.normalizer(weight);
      if (own_row(lower) >= work.rows()) continue;
      using Result = typename Work::Result;
      u8* const head = work.result(own_row(lower));
      UNROLL
      for (int i = 0; i < kDim / 8; ++i) {
        store<Result, 2>(head + own_column(i, 0) * kSizeOf<Result>,
                         {sums[i][2 * lower] * scale, sums[i][2 * lower + 1] * scale});
      }
      if (lane() % 4 == 0) work.set_weight(own_row(lower), softmaxes[lower].largest, weight);
    }
  }
};

}  // namespace allreduce::ops
