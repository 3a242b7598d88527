// A rank's host: it fills its arrays, launches a task's kernels, and looks at what they left.
#pragma once

#include "device.h"
#include "node.h"

namespace allreduce::races {

class Rank {
 public:
  const u32 index;

  Rank(Node& node, u32 index, Random random)
      : index(index), node_(node), device_(node.setting.has_gpu_ordering, random) {}

  Fault fault() const { return node_.fault(index); }

  // Every call uses the same memory, so a peer that touches it too early or too late is a race.
  void make(const Task& task) { make(task, node_.setting.timeout_ns); }

  void make(const Task& task, u64 timeout_ns) {
    const Bytes before = Contents(task, index).before();
    memcpy(node_.arrays(index), before.data(), before.size());
    Parameter parameter{};
    describe(task, parameter);
    __atomic_store_n(&node_.status(index).timeout_ns, timeout_ns, __ATOMIC_RELAXED);
    if (task.variant.kernel == Kernel::barrier) return gather_by_copies(task, parameter.call);
    if (task.has_entry_barrier) run_entry_barrier(parameter.call);
    device_.run(task, parameter.call);
  }

  bool holds_result(const Task& task) const { return holds(Contents(task, index).after()); }
  bool holds_input(const Task& task) const { return holds(Contents(task, index).before()); }

 private:
  struct Parameter {
    Call call;
    Array arrays[2];
    Pair pairs[kMaxNodeRanks];
    Axis axis;
  };

  bool holds(const Bytes& expected) const {
    return memcmp(node_.arrays(index), expected.data(), expected.size()) == 0;
  }

  void describe(const Task& task, Parameter& parameter) const {
    const Contents contents(task, index);
    Call& call = parameter.call = node_.new_call(index);
    call.header = task.header();
    call.rounds = task.rounds();
    call.slice_units = task.slice_units;
    call.array_count = contents.has_whole() ? 2 : 1;
    parameter.axis.stride = task.itemsize();
    parameter.arrays[0].base = node_.arrays(index) + contents.part_offset();
    parameter.arrays[1].base = node_.arrays(index) + contents.whole_offset();
    for (Array& array : parameter.arrays) {
      array.count = task.count;
      array.axis_count = 1;
      array.axes_offset = reinterpret_cast<u8*>(&parameter.axis) - reinterpret_cast<u8*>(&array);
    }
    if (task.is_exchange()) {
      for (u32 peer = 0; peer < task.ranks; ++peer) {
        parameter.pairs[peer] = contents.pair_with(peer);
      }
      tile_exchange(call, parameter.pairs, task.thread_groups, task.max_ll_units);
    }
    if (task.offering_ranks >> index & 1) {
      const u8* const offered = parameter.arrays[call.array_count - 1].base;
      std::fill_n(call.offers, task.ranks, reinterpret_cast<u64>(offered));
    }
  }

  void run_entry_barrier(Call& call) {
    const auto is_barrier = [](const Variant& each) { return each.kernel == Kernel::barrier; };
    Task barrier{*std::find_if(kVariants, kVariants + kVariantCount, is_barrier)};
    barrier.thread_groups = 1;
    call.phase = Phase::entry;
    if (barrier.variant.run) device_.run(barrier, call);
  }

  // An allgather as the copy engines make it, with the host to do the copying.
  void gather_by_copies(const Task& task, Call& call) {
    const auto barrier = [&](Phase phase) {
      call.phase = phase;
      device_.run(task, call);
      return fault() == Fault::none;
    };
    const Contents contents(task, index);
    const u32 bytes = contents.part_bytes();
    u8* const arrays = node_.arrays(index);
    if (barrier(Phase::opening)) {
      memcpy(node_.copy_slot(index), arrays + contents.part_offset(), bytes);
    }
    if (barrier(Phase::transfer)) {
      for (u32 peer = 0; peer < task.ranks; ++peer) {
        memcpy(arrays + contents.whole_offset() + peer * bytes, node_.copy_slot(peer), bytes);
      }
    }
    barrier(Phase::closing);
  }

  Node& node_;
  Device device_;
};

}  // namespace allreduce::races
