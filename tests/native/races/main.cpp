// Runs the real kernels with ranks and thread groups as threads, for ThreadSanitizer to watch.
//
// Usage: races SCENARIO ORDERING SEED TIMEOUT_SECONDS
//   SCENARIO  healthy, mismatch, timeout, departed, aborted, late, straggler, late_reader,
//             slow_reader or steady_reader
//   ORDERING  cpu or gpu: whose words, and whose way to reply
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <map>

#include "rank.h"

namespace allreduce::races {
namespace {

constexpr u32 kHealthyCalls = 150;
constexpr u32 kCallsBeforeFault = 3;
constexpr u32 kMismatches = 10;  // Each ends its node, and tries only a kernel or two.
constexpr u64 kShortTimeoutNs = 10'000'000;
constexpr u32 kStraggleUs = 300'000;
constexpr u32 kPieces = 8;  // Of a single copy that is held up.

// Stamps are renewed at each of these. At the second they change sign, and at the third they wrap.
constexpr u64 kEpochEnds[] = {u64{1} << kEpochBits, u64{1} << 31, u64{1} << 32};
constexpr u32 kMaxStepsToEpochEnd = 12;

std::atomic<bool> has_failed;

// The run goes on, so that the sanitizer can still name the race behind a wrong result.
bool expect(bool condition, const char* message, const std::string& details = "") {
  if (condition) return true;
  fprintf(stderr, "FAILED: %s %s\n", message, details.c_str());
  has_failed.store(true, std::memory_order_relaxed);
  return false;
}

void require(bool condition, const char* message, const std::string& details = "") {
  if (!expect(condition, message, details)) _exit(EXIT_FAILURE);
}

Task random_task(Random& random, const Setting& setting) {
  return random_task(random, setting.ranks, setting.is_pinned);
}

std::vector<Task> random_tasks(Random& random, const Setting& setting, u32 count) {
  std::vector<Task> tasks(count);
  for (Task& task : tasks) {
    task = random_task(random, setting);
  }
  return tasks;
}

template <class Program>
void run_ranks(Node& node, Random& random, Program program) {
  std::vector<std::thread> hosts;
  for (u32 index = 0; index < node.setting.ranks; ++index) {
    hosts.emplace_back([&, index, seed = random.next()] {
      Rank rank(node, index, Random(seed));
      program(rank);
    });
  }
  for (std::thread& host : hosts) {
    host.join();
  }
}

// Back to back, with nothing between the calls. False at the first that fails.
bool make_all(Rank& rank, const std::vector<Task>& tasks) {
  for (const Task& task : tasks) {
    rank.make(task);
    if (rank.fault() != Fault::none) return false;
    expect(rank.holds_result(task), "wrong result:", task.describe());
  }
  return true;
}

void make_in_vain(Rank& rank, const Task& task, u64 timeout_ns) {
  rank.make(task, timeout_ns);
  require(rank.fault() != Fault::none, "a call did not fail:", task.describe());
  require(rank.holds_input(task), "a failed call changed an array:", task.describe());
}

// One rank's fault aborts the others, unless they find it themselves first.
void require_fault(Node& node, Fault expected, u32 ranks_to_blame) {
  bool was_found = false;
  for (u32 rank = 0; rank < node.setting.ranks; ++rank) {
    const Fault fault = node.fault(rank);
    if (fault == expected) was_found = true;
    if (fault == Fault::none || fault == Fault::aborted) continue;
    const Report& report = node.report(rank);
    require(fault == expected && report.fault == expected, "another fault was reported");
    require((report.missing & ranks_to_blame) == ranks_to_blame, "the wrong ranks were blamed");
  }
  require(was_found, "no rank found the fault");
}

void run_healthy(Node& node, Random& random) {
  const auto tasks = random_tasks(random, node.setting, kHealthyCalls);
  run_ranks(node, random, [&](Rank& rank) { require(make_all(rank, tasks), "a wait gave up"); });
  const u64 steps = node.steps(0, 0) - node.setting.first_step;
  require(steps > kMaxStepsToEpochEnd, "the step counter did not pass the epoch's end");
}

void run_mismatch(Node& node, Random& random) {
  const u32 ranks = node.setting.ranks, culprit = random.below(ranks);
  const auto tasks = random_tasks(random, node.setting, kCallsBeforeFault);
  const Task usual = random_task(random, node.setting), later = random_task(random, node.setting);
  Task odd = random.one_in(2) ? usual : random_task(random, node.setting);
  if (odd.is_exchange()) {
    const u32 peer = (culprit + 1) % ranks;
    odd.counts[culprit][peer] = usual.counts[culprit][peer] + 1;
  } else if (odd.count == usual.count) {
    ++odd.count;
  }
  run_ranks(node, random, [&](Rank& rank) {
    require(make_all(rank, tasks), "a call failed before the ranks disagreed");
    make_in_vain(rank, rank.index == culprit ? odd : usual, node.setting.timeout_ns);
    make_in_vain(rank, later, node.setting.timeout_ns);
  });
  require_fault(node, Fault::mismatch, 0);
}

// One rank stops making calls: in silence, or saying so, or with an abort.
void run_absence(Node& node, Random& random, Fault fault) {
  const u32 ranks = node.setting.ranks, absent = random.below(ranks);
  const auto tasks = random_tasks(random, node.setting, kCallsBeforeFault);
  const Task missed = random_task(random, node.setting), later = random_task(random, node.setting);
  run_ranks(node, random, [&](Rank& rank) {
    if (!make_all(rank, tasks)) return;  // The abort may catch a slow rank in an earlier call.
    if (rank.index != absent) {
      make_in_vain(rank, missed,
                   fault == Fault::timeout ? kShortTimeoutNs : node.setting.timeout_ns);
      make_in_vain(rank, later, node.setting.timeout_ns);
    } else if (fault != Fault::timeout) {
      u32* word = fault == Fault::departed ? &node.status(absent).departed : node.abort_word();
      __atomic_store_n(word, 1, __ATOMIC_RELEASE);
    }
  });
  require_fault(node, fault, 1u << absent);
}

// The others give up on a direct call, and use their arrays again, while one rank has yet to come,
// or has `begun` and is slow.
void run_laggard(Node& node, Random& random, bool has_begun) {
  if (node.setting.is_pinned) return;
  const u32 laggard = random.below(node.setting.ranks);
  Task task{};
  while (!task.variant.can_be_direct || task.count == 0)
    task = random_task(random, node.setting);
  task.offering_ranks = ~0u;
  task.has_entry_barrier = false;
  Task slow = task, other = task;
  slow.straggle_us = kStraggleUs;
  ++other.data_seed;
  run_ranks(node, random, [&](Rank& rank) {
    if (rank.index != laggard) {
      rank.make(task, kShortTimeoutNs);
      if (rank.fault() != Fault::none) make_in_vain(rank, other, node.setting.timeout_ns);
    } else if (has_begun) {
      rank.make(slow);
    } else {
      while (!__atomic_load_n(node.abort_word(), __ATOMIC_RELAXED))
        nap(100);
      nap(kStraggleUs);
      make_in_vain(rank, task, node.setting.timeout_ns);
    }
  });
}

Task single_copy_broadcast(Random& random, const Setting& setting) {
  Task task{};
  while (task.variant.kernel != Kernel::oneshot_simple || task.thread_groups > 1 ||
         task.variant.collective != Collective::broadcast)
    task = random_task(random, setting);
  task.count = kPieces * kCpuPackBytes / task.itemsize();  // Here a piece is a pack.
  task.offering_ranks = 0;
  task.has_entry_barrier = false;
  return task;
}

// A single copy takes longer than the timeout, but none of its pieces does.
void run_steady_reader(Node& node, Random& random) {
  if (node.setting.is_pinned) return;
  constexpr u64 kTimeoutUs = 1'000'000;
  Task task = single_copy_broadcast(random, node.setting);
  task.read_us = 3 * kTimeoutUs / 2 / kPieces;
  run_ranks(node, random, [&](Rank& rank) {
    const auto start = std::chrono::steady_clock::now();
    rank.make(task, kTimeoutUs * 1000);
    require(std::chrono::steady_clock::now() - start >= std::chrono::microseconds(task.read_us),
            "the root left while its array was being read");
    require(rank.fault() == Fault::none, "a rank gave up on a reader that was getting on");
    expect(rank.holds_result(task), "wrong result:", task.describe());
  });
}

// A root gives up on a single copy and fills its array anew, while a reader has yet to come, or all
// have `begun` to read. They read after the filling: a read during it is thrown away too, but the
// sanitizer cannot know that.
void run_reader(Node& node, Random& random, bool has_begun) {
  if (node.setting.is_pinned) return;
  const Task task = single_copy_broadcast(random, node.setting);
  const u32 latecomer = (task.root + 1) % node.setting.ranks;
  std::atomic<bool> is_refilled{false};
  Task slow = task, other = task;
  slow.reads_wait_for = &is_refilled;
  ++other.data_seed;
  run_ranks(node, random, [&](Rank& rank) {
    if (rank.index == task.root) {
      rank.make(task, kStraggleUs * u64{1000});
      make_in_vain(rank, other, node.setting.timeout_ns);
      is_refilled = true;
    } else if (has_begun) {
      rank.make(slow);
      require(rank.fault() != Fault::none, "a reader took the root's next array for its result");
    } else if (rank.index != latecomer) {
      rank.make(task);
    } else {
      while (!is_refilled)
        nap(100);
      make_in_vain(rank, task, node.setting.timeout_ns);
    }
  });
}

using Scenario = void (*)(Node&, Random&);

const std::map<std::string, Scenario> kScenarios{
    {"healthy", run_healthy},
    {"mismatch", run_mismatch},
    {"timeout", [](Node& node, Random& random) { run_absence(node, random, Fault::timeout); }},
    {"departed", [](Node& node, Random& random) { run_absence(node, random, Fault::departed); }},
    {"aborted", [](Node& node, Random& random) { run_absence(node, random, Fault::aborted); }},
    {"late", [](Node& node, Random& random) { run_laggard(node, random, false); }},
    {"straggler", [](Node& node, Random& random) { run_laggard(node, random, true); }},
    {"late_reader", [](Node& node, Random& random) { run_reader(node, random, false); }},
    {"slow_reader", [](Node& node, Random& random) { run_reader(node, random, true); }},
    {"steady_reader", run_steady_reader}};

void run_scenario(Scenario scenario, Setting setting, Random random) {
  u32 turn = random.below(std::size(kEpochEnds));
  for (setting.ranks = 2; setting.ranks <= kMaxNodeRanks; ++setting.ranks) {
    for (const bool is_pinned : {false, true}) {
      setting.is_pinned = is_pinned;
      setting.ring_order = setting.ranks == 4 && !is_pinned ? 0x0330 : 0;  // Ranks 0, 2, 1, 3.
      setting.first_step =
          kEpochEnds[turn++ % std::size(kEpochEnds)] - random.between(1, kMaxStepsToEpochEnd);
      fprintf(stderr, "%u ranks, pinned %d, from step %#llx\n", setting.ranks, is_pinned,
              setting.first_step);
      for (u32 nodes = scenario == run_mismatch ? kMismatches : 1; nodes > 0; --nodes) {
        Node node(setting);
        scenario(node, random);
      }
    }
  }
}

}  // namespace
}  // namespace allreduce::races

int main(int count, char** arguments) {
  using namespace allreduce;
  using namespace allreduce::races;
  require(count == 5 && kScenarios.count(arguments[1]), "see main.cpp for the usage");
  Setting setting{};
  setting.has_gpu_ordering = std::string(arguments[2]) == "gpu";
  setting.timeout_ns = atof(arguments[4]) * 1e9;
  replies_in_place = !setting.has_gpu_ordering;
  interleaves_slices = setting.has_gpu_ordering;
  run_scenario(kScenarios.at(arguments[1]), setting, Random(atoll(arguments[3])));
  if (has_failed) return EXIT_FAILURE;
  puts("passed");
}
