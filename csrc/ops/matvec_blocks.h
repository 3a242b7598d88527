// The mat-vec for quantised weights.
//
// A *slab* is a piece of a row for each lane of a warp. A warp keeps its slab of x in registers, as
// floats, and goes down the same slab of its team's share of the outputs. Blocks have odd sizes, so
// it copies them into shared memory, several steps ahead, and decodes them there.
#pragma once

#include "ops/async_copy.h"
#include "ops/matvec.h"
#include "quant/piece.h"

namespace allreduce::ops {

constexpr int kSlabValues = kWarpSize * kPieceValues;

// A slab of some rows, of which a step takes kOutputs. The rows' addresses and lengths are
// multiples of kRowAlignment.
template <class Format, int kRowAlignment, int kOutputs, int kStages>
class Slabs {
  static constexpr int kPieces = Format::kValues / kPieceValues;
  static constexpr int kBytes = kSlabValues / Format::kValues * Format::kBytes;
  // Copies are aligned, so a slab that is not comes with some bytes before it.
  static constexpr bool kIsSkewed = (kRowAlignment | kBytes) % sizeof(Sixteen);
  static constexpr int kChunks = (kBytes + 15) / sizeof(Sixteen) + kIsSkewed;
  static constexpr int kBlockAlignment =
      (kRowAlignment | Format::kBytes) & -(kRowAlignment | Format::kBytes);

 public:
  using Shared = Sixteen[kStages][kOutputs][kChunks];

  INLINE Slabs(Shared& stages, const u8* first_row, i64 row_step, u32 rows, u64 columns, u64 slab)
      : stages_(stages),
        start_(first_row + slab * kBytes),
        next_(start_ + lane_in<kWarpSize>() * sizeof(Sixteen)),
        row_step_(row_step),
        rows_(rows),
        bytes_(min(columns / Format::kValues * Format::kBytes - slab * kBytes, u64{kBytes})) {}

  // Steps are fetched in order.
  INLINE void fetch(u32 step) {
    UNROLL
    for (int output = 0; output < kOutputs; ++output, next_ += row_step_) {
      const u32 row = step * kOutputs + output;
      UNROLL
      for (int first = 0; first < kChunks; first += kWarpSize) {
        const u32 chunk = first + lane_in<kWarpSize>();
        const i32 rest = bytes_ + skew(row) - chunk * sizeof(Sixteen);
        if (row >= rows_ || rest <= 0) continue;
        copy_async(stages_[step % kStages][output][chunk],
                   next_ + first * sizeof(Sixteen) - skew(row), kIsSkewed ? min(rest, 16) : 16);
      }
    }
    end_batch_of_copies();
  }

  // This lane's piece. Past the end of the rows or the columns, it holds anything.
  INLINE auto decode(u32 step, int output) const {
    const u32 lane = lane_in<kWarpSize>();
    const u32 offset = skew(step * kOutputs + output) + lane / kPieces * Format::kBytes;
    return Format::decode(Bytes<kBlockAlignment>(stages_[step % kStages][output], offset),
                          lane % kPieces);
  }

 private:
  INLINE u32 skew(u32 row) const {
    return kIsSkewed ? (u32(u64(start_)) + row * u32(row_step_)) % sizeof(Sixteen) : 0;
  }

