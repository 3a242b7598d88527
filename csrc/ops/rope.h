// Rotates pairs. An item is kWidth pairs of kHeads heads, and the pairs lie in two packs.
//
// A launch has one or more *parts*, such as a layer's queries, keys and values, which share their
// angles. Each may turn or not, and may go to the rows of a table that some indices choose.
#pragma once

#include "ops/tensor_iterator.h"

namespace allreduce::ops {

template <bool kTurning, class Choice>
struct RopePart {
  static constexpr bool kTurns = kTurning;
  using Lookup = Choice;
};

template <bool kIsAdjacent, int kWidth, int kHeads, class Element, class Position,
          bool kHasFrequencies, class... Parts>
struct Rope : Kernel {
  using Settings = RopeSettings;
  static constexpr int kParts = sizeof...(Parts);
  // The parts' results come first, then their inputs, and the indices last.
  enum Operand { kX = kParts, kPosition = 2 * kParts, kFrequency, kFirstHead, kFirstPair };
  using Packs = Several<Pack<Element, kWidth>, 2>;

  struct Angles {
    Floats<kWidth> sines, cosines;

    INLINE Packs turn(const Packs& packs) const {
      using Wide = Several<Floats<kWidth>, 2>;
      auto x = bit_cast<Floats<2 * kWidth>>(Wide{packs[0].widen(), packs[1].widen()});
      UNROLL
      for (int i = 0; i < kWidth; ++i) {
        float &first = x[kIsAdjacent ? 2 * i : i],
              &second = x[kIsAdjacent ? 2 * i + 1 : kWidth + i];
        const float turned = first * cosines[i] - second * sines[i];
        second = second * cosines[i] + first * sines[i];
        first = turned;
      }
      return generate<2>([&](int i) { return Pack<Element, kWidth>::of(bit_cast<Wide>(x)[i]); });
    }
  };

  static INLINE float frequency(const Addresses& at, const Settings& settings, int pair) {
    if constexpr (kHasFrequencies)
      return load<float32>(at[kFrequency] + pair * settings.frequency_step);
    // In F64, since a late position would magnify an error in the last bit.
    return exp2(settings.log2_ratio * u32(at.count(kFirstPair) + pair));
  }

  static INLINE void run(const Addresses& start, const TensorIterator& iter,
                         const Settings& settings) {
    if (own_item() >= iter.count) return;
    Addresses at = start.of(own_item(), iter);
    const u64 first_head = at.count(kFirstHead);
    const auto pack_at = [&](int operand, u64 head, int pack) {
      return at[operand] + head * settings.head_steps[operand] +
             pack * settings.partner_steps[operand];
    };
    const auto inputs = generate<kParts * kHeads>([&](int i) {
      const u64 head = min(first_head + i % kHeads, settings.heads[i / kHeads] - 1);
      return generate<2>([&](int pack) {
        return read<Pack<Element, kWidth>>(pack_at(kX + i / kHeads, head, pack));
      });
    });
    int place = 0;
    const bool is_found[] = {Parts::Lookup::follow(at, settings.lookups[place++])...};
    const float position = load<Position>(at[kPosition]);
    Angles angles;
    UNROLL
    for (int i = 0; i < kWidth; ++i)
      sincosf(position * frequency(at, settings, i), &angles.sines[i], &angles.cosines[i]);

    constexpr bool kTurns[] = {Parts::kTurns...};
    UNROLL
    for (int i = 0; i < kParts * kHeads; ++i) {
      const int part = i / kHeads;
      const u64 head = first_head + i % kHeads;
      const Packs results = kTurns[part] ? angles.turn(inputs[i]) : inputs[i];
      if (head >= settings.heads[part] || !is_found[part]) continue;
      write(pack_at(part, head, 0), results[0]);
      write(pack_at(part, head, 1), results[1]);
    }
  }
};

}  // namespace allreduce::ops
