// Rotates pairs. An item is kWidth pairs of kHeads heads, and the pairs lie in two packs.
#pragma once

#include "ops/walk.h"

namespace allreduce::ops {

template <bool kIsAdjacent, int kWidth, int kHeads, class Element, class Position,
          bool kHasFrequencies>
struct Rope : Kernel {
  using Settings = RopeSettings;
  enum Operand { kResult, kX, kPosition, kFrequency, kFirstHead, kFirstPair };
  using Packs = Several<Floats<kWidth>, 2>;

  static INLINE float frequency(const Addresses& at, const Settings& settings, int pair) {
    if constexpr (kHasFrequencies)
      return load<float32>(at[kFrequency] + pair * settings.frequency_step);
    // In F64, since a late position would magnify an error in the last bit.
    return exp2(settings.log2_ratio * u32(at.count(kFirstPair) + pair));
  }

  static INLINE void run(const Addresses& start, const Walk& walk, const Settings& settings) {
    if (own_item() >= walk.count) return;
    const Addresses at = start.of(own_item(), walk);
    const int heads = min(settings.heads - at.count(kFirstHead), u64{kHeads});
    const auto pack_at = [&](int operand, int head, int pack) {
      return at[operand] + head * settings.head_steps[operand] +
             pack * settings.partner_steps[operand];
    };
    const auto inputs = generate<2 * kHeads>([&](int i) {
      return read<Pack<Element, kWidth>>(pack_at(kX, min(i / 2, heads - 1), i % 2));
    });
    const float position = load<Position>(at[kPosition]);
    Floats<kWidth> sines, cosines;
    UNROLL
    for (int i = 0; i < kWidth; ++i)
      sincosf(position * frequency(at, settings, i), &sines[i], &cosines[i]);

    UNROLL
    for (int head = 0; head < kHeads; ++head) {
      auto x = bit_cast<Floats<2 * kWidth>>(
          Packs{inputs[2 * head].widen(), inputs[2 * head + 1].widen()});
      UNROLL
      for (int i = 0; i < kWidth; ++i) {
        float &first = x[kIsAdjacent ? 2 * i : i],
              &second = x[kIsAdjacent ? 2 * i + 1 : kWidth + i];
        const float turned = first * cosines[i] - second * sines[i];
        second = second * cosines[i] + first * sines[i];
        first = turned;
      }
      if (head >= heads) return;
      store<Element>(pack_at(kResult, head, 0), bit_cast<Packs>(x)[0]);
      store<Element>(pack_at(kResult, head, 1), bit_cast<Packs>(x)[1]);
    }
  }
};

}  // namespace allreduce::ops