  Shared& stages_;
  const u8* const start_;
  const u8* next_;
  const i64 row_step_;
  const u32 rows_;
  const u32 bytes_;
};

// A lane's piece of a slab of x. The lanes read consecutive packs, and then swap them.
template <class Element>
INLINE Several<HalfPiece, 2> load_piece(const u8* x, u64 columns, u64 slab) {
  constexpr int kWidth = kGpuPackBytes / kSizeOf<Element>, kPacks = kPieceValues / kWidth;
  const u32 own = lane_in<kPacks>();
  auto packs = generate<kPacks>([&](int i) {
    const u32 place = (lane_in<kWarpSize>() - own + i) * kPieceValues + own * kWidth;
    const u64 column = min(slab * kSlabValues + place, columns - kWidth);
    return read<Pack<Element, kWidth>>(x + column * kSizeOf<Element>);
  });
  UNROLL
  for (int distance = 1; distance < kPacks; distance *= 2) {
    UNROLL
    for (int i = 0; i < 4 * kPacks; ++i) {
      if (i / 4 & distance) continue;
      u32 &lower = packs[i / 4].words[i % 4], &upper = packs[i / 4 | distance].words[i % 4];
      const u32 swapped = from_partner(own & distance ? lower : upper, distance);
      lower = own & distance ? swapped : lower;
      upper = own & distance ? upper : swapped;
    }
  }
  return bit_cast<Several<HalfPiece, 2>>(generate<kPacks>([&](int i) { return packs[i].widen(); }));
}

// A team is kTeamWarps warps, which take the slabs of a row in turn.
template <class Format, int kRowAlignment, int kTeamWarps, int kOutputs, int kStages, int kBatch,
          class Lookup, class Element>
struct BlockMatVec : Kernel {
  using Settings = MatVecSettings;
  using Work = Product<Lookup, Element>;
  using Weights = Slabs<Format, kRowAlignment, kOutputs, kStages>;
  using Totals = float[kLargestShare * kBatch];
  static constexpr int kResidentBlocks = 1, kTeam = kTeamWarps * kWarpSize;
  static constexpr int kSums = kOutputs * kBatch, kLanesASum = kWarpSize / kSums;

  struct Shared {
    typename Weights::Shared weights[kThreads / kWarpSize];
    Totals totals[kThreads / kWarpSize];
  };

  static INLINE void add_slab(Totals& totals, const Work& work, Weights weights, u32 outputs,
                              u64 columns, u64 slab) {
    UNROLL
    for (int step = 0; step < kStages; ++step)
      weights.fetch(step);
    const auto x =
        generate<kBatch>([&](int row) { return load_piece<Element>(work.x(row), columns, slab); });
    const auto sums_of_x = generate<2 * kBatch>([&](int i) { return sum_of(x[i / 2][i % 2]); });
    const u32 lane = lane_in<kWarpSize>();
    const bool is_inside = slab * kSlabValues + lane * kPieceValues < columns;

    NO_UNROLL
    for (u32 step = 0; step * kOutputs < outputs; ++step) {
      await_copies<kStages - 1>();
      __syncwarp();
      const auto pieces = generate<kOutputs>([&](int i) { return weights.decode(step, i); });
      __syncwarp();  // The stage is free once every lane has its pieces.
      weights.fetch(step + kStages);
      const float sum = deal_sums(generate<kSums>([&](int i) {
        const int row = i % kBatch;
        const auto& piece = pieces[i / kBatch];
        const float first = piece.dot(0, x[row][0], sums_of_x[2 * row], -0.0f);
        const float both = piece.dot(1, x[row][1], sums_of_x[2 * row + 1], first);
        return is_inside ? both : 0;
      }));
      if (lane % kLanesASum == 0) totals[step * kSums + lane / kLanesASum] += sum;
    }
  }

  static INLINE void run(const Addresses& start, const Walk& walk, const Settings& settings) {
    const Work work(start, walk, settings);
    Shared& shared = shared_memory<Shared>();
    // The shuffle tells the compiler that all that follows from this is the same in each lane.
    const u32 warp = __shfl_sync(~0u, threadIdx.x / kWarpSize, 0), team = warp / kTeamWarps;
    const u32 first = team * settings.share;
    const u32 outputs = min(work.outputs() - min(work.outputs(), u64{first}), u64{settings.share});
    UNROLL
    for (int i = 0; i < kLargestShare * kBatch; i += kWarpSize)
      shared.totals[warp][i + lane_in<kWarpSize>()] = 0;

    const u64 columns = settings.columns;
    for (u64 slab = warp % kTeamWarps; slab * kSlabValues < columns; slab += kTeamWarps) {
      const Weights weights(shared.weights[warp], work.weights(first),
                            settings.row_steps[Work::kWeights], outputs, columns, slab);
      add_slab(shared.totals[warp], work, weights, outputs, columns, slab);
    }
    __syncthreads();
    for (u32 i = lane_in<kTeam>(); i < outputs * kBatch; i += kTeam) {
      const auto totals =
          generate<kTeamWarps>([&](int j) { return shared.totals[team * kTeamWarps + j][i]; });
      work.set_result(i % kBatch, first + i / kBatch, sum_of(totals));
    }
  }
};

}  // namespace allreduce::ops
