// Converts between floats and a block format.
#pragma once

#include "ops/row_group.h"
#include "quant/piece.h"

namespace allreduce::ops {

// Stores consecutive chunks for each thread. A warp swaps them through shared memory, so that it
// writes whole lines.
template <class Stored, int kCount>
struct WarpStore {
  using Shared = Stored[kThreads][kCount | 1];  // An odd length spreads them over the banks.

  // `offset` is that of the thread's first chunk.
  static INLINE void run(u8* start, i64 offset, i64 step, const Several<Stored, kCount>& chunks,
                         bool is_wanted) {
    Shared& staged = shared_memory<Shared>();
    UNROLL
    for (int i = 0; i < kCount; ++i)
      staged[threadIdx.x][i] = chunks[i];
    __syncwarp();
    const u32 lane = lane_in<kWarpSize>(), wanted = __ballot_sync(~0u, is_wanted);
    UNROLL
    for (int i = 0; i < kCount; ++i) {
      const u32 owner = (i * kWarpSize + lane) / kCount, chunk = (i * kWarpSize + lane) % kCount;
      u8* const target = start + __shfl_sync(~0u, offset, owner) + chunk * step;
      if (wanted >> owner & 1) write(target, staged[threadIdx.x - lane + owner][chunk]);
    }
  }
};

// Encodes floats. An item is a block.
template <class Format, int kAlignment, int kWidth, class Lookup, class Element>
struct Quantize : Kernel {
  using Settings = BlockSettings;
  static constexpr int kChunks = Format::kBytes / kAlignment;
  using Store = WarpStore<Chunk<kAlignment>, kChunks>;
  using Shared = typename Store::Shared;

  static INLINE void run(const Addresses& start, const TensorIterator& iter,
                         const Settings& settings) {
    Addresses at = start.of_or_last(own_item(), iter);
    const bool is_found = Lookup::follow(at, settings.lookup);
    const auto values = generate<Format::kValues / kWidth>(
        [&](int i) { return load<Element, kWidth>(at[1] + i * kWidth * settings.step); });
    const auto block = Format::encode(bit_cast<Floats<Format::kValues>>(values));
    Store::run(start[0], at[0] - start[0], kAlignment,
               bit_cast<Several<Chunk<kAlignment>, kChunks>>(block),
               is_found && own_item() < iter.count);
  }
};

// Decodes blocks. An item is a piece, and the counter its place in its block.
template <class Format, int kAlignment, int kWidth, class Lookup, class Result>
struct Dequantize : Kernel {
  using Settings = BlockSettings;
  using Stored = Pack<Result, kWidth>;
  using Store = WarpStore<Stored, kPieceValues / kWidth>;
  using Shared = typename Store::Shared;

  static INLINE void run(const Addresses& start, const TensorIterator& iter,
                         const Settings& settings) {
    Addresses at = start.of_or_last(own_item(), iter);
    const bool is_found = Lookup::follow(at, settings.lookup);
    const auto piece = Format::decode(Bytes<kAlignment>(at[1]), at.count(2));
    const auto packs = generate<kPieceValues / kWidth>([&](int i) {
      const auto values = generate<kWidth>([&](int j) { return piece.value(i * kWidth + j); });
      return is_found ? Stored::of(values) : missing<Stored>();
    });
    Store::run(start[0], at[0] - start[0], kWidth * settings.step, packs, own_item() < iter.count);
  }
};

}  // namespace allreduce::ops
