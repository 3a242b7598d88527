// Error feedback. A rank adds its feedback to its values before it encodes them, and whatever an
// encoding drops goes to the feedback of the rank that made it. So the result and all ranks' new
// feedback add up to their values and their old feedback.
#pragma once

#include "collectives/array.h"
#include "collectives/wait.h"
#include "collectives/wire.h"

namespace allreduce {

template <class Reduction>
INLINE bool feeds_back(const Call& call) {
  return !Reduction::kIsExact && has_feedback(call);
}

// A call's feedback, which is its last array, from its unit `first` on. It is loaded and stored as
// the totals of a lossy wire. Nothing may be stored before the ranks have compared their calls.
template <class Reduction>
struct Feedback {
  using Total = typename Reduction::Total;
  using Unit = typename Reduction::Unit;

  const Call& call;
  u64 first;

  INLINE_ON_GPU Total load(u32 index) const { return Floats::total_of(view().load(index)); }

  // It stores 0 for inf and NaN, which would else spoil every later call.
  INLINE_ON_GPU void store(u32 index, const Total& total) const {
    if (has_failed(call)) return;
    auto values = bit_cast<Values>(Floats::chunk_of(total));
    UNROLL
    for (int i = 0; i < kElements; ++i) {
      values[i] = is_finite(values[i]) ? values[i] : 0;
    }
    view().store(index, bit_cast<typename Floats::Chunk>(values));
  }

  // Encodes this rank's values and their feedback. With `keeps`, what that drops replaces the
  // latter.
  INLINE_ON_GPU Unit encode(u32 index, const Total& values, bool keeps = true) const {
    const Total total = plus(values, 1, load(index));
    const Unit unit = Reduction::narrow(total);
    if (keeps) store(index, plus(total, -1, Reduction::widen(unit)));
    return unit;
  }

  // Returns this rank's values and their feedback, which another rank is to encode.
  INLINE_ON_GPU Total hand_over(u32 index, const Total& values) const {
    const Total total = plus(values, 1, load(index));
    if (!has_failed(call)) view().store(index, {});
    return total;
  }

  // Adds what was dropped when a sum became this unit: a partial one, or a result of so many
  // `ranks`.
  INLINE_ON_GPU void add_dropped(u32 index, const Total& total, const Unit& unit,
                                 float ranks = 1) const {
    const float divisor = op_of(call) == Op::avg ? ranks : 1;
    const float share = call.shares_result ? 1 / ranks : 1;
    store(index, plus(load(index), share, plus(total, -divisor, Reduction::widen(unit))));
  }

 private:
  using Floats = typename Reduction::ForFloat32;
  static constexpr int kElements = sizeof(Total) / sizeof(float);
  using Values = Several<float, kElements>;

  INLINE StridedView<Unencoded<Floats>> view() const {
    return {call, first, call.array_count - 1u};
  }

  static INLINE Total plus(Total total, float factor, const Total& other) {
    ALWAYS_UNROLL
    for (int i = 0; i < Reduction::kWidth; ++i) {
      total[i] =
          elementwise([=](auto one, auto two) { return one + factor * two; }, total[i], other[i]);
    }
    return total;
  }
};

// A view on a lossy wire. If the call has feedback, a load renews that, so each unit is loaded
// once.
template <class Reduction, class View>
struct WithFeedback : View {
  Feedback<Reduction> feedback;

  INLINE WithFeedback(const Call& call, u64 first) : View(call, first), feedback{call, first} {}

  INLINE auto load(u32 index, bool renews = true) const {
    const auto chunk = View::load_chunk(index);
    if (!has_feedback(feedback.call)) return Reduction::encode(chunk);
    return feedback.encode(index, Reduction::total_of(chunk), renews);
  }
};

// Reads the units that a view will load later.
template <class View>
struct Preview {
  const View& view;

  INLINE auto load(u32 index) const { return view.load(index, /*renews=*/false); }
};

// Encodes the sums of the units from `first` on, and feeds back what that drops.
template <class Reduction>
struct SumEncoder {
  using Total = typename Reduction::Total;

  const Call& call;
  u64 first;

  INLINE auto partial(u32 index, const Total& total) const {
    return fed_back(index, total, Reduction::to_partial(total), 1);
  }

  INLINE auto result(u32 index, const Total& total) const {
    return fed_back(index, total, Reduction::finish(call, total), rank_count(call));
  }

 private:
  template <class Unit>
  INLINE Unit fed_back(u32 index, const Total& total, const Unit& unit, int ranks) const {
    if constexpr (!Reduction::kIsExact) {
      if (has_feedback(call))
        Feedback<Reduction>{call, first}.add_dropped(index, total, unit, ranks);
    }
    return unit;
  }
};

}  // namespace allreduce
