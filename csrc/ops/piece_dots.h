// Multiplies pieces of quantised weights by 16-bit values on tensor cores, from Hopper on. A code
// is exact in 16 bits, so only the sums round.
//
// The four lanes of a quad have four pieces of one line, and the same four of another. The right
// matrix keeps their sums apart: column 2i is x for the piece of each quad's lane i, and 0 for the
// others. So every lane gets the sums of its own two pieces, and can scale them.
#pragma once

#include "ops/tensor_cores.h"
#include "quant/piece.h"

namespace allreduce::ops {

constexpr int kQuad = 4;

template <class Element>
class PieceDots {
 public:
  using Values = Chunk<kPieceValues * kSizeOf<Element>>;

  // Takes x for this lane's pieces.
  INLINE void set(const Values& x) {
    const u32 lane = lane_in<kWarpSize>();
    if (lane / kQuad == lane % kQuad * 2) x_ = x;
  }

  // Every lane must call it.
  template <int kZero, bool kHasMinimums>
  INLINE void add(const Several<Piece<kZero, kHasMinimums>, 2>& pieces, Floats<2>& totals) const {
    UNROLL
    for (int half = 0; half < 2; ++half) {
      Floats<4> sums = {}, sums_of_x = {};
      UNROLL
      for (int word = 4 * half; word < 4 * half + 4; ++word) {
        const Fragment left =
            generate<4>([&](int i) { return levels<kZero>(pieces[i % 2].codes[word], i / 2); });
        const u32 upper = x_.words[2 * word], lower = x_.words[2 * word + 1];
        multiply_add<Element>(sums, left, upper, lower);
        if constexpr (kHasMinimums)
          multiply_add<Element>(sums_of_x, {kOnes, kOnes, kOnes, kOnes}, upper, lower);
      }
      UNROLL
      for (int line = 0; line < 2; ++line) {
        totals[line] = fmaf(pieces[line].scales[half], sums[2 * line], totals[line]);
        if constexpr (kHasMinimums)
          totals[line] = fmaf(-pieces[line].minimums[half], sums_of_x[0], totals[line]);
      }
    }
  }

 private:
  static constexpr bool kIsHalf = kIsSame<Element, float16>;
  static constexpr u32 kOnes = kIsHalf ? 0x3C003C00 : 0x3F803F80;
  // 1024 and 128, whose last bits are worth 1.
  static constexpr u32 kBases = kIsHalf ? 0x64006400 : 0x43004300;

  // Of a word's first or second two codes.
  template <int kZero>
  static INLINE u32 levels(u32 codes, int pair) {
    static_assert(kIsHalf || kZero < 128, "BF16 has room for codes of 7 bits");
    const u32 raised = __byte_perm(kBases, codes, pair ? 0x1716 : 0x1514);
    const u32 zeros = kBases + kZero * 0x10001;
    u32 result;
    if constexpr (kIsHalf) {
      asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(raised), "r"(zeros));
    } else {
      asm("sub.rn.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(raised), "r"(zeros));
    }
    return result;
  }

  Values x_ = {};
};

}  // namespace allreduce::ops
