// The queue of a worker thread. It takes Python's jobs and native ones, and keeps their order. A
// native job runs without the GIL, and wakes no Python code.
#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <mutex>

#include "host/python.h"

namespace allreduce::host {

// A count that only grows, and that threads can wait for.
class Count {
 public:
  u64 value() const { return value_; }
  void advance();

  // Spins briefly, since waking a thread takes longer than a small call, and then sleeps. False if
  // the count is still lower after about this long.
  bool reaches(u64 target, u64 timeout_ns);

 private:
  std::atomic<u64> value_ = 0;
  std::atomic<u32> sleepers_ = 0;
  std::atomic<u32> wakings_ = 0;  // The futex.
};

// It is made and destroyed with the GIL, and so may hold Python objects.
class Job {
 public:
  virtual ~Job() = default;
  virtual void run() = 0;
};

// All its methods are called with the GIL.
class WorkQueue {
 public:
  // How many jobs there have been, which is the number of the latest.
  u64 submitted() const { return submitted_.value(); }

  void submit(std::unique_ptr<Job> job) { add({std::move(job), {}}); }
  void put(nb::object item) { add({nullptr, std::move(item)}); }

  // For the worker: runs native jobs until an item of Python's comes, and returns that. It counts
  // as done at the next call.
  nb::object get();

  void free_ended_jobs();

  // These two do that too.
  bool is_done(u64 number);
  bool wait(u64 number, u64 timeout_ns);

 private:
  struct Entry {
    std::unique_ptr<Job> job;
    nb::object item;
  };

  void add(Entry entry);
  Entry& next_entry();

  std::mutex mutex_;
  std::deque<Entry> entries_;
  u64 freed_ = 0;
  bool has_item_out_ = false;
  Count submitted_, done_;
};

}  // namespace allreduce::host
