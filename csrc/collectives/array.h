// Callers' arrays as runs of units in logical order, whatever their alignment and strides.
#pragma once

#include "platform/platform.h"

namespace allreduce {

INLINE const Array& array_of(const Call& call, u32 index = 0) {
  return reinterpret_cast<const Array*>(&call + 1)[index];
}

INLINE const Axis* axes_of(const Array& array) {
  return reinterpret_cast<const Axis*>(reinterpret_cast<const u8*>(&array) + array.axes_offset);
}

OUTLINE i64 offset_in(const Array& array, u64 element) {
  const Axis* axes = axes_of(array);
  const u32 slowest = array.axis_count - 1;
  i64 offset = 0;
  NO_UNROLL
  for (u32 i = 0; i < slowest; ++i) {
    offset += i64(element % axes[i].extent) * axes[i].stride;
    element /= axes[i].extent;
  }
  return offset + i64(element) * axes[slowest].stride;
}

// How many of an array's `units` lie at or after `first`, as far as a 32-bit index reaches.
INLINE u32 units_from(u64 first, u64 units) {
  if (kIsOnePass) return u32(first) < u32(units) ? u32(units - first) : 0;
  const u64 left = first < units ? units - first : 0;
  return left >> 32 ? ~u32{0} : u32(left);
}

// A view shows an array in a `Format`, from its unit `first` on; past the end it loads 0 and stores
// nothing. Which view a rank uses is its own affair: the protocol is the same. `Single` is the view
// of its kind for one array at any address.

// Whole packs, for a caller that knows how many there are.
struct UncheckedView {
  Pack* packs;

  INLINE Pack load(u32 index) const { return load_streaming(packs + index); }
  INLINE void store(u32 index, const Pack& pack) const { store_streaming(packs + index, pack); }
};

// An aligned, contiguous array on the GPU, in an exact format. It needs no function call, so it
// spills no register.
template <class Format, bool kHasTail>
class AlignedView {
 public:
  using Single = AlignedView;
  using Unit = Pack;
  static constexpr bool kIsAligned = true;
  static constexpr bool kMayHaveTail = kHasTail;

  INLINE AlignedView(const Call& call, u64 first)
      : AlignedView(array_of(call), array_of(call).base, first) {}

  // Only an array of whole packs may have segments.
  INLINE AlignedView(const Array& array, u8* base, u64 first, u32 segment = 0)
      : packs_(reinterpret_cast<Pack*>(base) + segment * (array.count / kElements) + first),
        pack_count_(units_from(first, array.count / kElements + kHasTail)),
        tail_(array.count % kElements) {}

  INLINE bool is_whole(u32 index) const { return index + kHasTail < pack_count_; }
  INLINE UncheckedView unchecked() const { return {packs_}; }

  INLINE Pack load(u32 index) const {
    if (is_whole(index)) return load_streaming(packs_ + index);
    u64 low = 0, high = 0;
    for_tail(index, [&](const Bits* address, u32 bit) {
      const u64 element = u64{read<Bits>(address)} << bit % 64;
      low |= bit < 64 ? element : 0;
      high |= bit < 64 ? 0 : element;
    });
    return bit_cast<Pack>(Halves{{low, high}});
  }

  INLINE void store(u32 index, const Pack& pack) const {
    if (is_whole(index)) return store_streaming(packs_ + index, pack);
    const Halves halves = bit_cast<Halves>(pack);
    for_tail(index, [&](Bits* address, u32 bit) {
      write(address, Bits((bit < 64 ? halves[0] : halves[1]) >> bit % 64));
    });
  }

 private:
  using Bits = typename Format::Bits;
  using Halves = Several<u64, 2>;
  static constexpr int kElements = sizeof(Pack) / sizeof(Bits);
  static_assert(Format::kIsExact);

  // The short last pack goes element by element, since the allocation may end with it. Unrolled,
  // this would take a register for each element, and with 8 ranks spill in every round.
  template <class Visit>
  INLINE void for_tail(u32 index, Visit visit) const {
    if (!kHasTail || index + 1 != pack_count_) return;
    NO_UNROLL
    for (u32 i = 0; i < tail_; ++i) {
      visit(reinterpret_cast<Bits*>(packs_ + index) + i, i * 8 * sizeof(Bits));
    }
  }

  Pack* packs_;
  u32 pack_count_;  // The short one too.
  u32 tail_;        // Its elements.
};

// For an array of whole packs, and for any other.
template <class Format>
using DenseView = AlignedView<Format, false>;
template <class Format>
using RaggedView = AlignedView<Format, true>;

// The elements of one chunk, wherever they lie. With one axis nothing is read through `array`: on
// the GPU, reading a kernel's parameter through a pointer is as slow as reading memory.
template <class Bits, class Chunk>
struct Scattered {
  static constexpr int kElements = sizeof(Chunk) / sizeof(Bits);
  using Elements = Several<Bits, kElements>;

