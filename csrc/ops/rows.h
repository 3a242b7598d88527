// Ops that pass over each row several times. An item is a row, and a row group takes it.
#pragma once

#include "ops/formula.h"
#include "ops/row_group.h"

namespace allreduce::ops {

// A thread's share of a stretch of a row, in registers.
template <int kRowGroupSize, int kWidth, int kPacks, class Source>
class Stretch {
 public:
  INLINE Stretch(const Addresses& row, const RowSettings& settings, u64 first_pack)
      : start_(row.after(first_pack, settings.steps)),
        settings_(settings),
        packs_(min(settings.packs - first_pack, u64{kRowGroupSize * kPacks})),
        held_(generate<kPacks>([&](int i) { return Source::template values<kWidth>(at(i)); })) {}

  template <class Function>
  INLINE void each(Function function) const {
    UNROLL
    for (int i = 0; i < kPacks; ++i) {
      if (pack(i) < packs_) function(held_[i]);
    }
  }

  // Stores what a function returns for each pack's values and addresses.
  template <class Result, class Function>
  INLINE void replace(Function function) const {
    const auto results = generate<kPacks>(
        [&](int i) { return Pack<Result, kWidth>::of(function(held_[i], at(i))); });
    UNROLL
    for (int i = 0; i < kPacks; ++i) {
      if (pack(i) < packs_) write(at(i)[0], results[i]);
    }
  }

 private:
  static INLINE u32 pack(int i) { return i * kRowGroupSize + lane_in<kRowGroupSize>(); }
  INLINE Addresses at(int i) const {
    return start_.after(min(pack(i), packs_ - 1), settings_.steps);
  }

  const Addresses start_;
  const RowSettings& settings_;
  const u32 packs_;
  const Several<Floats<kWidth>, kPacks> held_;
};

// A row that is too long for the registers, and so is read again for each pass.
template <int kRowGroupSize, int kWidth, int kPacks, class Source>
struct LongRow {
  using Part = Stretch<kRowGroupSize, kWidth, kPacks, Source>;

  const Addresses& row;
  const RowSettings& settings;
  const u64 first_pack;

  template <class Function>
  INLINE void each(Function function) const {
    for (u64 pack = first_pack; pack < settings.packs; pack += kRowGroupSize * kPacks) {
      Part(row, settings, pack).each(function);
    }
  }

  // Backwards, since the end of the row is the most likely to be still in a cache.
  template <class Result, class Function>
  INLINE void replace(Function function) const {
    for (u64 parts = (settings.packs - first_pack - 1) / (kRowGroupSize * kPacks) + 1; parts--;) {
      Part(row, settings, first_pack + parts * kRowGroupSize * kPacks)
          .template replace<Result>(function);
    }
  }
};

// The kernel. `Kind` has the `Source` of the values, and `measure`, which returns the function that
// maps them.
template <class Kind, template <int, int, int, class> class Row, int kRowGroupSize, int kWidth,
          int kPacks, class Result>
struct Rows : Kernel {
  using Settings = RowSettings;

  static INLINE void run(const Addresses& start, const TensorIterator& iter,
                         const Settings& settings) {
    const Addresses at = start.of_or_last(own_item<kRowGroupSize>(), iter);
    const Row<kRowGroupSize, kWidth, kPacks, typename Kind::Source> row{at, settings, 0};
    const auto function = Kind::template measure<kRowGroupSize, kWidth>(row, settings);
    if (own_item<kRowGroupSize>() < iter.count) row.template replace<Result>(function);
  }
};

}  // namespace allreduce::ops
