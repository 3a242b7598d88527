// One rank's thread groups, a thread each. A kernel's start and its end order them with their own
// host, and nothing here orders them with another rank: that would hide races.
#pragma once

#include <pthread.h>

#include <optional>
#include <thread>
#include <vector>

#include "task.h"
#include "thread_group.h"

namespace allreduce::races {

class Device {
 public:
  Device(bool has_gpu_ordering, Random& random) {
    pthread_barrier_init(&barrier_, nullptr, kMaxThreadGroups + 1);
    for (u32 index = 0; index < kMaxThreadGroups; ++index) {
      threads_.emplace_back(&Device::serve, this, index, has_gpu_ordering, random.next());
    }
  }

  ~Device() {
    call_ = nullptr;
    barrier();
    for (std::thread& thread : threads_) {
      thread.join();
    }
    pthread_barrier_destroy(&barrier_);
  }

  // Returns once every thread group has ended.
  void run(const Task& task, const Call& call) {
    task_ = &task;
    call_ = &call;
    barrier();
    barrier();
  }

 private:
  // Of the host and its thread groups. Not std::barrier, whose instances share a table of atomics.
  void barrier() { pthread_barrier_wait(&barrier_); }

  void serve(u32 index, bool has_gpu_ordering, u64 seed) {
    std::optional<GpuOrdering> ordering;
    ThreadGroup thread_group{index, 0, Random(seed),
                             has_gpu_ordering ? &ordering.emplace() : nullptr};
    this_thread_group = &thread_group;
    for (barrier(); call_; barrier()) {
      thread_group.count = task_->thread_groups;
      thread_group.is_one_pass = task_->is_one_pass;
      thread_group.straggle_us = task_->straggle_us;
      thread_group.read_us = task_->read_us;
      thread_group.reads_wait_for = task_->reads_wait_for;
      if (index < thread_group.count) run_kernel(thread_group);
      barrier();
    }
  }

  void run_kernel(ThreadGroup& thread_group) const {
    thread_group.maybe_stall();
    if (thread_group.gpu_ordering) thread_group.gpu_ordering->begin_kernel();
    task_->variant.run(*call_);
    if (thread_group.gpu_ordering) thread_group.gpu_ordering->end_kernel();
  }

  pthread_barrier_t barrier_;
  std::vector<std::thread> threads_;
  const Task* task_ = nullptr;
  const Call* call_ = nullptr;
};

}  // namespace allreduce::races
