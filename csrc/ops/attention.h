// What the methods of attention share. An item is some rows of one KV head, and one part of its
// keys.
//
// Scores are scaled for powers of 2. A softmax is kept as its largest score, and the sum of the
// powers under that, and is rescaled when a larger one comes.
#pragma once

#include "ops/row_group.h"

namespace allreduce::ops {

struct WholeContext {};

// A block's work. Rows past the end repeat the last one.
template <class ResultType, class QueryType>
struct Heads {
  using Result = ResultType;
  using Query = QueryType;
  enum Operand { kResult, kQueries, kKeys, kValues, kLength, kFirstRow, kPart };

  const Addresses at;
  const AttentionSettings& settings;
  const i32 length;

  INLINE i32 rows() const {
    return settings.tokens * i32(settings.group.value) - i32(at.count(kFirstRow));
  }

  INLINE bool is_valid() const {
    return length >= (settings.causal ? settings.tokens : 1) && length <= settings.context;
  }

  // How many keys a row sees.
  INLINE i32 visible(i32 row) const {
    if (!is_valid()) return 0;
    return settings.causal ? length - settings.tokens + token_of(row) + 1 : length;
  }

  struct Range {
    i32 begin, end;
  };

  // This part of the keys that any of the first rows sees. It begins at a multiple of kStep.
  template <int kStep>
  INLINE Range part(i32 block_rows) const {
    const i32 keys = visible(block_rows - 1), steps = (keys + kStep - 1) / kStep;
    const auto edge = [&](u64 part) { return i32(divide(part * steps, settings.parts)) * kStep; };
    return {edge(at.count(kPart)), min(edge(at.count(kPart) + 1), keys)};
  }

  INLINE const u8* query(i32 row) const { return locate(kQueries, settings.queries, row); }
  INLINE u8* result(i32 row) const { return locate(kResult, settings.result, row); }
  INLINE const u8* key(i32 index) const { return at[kKeys] + index * settings.keys.token; }
  INLINE const u8* value(i32 index) const { return at[kValues] + index * settings.values.token; }

  // What turns a row's sums into its results. A part may have no keys; a whole row may not.
  INLINE float normalizer(float weight) const {
    if (!is_valid()) return missing<float>();
    return weight == 0 && settings.parts.value > 1 ? 0 : 1 / weight;
  }

  INLINE void set_weight(i32 row, float largest, float weight) const {
    if (settings.parts.value == 1) return;
    store<Result>(result(row) + settings.dim * sizeof(float), largest + log2f(weight));
  }

 private:
  INLINE i32 place_of(i32 row) const { return at.count(kFirstRow) + min(row, rows() - 1); }
  INLINE i32 token_of(i32 row) const { return divide(place_of(row), settings.group); }

  INLINE u8* locate(Operand operand, const HeadSteps& steps, i32 row) const {
    const i32 token = token_of(row), head = place_of(row) - token * i32(settings.group.value);
    return at[operand] + token * steps.token + head * steps.head;
  }
};

template <class Method, class Result, class Query, class Length>
struct Attention : Kernel {
  using Settings = AttentionSettings;
  using Shared = typename Method::Shared;
  using Work = Heads<Result, Query>;
  static constexpr int kResidentBlocks = Method::kResidentBlocks;

  static INLINE void run(const Addresses& start, const TensorIterator& iter,
                         const Settings& settings) {
    const Addresses at = start.of(blockIdx.x, iter);
    i32 length = settings.context;
    if constexpr (!kIsSame<Length, WholeContext>) {
      const u64 given = i64{load<Length>(at[Work::kLength])};
      length = given <= settings.context ? given : 0;
    }
    Method::run(Work{at, settings, length});
  }
};

// The softmax of one element of a row, over some of its keys.
struct Weighted {
  float largest = kLowestFloat;
  float weight = 0;
  float sum = 0;

  template <int kCount>
  INLINE void add(const Several<Weighted, kCount>& others) {
    const float larger =
        max_of(generate<kCount>([&](int i) { return others[i].largest; }), largest);
    const float fade = fast_exp2(largest - larger);
    largest = larger, weight *= fade, sum *= fade;
    UNROLL
    for (int i = 0; i < kCount; ++i) {
      const float share = fast_exp2(others[i].largest - largest);
      weight = fmaf(share, others[i].weight, weight);
      sum = fmaf(share, others[i].sum, sum);
    }
  }
};

// Joins the results of the parts of the keys. An item is an element of a row for each lane, and the
// counter the first of them. Each part has `dim` results, then the logarithm of their weight. The
// warps take the parts in turn.
template <class Result, int kInFlight>
struct JoinParts : Kernel {
  using Settings = AttentionSettings;
  static constexpr int kWarps = kThreads / kWarpSize;
  using Shared = Several<Weighted, kWarps>[kWarpSize];

  static INLINE void run(const Addresses& start, const TensorIterator& iter,
                         const Settings& settings) {
    const Addresses at = start.of(blockIdx.x, iter);
    const i32 parts = settings.parts.value, lane = lane_in<kWarpSize>();
    const i32 element = at.count(2) + lane, warp = threadIdx.x / kWarpSize;
    Weighted own;
    for (i32 first = warp; first < parts; first += kInFlight * kWarps) {
      own.add(generate<kInFlight>([&](int i) {
        const i32 part = first + i * kWarps;
        const u8* const partial = at[1] + min(part, parts - 1) * settings.part_step;
        const float logarithm = load<float32>(partial + settings.dim * sizeof(float));
        return Weighted{part < parts ? logarithm : -infinity(), 1,
                        load<float32>(partial + min(element, settings.dim - 1) * sizeof(float))};
      }));
    }
    auto& of_warps = shared_memory<Shared>()[lane];
    of_warps[warp] = own;
    __syncthreads();
    if (warp || element >= settings.dim) return;
    Weighted all;
    all.add(of_warps);
    store<Result>(at[0] + element * settings.result.element, all.sum / all.weight);
  }
};

}  // namespace allreduce::ops
