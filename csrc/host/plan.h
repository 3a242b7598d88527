// A plan as the executor takes it. Backends make its steps in Python: see backends/plan.py.
#pragma once

#include <optional>
#include <vector>

#include "host/exchange.h"
#include "host/launches.h"

namespace allreduce::host {

class Step;

// The arguments of one run of a plan.
struct Frame {
  std::vector<u64> addresses;
  std::vector<Stream> streams;  // The call's own, and then any that the plan has forked.
  Context context = 0;
  u64 sequence = 0;  // The call's number in the flight recorder, or 0 in a capture.
  u64 offset = 0;    // The units of the arrays that earlier turns of a `Repeat` have dealt with.
  bool is_captured = false;
  Exchange exchange = {};
};

// One rank's part in a collective step.
struct RankStep {
  const Step* step;
  Frame* frame;
};

// One action of a plan. It runs without the GIL.
class Step {
 public:
  // Whether it waits for the same step of the other ranks. One thread that drives several ranks
  // must then issue theirs back to back: streams share hardware queues, where anything that waits
  // for one rank's step could hold up the next rank's.
  const bool is_collective;

  explicit Step(bool is_collective = false) : is_collective(is_collective) {}
  virtual ~Step() = default;

  // Issues the step for one rank, whose context is current.
  virtual void run(Frame& frame) const = 0;

  // Issues a collective step for all the ranks of one process. All theirs are of this class.
  virtual void run_together(const std::vector<RankStep>& ranks) const;
};

// Steps that are repeated for one chunk of the arrays after another. A lone step is done once.
struct Repeat {
  std::vector<const Step*> steps;
  std::optional<u64> times;  // Or else as often as an exchange's longest segment needs.
  u64 stride;                // In units.

  u64 turns(const Frame& frame) const {
    return times ? *times : (frame.exchange.longest_units + stride - 1) / stride;
  }
};

using Steps = std::vector<Repeat>;

// Yields steps in their order, and keeps a frame's offset up to date.
class Cursor {
 public:
  Cursor() = default;
  explicit Cursor(const Steps& steps) : repeat_(steps.data()), end_(repeat_ + steps.size()) {}

  // Null after the last.
  const Step* next(Frame& frame);

 private:
  const Repeat* repeat_ = nullptr;
  const Repeat* end_ = nullptr;
  u64 turn_ = 0;
  size_t index_ = 0;
};

// What a plan needs set up, collectively, before its first run.
struct Connection {
  bool is_connected = false;
};

// The fields of `Plan` in backends/plan.py, where they are explained.
struct Plan {
  explicit Plan(nb::handle plan);

  nb::object source;  // It keeps alive all that the fields below point to.
  Steps steps;
  std::optional<Steps> steps_if_alike;
  Parameter* parameter;
  std::optional<std::vector<u32>> operands;
  std::vector<Header> headers;  // A graph's replay has one for each call in it.
  bool compares_headers;
  bool is_replay;
  const Connection* connection;
};

// The base of `PreparedCall`: a call that is checked and planned, and lacks only its addresses and
// its stream.
struct PreparedCall {
  PreparedCall(nb::iterable plans, nb::str label, bool on_gpu, std::vector<bool> is_written,
               const std::vector<u64>& host_counted, nb::handle exchange_layout);

  std::vector<Plan> plans;  // They run in a row.
  nb::str label;
  bool on_gpu;
  std::vector<bool> is_written;  // For each array.
  bool blocks_host = false;
  bool is_empty = true;  // It is only logged, as most calls are in a world of one.
  u64 host_counted_calls;
  u64 host_counted_bytes;
  std::optional<ExchangeLayout> exchange_layout;
  std::vector<SourceLine> lines;  // In a compiled function: one for each header of its plan.
};

}  // namespace allreduce::host
