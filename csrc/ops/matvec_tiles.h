// The mat-vec for quantised weights and one row of 16-bit x, from Hopper on. The last warps have
// TMA bring *tiles* of 16 lines into shared memory, several ahead. The others, the *workers*, each
// multiply four pieces of every line on tensor cores.
#pragma once

#include "ops/async_copy.h"
#include "ops/matvec.h"
#include "ops/piece_dots.h"

namespace allreduce::ops {

// A block has up to kGroups times 16 lines, whose addresses and lengths are multiples of 16 bytes.
// With kIsSettled, the kernel before this one does not write them.
template <class Format, int kColumns, int kGroups, int kStages, int kResident, bool kIsSettled,
          int kBatch, class Work>
struct TileMatVec : Kernel {
  using Settings = MatVecSettings;
  using Dots = PieceDots<typename Work::Element>;
  static constexpr int kResidentBlocks = kResident;
  static constexpr bool kUsesPdl = Work::kIsDirect;
  static constexpr int kWarps = kThreads / kWarpSize - kTileFetchers, kWorkers = kWarps * kWarpSize;
  static constexpr int kLines = 16, kWidth = kWarps * kQuad * kPieceValues;
  static constexpr int kTilesAGroup = (kColumns + kWidth - 1) / kWidth;
  static constexpr int kPieces = Format::kValues / kPieceValues;
  static constexpr int kLineBytes = kWidth / Format::kValues * Format::kBytes;
  static constexpr int kAlignment = (Format::kBytes | 16) & -(Format::kBytes | 16);
  static_assert(kBatch == 1 && kWarps % 2 == 0);

  using Tile = Sixteen[kLines][kLineBytes / sizeof(Sixteen) | 1];  // Odd, for the banks.

  struct Shared {
    Tile tiles[kStages];
    typename Dots::Values x[kColumns / kPieceValues];
    float totals[kWarps][kGroups * kLines];
    Barrier is_full[kStages], is_free[kStages];
  };

  static INLINE void meet_workers() { asm volatile("bar.sync 1, %0;" ::"n"(kWorkers) : "memory"); }

  static INLINE void fetch(Shared& shared, const Work& work, u32 lines) {
    const u32 lane = lane_in<kWarpSize>(), line = lane * kTileFetchers + own_warp() - kWarps;
    for (u32 step = 0; step < (lines + kLines - 1) / kLines * kTilesAGroup; ++step) {
      const u32 stage = step % kStages, tile = step % kTilesAGroup;
      const u32 first = step / kTilesAGroup * kLines;
      const bool has_line = line < min(lines - first, kLines);
      const u32 bytes = min(kColumns - tile * kWidth, kWidth) / Format::kValues * Format::kBytes;
      const u32 warps_bytes = __popc(__ballot_sync(~0u, has_line)) * bytes;
      const u8* const source = work.weights(first + line) + tile * kLineBytes;
      // The wait for the kernel before has no bound, so no barrier may be awaited until then.
      if (kUsesPdl && step == (kIsSettled ? kStages : 0)) pdl_wait();
      if (step >= kStages) shared.is_free[stage].await(step / kStages - 1);
      if (lane == 0) shared.is_full[stage].arrive_and_expect(warps_bytes);
      __syncwarp();
      if (has_line) tma_copy(shared.tiles[stage][line], source, bytes, shared.is_full[stage]);
    }
  }

  static INLINE void multiply(Shared& shared, u32 lines) {
    const u32 warp = own_warp(), lane = lane_in<kWarpSize>(), line = lane / kQuad;
    // Two warps take turns, which spreads a quad's pieces over the banks.
    const u32 pairs_first = warp / 2 * 2 * kQuad, piece = pairs_first + lane % kQuad * 2 + warp % 2;
    Dots dots;
    for (u32 group = 0; group * kLines < lines; ++group) {
      Floats<2> totals = {};
#pragma unroll 2
      for (u32 tile = 0; tile < kTilesAGroup; ++tile) {
        const u32 step = group * kTilesAGroup + tile, stage = step % kStages;
        const bool is_inside =
            kColumns % kWidth == 0 || tile * kWidth + pairs_first * kPieceValues < kColumns;
        if (is_inside) dots.set(shared.x[tile * kWidth / kPieceValues + piece]);
        shared.is_full[stage].await(step / kStages);
        if (is_inside) {
          const auto pieces = generate<2>([&](int lower) {
            const Bytes<kAlignment> block(shared.tiles[stage][line + 8 * lower],
                                          piece / kPieces * Format::kBytes);
            return Format::decode(block, piece % kPieces);
          });
          dots.add(pieces, totals);
        }
        shared.is_free[stage].arrive();
      }
      totals = row_group_sum<kQuad>(totals);
      if (lane % kQuad < 2)
        shared.totals[warp][group * kLines + line + lane % 2 * 8] =
            lane % 2 ? totals[1] : totals[0];
    }
  }

  static INLINE void run(const Addresses& start, const TensorIterator& iter,
                         const Settings& settings) {
    const Work work(start, iter, settings);
    Shared& shared = shared_memory<Shared>();
    const u32 lines = min(work.lines(), u64{settings.share});
    if (threadIdx.x < kStages) {
      shared.is_full[threadIdx.x].open(kTileFetchers);
      shared.is_free[threadIdx.x].open(kWorkers);
    }
    __syncthreads();
    if (threadIdx.x >= kWorkers) return fetch(shared, work, lines);

    const u8* const x = work.x(0);
    if constexpr (kUsesPdl) pdl_sync();
    UNROLL
    for (int first = 0; first < sizeof(shared.x) / sizeof(Sixteen); first += kWorkers) {
      const u32 own = first + threadIdx.x;
      if (own < sizeof(shared.x) / sizeof(Sixteen))
        copy_async(reinterpret_cast<Sixteen*>(shared.x)[own], x + own * sizeof(Sixteen));
    }
    end_batch_of_copies();
    await_copies<0>();
    meet_workers();
    multiply(shared, lines);
    meet_workers();
    for (u32 output = threadIdx.x; output < lines / Work::kFactors; output += kWorkers) {
      const auto sums = generate<Work::kFactors>([&](int factor) {
        const u32 line = output * Work::kFactors + factor;
        return sum_of(generate<kWarps>([&](int warp) { return shared.totals[warp][line]; }));
      });
      work.set_result(0, output, sums);
    }
  }
};

}  // namespace allreduce::ops
