// One call as every rank is to make it, drawn at random.
#pragma once

#include <algorithm>
#include <atomic>
#include <string>

#include "random.h"
#include "variants.h"

namespace allreduce::races {

constexpr u32 kMaxNodeRanks = 5;
constexpr u32 kMaxThreadGroups = 3;
constexpr u32 kMaxRounds = 3;
constexpr u32 kSlotPacks = 2;  // Tiny slots are reused soon and often.

struct Task {
  Variant variant;
  u32 ranks;
  u32 thread_groups;
  u32 slice_units;
  u32 count;  // For allgather and reduce_scatter, of one rank's part.
  u32 counts[kMaxNodeRanks][kMaxNodeRanks];  // Of an exchange, by sender and receiver.
  u32 max_ll_units;
  u32 root;
  u32 offering_ranks;  // A bit each.
  bool pulls;
  bool is_one_pass;
  u32 straggle_us;
  u32 read_us;                              // For each piece of a single copy.
  const std::atomic<bool>* reads_wait_for;  // Holds single copies up, if it is given.
  bool has_entry_barrier;
  u64 data_seed;

  u32 itemsize() const { return variant.dtype == DType::bfloat16 ? 2 : 4; }

  bool is_exchange() const { return variant.kernel == Kernel::exchange; }

  u32 elements_a_round() const {
    const bool is_sliced = path() == Path::twoshot ||
                           (path() == Path::ring && variant.collective == Collective::allreduce);
    return thread_groups * (is_sliced ? ranks : 1) * slice_units * kCpuPackBytes / itemsize();
  }

  // An empty array still takes a round, in which the headers are compared.
  u32 rounds() const { return std::max(1u, (count + elements_a_round() - 1) / elements_a_round()); }

  Path path() const {
    if (variant.kernel == Kernel::ring) return Path::ring;
    const bool is_twoshot =
        variant.kernel == Kernel::twoshot_ll || variant.kernel == Kernel::twoshot_simple;
    return is_twoshot ? Path::twoshot : Path::oneshot;
  }

  Header header() const {
    Header header{};
    header.signature.count = count;
    header.signature.collective = variant.collective;
    header.signature.dtype = variant.dtype;
    header.signature.path = path();
    header.signature.channels = thread_groups;
    header.signature.detail.root = root;
    header.signature.motion = pulls ? Motion::pulled : Motion::pushed;
    return header;
  }

  bool is_ll() const {
    return variant.kernel == Kernel::oneshot_ll || variant.kernel == Kernel::twoshot_ll;
  }

  std::string describe() const {
    using std::to_string;
    return "Kernel " + to_string(int(variant.kernel)) + ", Collective " +
           to_string(int(variant.collective)) + ", count " + to_string(count) + ", " +
           to_string(thread_groups) + " thread groups, " + to_string(rounds()) + " rounds";
  }
};

// Short and long segments, with no round or with several, meet in one call.
inline void draw_counts(Random& random, Task& task) {
  const bool reduces = task.variant.collective == Collective::reduce_scatterv;
  const u32 in_slots = task.thread_groups * kSlotPacks, in_pack = kCpuPackBytes / task.itemsize();
  task.count = 0;
  task.max_ll_units = reduces ? 0 : random.between(1, in_slots);
  for (u32 sender = 0; sender < task.ranks; ++sender) {
    for (u32 receiver = 0; receiver < task.ranks; ++receiver) {
      const u32 most[] = {0, task.max_ll_units, in_slots, kMaxRounds * in_slots};
      const bool is_even = !reduces && receiver < sender && random.one_in(3);
      const u32 count = is_even ? task.counts[receiver][sender]
                                : random.between(0, most[random.below(4)] * in_pack);
      task.counts[sender][receiver] = reduces && sender > 0 ? task.counts[0][receiver] : count;
    }
  }
}

inline Task random_task(Random& random, u32 ranks, bool is_pinned) {
  Task task{};
  while (!task.variant.run)
    task.variant = kVariants[random.below(kVariantCount)];
  task.ranks = ranks;
  task.thread_groups =
      task.variant.kernel == Kernel::barrier ? 1 : random.between(1, kMaxThreadGroups);
  task.is_one_pass = task.is_ll() && random.one_in(2);
  task.pulls = !task.is_ll() && !is_pinned && random.one_in(2);
  // A broadcast's slice that is pulled may take a whole bank.
  const bool takes_bank = task.pulls && !replies_in_place && task.path() == Path::oneshot &&
                          task.variant.collective == Collective::broadcast;
  task.slice_units =
      task.is_one_pass ? 1 : random.between(1, (takes_bank ? ranks : 1) * kSlotPacks);
  const u32 most = (task.is_one_pass ? 1 : kMaxRounds) * task.elements_a_round();
  task.count = random.one_in(10) ? 0 : random.between(1, most);
  const Collective collective = task.variant.collective;
  const bool has_root = collective == Collective::broadcast || collective == Collective::reduce;
  task.root = has_root ? random.below(ranks) : 0;
  if (task.is_exchange()) draw_counts(random, task);
  if (task.variant.can_be_direct && !is_pinned) {
    // Unless all ranks offer their arrays, all must stage.
    const u32 choices[] = {0, ~0u, ~0u, u32(random.next())};
    task.offering_ranks = choices[random.below(4)];
  }
  task.has_entry_barrier = random.one_in(4);
  task.data_seed = random.next();
  return task;
}

}  // namespace allreduce::races
