// A caller's array as a run of packs in logical order, whatever its alignment and strides.
#pragma once

#include "platform/platform.h"

namespace allreduce {

OUTLINE i64 offset_in(const Array& array, u64 element) {
  const u32 slowest = array.axis_count - 1;
  i64 offset = 0;
  NO_UNROLL
  for (u32 i = 0; i < slowest; ++i) {
    offset += i64(element % array.axes[i].extent) * array.axes[i].stride;
    element /= array.axes[i].extent;
  }
  return offset + i64(element) * array.axes[slowest].stride;
}

// How many of an array's `packs` lie at or after `first`, as far as a 32-bit index reaches.
INLINE u32 packs_from(u64 first, u64 packs) {
  const u64 left = first < packs ? packs - first : 0;
  return left >> 32 ? ~u32{0} : u32(left);
}

// A view shows an array from its pack `first` on; past the end it loads 0 and stores nothing.
// `Bits` is the unsigned type of an element's size. Which view a rank uses is its own affair: the
// protocol is the same.

// An aligned, contiguous array on the GPU. It needs no function call, so it spills no register.
template <class Bits>
class DenseView {
 public:
  INLINE DenseView(const Array& array, u8* base, u64 first)
      : packs_(reinterpret_cast<Pack*>(base) + first),
        packs_left_(packs_from(first, (array.count + kElements - 1) / kElements)),
        whole_packs_(packs_from(first, array.count / kElements)),
        tail_(array.count % kElements) {}

  // A short last pack is loaded whole. Being aligned, it cannot reach another page.
  INLINE Pack load(u32 index) const {
    return index < packs_left_ ? load_streaming(packs_ + index) : Pack{};
  }

  INLINE void store(u32 index, const Pack& pack) const {
    if (index < whole_packs_) return store_streaming(packs_ + index, pack);
    if (index >= packs_left_) return;
    const auto elements = bit_cast<Several<Bits, kElements>>(pack);
    UNROLL
    for (u32 i = 0; i < kElements - 1; ++i) {
      if (i < tail_) write(reinterpret_cast<Bits*>(packs_ + index) + i, elements[i]);
    }
  }

 private:
  static constexpr int kElements = sizeof(Pack) / sizeof(Bits);

  Pack* packs_;
  u32 packs_left_;
  u32 whole_packs_;
  u32 tail_;
};

// Any array.
template <class Bits>
class StridedView {
 public:
  INLINE StridedView(const Array& array, u8* base, u64 first)
      : array_(array), base_(base), first_(first) {
    const bool contiguous = array.axis_count == 1 && array.axes[0].stride == sizeof(Bits);
    const bool aligned = reinterpret_cast<u64>(base) % kPackAlignment == 0;
    whole_packs_ = contiguous && aligned ? packs_from(first, array.count / kElements) : 0;
  }

  INLINE Pack load(u32 index) const {
    if (index < whole_packs_) return load_streaming(base_ + (first_ + index) * sizeof(Pack));
    const Run run = run_at(index);
    return run.count ? gather(base_, run) : Pack{};
  }

  INLINE void store(u32 index, const Pack& pack) const {
    if (index < whole_packs_) return store_streaming(base_ + (first_ + index) * sizeof(Pack), pack);
    const Run run = run_at(index);
    if (run.count) scatter(base_, run, pack);
  }

 private:
  static constexpr int kElements = sizeof(Pack) / sizeof(Bits);
  using Elements = Several<Bits, kElements>;

  // The elements of one pack. With one axis nothing is read through `array`: on the GPU, reading a
  // kernel's parameter through a pointer is as slow as reading memory.
  struct Run {
    u64 first;
    i64 stride;
    const Array* array;  // Null for one axis.
    u32 count;

    // Calls `visit(i, offset)` for each element. The two loops keep the common one short.
    template <class Visit>
    INLINE void for_each(Visit visit) const {
      if (array == nullptr) {
        UNROLL
        for (u32 i = 0; i < kElements; ++i) {
          if (i < count) visit(i, i64(first + i) * stride);
        }
      } else {
        UNROLL
        for (u32 i = 0; i < kElements; ++i) {
          if (i < count) visit(i, offset_in(*array, first + i));
        }
      }
    }
  };

  INLINE Run run_at(u32 index) const {
    const u64 first = (first_ + index) * kElements;
    const u64 left = first < array_.count ? array_.count - first : 0;
    return {first, array_.axes[0].stride, array_.axis_count == 1 ? nullptr : &array_,
            u32(left < kElements ? left : kElements)};
  }

  static OUTLINE Pack gather(const u8* base, Run run) {
    Elements elements{};
    run.for_each([&](u32 i, i64 offset) { elements[i] = read<Bits>(base + offset); });
    return bit_cast<Pack>(elements);
  }

  static OUTLINE void scatter(u8* base, Run run, Pack pack) {
    const Elements elements = bit_cast<Elements>(pack);
    run.for_each([&](u32 i, i64 offset) { write(base + offset, elements[i]); });
  }

  const Array& array_;
  u8* base_;
  u64 first_;
  u32 whole_packs_;
};

// How many steps of a loop to start together, if each loads `packs` packs.
INLINE constexpr int unroll_for(int packs) {
  return packs < kPacksInFlight ? kPacksInFlight / packs : 1;
}

// The team runs `load(i, loaded)`, then `store(i, loaded)`, for each i below `count`. A thread
// issues `kUnroll` loads before its first store, which is what hides the latency of memory.
template <class Loaded, int kUnroll = unroll_for(sizeof(Loaded) / sizeof(Pack)), class Load,
          class Store>
INLINE void transfer(u32 count, Load load, Store store) {
  NO_UNROLL
  for (u32 first = lane(); first < count; first += kUnroll * kTeamSize) {
    Loaded loaded[kUnroll];
    UNROLL
    for (int i = 0; i < kUnroll; ++i) {
      if (i == 0 || first + i * kTeamSize < count) load(first + i * kTeamSize, loaded[i]);
    }
    UNROLL
    for (int i = 0; i < kUnroll; ++i) {
      if (i == 0 || first + i * kTeamSize < count) store(first + i * kTeamSize, loaded[i]);
    }
  }
}

}  // namespace allreduce
