#include "host/executor.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "host/module.h"
#include "host/structs.h"

namespace allreduce::host {
namespace {

// Plans.

// Whether the hosts can leave the comparison of headers to the plan's kernels. They must meet
// anyway for NCCL to connect or to be captured.
bool compares_on_device(const Plan& plan, bool is_capturing) {
  if (plan.connection && (!plan.connection->is_connected || is_capturing)) return false;
  return plan.compares_headers;
}

// A rank that will take no shortcut gives no hint, and so keeps its peers from taking one.
Header without_hint(const Header& header) {
  return {header.signature, {}};
}

SourceLine line_of(const RankCall& call, size_t header) {
  const std::vector<SourceLine>& lines = call.prepared->lines;
  return header < lines.size() && lines[header].number ? lines[header] : call.line;
}

// Keeps step with the count of calls on a GPU's workspace. Returns the key under which this call's
// kernel logs its wait if it is in a graph, or 0 if that cannot be known.
u64 count_kernel_call(Executor& executor, Path path) {
  if (path == Path::mpi || path == Path::hierarchical || !executor.kernel_calls) return 0;
  const u64 count = ++*executor.kernel_calls;
  // The replays of the program's own graphs count on the GPU, and not here.
  return executor.order->has_captured ? 0 : replay_key(path, count);
}

// Logs the headers of a plan, and returns the sequence number of the last.
u64 log_headers(const RankCall& call, const Plan& plan) {
  Executor& executor = *call.executor;
  ControlBlock& control = executor.health.control();
  const bool on_gpu = call.prepared->on_gpu;
  const u64 now_ns = wall_clock_ns(), last = control.own_log().posted + plan.headers.size();
  const u64 span = on_gpu && !call.prepared->is_empty && executor.span_begins ? last : 0;
  if (span) control.own_status().spans[span % kLogEntries] = {};
  for (size_t index = 0; index < plan.headers.size(); ++index) {
    const Header& header = plan.headers[index];
    const u64 key = on_gpu ? count_kernel_call(executor, header.signature.path) : 0;
    control.log(
        {without_hint(header), line_of(call, index), now_ns, plan.is_replay ? key : 0, span});
  }
  return last;
}

// Returns the call's sequence number, and whether all ranks take the plan's shortcut. An eager call
// that only meets its peers to connect does not, or its bits could differ from the next call's.
std::pair<u64, bool> compare_on_host(const RankCall& call, const Plan& plan, bool is_capturing) {
  const bool wants_shortcut = is_capturing || !plan.compares_headers;
  Header header = wants_shortcut ? plan.headers[0] : without_hint(plan.headers[0]);
  const Exchange* const exchange = call.prepared->exchange_layout ? &call.frame.exchange : nullptr;
  if (exchange) header.hint.balance = exchange->balance;
  const OnBehalfOf scope(line_of(call, 0));
  const auto [number, is_alike] = in_python([&] {
    const nb::object compare = call.executor.object().attr("_compare_on_host");
    return nb::cast<std::pair<u64, bool>>(
        compare(to_bytes(header), plan.source, nb::cast(exchange, nb::rv_policy::copy)));
  });
  return {number, is_alike && wants_shortcut};
}

// Has the GPU time a call that Python has logged, if it is traced.
void add_span(const Executor& executor, u64 number) {
  if (!executor.span_begins) return;
  const ControlBlock& control = executor.health.control();
  control.own_status().spans[number % kLogEntries] = {};
  set_span(control.own_log(), number);
}

// Has the GPU note the time, if the plan is traced.
void mark_span(RankCall& call, const Shared<Step>& mark) {
  if (!mark || !call.prepared->on_gpu || !call.frame.sequence) return;
  const InContext scope(call.frame.context);
  mark->run(call.frame);
}

// Logs a plan, and readies its frame and its cursor. `is_alike` is given if all the ranks' headers
// are at hand.
void begin(RankCall& call, const Plan& plan, std::optional<bool> is_alike) {
  Executor& executor = *call.executor;
  if (plan.connection) executor.kernel_calls.reset();
  const bool is_capturing = call.prepared->on_gpu && executor.order->is_capturing();
  u64 number = 0;
  if (!is_alike && !plan.headers.empty() && !compares_on_device(plan, is_capturing)) {
    std::tie(number, is_alike) = compare_on_host(call, plan, is_capturing);
    if (call.prepared->on_gpu && !is_capturing) add_span(executor, number);
  } else if (!is_capturing && !plan.headers.empty()) {
    number = log_headers(call, plan);
  }

  Frame& frame = call.frame;
  if (plan.operands) {
    frame.addresses.clear();
    for (const u32 index : *plan.operands)
      frame.addresses.push_back(call.addresses.at(index));
  } else {
    frame.addresses = call.addresses;
  }
  if (plan.parameter) plan.parameter->set_pointers(frame.addresses);
  frame.streams.assign(1, call.running_stream());
  frame.context = call.prepared->on_gpu ? executor.context() : 0;
  frame.sequence = is_capturing ? 0 : number;
  frame.is_captured = is_capturing;
  call.cursor = Cursor(is_alike == true && plan.steps_if_alike ? *plan.steps_if_alike : plan.steps);
  mark_span(call, executor.span_begins);
}

// A plan that breaks off stays open in the log, until the pipeline is closed.
void end(RankCall& call) {
  mark_span(call, call.executor->span_ends);
  call.executor->health.control().end_calls();
}

void run_plans(RankCall& call) {
  for (const Plan& plan : call.prepared->plans) {
    begin(call, plan, std::nullopt);
    while (const Step* const step = call.cursor.next(call.frame))
      step->run(call.frame);
    end(call);
    // A CPU kernel has ended by now, and no later plan may follow one that has failed.
    if (!call.prepared->on_gpu) call.executor->health.check();
  }
}

// Runs a rank's steps until one is collective, and returns that one.
const Step* up_to_a_collective_step(RankCall& call) {
  const InContext scope(call.frame.context);
  while (const Step* const step = call.cursor.next(call.frame)) {
    if (step->is_collective) return step;
    step->run(call.frame);
  }
  return nullptr;
}

// A rank that fused its epilogue has a plan fewer.
const Plan* plan_of(const RankCall& call, size_t index) {
  return index < call.prepared->plans.size() ? &call.prepared->plans[index] : nullptr;
}

bool have_one_header(const RankCalls& calls, size_t index) {
  const Plan* const first = plan_of(calls[0], index);
  return std::all_of(calls.begin(), calls.end(), [&](const RankCall& call) {
    const Plan* const plan = plan_of(call, index);
    return plan && plan->headers.size() == 1 &&
           memcmp(&plan->headers[0], &first->headers[0], sizeof(Header)) == 0;
  });
}

// Queues several ranks' plans from this thread, so that their collective steps come together.
void run_plans_in_lockstep(RankCalls& calls) {
  std::vector<RankStep> together;
  together.reserve(calls.size());
  for (size_t index = 0;; ++index) {
    const bool is_alike = have_one_header(calls, index);
    bool has_plan = false;
    for (RankCall& call : calls) {
      const Plan* const plan = plan_of(call, index);
      if (plan) begin(call, *plan, is_alike);
      has_plan |= plan != nullptr;
    }
    if (!has_plan) return;
    do {
      together.clear();
      for (RankCall& call : calls) {
        if (const Step* step = up_to_a_collective_step(call))
          together.push_back({step, &call.frame});
      }
      if (!together.empty()) together[0].step->run_together(together);
    } while (!together.empty());
    for (RankCall& call : calls) {
      if (plan_of(call, index)) end(call);
    }
  }
}

void count(const RankCall& call) {
  Counters& counters = call.executor->host_counters;
  if (!call.prepared->host_counted_calls) return;
  add_to(&counters.calls, call.prepared->host_counted_calls);
  add_to(&counters.bytes, call.prepared->host_counted_bytes + call.frame.exchange.source_bytes);
}

// Streams.

// A rank's kernel waits for the other ranks', so it must not stand behind one of them. It would on
// the same stream, and could on another blocking one: any thread's work on the legacy default
// stream joins all of those.
bool needs_side_stream(const RankCalls& calls, const RankCall& call) {
  const Context context = call.executor->context();
  if (call.home->context() != context) return true;
  std::optional<bool> blocks;
  for (const RankCall* earlier = calls.data(); earlier != &call; ++earlier) {
    if (earlier->side || earlier->executor->context() != context) continue;
    if (earlier->stream == call.stream) return true;
    if (!blocks) blocks = is_blocking(call.stream, context);
    if (*blocks && is_blocking(earlier->stream, context)) return true;
  }
  return false;
}

void fork(RankCall& call, SideStreams& streams) {
  call.side = streams.fork(call.stream, *call.home->side_streams)[0];
}

// Ranks may share the caller's stream, and wait for each other. So all leave before any joins.
void leave_and_join(const RankCall* first, const RankCall* end, bool joins) {
  for (const RankCall* call = first; call != end; ++call) {
    call->executor->order->leave(call->running_stream());
  }
  for (const RankCall* call = first; joins && call != end; ++call) {
    if (call->side) call->executor->order->last_call().hold_up(call->stream, call->home->context());
  }
}

// Queues a call on the streams that the ranks have been given or forked to.
void queue(RankCalls& calls, bool joins) {
  RankCall* const first = calls.data();
  RankCall* entered = first;
  try {
    for (; entered != first + calls.size(); ++entered) {
      entered->executor->order->enter(entered->running_stream());
    }
    calls.size() == 1 ? run_plans(*first) : run_plans_in_lockstep(calls);
  } catch (const nb::python_error&) {
    // What was queued must still be waited for, and a capture could not end without the join.
    try {
      leave_and_join(first, entered, /*joins=*/true);
    } catch (const nb::python_error&) {  // The first error explains this one.
    }
    throw;
  }
  leave_and_join(first, entered, joins);
}

void keep_arrays(const RankCall& call) {
  if (call.prepared->is_empty) return;
  call.executor->order->keep_until_done(call.arrays, call.running_stream());
}

void log_empty(const RankCall& call) {
  for (const Plan& plan : call.prepared->plans)
    log_headers(call, plan);
  call.executor->health.control().end_calls();
}

void run_on_gpus(RankCalls& calls) {
  if (calls[0].prepared->is_empty) return log_empty(calls[0]);
  {
    const WithoutGil released;
    const InContext scope(calls[0].executor->context());
    for (RankCall& call : calls) {
      call.side = 0;
      if (needs_side_stream(calls, call)) fork(call, *call.executor->side_streams);
    }
    queue(calls, /*joins=*/true);
  }
  for (const RankCall& call : calls) {
    if (call.is_foreign) keep_arrays(call);
  }
}

// Workers.

// A rank's CPU call on its worker. The handle, or the next call, raises its fault.
class CpuJob : public Job {
 public:
  explicit CpuJob(const RankCall& call) : call_(call) {}