  u8* base;
  u64 first;
  i64 stride;
  const Array* array;  // Null for one axis.
  u32 count;

  static OUTLINE Chunk gather(Scattered scattered) {
    Elements elements{};
    scattered.for_each([&](u32 i, const u8* address) { elements[i] = read<Bits>(address); });
    return bit_cast<Chunk>(elements);
  }

  static OUTLINE void scatter(Scattered scattered, Chunk chunk) {
    const Elements elements = bit_cast<Elements>(chunk);
    scattered.for_each([&](u32 i, u8* address) { write(address, elements[i]); });
  }

  // The two loops keep the common one short.
  template <class Visit>
  INLINE void for_each(Visit visit) const {
    if (array == nullptr) {
      UNROLL
      for (u32 i = 0; i < kElements; ++i) {
        if (i < count) visit(i, base + i64(first + i) * stride);
      }
    } else {
      UNROLL
      for (u32 i = 0; i < kElements; ++i) {
        if (i < count) visit(i, base + offset_in(*array, first + i));
      }
    }
  }
};

// Any array, or one segment of it.
template <class Format>
class StridedView {
 public:
  using Single = StridedView;
  using Unit = typename Format::Unit;
  static constexpr bool kIsAligned = false;
  static constexpr bool kMayHaveTail = true;

  INLINE StridedView(const Call& call, u64 first)
      : StridedView(array_of(call), array_of(call).base, first) {}

  INLINE StridedView(const Array& array, u8* base, u64 first, u32 segment = 0)
      : StridedView(array, base, first, segment, array.count, is_contiguous(array)) {}

  // For a caller that has read the array's `count` and stride already.
  INLINE StridedView(const Array& array, u8* base, u64 first, u32 segment, u64 count,
                     bool contiguous)
      : array_(array), base_(base), first_(first), skipped_(segment * count) {
    u8* start = base + skipped_ * sizeof(Bits);
    const bool aligned = reinterpret_cast<u64>(start) % kPackAlignment == 0;
    chunks_ = start + first * sizeof(Chunk);
    whole_chunks_ = contiguous && aligned ? units_from(first, count / kElements) : 0;
  }

  static INLINE bool is_contiguous(const Array& array) {
    return array.axis_count == 1 && axes_of(array)->stride == sizeof(Bits);
  }

  INLINE bool is_whole(u32 index) const { return index < whole_chunks_; }

  INLINE Unit load(u32 index) const {
    return Format::encode(is_whole(index) ? load_whole(index) : load_scattered(index));
  }

  INLINE void store(u32 index, const Unit& unit) const {
    const Chunk& chunk = Format::decode(unit);
    is_whole(index) ? store_whole(index, chunk) : store_scattered(index, chunk);
  }

 protected:
  using Bits = typename Format::Bits;
  using Chunk = typename Format::Chunk;
  using ScatteredChunk = Scattered<Bits, Chunk>;
  static constexpr int kElements = ScatteredChunk::kElements;
  static constexpr int kPacks = sizeof(Chunk) / sizeof(Pack);

  INLINE Chunk load_whole(u32 index) const {
    const u8* address = chunks_ + u64{index} * sizeof(Chunk);
    if constexpr (kPacks == 0) {
      return read<Chunk>(address);
    } else if constexpr (Format::kIsExact) {
      return load_streaming(address);
    } else {
      Several<Pack, kPacks> packs;
      ALWAYS_UNROLL
      for (int i = 0; i < kPacks; ++i) {
        packs[i] = load_streaming(address + i * sizeof(Pack));
      }
      return bit_cast<Chunk>(packs);
    }
  }

  INLINE void store_whole(u32 index, const Chunk& chunk) const {
    u8* address = chunks_ + u64{index} * sizeof(Chunk);
    if constexpr (kPacks == 0) {
      write(address, chunk);
    } else if constexpr (Format::kIsExact) {
      store_streaming(address, chunk);
    } else {
      const auto packs = bit_cast<Several<Pack, kPacks>>(chunk);
      ALWAYS_UNROLL
      for (int i = 0; i < kPacks; ++i) {
        store_streaming(address + i * sizeof(Pack), packs[i]);
      }
    }
  }

  INLINE Chunk load_scattered(u32 index) const {
    const ScatteredChunk scattered = scattered_at(index);
    return scattered.count ? ScatteredChunk::gather(scattered) : Chunk{};
  }

