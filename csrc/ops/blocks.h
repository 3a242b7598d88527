// Converts between floats and a block format.
#pragma once

#include "ops/team.h"
#include "quant/piece.h"

namespace allreduce::ops {

// An item is a block.
template <class Format, int kAlignment, int kWidth, class Lookup, class Element>
struct Quantize : Kernel {
  using Settings = BlockSettings;

  static INLINE void run(const Addresses& start, const Walk& walk, const Settings& settings) {
    if (own_item() >= walk.count) return;
    Addresses at = start.of(own_item(), walk);
    if (!Lookup::follow(at, settings.lookup)) return;
    const auto values = generate<Format::kValues / kWidth>(
        [&](int i) { return load<Element, kWidth>(at[1] + i * kWidth * settings.step); });
    const auto block = Format::encode(bit_cast<Floats<Format::kValues>>(values));
    const auto chunks = bit_cast<Several<Chunk<kAlignment>, Format::kBytes / kAlignment>>(block);
    UNROLL
    for (int i = 0; i < Format::kBytes / kAlignment; ++i)
      write(at[0] + i * kAlignment, chunks[i]);
  }
};

// An item is a piece, and the counter its place in its block.
template <class Format, int kAlignment, int kWidth, class Lookup, class Result>
struct Dequantize : Kernel {
  using Settings = BlockSettings;
  using Stored = Pack<Result, kWidth>;
  static constexpr int kPacks = kPieceValues / kWidth;

  // A warp swaps its packs through this, so that it stores whole lines. The padding spreads them
  // over the banks.
  using Shared = Stored[kThreads][kPacks + 1];

  static INLINE void run(const Addresses& start, const Walk& walk, const Settings& settings) {
    Addresses at = start.of_or_last(own_item(), walk);
    const bool is_found = Lookup::follow(at, settings.lookup);
    const auto piece = Format::decode(Bytes<kAlignment>{at[1]}, at.count(2));
    Shared& packs = shared_memory<Shared>();
    UNROLL
    for (int i = 0; i < kPacks; ++i) {
      const auto values = generate<kWidth>([&](int j) { return piece.value(i * kWidth + j); });
      packs[threadIdx.x][i] = is_found ? Stored::of(values) : missing<Stored>();
    }
    __syncwarp();

    const u32 lane = lane_in<kWarpSize>();
    UNROLL
    for (int i = 0; i < kPacks; ++i) {
      const u32 owner = (i * kWarpSize + lane) / kPacks, pack = lane % kPacks;
      u8* const target = start[0] + __shfl_sync(~0u, i64(at[0] - start[0]), owner);
      if (own_item() - lane + owner >= walk.count) continue;
      write(target + pack * kWidth * settings.step, packs[threadIdx.x - lane + owner][pack]);
    }
  }
};

}  // namespace allreduce::ops
