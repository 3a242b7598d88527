// The Walsh-Hadamard transform. A block holds a tile of the rows in its registers.
//
// From the lowest up, the bits of an element's index are its place in a pack, the lane, the
// thread's pack, and the warp. Each bit below the row's length takes one round of butterflies.
#pragma once

#include "ops/row_group.h"
#include "quant/hadamard.h"

namespace allreduce::ops {

// An item is kWidth elements: a pack, or one element.
template <int kColumns, int kPacks, int kWidth, class Element>
struct Fwht : Kernel {
  using Settings = FwhtSettings;
  static constexpr int kPack = 4, kWarps = kThreads / kWarpSize, kLine = kPack * kWarpSize;
  static constexpr bool kSpansWarps = kColumns > kLine* kPacks;
  static constexpr int kTile = kThreads * kPacks * kPack, kItems = kPacks * kPack / kWidth;
  static constexpr int kResidentBlocks = 3;  // So that some load while others compute.
  static_assert(kPacks >= kWarps && kColumns <= 2 * kTile);

  using Shared = float[kSpansWarps ? kWarps * kPacks : 1][kWarpSize];
  using Held = Floats<kPacks * kPack>;

  static INLINE void butterflies_in_warp(Held& held, int distance) {
    const float sign = threadIdx.x & distance ? -1 : 1;
    held = generate<kPacks * kPack>(
        [&](int i) { return fmaf(sign, held[i], from_partner(held[i], distance)); });
  }

  // A *line* is a pack of each lane. A warp holds consecutive lines, and afterwards every
  // kWarps-th.
  static INLINE u32 line_of(int pack, bool is_dealt) {
    const u32 warp = threadIdx.x / kWarpSize;
    return is_dealt ? pack * kWarps + warp : warp * kPacks + pack;
  }

  // A quarter at a time: some GPUs have no room for more.
  static INLINE void deal_lines(Held& held) {
    Shared& lines = shared_memory<Shared>();
    UNROLL
    for (int place = 0; place < kPack; ++place) {
      if (place) __syncthreads();
      UNROLL
      for (int i = 0; i < kPacks; ++i)
        lines[line_of(i, false)][lane_in<kWarpSize>()] = held[i * kPack + place];
      __syncthreads();
      UNROLL
      for (int i = 0; i < kPacks; ++i)
        held[i * kPack + place] = lines[line_of(i, true)][lane_in<kWarpSize>()];
    }
  }

  // The item of a thread's i-th load or store.
  static INLINE u64 item_of(u64 tile, int i, bool is_dealt) {
    const u64 line = tile * kWarps * kPacks + line_of(i * kWidth / kPack, is_dealt);
    return (line * kWarpSize + lane_in<kWarpSize>()) * (kPack / kWidth) + i % (kPack / kWidth);
  }

  static INLINE Floats<kWidth> load_item(const Addresses& start, const TensorIterator& iter,
                                         int i) {
    const auto of_tile = [&](u64 tile) {
      return load<Element, kWidth>(start.of_or_last(item_of(tile, i, false), iter)[1]);
    };
    const auto own = of_tile(blockIdx.x);
    if constexpr (kColumns <= kTile) return own;
    // Two blocks share this row. Both read all of it, one of them from L2, and begin with their own
    // half of the highest bit's butterflies.
    const auto other = of_tile(blockIdx.x ^ 1);
    const float sign = blockIdx.x % 2 ? -1 : 1;
    return generate<kWidth>([&](int j) { return fmaf(sign, own[j], other[j]); });
  }

  static INLINE void run(const Addresses& start, const TensorIterator& iter,
                         const Settings& settings) {
    Held held = bit_cast<Held>(generate<kItems>([&](int i) { return load_item(start, iter, i); }));
    UNROLL
    for (int distance = 1; distance < kColumns && distance < kTile; distance *= 2) {
      if (distance < kPack) {
        butterflies(held, distance);
      } else if (distance < kLine) {
        butterflies_in_warp(held, distance / kPack);
      } else if (distance < kLine * kPacks) {
        butterflies(held, distance / kWarpSize);
      } else {
        if (distance == kLine * kPacks) deal_lines(held);
        butterflies(held, distance / kWarpSize / kWarps);
      }
    }

    UNROLL
    for (int i = 0; i < kItems; ++i) {
      const u64 item = item_of(blockIdx.x, i, kSpansWarps);
      const auto values =
          generate<kWidth>([&](int j) { return held[i * kWidth + j] * settings.scale; });
      if (item < iter.count) store<float32>(start.of(item, iter)[0], values);
    }
  }
};

}  // namespace allreduce::ops
