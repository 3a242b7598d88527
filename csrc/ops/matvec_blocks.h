// The mat-vec for quantised weights. A warp keeps a slab of x in registers, as floats, and goes
// down the same slab of its row group's share of the lines.
#pragma once

#include "ops/matvec.h"
#include "ops/slabs.h"

namespace allreduce::ops {

// Some slabs of a row of x, with zeros past its end. The block reads them in whole lines, and deals
// out the pieces through shared memory.
template <class Element, int kSlabs>
struct SlabsOfX {
  static constexpr int kWidth = kGpuPackBytes / kSizeOf<Element>, kPacks = kPieceValues / kWidth;
  static constexpr int kCount = kSlabs * kWarpSize * kPacks;
  static constexpr int kTurns = (kCount + kThreads - 1) / kThreads;
  using Packed = Pack<Element, kWidth>;
  using Shared = Packed[kSlabs * kWarpSize][kPacks + 1];  // Padded, for the banks.

  Several<Packed, kTurns> own;

  static INLINE SlabsOfX load(const u8* start, u32 values) {
    return {generate<kTurns>([&](int i) {
      const u32 pack = i * kThreads + threadIdx.x;
      return pack * kWidth < values ? read<Packed>(start + pack * sizeof(Packed)) : Packed{};
    })};
  }

  INLINE Floats<kPieceValues> deal(Shared& pieces, bool is_in_use) const {
    if (is_in_use) __syncthreads();
    UNROLL
    for (int i = 0; i < kTurns; ++i) {
      const u32 pack = i * kThreads + threadIdx.x;
      if (pack < kCount) pieces[pack / kPacks][pack % kPacks] = own[i];
    }
    __syncthreads();
    const auto& piece = pieces[lane_in<kSlabs * kWarpSize>()];
    return bit_cast<Floats<kPieceValues>>(
        generate<kPacks>([&](int i) { return piece[i].widen(); }));
  }
};

// A row group is kSlabs warps, which take as many slabs of a line at a time. With kIsSettled, the
// kernel before this one does not write the weights, so their first steps are fetched while it
// runs.
template <class Format, int kRowAlignment, int kSlabs, int kLines, bool kIsSettled, int kBatch,
          class Work>
struct BlockMatVec : Kernel {
  using Settings = MatVecSettings;
  using Element = typename Work::Element;
  using Weights = Slabs<Format, kRowAlignment, kLines, Work::kFactors>;
  using X = SlabsOfX<Element, kSlabs>;
  using Totals = float[kMaxShare * kBatch];
  static constexpr int kResidentBlocks = 1, kRowGroupSize = kSlabs * kWarpSize;
  static constexpr int kSums = kLines * kBatch, kLanesASum = kWarpSize / kSums;
  static constexpr bool kUsesPdl = Work::kIsDirect;
  static constexpr bool kPrefetches = kUsesPdl && kIsSettled;

  struct Shared {
    typename Weights::Shared weights[kThreads / kWarpSize];
    typename X::Shared x;
    Totals totals[kThreads / kWarpSize];
  };

  static INLINE void add_slab(Totals& totals, Weights& weights,
                              const Several<Activations, kBatch>& x, u32 lines) {
    const u32 lane = lane_in<kWarpSize>();
#pragma unroll Weights::kStages
    for (u32 step = 0; step * kLines < lines; ++step) {
      const auto pieces = weights.decode(step);
      __syncwarp();
      weights.fetch(step + Weights::kStages);
      const float sum =
          deal_sums(generate<kSums>([&](int i) { return pieces[i / kBatch].dot(x[i % kBatch]); }));
      if (lane % kLanesASum == 0) totals[step * kSums + lane / kLanesASum] += sum;
    }
  }

  static INLINE void run(const Addresses& start, const TensorIterator& iter,
                         const Settings& settings) {
    const Work work(start, iter, settings);
    Shared& shared = shared_memory<Shared>();
    const u32 warp = own_warp(), row_group = warp / kSlabs;
    const u32 first_line = row_group * settings.share;
    const u32 lines = within(work.lines(), first_line, settings.share);
    UNROLL
    for (int i = 0; i < kMaxShare * kBatch; i += kWarpSize)
      shared.totals[warp][i + lane_in<kWarpSize>()] = 0;

    for (u64 column = 0; column < settings.columns; column += kSlabs * kSlabValues) {
      const u64 slab = column / kSlabValues + warp % kSlabs;
      const u32 values = within(settings.columns, slab * kSlabValues, kSlabValues);
      const u32 own_lines = values ? lines : 0;
      Weights weights(shared.weights[warp], work, first_line, own_lines, slab, values);
      if constexpr (kPrefetches) weights.fetch(0), weights.fetch(1);
      if constexpr (kUsesPdl) pdl_sync();
      // x comes before most of the weights, or all would wait while it queued behind them.
      const auto loaded = generate<kBatch>([&](int row) {
        return X::load(work.x(row) + column * kSizeOf<Element>,
                       within(settings.columns, column, kSlabs * kSlabValues));
      });
      if constexpr (!kPrefetches) weights.fetch(0);
      const auto x = generate<kBatch>([&](int row) {
        const auto piece = loaded[row].deal(shared.x, column || row);
        const auto sums = Weights::Decoded::sums_of(piece);
        return Activations{piece, {kept(sums[0]), kept(sums[1])}};
      });
      if constexpr (!kPrefetches) weights.fetch(1);
      add_slab(shared.totals[warp], weights, x, own_lines);
    }

    __syncthreads();
    for (u32 i = lane_in<kRowGroupSize>(); i < lines / Work::kFactors * kBatch;
         i += kRowGroupSize) {
      const u32 row = i % kBatch, output = i / kBatch;
      const auto sums = generate<Work::kFactors>([&](int factor) {
        const u32 cell = (output * Work::kFactors + factor) * kBatch + row;
        return sum_of(
            generate<kSlabs>([&](int j) { return shared.totals[row_group * kSlabs + j][cell]; }));
      });
      work.set_result(row, first_line / Work::kFactors + output, sums);
    }
  }

  // How many of `count` places from `first` lie below `end`.
  static INLINE u32 within(u64 end, u64 first, u32 count) {
    return min(end - min(end, first), u64{count});
  }
};

}  // namespace allreduce::ops
