// Lets one call at a time use a pipeline's ranks: the lock of `Lifecycle` in comm/lifecycle.py.
#pragma once

#include <cmath>

#include "host/python.h"

namespace allreduce::host {

// It knows its owner, and is never taken twice. All its methods are called with the GIL.
class Lock {
 public:
  Lock() : lock_(PyThread_allocate_lock()) {
    if (!lock_) throw std::bad_alloc();
  }
  Lock(const Lock&) = delete;
  ~Lock() { PyThread_free_lock(lock_); }

  bool is_owned() const { return owner_ == PyThread_get_thread_ident(); }
  bool try_acquire() { return note_owner(PyThread_acquire_lock(lock_, NOWAIT_LOCK)); }

  // Waits for at most about this long, and raises what a signal's handler does meanwhile.
  bool acquire(double seconds) {
    constexpr int kNapMicroseconds = 50'000;
    if (try_acquire()) return true;
    for (; seconds > 0; seconds -= kNapMicroseconds / 1e6) {
      check_signals();
      const auto wait = [&] {
        const WithoutGil released;
        return PyThread_acquire_lock_timed(lock_, kNapMicroseconds, /*intr_flag=*/1);
      };
      if (note_owner(wait() == PY_LOCK_ACQUIRED)) return true;
    }
    return false;
  }

  void release() {
    if (!is_owned()) throw std::logic_error("this thread does not hold the lock");
    owner_ = 0;
    PyThread_release_lock(lock_);
  }

  // Calls a function with the lock held. No interrupt can keep it from being released.
  nb::object run(nb::handle function, const nb::args& arguments) {
    acquire(HUGE_VAL);
    try {
      nb::object result = unless_python_has_ended([&] { return function(*arguments); });
      release();
      return result;
    } catch (const nb::python_error&) {
      release();
      throw;
    }
  }

 private:
  bool note_owner(bool is_acquired) {
    if (is_acquired) owner_ = PyThread_get_thread_ident();
    return is_acquired;
  }

  const PyThread_type_lock lock_;
  unsigned long owner_ = 0;
};

}  // namespace allreduce::host
