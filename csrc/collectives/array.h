// Callers' arrays as runs of units in logical order, whatever their alignment and strides.
#pragma once

#include "platform/platform.h"

namespace allreduce {

INLINE const Array& array_of(const Call& call, u32 index = 0) {
  return reinterpret_cast<const Array*>(&call + 1)[index];
}

// An exchange has two arrays, its source and its target.
INLINE const Pair& pair_of(const Call& call, u32 peer) {
  return reinterpret_cast<const Pair*>(&array_of(call, 2))[peer];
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

  INLINE AlignedView(const Call& call, u64 first, u32 array = 0)
      : AlignedView(array_of(call, array), array_of(call, array).base, first) {}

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

  INLINE StridedView(const Call& call, u64 first, u32 array = 0)
      : StridedView(array_of(call, array), array_of(call, array).base, first) {}

  INLINE StridedView(const Array& array, u8* base, u64 first, u32 segment = 0)
      : StridedView(array, base, first, segment * array.count, array.count, is_contiguous(array)) {}

  INLINE StridedView(const Array& array, const Segment& segment, u64 first)
      : StridedView(array, array.base, first, segment.start / sizeof(Bits),
                    segment.bytes / sizeof(Bits), is_contiguous(array)) {}

  // The `count` elements after the `skipped` ones.
  INLINE StridedView(const Array& array, u8* base, u64 first, u64 skipped, u64 count,
                     bool contiguous)
      : array_(array), base_(base), first_(first), skipped_(skipped), count_(count) {
    u8* start = base + skipped_ * sizeof(Bits);
    const bool aligned = reinterpret_cast<u64>(start) % kPackAlignment == 0;
    chunks_ = start + first * sizeof(Chunk);
    whole_chunks_ = contiguous && aligned ? units_from(first, count / kElements) : 0;
  }

  static INLINE bool is_contiguous(const Array& array) {
    return array.axis_count == 1 && axes_of(array)->stride == sizeof(Bits);
  }

  INLINE bool is_whole(u32 index) const { return index < whole_chunks_; }
  INLINE u32 whole_units() const { return whole_chunks_; }
  INLINE UncheckedView unchecked() const { return {reinterpret_cast<Pack*>(chunks_)}; }

  INLINE Unit load(u32 index) const { return Format::encode(load_chunk(index)); }

  INLINE typename Format::Chunk load_chunk(u32 index) const {
    return is_whole(index) ? load_whole(index) : load_scattered(index);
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
      store_packs(address, bit_cast<Several<Pack, kPacks>>(chunk));
    }
  }

  INLINE Chunk load_scattered(u32 index) const {
    const ScatteredChunk scattered = scattered_at(index);
    return scattered.count ? ScatteredChunk::gather(scattered) : Chunk{};
  }

  INLINE void store_scattered(u32 index, const Chunk& chunk) const {
    const ScatteredChunk scattered = scattered_at(index);
    if (scattered.count && !array_.is_stand_in) ScatteredChunk::scatter(scattered, chunk);
  }

 private:
  INLINE ScatteredChunk scattered_at(u32 index) const {
    const u64 first = (first_ + index) * kElements;
    const u64 left = first < count_ ? count_ - first : 0;
    return {base_, skipped_ + first, axes_of(array_)->stride,
            array_.axis_count == 1 ? nullptr : &array_, u32(left < kElements ? left : kElements)};
  }

  const Array& array_;
  u8* base_;
  u8* chunks_;
  u64 first_;
  u64 skipped_;
  u64 count_;
  u32 whole_chunks_;
};

// The two segments of an exchange's pair.

template <class Format>
INLINE StridedView<Format> source_view(const Call& call, const Pair& pair, u64 first) {
  return {array_of(call, 0), pair.sent, first};
}

template <class Format>
INLINE StridedView<Format> target_view(const Call& call, const Pair& pair, u64 first) {
  return {array_of(call, 1), pair.received, first};
}

