// What `allreduce_async` returns: a call that runs beside the caller's work, on one rank or more.
#pragma once

#include "host/arrays.h"
#include "host/control.h"
#include "host/streams.h"
#include "host/work_queue.h"

namespace allreduce::host {

// A native object that Python owns, and a reference that keeps it alive.
template <class Value>
class Shared {
 public:
  Shared() = default;
  explicit Shared(nb::object owner) : owner_(std::move(owner)), value_(nb::cast<Value*>(owner_)) {}
  Shared(nb::object owner, Value* value) : owner_(std::move(owner)), value_(value) {}

  static Shared unless_none(nb::object owner) {
    return owner.is_none() ? Shared() : Shared(std::move(owner));
  }

  explicit operator bool() const { return value_; }
  Value* operator->() const { return value_; }
  Value& operator*() const { return *value_; }
  nb::handle object() const { return owner_; }

 private:
  nb::object owner_;
  Value* value_ = nullptr;
};

// The same, but it does not keep the object alive.
template <class Value>
class Weak {
 public:
  explicit Weak(const Shared<Value>& shared) : owner_(shared.object()), value_(&*shared) {}

  // Empty if the object has gone.
  Shared<Value> lock() const {
    nb::object owner = checked(PyObject_CallNoArgs(owner_.ptr()));
    return owner.is_none() ? Shared<Value>() : Shared<Value>(std::move(owner), value_);
  }

 private:
  nb::weakref owner_;
  Value* value_;
};

// The stream that a library has current on a GPU, whenever it is asked for.
struct CurrentStream {
  const ArrayType* type;
  int gpu;
  Context context;
};

class Handle {
 public:
  Handle(const Health& health, nb::object result) : health_(health), result_(std::move(result)) {}
  Handle(Handle&&) = default;
  Handle(const Handle&) = delete;

  ~Handle() {
    for (OnGpu& part : on_gpus_)
      part.streams->take_back(std::move(part.ended));
  }

  // The call also takes all that a worker has been given so far.
  void add(const Shared<WorkQueue>& queue) { on_cpu_.push_back({queue, queue->submitted()}); }

  // The call also takes all that a side stream holds so far. `wait` will hold up `waiter` for it.
  void add(const Shared<SideStreams>& streams, Stream side, const CurrentStream& waiter) {
    on_gpus_.push_back({streams, streams->lend_event(), waiter});
    on_gpus_.back().ended->record(side);
  }

  bool done() {
    health_.require_own_process();
    bool is_done = true;
    for (const auto& [queue, number] : on_cpu_)
      is_done &= queue->is_done(number);
    for (const OnGpu& part : on_gpus_)
      is_done = is_done && part.ended->has_passed();
    health_.check_unless_deferred();
    return is_done;
  }

  nb::object wait() {
    health_.require_own_process();
    for (const auto& [queue, number] : on_cpu_) {
      while (!queue->wait(number, kSignalCheckNs))
        check_signals();
    }
    for (const auto& [streams, ended, waiter] : on_gpus_) {
      ended->hold_up(current_stream(*waiter.type, waiter.gpu), waiter.context);
    }
    health_.check_unless_deferred();
    return result_;
  }

  // For Python's collector, since a program may store a handle on its array.
  nb::handle result() const { return result_; }
  void drop_result() { std::exchange(result_, nb::none()); }

 private:
  static constexpr u64 kSignalCheckNs = 50'000'000;

  struct OnCpu {
    Shared<WorkQueue> queue;
    u64 number;
  };

  struct OnGpu {
    Shared<SideStreams> streams;
    std::unique_ptr<Event> ended;
    CurrentStream waiter;
  };

  Health health_;
  nb::object result_;
  std::vector<OnCpu> on_cpu_;
  std::vector<OnGpu> on_gpus_;
};

}  // namespace allreduce::host
