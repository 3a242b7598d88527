// What follows the sum in `allreduce_rmsnorm`, on the GPU: alone, or as the end of a one-shot.
//
// A thread takes a pack of x, and a warp a *stretch* of a row. Both kernels add the squares of a
// row in one order, so each rank may choose either, and still get the bits of the others.
#pragma once

#include "collectives/array.h"
#include "collectives/mailbox.h"
#include "ops/elements.h"

namespace allreduce {

struct NoWeight {};

INLINE float warp_sum(float value) {
  UNROLL
  for (int distance = kWarpSize / 2; distance; distance /= 2)
    value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

// One pack of a row. Past the row's end its elements are 0.
template <class X, class Residual, class Weight, bool kIsDense>
class RowPack {
 public:
  static constexpr int kWidth = sizeof(Pack) / ops::kSizeOf<X>;
  using Values = ops::Floats<kWidth>;

  INLINE RowPack(const Call& call, u64 row, u64 column)
      : call_(call),
        first_(row * call.columns + column),
        column_(column),
        count_(column < call.columns ? min(call.columns - column, u64{kWidth}) : 0) {}

  static INLINE Values widen(const Pack& pack) {
    return bit_cast<ops::Pack<X, kWidth>>(pack).widen();
  }

  // Widening one of these waits for its load.
  INLINE auto x() const { return load<X>(kX, first_); }
  INLINE auto residual() const { return load<Residual>(kResidual, first_); }

  INLINE auto weights() const {
    if constexpr (ops::kIsSame<Weight, NoWeight>) {
      return Wide::of(ops::generate<kWidth>([](int) { return 1.0f; }));
    } else {
      return load<Weight>(kWeight, column_);
    }
  }

  static INLINE Values added(const Values& residual, const Values& sum) {
    const auto exact = ops::generate<kWidth>([&](int i) { return residual[i] + sum[i]; });
    return ops::rounded<Residual>(exact);
  }

  INLINE Values new_residual() const {
    const auto old = residual();
    const auto sum = x();
    return added(old.widen(), sum.widen());
  }

  // Of the warp's stretch.
  static INLINE float squares(const Values& residual) {
    float total = 0;
    UNROLL
    for (const float value : residual.values)
      total = fmaf(value, value, total);
    return warp_sum(total);
  }

  INLINE void set_residual(const Values& residual) const { store<Residual>(kResidual, residual); }

  // A warp's thread i gives the squares of stretches i, i + 32 and so on.
  INLINE void set_x(const Values& residual, const Values& weights, float squares) const {
    const float scale = rsqrtf(warp_sum(squares) / call_.columns + call_.eps);
    store<X>(kX, ops::generate<kWidth>([&](int i) { return residual[i] * scale * weights[i]; }));
  }

 private:
  enum Operand { kX, kResidual, kWeight };
  using Wide = ops::Pack<ops::float32, kWidth>;

  template <class Type>
  INLINE u8* address(Operand operand, u64 element) const {
    const Array& array = array_of(call_, operand);
    return array.base + (kIsDense ? element * ops::kSizeOf<Type> : offset_in(array, element));
  }

  template <class Type>
  INLINE auto load(Operand operand, u64 first) const {
    if constexpr (kIsDense) {
      using Packed = ops::Pack<Type, kWidth>;
      return count_ ? read<Packed>(address<Type>(operand, first)) : Packed{};
    } else {
      return Wide::of(ops::generate<kWidth>([&](int i) {
        return i < count_ ? ops::load<Type>(address<Type>(operand, first + i)) : 0;
      }));
    }
  }

  template <class Type>
  INLINE void store(Operand operand, const Values& values) const {
    if constexpr (kIsDense) {
      if (count_) ops::store<Type, kWidth>(address<Type>(operand, first_), values);
    } else {
      UNROLL
      for (int i = 0; i < kWidth; ++i) {
        if (i < count_) ops::store<Type>(address<Type>(operand, first_ + i), values[i]);
      }
    }
  }

  const Call& call_;
  const u64 first_;
  const u64 column_;
  const int count_;
};

// After any allreduce of x. A block takes a row, and has a power of two of warps.
template <class Part>
INLINE void rmsnorm(const Call& call) {
  __shared__ float cells[kWarpSize];
  pdl_wait();
  pdl_launch_dependents();
  // A call that failed has left no sum, and must leave the arrays as they were.
  const bool is_spoilt = has_failed(call);
  const u64 own_column = lane() * Part::kWidth, stride = blockDim.x * Part::kWidth;
  const u32 warp_lane = lane() % kWarpSize;
  const u64 end = call.columns + warp_lane * Part::kWidth;  // Whole warps take each turn.
  const Part first(call, blockIdx.x, own_column);
  const auto first_weights = first.weights();
  const auto first_residual = first.new_residual();
  if (lane() < kWarpSize) cells[lane()] = 0;
  if (__syncthreads_or(is_spoilt)) return;

  const auto add = [&](const Part& part, u64 column, const typename Part::Values& residual) {
    part.set_residual(residual);
    const float squares = Part::squares(residual);
    if (warp_lane == 0) cells[column / (kWarpSize * Part::kWidth) % kWarpSize] += squares;
  };
  add(first, own_column, first_residual);
  for (u64 column = own_column + stride; column < end; column += stride) {
    const Part part(call, blockIdx.x, column);
    add(part, column, part.new_residual());
  }
  __syncthreads();

  first.set_x(first_residual, first_weights.widen(), cells[warp_lane]);
  for (u64 column = own_column + stride; column < end; column += stride) {
    const Part part(call, blockIdx.x, column);
    part.set_x(part.residual().widen(), part.weights().widen(), cells[warp_lane]);
  }
}

// A row spans several channels of this rank, whose warps trade the squares of their stretches in
// LL words. Channels differ in their steps, so these stamps count the rank's fused calls.
class Trade {
 public:
  // A call's thread groups draw kTickets between them, so each ticket tells the call's stamp. The
  // thread group must synchronise before it goes on.
  INLINE explicit Trade(Channel& channel) : channel_(channel), call_(channel.call) {
    if (control_lane() != kWarpSize) return;  // Its warp has neither data nor the counter to load.
    const u64 drawn = thread_group_index() ? 1 : kTickets - (thread_group_count() - 1);
    own_stamp() = atomicAdd(&call_.states->tickets, drawn) / kTickets + 1;
  }

  INLINE void post(u32 stretch, float squares) const {
    const u64 word = ll_word(bit_cast<u32>(squares), own_stamp());
    if (lane() % kWarpSize == 0) store_own_word(cell(stretch), word);
  }

  // Returns this thread's share of the squares of some stretches.
  INLINE float collect(u32 first, u32 count) const {
    const u32 stamp = own_stamp();
    float total = 0;
    NO_UNROLL
    for (u32 stretch = first + lane() % kWarpSize; stretch < first + count; stretch += kWarpSize) {
      const u64* const address = cell(stretch);
      u64 word = 0;
      channel_.wait(
          [&] { return u32(!has_stamp(word = load_own_word(address), stamp)) << call_.rank; });
      total += bit_cast<float>(u32(word));
    }
    return total;
  }

  // Stamps repeat every 2^32 calls. So each call renews one cell in turn, unless it posts there.
  INLINE void renew_one(u32 stretches) const {
    if (thread_group_index() || control_lane() != 0) return;
    const u32 stamp = own_stamp(), stretch = stamp % (call_.channels * kChannelStretches);
    if (stretch >= stretches) store_own_word(cell(stretch), ll_word(0, stamp));
  }

 private:
  static constexpr u64 kTickets = 256;

  static INLINE u32& own_stamp() { return thread_group_shared<u32>(); }

  INLINE u64* cell(u32 stretch) const {
    return &channel_state(call_, stretch / kChannelStretches)->squares[stretch % kChannelStretches];
  }

  Channel& channel_;
  const Call& call_;
};

// To its peers this is a plain one-shot of one pass. Rows are whole stretches.
template <class Reduction, class Part>
INLINE void oneshot_rmsnorm(Channel& channel) {
  const Call& call = channel.call;
  const LLMailbox<Pack> mailbox{channel};
  const u32 packs = array_of(call).count / Part::kWidth, row_packs = call.columns / Part::kWidth;
  const u32 pack = channel.tile(0, 1) + lane(), row = pack / row_packs;
  const bool has_pack = lane() < call.slice_units && pack < packs;
  const Part part(call, row, has_pack ? pack % row_packs * Part::kWidth : call.columns);
  const u32 row_stretches = row_packs / kWarpSize, first_stretch = fetched(row * row_stretches);
  pdl_wait();
  const Pack own = DenseView<Reduction>(call, channel.tile(0, 1)).load(lane());
  const auto old_residual = part.residual();
  const auto weights = part.weights();
  const Trade trade(channel);
  if (!channel.open()) return;

  if (lane() < call.slice_units) mailbox.publish(lane(), own);
  trade.renew_one(packs / kWarpSize);
  if (!mailbox.deliver()) return;
  Pack sum{};
  reduce_delivered<Reduction>(
      mailbox, Mail::published, [&](u32) { return own; },
      [&](u32, const Pack& result) { sum = result; });
  if (!__all_sync(~0u, has_pack && channel.healthy())) return;

  const auto residual = Part::added(old_residual.widen(), Part::widen(sum));
  trade.post(pack / kWarpSize, Part::squares(residual));
  part.set_residual(residual);
  const float squares = trade.collect(first_stretch, row_stretches);
  if (__all_sync(~0u, channel.healthy())) part.set_x(residual, weights.widen(), squares);
}

}  // namespace allreduce
