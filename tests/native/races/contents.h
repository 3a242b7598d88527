// What a rank's arrays must hold before a call and after it, with guards around them.
#pragma once

#include <string.h>

#include <numeric>
#include <vector>

#include "task.h"

namespace allreduce::races {

using Bytes = std::vector<u8>;

constexpr u32 kGuardBytes = 2 * kCpuPackBytes;

// The part comes first. Only allgather and reduce_scatter have the whole, right behind its guard.
// An exchange has its source in the place of the part, and its target in that of the whole.
class Contents {
 public:
  Contents(const Task& task, u32 rank) : task_(task), rank_(rank) {}

  bool has_whole() const {
    return collective() == Collective::allgather || collective() == Collective::reduce_scatter ||
           task_.is_exchange();
  }

  Pair pair_with(u32 peer) const {
    const u32 size = task_.itemsize();
    return {{sent_before(rank_, peer) * size, task_.counts[rank_][peer] * size, 0, 0},
            {reduces_parts() ? 0 : received_before(peer) * size, task_.counts[peer][rank_] * size,
             0, 0},
            0,
            0};
  }

  u32 part_bytes() const { return part_count() * task_.itemsize(); }
  u32 part_offset() const { return kGuardBytes; }
  u32 whole_offset() const { return part_offset() + part_bytes() + kGuardBytes; }

  Bytes before() const {
    return image([&](u32 index) { return input(rank_, index); },
                 [&](u32 index) { return whole_input(rank_, index); });
  }

  Bytes after() const {
    return image([&](u32 index) { return part_result(index); },
                 [&](u32 index) { return whole_result(index); });
  }

 private:
  Collective collective() const { return task_.variant.collective; }

  bool reduces_parts() const { return collective() == Collective::reduce_scatterv; }

  u32 part_count() const {
    return task_.is_exchange() ? sent_before(rank_, task_.ranks) : task_.count;
  }

  u32 whole_count() const {
    if (task_.is_exchange()) return received_before(reduces_parts() ? 1 : task_.ranks);
    return has_whole() ? task_.ranks * task_.count : 0;
  }

  u32 sent_before(u32 sender, u32 receiver) const {
    return std::accumulate(task_.counts[sender], task_.counts[sender] + receiver, 0u);
  }

  u32 received_before(u32 sender) const {
    return sender == 0 ? 0 : received_before(sender - 1) + task_.counts[sender - 1][rank_];
  }

  u32 exchanged(u32 index) const {
    u32 sum = 0;
    for (u32 sender = 0; sender < task_.ranks; ++sender) {
      const u32 within = reduces_parts() ? index : index - received_before(sender);
      if (within < task_.counts[sender][rank_])
        sum += input(sender, sent_before(sender, rank_) + within);
    }
    return sum;
  }

  // So small that every sum is exact in bfloat16, in any order.
  u32 input(u32 rank, u32 index) const {
    return scramble(task_.data_seed + (u64{rank} << 32) + index) % (256 / task_.ranks);
  }

  u32 whole_input(u32 rank, u32 index) const { return input(rank, task_.count + index); }

  u32 part_result(u32 index) const {
    if (collective() == Collective::broadcast) return input(task_.root, index);
    const bool is_only_read = collective() == Collective::allgather || task_.is_exchange() ||
                              (collective() == Collective::reduce && rank_ != task_.root);
    if (is_only_read) return input(rank_, index);
    u32 sum = 0;
    for (u32 rank = 0; rank < task_.ranks; ++rank) {
      sum += has_whole() ? whole_input(rank, rank_ * task_.count + index) : input(rank, index);
    }
    return sum;
  }

  u32 whole_result(u32 index) const {
    if (task_.is_exchange()) return exchanged(index);
    if (collective() == Collective::reduce_scatter) return whole_input(rank_, index);
    return input(index / task_.count, index % task_.count);
  }

  template <class Part, class Whole>
  Bytes image(Part part, Whole whole) const {
    Bytes bytes(whole_offset() + whole_count() * task_.itemsize() + kGuardBytes, 0x77);
    fill(&bytes[part_offset()], part_count(), part);
    fill(&bytes[whole_offset()], whole_count(), whole);
    return bytes;
  }

  // A bfloat16 is the high half of a float32.
  template <class ValueAt>
  void fill(u8* elements, u32 count, ValueAt value_at) const {
    const u32 itemsize = task_.itemsize();
    for (u32 i = 0; i < count; ++i) {
      const float value = value_at(i);
      memcpy(elements + i * itemsize, reinterpret_cast<const u8*>(&value + 1) - itemsize, itemsize);
    }
  }

  const Task& task_;
  const u32 rank_;
};

}  // namespace allreduce::races
