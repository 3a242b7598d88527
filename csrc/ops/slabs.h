// A *slab* is a piece of a quantised row for each lane of a warp. Blocks have odd sizes, so the
// warp copies them into shared memory, two steps ahead, and decodes them there.
#pragma once

#include "ops/async_copy.h"
#include "ops/row_group.h"
#include "quant/piece.h"

namespace allreduce::ops {

constexpr int kSlabValues = kWarpSize * kPieceValues;

// Keeps a value in a register. The compiler would rather compute it anew in each turn of a loop.
template <class Value>
INLINE Value kept(Value value) {
  u32 bits = bit_cast<u32>(value);
  asm volatile("" : "+r"(bits));
  return bit_cast<Value>(bits);
}

// One slab of each of some lines, kLines of them a step, which come from kFactors matrices in
// turn. The lines' addresses and lengths are multiples of kRowAlignment.
template <class Format, int kRowAlignment, int kLines, int kFactors>
class Slabs {
  static constexpr int kPieces = Format::kValues / kPieceValues;
  static constexpr int kBytes = kSlabValues / Format::kValues * Format::kBytes;
  // Copies are aligned, so a slab that is not comes with some bytes before it.
  static constexpr bool kIsSkewed = (kRowAlignment | kBytes) % sizeof(Sixteen);
  static constexpr int kChunks = (kBytes + 15) / sizeof(Sixteen) + kIsSkewed;
  static constexpr int kBlockAlignment =
      (kRowAlignment | Format::kBytes) & -(kRowAlignment | Format::kBytes);
  static constexpr int kLanesALine = kWarpSize / kLines;  // That copy it.

 public:
  static constexpr int kStages = 2;  // More only delay the first.
  using Shared = Sixteen[kStages][kLines][kChunks];
  using Decoded = decltype(Format::decode(Bytes<1>(nullptr), 0));

  // `work` is a `Product`, and `values` the slab's length.
  template <class Work>
  INLINE Slabs(Shared& stages, const Work& work, u32 first_line, u32 lines, u64 slab, u32 values)
      : stages_(stages),
        start_(work.weights(first_line) + slab * kBytes),
        to_second_(kFactors > 1 ? work.weights(first_line + 1) - work.weights(first_line) : 0),
        end_(work.end_of_weights(own_line() % kFactors)),
        next_(start_of(own_line()) + own_line() / kFactors * work.pitch() + own_offset()),
        own_chunk_(kept(own_line() * kChunks + lane_in<kLanesALine>())),
        pitch_(work.pitch()),
        lines_(lines),
        bytes_(values / Format::kValues * Format::kBytes - own_offset()),
        piece_(lane_in<kWarpSize>() * kPieceValues < values ? lane_in<kWarpSize>() : 0) {}

  // Steps are fetched in order, once no lane needs the one that was in their stage.
  INLINE void fetch(u32 step) {
    const u32 line = step * kLines + own_line();
    const u8* const source = next_ - skew(line);
    Sixteen* const target = stages_[step % kStages][0] + own_chunk_;
    i32 bytes = line < lines_ ? bytes_ + skew(line) : 0;
    if constexpr (kRowAlignment < sizeof(Sixteen)) bytes = copy_end(target, source, bytes);
    UNROLL
    for (int chunk = 0; chunk < kChunks; chunk += kLanesALine) {
      const i32 done = chunk * sizeof(Sixteen);
      if (done < bytes) copy_async(target[chunk], source + done);
    }
    end_batch_of_copies();
    next_ += kLines / kFactors * pitch_;
  }

  // This lane's piece of each line, or past the end of the slab the first one.
  INLINE auto decode(u32 step) const {
    await_copies<kStages - 1>();
    __syncwarp();
    return generate<kLines>([&](int line) {
      const u32 offset = skew(step * kLines + line) + piece_ / kPieces * Format::kBytes;
      return Format::decode(Bytes<kBlockAlignment>(stages_[step % kStages][line], offset),
                            piece_ % kPieces);
    });
  }

 private:
  static INLINE u32 own_line() { return lane_in<kWarpSize>() / kLanesALine; }
  static INLINE i32 own_offset() { return lane_in<kLanesALine>() * sizeof(Sixteen); }

  // Copies a chunk that the end of the array cuts short, and returns how many bytes come before it.
  INLINE i32 copy_end(Sixteen* target, const u8* source, i32 bytes) const {
    const i64 whole = (end_ - source) & -i64{sizeof(Sixteen)};
    if (bytes <= 0 || bytes <= whole) return bytes;
    NO_UNROLL
    for (i32 i = whole; i < bytes && whole % (kLanesALine * sizeof(Sixteen)) == 0; ++i)
      reinterpret_cast<u8*>(target)[i] = source[i];
    return whole;
  }

  INLINE const u8* start_of(u32 line) const { return start_ + (line % kFactors ? to_second_ : 0); }

  INLINE u32 skew(u32 line) const {
    const u32 moved = kRowAlignment == sizeof(Sixteen) ? 0 : line / kFactors * u32(pitch_);
    return kIsSkewed ? (u32(u64(start_of(line))) + moved) % sizeof(Sixteen) : 0;
  }

  Shared& stages_;
  const u8* const start_;
  const i64 to_second_;  // From the first matrix.
  const u8* const end_;
  const u8* next_;
  const u32 own_chunk_;
  const i64 pitch_;
  const u32 lines_;
  const i32 bytes_;  // Of a slab, from this lane's first chunk.
  const u32 piece_;
};

}  // namespace allreduce::ops
