// The kinds of step but for NCCL's, and how a plan is taken over from Python.
#include "host/plan.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <numeric>

#include "host/module.h"
#include "host/source_lines.h"
#include "host/streams.h"
#include "host/structs.h"

namespace allreduce::host {
namespace {

// The fields of a `Call` that may differ between the launches of one plan.
struct LaunchFields {
  u64 offset;  // Counted from the frame's.
  u32 units;
  u64 buffer;
  u64 own;
  u32 segments;
  u8 segmented_array;
  u32 hop;
  u32 turn;
  Phase phase;
  Mark mark;
  // In an exchange, the kernel takes only what there is of the segment for, or from, this rank.
  std::optional<u32> sent_to, received_from;
};

// Launches one of our kernels.
struct LaunchKernel : Step {
  LaunchKernel(const Launch& launch, u32 stream, bool is_collective, const LaunchFields& fields)
      : Step(is_collective), launch(launch), stream(stream), fields(fields) {}

  void run(Frame& frame) const override {
    Call& call = launch.call;
    call.number = frame.sequence;
    call.offset = frame.offset + fields.offset;
    call.units = call.buffer_units = fields.units;
    if (!frame.exchange.pairs.empty() && !take_segment(frame.exchange, call)) return;
    call.buffer = reinterpret_cast<u8*>(fields.buffer);
    call.own = reinterpret_cast<u8*>(fields.own);
    call.segments = fields.segments;
    call.segmented_array = fields.segmented_array;
    call.hop = fields.hop;
    call.turn = fields.turn;
    call.phase = fields.phase;
    call.mark = fields.mark;
    launch.run(frame.streams.at(stream));
  }

  // False if there is nothing left of it.
  bool take_segment(const Exchange& exchange, Call& call) const {
    call.bytes = exchange.source_bytes;
    const std::optional<u32> peer = fields.sent_to ? fields.sent_to : fields.received_from;
    if (!peer) return true;
    const Pair& pair = *pairs_of(call) = exchange.pairs.at(*peer);
    call.units =
        exchange.units_left(fields.sent_to ? pair.sent : pair.received, call.offset, fields.units);
    return call.units > 0;
  }

  const Launch& launch;
  const u32 stream;  // An index into the frame's streams.
  const LaunchFields fields;
};

// Calls a Python function with the addresses and the stream. It may block.
struct HostStep : Step {
  explicit HostStep(nb::callable function) : function(std::move(function)) {}

  void run(Frame& frame) const override {
    in_python([&] { function(frame.addresses, frame.streams[0]); });
  }

  const nb::callable function;
};

// Adds side streams to the frame's, ordered after the call's own.
struct Fork : Step {
  Fork(SideStreams& streams, const Event* last_barrier)
      : streams(streams), last_barrier(last_barrier) {}

  void run(Frame& frame) const override {
    const std::vector<Stream>& sides = streams.fork(frame.streams[0], streams);
    frame.streams.resize(1);
    frame.streams.insert(frame.streams.end(), sides.begin(), sides.end());
    if (last_barrier) last_barrier->record(frame.streams[0]);
  }

  SideStreams& streams;
  const Event* const last_barrier;  // That of a plan with `TransferBarrier`s.
};

// Orders the call's own stream after those that were forked.
struct Join : Step {
  explicit Join(const SideStreams& streams) : streams(streams) {}

  void run(Frame& frame) const override {
    for (size_t side = 1; side < frame.streams.size(); ++side) {
      streams.join(frame.streams[0], frame.streams[side], streams);
    }
  }

  const SideStreams& streams;
};

// Has a copy engine move some bytes.
struct Copy : Step {
  Copy(u64 target, u64 source, u64 bytes, u32 stream)
      : target(target), source(source), bytes(bytes), stream(stream) {}

  void run(Frame& frame) const override {
    if (bytes) require_success(driver().copy(target, source, bytes, frame.streams.at(stream)));
  }

  const u64 target, source, bytes;
  const u32 stream;
};

// Holds up a forked stream until the same stream of every rank has come to it.
struct TransferBarrier : Step {
  TransferBarrier(const LaunchKernel& kernel, const Event& last_barrier)
      : Step(/*is_collective=*/true), kernel(kernel), last_barrier(last_barrier) {}

  // Barriers keep one order on all ranks, however a graph or a queue serialises the streams.
  void run(Frame& frame) const override {
    const Stream stream = frame.streams.at(kernel.stream);
    last_barrier.hold_up(stream, frame.context);
    kernel.run(frame);
    last_barrier.record(stream);
  }

  // In one process events can join the ranks, and they need no kernels to run at once.
  void run_together(const std::vector<RankStep>& ranks) const override {
    for (const RankStep& rank : ranks)
      event_of(rank).record(rank.frame->streams.at(kernel.stream));
    for (const auto& [step, frame] : ranks) {
      for (const RankStep& peer : ranks) {
        event_of(peer).hold_up(frame->streams[kernel.stream], frame->context);
      }
    }
  }

  static const Event& event_of(const RankStep& rank) {
    return dynamic_cast<const TransferBarrier&>(*rank.step).last_barrier;
  }

