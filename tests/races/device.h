// One rank's teams, a thread each. A kernel's start and its end order them with their own host,
// and nothing here orders them with another rank: that would hide races.
#pragma once

#include <pthread.h>

#include <optional>
#include <thread>
#include <vector>

#include "task.h"
#include "team.h"

namespace allreduce::races {

class Device {
 public:
  Device(bool has_gpu_ordering, Random& random) {
    pthread_barrier_init(&barrier_, nullptr, kMostTeams + 1);
    for (u32 index = 0; index < kMostTeams; ++index) {
      threads_.emplace_back(&Device::serve, this, index, has_gpu_ordering, random.next());
    }
  }

  ~Device() {
    call_ = nullptr;
    meet();
    for (std::thread& thread : threads_) {
      thread.join();
    }
    pthread_barrier_destroy(&barrier_);
  }

  // Returns once every team has ended.
  void run(const Variant& variant, const Call& call, u32 teams) {
    variant_ = &variant;
    teams_ = teams;
    call_ = &call;
    meet();
    meet();
  }

 private:
  // Not std::barrier, whose instances share a table of atomics.
  void meet() { pthread_barrier_wait(&barrier_); }

  void serve(u32 index, bool has_gpu_ordering, u64 seed) {
    std::optional<GpuOrdering> ordering;
    Team team{index, 0, Random(seed), has_gpu_ordering ? &ordering.emplace() : nullptr};
    this_team = &team;
    for (meet(); call_; meet()) {
      team.count = teams_;
      if (index < team.count) play(team);
      meet();
    }
  }

  void play(Team& team) const {
    team.maybe_stall();
    if (team.gpu_ordering) team.gpu_ordering->begin_kernel();
    variant_->run(*call_);
    if (team.gpu_ordering) team.gpu_ordering->end_kernel();
  }

  pthread_barrier_t barrier_;
  std::vector<std::thread> threads_;
  const Variant* variant_ = nullptr;
  const Call* call_ = nullptr;
  u32 teams_ = 0;
};

}  // namespace allreduce::races
