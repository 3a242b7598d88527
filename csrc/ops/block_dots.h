// The method of `MatVec` for quantised weights.
//
// A *slab* is a piece of a row for each lane of a warp. Blocks have odd sizes, so each warp copies
// the slabs of its outputs into shared memory, several ahead, and decodes them there. x lies there
// too, as floats: it is never quantised.
#pragma once

#include "ops/async_copy.h"
#include "ops/matvec.h"
#include "quant/piece.h"

namespace allreduce::ops {

constexpr int kSlabValues = kWarpSize * kPieceValues;

// A warp's slabs. The rows' addresses and lengths are multiples of kRowAlignment.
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
  using Shared = Sixteen[kStages][kOutputs * kChunks];

  INLINE Slabs(const Factors& factors, Shared& stages)
      : factors_(factors),
        stages_(stages),
        row_bytes_(factors.settings.columns / Format::kValues * Format::kBytes) {}

  INLINE void fetch(u32 slab) const {
    UNROLL
    for (int first = 0; first < kOutputs * kChunks; first += kWarpSize) {
      const u32 chunk = first + lane_in<kWarpSize>();
      const u8* const row = factors_.weights(chunk / kChunks);
      const i32 offset = slab * kBytes + chunk % kChunks * sizeof(Sixteen) - skew(row, slab);
      if (chunk < kOutputs * kChunks && offset < row_bytes_) {
        copy_async(stages_[slab % kStages][chunk], row + offset,
                   kIsSkewed ? min(row_bytes_ - offset, 16) : 16);
      }
    }
    end_batch_of_copies();
  }

  // This lane's piece.
  INLINE auto decode(u32 slab, int output) const {
    const u32 lane = lane_in<kWarpSize>();
    const u8* const start =
        reinterpret_cast<const u8*>(&stages_[slab % kStages][output * kChunks]) +
        skew(factors_.weights(output), slab);
    return Format::decode(Bytes<kBlockAlignment>{start + lane / kPieces * Format::kBytes},
                          lane % kPieces);
  }

 private:
  static INLINE u32 skew(const u8* row, u32 slab) {
    return kIsSkewed ? (u32(u64(row)) + slab * kBytes) % sizeof(Sixteen) : 0;
  }

  const Factors& factors_;
  Shared& stages_;
  const i32 row_bytes_;
};

// A stretch of each row of x. A piece is padded, so that the lanes read different banks.
template <int kBatch>
struct Activations {
  static constexpr int kSlabs = kBatch < 4 ? 4 / kBatch : 1;
  using Four = Pack<float32, 4>;

  Four pieces[kBatch][kSlabs * kWarpSize][kPieceValues / 4 + 1];

  template <class Element>
  INLINE void fill(const Factors& factors, u32 first_slab) {
    constexpr int kTurns = kSlabs * kSlabValues / 4 / kThreads;
    const u32 last = factors.settings.columns - 4;
    const auto loaded = generate<kBatch * kTurns>([&](int i) {
      const u32 column = first_slab * kSlabValues + (i % kTurns * kThreads + threadIdx.x) * 4;
      return read<Pack<Element, 4>>(factors.x(i / kTurns) +
                                    u64{min(column, last)} * kSizeOf<Element>);
    });
    if (first_slab) __syncthreads();
    UNROLL
    for (int i = 0; i < kBatch * kTurns; ++i) {
      const u32 four = i % kTurns * kThreads + threadIdx.x;
      pieces[i / kTurns][four / 8][four % 8] = Four::of(loaded[i].widen());
    }
    __syncthreads();
  }

  INLINE HalfPiece half(int row, u32 slab, int half) const {
    const Four* const piece = pieces[row][slab % kSlabs * kWarpSize + lane_in<kWarpSize>()];
    return bit_cast<HalfPiece>(generate<4>([&](int i) { return piece[4 * half + i]; }));
  }
};

template <class Format, int kRowAlignment, int kWarpOutputs, int kStages>
struct BlockDots {
  static constexpr int kTeam = kWarpSize, kOutputs = kWarpOutputs;
  using Weights = Slabs<Format, kRowAlignment, kOutputs, kStages>;

  template <int kBatch>
  struct Shared {
    typename Weights::Shared weights[kThreads / kWarpSize];
    Activations<kBatch> x;
  };

  template <int kBatch, class Element>
  static INLINE Floats<kBatch * kOutputs> dots(const Factors& factors) {
    Shared<kBatch>& shared = shared_memory<Shared<kBatch>>();
    const Weights weights(factors, shared.weights[threadIdx.x / kWarpSize]);
    const u32 columns = factors.settings.columns;
    UNROLL
    for (int slab = 0; slab < kStages; ++slab)
      weights.fetch(slab);

    Floats<kBatch * kOutputs> sums = {};
    for (u32 slab = 0; slab * kSlabValues < columns; ++slab) {
      if (slab % Activations<kBatch>::kSlabs == 0) shared.x.template fill<Element>(factors, slab);
      await_copies<kStages - 1>();
      __syncwarp();
      const auto pieces =
          generate<kOutputs>([&](int output) { return weights.decode(slab, output); });
      __syncwarp();  // The stage is free once every lane has its pieces.
      weights.fetch(slab + kStages);
      if (slab * kSlabValues + lane_in<kWarpSize>() * kPieceValues >= columns) continue;
      UNROLL
      for (int i = 0; i < 2 * kBatch; ++i) {
        const int half = i / kBatch, row = i % kBatch;
        const HalfPiece x = shared.x.half(row, slab, half);
        const float sum_of_x = sum_of(x);
        UNROLL
        for (int output = 0; output < kOutputs; ++output) {
          float& sum = sums[row * kOutputs + output];
          sum = pieces[output].dot(half, x, sum_of_x, sum);
        }
      }
    }
    return sums;
  }
};

}  // namespace allreduce::ops
