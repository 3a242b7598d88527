// Sorts runs of each row with CUB. An item is a run, and the counter its first column.
#pragma once

#include <cub/block/block_exchange.cuh>
#include <cub/block/block_radix_sort.cuh>
#include <cub/warp/warp_exchange.cuh>
#include <cub/warp/warp_merge_sort.cuh>

#include "ops/runs.h"

namespace allreduce::ops {

// A key as wide as its element, and a place in a run.
template <class Element>
struct Keys {
  using Key = typename Choose<kSizeOf<Element> == 2, u16, u32>::Type;
  static constexpr int kBits = 8 * sizeof(Key);
  static constexpr Key kSign = Key{1} << (kBits - 1), kLast = Key(~0u);

  // As `ordered`, but of the element's own bits.
  static INLINE Key of(const u8* address, bool descending) {
    const float value = load<Element>(address);
    const Key bits = value == 0 ? 0 : read<Key>(address);
    const Key key = value != value ? kLast : bits & kSign ? ~bits : bits | kSign;
    return descending ? ~key : key;
  }
};

// A sorter takes keys that are dealt round the row group, and returns their entries, dealt
// likewise.

template <class ElementType, int kThreadCount, int kCount>
struct WarpSorter {
  using Element = ElementType;
  using Key = typename Keys<Element>::Key;
  using Short = typename Choose<sizeof(Key) == 2, u32, u64>::Type;  // An entry within one run.
  using Sort = cub::WarpMergeSort<Short, kCount, kThreadCount>;
  using Exchange = cub::WarpExchange<Short, kCount, kThreadCount>;
  static constexpr int kRowGroupSize = kThreadCount, kEntries = kCount,
                       kShift = Keys<Element>::kBits;

  union Shared {
    typename Sort::TempStorage sort;
    typename Exchange::TempStorage exchange;
  };

  static INLINE auto sort(const Several<Key, kCount>& keys, Shared& shared) {
    auto entries = generate<kCount>([&](int i) {
      return Short{keys[i]} << kShift | (i * kRowGroupSize + lane_in<kRowGroupSize>());
    });
    Sort(shared.sort).Sort(entries.values, [](Short a, Short b) { return a < b; });
    __syncwarp();
    Exchange(shared.exchange).BlockedToStriped(entries.values, entries.values);
    return generate<kCount>(
        [&](int i) { return make_entry(entries[i] >> kShift, Key(entries[i])); });
  }
};

template <class ElementType, int kThreadCount, int kCount>
struct BlockSorter {
  using Element = ElementType;
  using Key = typename Keys<Element>::Key;
  using Sort = cub::BlockRadixSort<Key, kThreadCount, kCount, u16>;
  using Exchange = cub::BlockExchange<Key, kThreadCount, kCount>;
  static constexpr int kRowGroupSize = kThreadCount, kEntries = kCount;

  union Shared {
    typename Sort::TempStorage sort;
    typename Exchange::TempStorage exchange;
  };

  static INLINE auto sort(Several<Key, kCount> keys, Shared& shared) {
    Exchange(shared.exchange).StripedToBlocked(keys.values, keys.values);
    __syncthreads();
    auto places = generate<kCount>([](int i) { return u16(threadIdx.x * kCount + i); });
    Sort(shared.sort).SortBlockedToStriped(keys.values, places.values);
    return generate<kCount>([&](int i) { return make_entry(keys[i], places[i]); });
  }
};

template <class Sorter, bool kIsLast>
struct SortRuns : Kernel {
  using Settings = SortSettings;
  using Key = Keys<typename Sorter::Element>;
  static constexpr int kRowGroupSize = Sorter::kRowGroupSize;
  using Shared = typename Sorter::Shared[kThreads / kRowGroupSize];

  static INLINE void run(const Addresses& start, const TensorIterator& iter,
                         const Settings& settings) {
    const Addresses at = start.of_or_last(own_item<kRowGroupSize>(), iter);
    const u32 first = at.count(2), length = settings.columns - first;
    const auto keys = generate<Sorter::kEntries>([&](int i) {
      const u32 place = i * kRowGroupSize + lane_in<kRowGroupSize>();
      const u8* const address = at[1] + (first + min(place, length - 1)) * settings.steps[1];
      const auto key = Key::of(address, settings.descending);
      return place < length ? key : Key::kLast;  // Its place puts padding after every equal key.
    });
    const auto entries = Sorter::sort(keys, shared_memory<Shared>()[threadIdx.x / kRowGroupSize]);
    if (own_item<kRowGroupSize>() >= iter.count) return;
    UNROLL
    for (int i = 0; i < Sorter::kEntries; ++i) {
      const u32 place = i * kRowGroupSize + lane_in<kRowGroupSize>();
      if (place < min(length, settings.kept))
        store_entry<kIsLast>(at, settings, first + place, entries[i] + first);
    }
  }
};

}  // namespace allreduce::ops
