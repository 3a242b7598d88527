// What a thread knows while it runs as one thread group of one rank.
#pragma once

#include <time.h>

#include <atomic>
#include <utility>

#include "gpu_ordering.h"
#include "random.h"

namespace allreduce::races {

inline void nap(u32 microseconds) {
  const timespec duration{0, 1000L * microseconds};
  nanosleep(&duration, nullptr);
}

struct ThreadGroup {
  u32 index;
  u32 count;
  Random random;
  GpuOrdering* gpu_ordering;  // Null for the CPU's own ordering.
  bool is_one_pass = false;
  u32 straggle_us = 0;
  u32 read_us = 0;
  const std::atomic<bool>* reads_wait_for = nullptr;

  // Long enough for the other ranks to run as far ahead as the protocol lets them.
  void maybe_stall() {
    if (random.one_in(64)) nap(random.one_in(16) ? 2000 : random.below(200));
  }

  // Once, when it first touches an array: so after it has accepted its peers' offers.
  void maybe_straggle() {
    if (straggle_us) nap(std::exchange(straggle_us, 0));
  }
};

inline thread_local ThreadGroup* this_thread_group;

}  // namespace allreduce::races