  const LaunchKernel& kernel;
  const Event& last_barrier;
};

Steps read_steps(nb::handle given) {
  Steps steps;
  for (const nb::handle item : given) {
    if (nb::isinstance<Step>(item)) {
      steps.push_back({{nb::cast<const Step*>(item)}, 1, 0});
    } else if (nb::len(nb::getattr(item, "steps"))) {
      steps.push_back({nb::cast<std::vector<const Step*>>(item.attr("steps")),
                       nb::cast<std::optional<u64>>(item.attr("times")),
                       nb::cast<u64>(item.attr("stride"))});
    }
  }
  return steps;
}

template <class Value>
Value* pointer_to(const nb::object& object) {
  return object.is_none() ? nullptr : nb::cast<Value*>(object);
}

// For a plan's step that is run alone.
void run_alone(const Step& step, std::vector<u64> addresses, Stream stream, u64 sequence) {
  Frame frame{std::move(addresses), {stream}, 0, sequence};
  const WithoutGil released;
  step.run(frame);
}

}  // namespace

void Step::run_together(const std::vector<RankStep>& ranks) const {
  for (const auto& [step, frame] : ranks) {
    const InContext scope(frame->context);
    step->run(*frame);
  }
}

const Step* Cursor::next(Frame& frame) {
  while (repeat_ != end_ && turn_ == repeat_->turns(frame)) {
    ++repeat_;
    turn_ = 0;
  }
  if (repeat_ == end_) return nullptr;
  frame.offset = turn_ * repeat_->stride;
  const Step* const step = repeat_->steps[index_];
  if (++index_ == repeat_->steps.size()) {
    ++turn_;
    index_ = 0;
  }
  return step;
}

Plan::Plan(nb::handle plan)
    : source(nb::borrow(plan)),
      steps(read_steps(plan.attr("steps"))),
      parameter(pointer_to<Parameter>(plan.attr("parameter"))),
      operands(nb::cast<decltype(operands)>(plan.attr("operands"))),
      compares_headers(nb::cast<bool>(plan.attr("compares_headers"))),
      is_replay(nb::cast<bool>(plan.attr("is_replay"))),
      connection(pointer_to<Connection>(plan.attr("connection"))) {
  if (const nb::object shortcut = plan.attr("steps_if_alike"); !shortcut.is_none()) {
    steps_if_alike = read_steps(shortcut);
  }
  if (const auto joined = nb::cast<std::optional<nb::bytes>>(plan.attr("header"))) {
    for (size_t offset = 0; offset < joined->size(); offset += sizeof(Header)) {
      headers.push_back(from_bytes<Header>(*joined, offset));
    }
  }
}

PreparedCall::PreparedCall(nb::iterable given, nb::str label, bool on_gpu,
                           std::vector<bool> is_written, const std::vector<u64>& host_counted,
                           nb::handle layout)
    : label(std::move(label)),
      on_gpu(on_gpu),
      is_written(std::move(is_written)),
      host_counted_calls(host_counted.size()),
      host_counted_bytes(std::accumulate(host_counted.begin(), host_counted.end(), u64{0})) {
  if (!layout.is_none()) exchange_layout.emplace(layout);
  for (const nb::handle each : given) {
    const Plan& plan = plans.emplace_back(each);
    blocks_host |= nb::cast<bool>(each.attr("blocks_host"));
    is_empty &= plan.steps.empty() && !plan.connection;
  }
}

void bind_plans(nb::module_& module) {
  using KeepsFirst = nb::keep_alive<1, 2>;
  using KeepsSecond = nb::keep_alive<1, 3>;
  nb::class_<Step>(module, "Step")
      .def_ro("is_collective", &Step::is_collective)
      .def("run", run_alone, "addresses"_a, "stream"_a, "sequence"_a = 0);
  nb::class_<LaunchKernel, Step>(module, "LaunchKernel")
      .def(
          "__init__",
          [](LaunchKernel* self, const Launch& launch, u32 stream, bool is_collective, u64 offset,
             u32 units, u64 buffer, u64 own, u32 segments, u8 segmented_array, u32 hop, u32 turn,
             u8 phase, u8 mark, std::optional<u32> sent_to, std::optional<u32> received_from) {
            new (self) LaunchKernel(launch, stream, is_collective,
                                    {offset, units, buffer, own, segments, segmented_array, hop,
                                     turn, Phase(phase), Mark(mark), sent_to, received_from});
          },
          "launch"_a, nb::kw_only(), "stream"_a = 0, "is_collective"_a = false, "offset"_a = 0,
          "units"_a = 0, "buffer"_a = 0, "own"_a = 0, "segments"_a = 0, "segmented_array"_a = 0,
          "hop"_a = 0, "turn"_a = 0, "phase"_a = 0, "mark"_a = 0, "sent_to"_a = nb::none(),
          "received_from"_a = nb::none(), KeepsFirst())
      .def_prop_ro(
          "launch", [](const LaunchKernel& self) { return &self.launch; }, nb::rv_policy::reference)
      .def_ro("stream", &LaunchKernel::stream);
  nb::class_<HostStep, Step>(module, "HostStep").def(nb::init<nb::callable>());
  nb::class_<Fork, Step>(module, "Fork")
      .def(nb::init<SideStreams&, const Event*>(), "streams"_a, "last_barrier"_a = nb::none(),
           KeepsFirst(), KeepsSecond());
  nb::class_<Join, Step>(module, "Join").def(nb::init<const SideStreams&>(), KeepsFirst());
  nb::class_<Copy, Step>(module, "Copy")
      .def(nb::init<u64, u64, u64, u32>(), "target"_a, "source"_a, "nbytes"_a, "stream"_a);
  nb::class_<TransferBarrier, Step>(module, "TransferBarrier")
      .def(nb::init<const LaunchKernel&, const Event&>(), KeepsFirst(), KeepsSecond());
  nb::class_<Connection>(module, "Connection")
      .def(nb::init<>())
      .def_rw("is_connected", &Connection::is_connected);
  nb::class_<PreparedCall>(module, "PreparedCall", nb::is_weak_referenceable())
      .def(nb::init<nb::iterable, nb::str, bool, std::vector<bool>, const std::vector<u64>&,
                    nb::handle>(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("_add_line",
           [](PreparedCall& self, nb::handle line) { self.lines.push_back(read_line(line)); });
}

}  // namespace allreduce::host