// All of a call's arrays, one after another. Only units beyond the one at `first` need a search.
template <class Format>
class ListView : StridedView<Format> {
 public:
  using Single = StridedView<Format>;
  using Unit = typename Format::Unit;
  static constexpr bool kIsAligned = false;
  static constexpr bool kMayHaveTail = true;

  // With a `shift`, each array is replaced by the one so many places after it.
  INLINE ListView(const Call& call, u64 first, u32 shift = 0)
      : ListView(call, first, &member_at(call, first), shift) {}

  INLINE Unit load(u32 index) const { return Format::encode(load_chunk(index)); }

  INLINE typename Format::Chunk load_chunk(u32 index) const {
    return this->is_whole(index) ? this->load_whole(index)
                                 : load_elsewhere(call_, first_ + index, shift_);
  }

  INLINE void store(u32 index, const Unit& unit) const {
    const Chunk& chunk = Format::decode(unit);
    this->is_whole(index) ? this->store_whole(index, chunk)
                          : store_elsewhere(call_, first_ + index, shift_, chunk);
  }

 private:
  using Chunk = typename Format::Chunk;

  INLINE ListView(const Call& call, u64 first, const Array* member, u32 shift)
      : StridedView<Format>(member[shift], member[shift].base, first - member->first_unit),
        call_(call),
        first_(first),
        shift_(shift) {}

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
  static INLINE_ON_GPU Chunk load_elsewhere(const Call& call, u64 unit, u32 shift) {
    const ListView view(call, unit, shift);
    return view.is_whole(0) ? view.load_whole(0) : view.load_scattered(0);
  }

  static INLINE_ON_GPU void store_elsewhere(const Call& call, u64 unit, u32 shift, Chunk chunk) {
    const ListView view(call, unit, shift);
    view.is_whole(0) ? view.store_whole(0, chunk) : view.store_scattered(0, chunk);
  }

  const Call& call_;
  u64 first_;
  u32 shift_;
};

// Loads from one view, and stores to another.
template <class View>
struct Transit {
  View source;
  View target;

  INLINE auto load(u32 index) const { return source.load(index); }
  INLINE auto load_chunk(u32 index) const { return source.load_chunk(index); }

  template <class Unit>
  INLINE void store(u32 index, const Unit& unit) const {
    target.store(index, unit);
  }
};

// The view of an allreduce whose result may go to another array.
template <class View>
struct OutOfPlace : Transit<View> {
  using Single = typename View::Single;
  using Unit = typename View::Unit;
  static constexpr bool kIsAligned = View::kIsAligned;
  static constexpr bool kMayHaveTail = View::kMayHaveTail;

  INLINE OutOfPlace(const Call& call, u64 first)
      : Transit<View>{View(call, first, source_array(call)), View(call, first)} {}

  INLINE bool is_whole(u32 index) const { return this->target.is_whole(index); }

  INLINE Transit<UncheckedView> unchecked() const {
    return {this->source.unchecked(), this->target.unchecked()};
  }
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
  using Single = typename View::Single;

  INLINE explicit Segments(const Call& call)
      : whole_(array_of(call, 1)), base_(whole_.base), count_(whole_.count) {
    if constexpr (!View::kIsAligned) contiguous_ = Single::is_contiguous(whole_);
  }

  INLINE Single view(u32 segment, u64 first) const {
    if constexpr (View::kIsAligned) {
      return {whole_, base_, first, segment};
    } else {
      return {whole_, base_, first, segment * count_, count_, contiguous_};
    }
  }

 private:
  const Array& whole_;
  u8* const base_;
  const u64 count_;
  bool contiguous_ = true;
};

// Whether a contiguous part is this rank's own segment of a contiguous whole, as under FSDP.
template <class Format>
INLINE bool is_in_place(const Call& call) {
  const Array& whole = array_of(call, 1);
  const u64 offset = call.rank * whole.count * sizeof(typename Format::Bits);
  return array_of(call).base == whole.base + offset;
}

}  // namespace allreduce
