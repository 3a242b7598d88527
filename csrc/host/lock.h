// Lets one call at a time use a pipeline's ranks: the lock of `Lifecycle` in comm/lifecycle.py.
#pragma once

#include <chrono>
#include <cmath>
#include <mutex>

#include "host/python.h"

namespace allreduce::host {

// It knows its owner, and is never taken twice. All its methods are called with the GIL.
class Lock {
 public:
  bool is_owned() const { return owner_ == PyThread_get_thread_ident(); }
  bool try_acquire() { return !owner_ && note_owner(mutex_.try_lock()); }

  // Waits for at most about this long, and raises what a signal's handler does meanwhile.
  bool acquire(double seconds) {
    constexpr std::chrono::duration<double> kNap(0.02);
    if (try_acquire()) return true;
    for (; seconds > 0; seconds -= kNap.count()) {
      check_signals();
      const auto wait = [&] {
        const WithoutGil released;
        return mutex_.try_lock_for(kNap);
      };
      if (note_owner(wait())) return true;
    }
    return false;
  }

  void release() {
    if (!is_owned()) throw std::logic_error("this thread does not hold the lock");
    owner_ = 0;
    mutex_.unlock();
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

  std::timed_mutex mutex_;  // Python's own lock reads the clock each time.
  unsigned long owner_ = 0;
};

}  // namespace allreduce::host
