// A *slab* is a piece of a quantised row for each lane of a warp. Blocks have odd sizes, so the
// warp copies them into shared memory, two steps ahead, and decodes them there.
#pragma once

#include "ops/async_copy.h"
#include "ops/team.h"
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

// One slab of each of some rows, kOutputs of them a step. The rows' addresses and lengths are
// multiples of kRowAlignment.
template <class Format, int kRowAlignment, int kOutputs>
class Slabs {
  static constexpr int kPieces = Format::kValues / kPieceValues;
  static constexpr int kBytes = kSlabValues / Format::kValues * Format::kBytes;
  // Copies are aligned, so a slab that is not comes with some bytes before it.
  static constexpr bool kIsSkewed = (kRowAlignment | kBytes) % sizeof(Sixteen);
  static constexpr int kChunks = (kBytes + 15) / sizeof(Sixteen) + kIsSkewed;
  static constexpr int kBlockAlignment =
      (kRowAlignment | Format::kBytes) & -(kRowAlignment | Format::kBytes);
  static constexpr int kLanesARow = kWarpSize / kOutputs;  // That copy it.

 public:
  static constexpr int kStages = 2;  // More only delay the first.
  using Shared = Sixteen[kStages][kOutputs][kChunks];
  using Decoded = decltype(Format::decode(Bytes<1>(nullptr), 0));

  // `values` is the slab's length, and `end` that of the array.
  INLINE Slabs(Shared& stages, const u8* first_row, const u8* end, i64 row_step, u32 rows, u64 slab,
               u32 values)
      : stages_(stages),
        start_(first_row + slab * kBytes),
        end_(end),
        next_(start_ + own_output() * row_step + own_offset()),
        own_chunk_(kept(own_output() * kChunks + lane_in<kLanesARow>())),
        row_step_(row_step),
        rows_(rows),
        bytes_(values / Format::kValues * Format::kBytes - own_offset()),
        piece_(lane_in<kWarpSize>() * kPieceValues < values ? lane_in<kWarpSize>() : 0) {}

  // Steps are fetched in order, once no lane needs the one that was in their stage.
  INLINE void fetch(u32 step) {
    const u32 row = step * kOutputs + own_output();
    const u8* const source = next_ - skew(row);
    Sixteen* const target = stages_[step % kStages][0] + own_chunk_;
    i32 bytes = row < rows_ ? bytes_ + skew(row) : 0;
    if constexpr (kRowAlignment < sizeof(Sixteen)) bytes = copy_end(target, source, bytes);
    UNROLL
    for (int chunk = 0; chunk < kChunks; chunk += kLanesARow) {
      const i32 done = chunk * sizeof(Sixteen);
      if (done < bytes) copy_async(target[chunk], source + done);
    }
    end_batch_of_copies();
    next_ += kOutputs * row_step_;
  }

  // This lane's piece of each row, or past the end of the slab the first one.
  INLINE auto decode(u32 step) const {
    await_copies<kStages - 1>();
    __syncwarp();
    return generate<kOutputs>([&](int output) {
      const u32 offset = skew(step * kOutputs + output) + piece_ / kPieces * Format::kBytes;
      return Format::decode(Bytes<kBlockAlignment>(stages_[step % kStages][output], offset),
                            piece_ % kPieces);
    });
  }

 private:
  static INLINE u32 own_output() { return lane_in<kWarpSize>() / kLanesARow; }
  static INLINE i32 own_offset() { return lane_in<kLanesARow>() * sizeof(Sixteen); }

  // Copies a chunk that the end of the array cuts short, and returns how many bytes come before it.
  INLINE i32 copy_end(Sixteen* target, const u8* source, i32 bytes) const {
    const i64 whole = (end_ - source) & -i64{sizeof(Sixteen)};
    if (bytes <= 0 || bytes <= whole) return bytes;
    NO_UNROLL
    for (i32 i = whole; i < bytes && whole % (kLanesARow * sizeof(Sixteen)) == 0; ++i)
      reinterpret_cast<u8*>(target)[i] = source[i];
    return whole;
  }

  INLINE u32 skew(u32 row) const {
    const u32 moved = kRowAlignment == sizeof(Sixteen) ? 0 : row * u32(row_step_);
    return kIsSkewed ? (u32(u64(start_)) + moved) % sizeof(Sixteen) : 0;
  }

  Shared& stages_;
  const u8* const start_;
  const u8* const end_;
  const u8* next_;
  const u32 own_chunk_;
  const i64 row_step_;
  const u32 rows_;
  const i32 bytes_;  // Of a slab, from this lane's first chunk.
  const u32 piece_;
};

}  // namespace allreduce::ops
