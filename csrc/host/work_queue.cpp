#include "host/work_queue.h"

#include <linux/futex.h>
#include <sys/syscall.h>

#include <climits>

#include "host/module.h"

namespace allreduce::host {
namespace {

constexpr u64 kSpinNs = 100'000;
constexpr u64 kSecondNs = 1'000'000'000;

}  // namespace

void Count::advance() {
  ++value_;
  if (sleepers_ == 0) return;
  ++wakings_;
  syscall(SYS_futex, &wakings_, FUTEX_WAKE_PRIVATE, INT_MAX);
}

bool Count::reaches(u64 target, u64 timeout_ns) {
  const u64 start_ns = clock_ns();
  for (u64 spins = 1; clock_ns() - start_ns < kSpinNs; ++spins) {
    if (value_ >= target) return true;
    pause(spins);
  }
  const timespec timeout{time_t(timeout_ns / kSecondNs), long(timeout_ns % kSecondNs)};
  ++sleepers_;
  const u32 wakings = wakings_;
  if (value_ < target) syscall(SYS_futex, &wakings_, FUTEX_WAIT_PRIVATE, wakings, &timeout);
  --sleepers_;
  return value_ >= target;
}

nb::object WorkQueue::get() {
  Entry* entry;
  {
    const WithoutGil released;
    if (has_item_out_) done_.advance();
    while ((entry = &next_entry())->job) {
      entry->job->run();
      done_.advance();
    }
  }
  has_item_out_ = true;
  return std::move(entry->item);
}

void WorkQueue::free_ended_jobs() {
  while (freed_ < done_.value()) {
    Entry freed_last;  // Outside the lock, since a finalizer may call back.
    const std::lock_guard lock(mutex_);
    freed_last = std::move(entries_.front());
    entries_.pop_front();
    ++freed_;
  }
}

bool WorkQueue::is_done(u64 number) {
  const bool is_done = done_.value() >= number;
  free_ended_jobs();
  return is_done;
}

bool WorkQueue::wait(u64 number, u64 timeout_ns) {
  if (done_.value() < number) {
    const WithoutGil released;
    done_.reaches(number, timeout_ns);
  }
  return is_done(number);
}

void WorkQueue::add(Entry entry) {
  {
    const std::lock_guard lock(mutex_);
    entries_.push_back(std::move(entry));
  }
  submitted_.advance();
  free_ended_jobs();
}

WorkQueue::Entry& WorkQueue::next_entry() {
  while (!submitted_.reaches(done_.value() + 1, 3600 * kSecondNs)) {
  }
  const std::lock_guard lock(mutex_);
  return entries_[done_.value() - freed_];
}

void bind_work_queue(nb::module_& module) {
  nb::class_<WorkQueue>(module, "WorkQueue")
      .def(nb::init<>())
      .def("put", &WorkQueue::put, "item"_a.none())
      .def("get", &WorkQueue::get)
      .def("free_ended_jobs", &WorkQueue::free_ended_jobs)
      .def("is_idle", [](WorkQueue& self) { return self.is_done(self.submitted()); })
      .def("wait", [](WorkQueue& self, double seconds) {
        return self.wait(self.submitted(), u64(seconds * kSecondNs));
      });
}

}  // namespace allreduce::host