  void run() override {
    const Health& health = call_.executor->health;
    try {
      health.check();
      run_plans(call_);
      count(call_);
    } catch (const nb::python_error& error) {
      try {
        health.fail_with(error);
      } catch (const nb::python_error&) {  // The fault that caused it, which is kept.
      }
    }
  }

 private:
  RankCall call_;
};

void submit(const RankCall& call) {
  call.executor->worker->submit(std::make_unique<CpuJob>(call));
}

// Waits, however the scope is left, for the ranks that run on workers: they write the caller's
// arrays. They cannot outlast the first for long, since they are all running.
class OtherRanks {
 public:
  explicit OtherRanks(const RankCalls& calls) : calls_(calls) {
    std::for_each(calls.begin() + 1, calls.end(), submit);
  }

  ~OtherRanks() {
    for (size_t rank = 1; rank < calls_.size(); ++rank) {
      WorkQueue& worker = *calls_[rank].executor->worker;
      while (!worker.wait(worker.submitted(), /*timeout_ns=*/1'000'000'000)) {
      }
    }
  }

 private:
  const RankCalls& calls_;
};

// The first rank runs on this thread.
void run_on_cpu(RankCalls& calls) {
  const Health& health = calls[0].executor->health;
  {
    const OtherRanks others(calls);
    try {
      const WithoutGil released;
      run_plans(calls[0]);
    } catch (const nb::python_error& error) {
      if (calls.size() > 1) health.fail_with(error);  // That ends their waits.
      throw;
    }
  }
  count(calls[0]);
  health.check();
}

void find_line(RankCalls& calls) {
  const SourceLine line = caller_line();
  for (RankCall& call : calls)
    call.line = line;
}

// Names some work on a profiler's timeline.
template <class Work>
void in_nvtx_range(const RankCall& call, Work work) {
  const Executor& executor = *call.executor;
  if (!executor.push_range) return work();
  executor.push_range(call.prepared->label);
  try {
    work();
  } catch (const nb::python_error&) {
    executor.pop_range();
    throw;
  }
  executor.pop_range();
}

// A rank that only stands in is waited for with the first that has arrays.
CurrentStream waiter_for(const RankCalls& calls, const RankCall& call) {
  const auto has_arrays = [](const RankCall& each) { return !each.arrays.empty(); };
  const RankCall& owner =
      has_arrays(call) ? call : *std::find_if(calls.begin(), calls.end(), has_arrays);
  return {find_array_type(owner.arrays[0].object.type()), owner.executor->gpu,
          owner.executor->context()};
}

// For Python.

void use_gpu(Executor& self, int gpu, Context context) {
  self.gpu = gpu;
  self.order = std::make_unique<StreamOrder>(context);
  self.side_streams = Shared<SideStreams>(nb::type<SideStreams>()(context));
}

// Adds a call to a graph of our own. That is ordered and counted at each replay, as one call.
void capture(nb::handle given) {
  RankCalls calls = read_calls(nb::make_tuple(given));
  if (calls[0].prepared->is_empty) return;
  bool& has_captured = calls[0].executor->order->has_captured;
  const bool had_captured = has_captured;
  run_on_gpus(calls);
  has_captured = had_captured;
}

}  // namespace

void run(RankCalls& calls) {
  find_line(calls);
  in_nvtx_range(calls[0], [&] {
    if (!calls[0].prepared->on_gpu) return run_on_cpu(calls);
    run_on_gpus(calls);
    std::for_each(calls.begin(), calls.end(), count);
  });
}

Handle start(RankCalls& calls, nb::object result, const Shared<SideStreams>& own_streams) {
  find_line(calls);
  Handle handle(calls[0].executor->health, std::move(result));
  const auto streams_of = [&](const RankCall& call) -> const Shared<SideStreams>& {
    return own_streams ? own_streams : call.executor->side_streams;
  };
  in_nvtx_range(calls[0], [&] {
    if (!calls[0].prepared->on_gpu) {
      std::for_each(calls.begin(), calls.end(), submit);
      for (const RankCall& call : calls)
        handle.add(call.executor->worker);
      return;
    }
    {
      const WithoutGil released;
      const InContext scope(calls[0].executor->context());
      for (RankCall& call : calls)
        fork(call, *streams_of(call));
      queue(calls, /*joins=*/false);
    }
    for (const RankCall& call : calls) {
      count(call);
      handle.add(streams_of(call), call.side, waiter_for(calls, call));
      if (!own_streams) keep_arrays(call);
    }
  });
  return handle;
}

RankCalls read_calls(nb::handle given) {
  RankCalls calls;
  for (const nb::handle each : given) {
    RankCall& call = calls.emplace_back();
    call.executor = Shared<Executor>(each.attr("executor"));
    call.prepared = Shared<PreparedCall>(each.attr("prepared"));
    call.addresses = nb::cast<std::vector<u64>>(each.attr("addresses"));
    if (call.prepared->exchange_layout)
      call.frame.exchange = nb::cast<Exchange>(each.attr("exchange"));
    for (const nb::handle array : nb::getattr(each, "arrays")) {
      call.arrays.push_back({nb::borrow(array), nb::cast<u64>(array.attr("nbytes"))});
    }
    call.stream = nb::cast<Stream>(each.attr("stream"));
    const nb::object home = each.attr("home");
    call.home = home.is_none() ? &*call.executor : nb::cast<const Executor*>(home);
    call.is_foreign = nb::cast<bool>(each.attr("is_foreign"));
  }
  return calls;
}

void bind_executor(nb::module_& module) {
  nb::class_<Executor>(module, "Executor")
      .def(nb::init<nb::handle, nb::list>())
      .def_ro("host_counters", &Executor::host_counters)
      .def_prop_ro("order", [](const Executor& self) { return self.order.get(); })
      .def_prop_ro("side_streams", [](const Executor& self) { return self.side_streams.object(); })
      .def("_use_gpu", use_gpu)
      .def("_use_spans",
           [](Executor& self, nb::object begins, nb::object ends) {
             self.span_begins = Shared<Step>(begins);
             self.span_ends = Shared<Step>(ends);
           })
      .def("_use_worker",
           [](Executor& self, nb::object queue) { self.worker = Shared<WorkQueue>(queue); })
      .def("_use_nvtx", [](Executor& self, nb::callable push, nb::callable pop) {
        self.push_range = std::move(push);
        self.pop_range = std::move(pop);
      });
  module.def("run", [](nb::handle given) {
    RankCalls calls = read_calls(given);
    run(calls);
  });
  module.def(
      "start",
      [](nb::handle given, nb::object result, nb::object streams) {
        RankCalls calls = read_calls(given);
        return start(calls, std::move(result), Shared<SideStreams>::unless_none(streams));
      },
      "calls"_a, "result"_a.none(), "streams"_a.none());
  module.def("capture", capture);
}

}  // namespace allreduce::host