  // An array of stride 0 stands for a rank that only contributes the op's identity.
  INLINE void store_scattered(u32 index, const Chunk& chunk) const {
    const ScatteredChunk scattered = scattered_at(index);
    if (scattered.count && scattered.stride) ScatteredChunk::scatter(scattered, chunk);
  }

 private:
  INLINE ScatteredChunk scattered_at(u32 index) const {
    const u64 first = (first_ + index) * kElements;
    const u64 left = first < array_.count ? array_.count - first : 0;
    return {base_, skipped_ + first, axes_of(array_)->stride,
            array_.axis_count == 1 ? nullptr : &array_, u32(left < kElements ? left : kElements)};
  }

  const Array& array_;
  u8* base_;
  u8* chunks_;
  u64 first_;
  u64 skipped_;
  u32 whole_chunks_;
};

// All of a call's arrays, one after another. Only units beyond the one at `first` need a search.
template <class Format>
class ListView : StridedView<Format> {
 public:
  using Single = StridedView<Format>;
  using Unit = typename Format::Unit;
  static constexpr bool kIsAligned = false;
  static constexpr bool kMayHaveTail = true;

  INLINE ListView(const Call& call, u64 first) : ListView(call, first, member_at(call, first)) {}

  INLINE Unit load(u32 index) const {
    return Format::encode(this->is_whole(index) ? this->load_whole(index)
                                                : load_elsewhere(call_, first_ + index));
  }

  INLINE void store(u32 index, const Unit& unit) const {
    const Chunk& chunk = Format::decode(unit);
    this->is_whole(index) ? this->store_whole(index, chunk)
                          : store_elsewhere(call_, first_ + index, chunk);
  }

 private:
  using Chunk = typename Format::Chunk;

  INLINE ListView(const Call& call, u64 first, const Array& member)
      : StridedView<Format>(member, member.base, first - member.first_unit),
        call_(call),
        first_(first) {}

  // The last array that begins at or before a unit.
  static INLINE const Array& member_at(const Call& call, u64 unit) {
    u32 low = 0;
    NO_UNROLL
    for (u32 count = call.array_count; count > 1; count -= count / 2) {
      if (array_of(call, low + count / 2).first_unit <= unit) low += count / 2;
    }
    return array_of(call, low);
  }

  // On the GPU a function would read the kernel's parameter through a pointer, which is slow.
  static INLINE_ON_GPU Chunk load_elsewhere(const Call& call, u64 unit) {
    const ListView view(call, unit);
    return view.is_whole(0) ? view.load_whole(0) : view.load_scattered(0);
  }

  static INLINE_ON_GPU void store_elsewhere(const Call& call, u64 unit, Chunk chunk) {
    const ListView view(call, unit);
    view.is_whole(0) ? view.store_whole(0, chunk) : view.store_scattered(0, chunk);
  }

  const Call& call_;
  u64 first_;
};

// A view that is read twice. A kernel of one pass keeps its thread's unit in registers.
template <class View>
class Rereadable {
 public:
  INLINE Rereadable(const View& view, u32 units) : view_(view) {
    if (kIsOnePass && lane() < units) unit_ = view.load(lane());
  }

  INLINE auto load(u32 index) const { return kIsOnePass ? unit_ : view_.load(index); }

 private:
  const View& view_;
  typename View::Unit unit_;
};

// A view from a later unit on. Making this costs a ring's hop much less than making a new view.
template <class View>
struct SliceOf {
  const View& view;
  u32 first;

  INLINE auto load(u32 index) const { return view.load(first + index); }

  template <class Unit>
  INLINE void store(u32 index, const Unit& unit) const {
    view.store(first + index, unit);
  }
};

// allgather and reduce_scatter have two arrays: this rank's part, and the whole that it is part of.
// These are that whole's segments. It reads the kernel's parameter once, which a small call would
// feel for each rank.
template <class View>
class Segments {
 public:
  using Segment = typename View::Single;

  INLINE explicit Segments(const Call& call)
      : whole_(array_of(call, 1)), base_(whole_.base), count_(whole_.count) {
    if constexpr (!View::kIsAligned) contiguous_ = Segment::is_contiguous(whole_);
  }

  INLINE Segment view(u32 segment, u64 first) const {
    if constexpr (View::kIsAligned) {
      return {whole_, base_, first, segment};
    } else {
      return {whole_, base_, first, segment, count_, contiguous_};
    }
  }

 private:
  const Array& whole_;
  u8* const base_;
  const u64 count_;
  bool contiguous_ = true;
};

}  // namespace allreduce
