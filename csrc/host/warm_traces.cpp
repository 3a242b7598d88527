// The way from a compiled function with `retrace=False` to its graph, for a call like one that has
// been made before. It only ever declines, before anything has happened.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <chrono>
#include <memory>

#include "host/module.h"
#include "host/op_steps.h"
#include "host/pytrees.h"
#include "host/warm_calls.h"

namespace allreduce::host {
namespace {

using Time = std::chrono::steady_clock;

// The launch of a graph that holds a whole function.
class Replay {
 public:
  explicit Replay(nb::object graph) : graph_(std::move(graph)) {}

  // `prepared` launches a graph with calls of the pipeline that has this `warm`.
  Replay(nb::object warm, nb::object prepared)
      : warm_(std::move(warm)), prepared_(std::move(prepared)) {}

  // It may decline. Its context must be current.
  bool run(const Table& table, Stream stream) const {
    if (warm_) return warm_->run_prepared(prepared_, table, stream);
    Frame frame{table, {stream}};
    const WithoutGil released;
    graph_->run(frame);
    return true;
  }

 private:
  Shared<LaunchGraph> graph_;
  Shared<WarmCalls> warm_;
  nb::object prepared_;
};

template <class Value>
Value field_of(nb::handle record, const char* name) {
  return nb::cast<Value>(record.attr(name));
}

// The fields of `WarmTrace` in allreduce/compiler/warm.py, where they are explained. It owns none
// of their objects, which the collector could not see here. So it is good only while `source`
// lives.
struct WarmTrace {
  WarmTrace(nb::handle warm, double seconds)
      : source(warm),
        expiry(Time::now() + std::chrono::nanoseconds(u64(seconds * 1e9))),
        executable(field_of<nb::handle>(warm, "executable")),
        replay(field_of<nb::handle>(warm, "replay")),
        array_type(find_array_type(field_of<nb::handle>(warm, "array_class"))),
        gpu(field_of<std::optional<int>>(warm, "gpu").value_or(kOnCpu)),
        context(field_of<Context>(warm, "context")),
        stream(field_of<Stream>(warm, "stream")),
        table(field_of<Table>(warm, "table")),
        fixed_slots(field_of<decltype(fixed_slots)>(warm, "fixed_slots")),
        footprints(field_of<decltype(footprints)>(warm, "footprints")),
        tensors(field_of<decltype(tensors)>(warm, "tensors")),
        allocators(field_of<decltype(allocators)>(warm, "allocators")),
        result_slots(field_of<decltype(result_slots)>(warm, "result_slots")),
        result(field_of<nb::handle>(warm, "result")),
        pipes(field_of<nb::handle>(warm, "pipes")) {}

  bool have_tensors_moved() const {
    return std::any_of(tensors.begin(), tensors.end(), [](const auto& tensor) {
      static const nb::handle kDataPtr = interned("data_ptr");
      return nb::cast<u64>(tensor.first.attr(kDataPtr)()) != tensor.second;
    });
  }

  bool suits_current_stream() const {
    return gpu == kOnCpu || (current_stream(*array_type, gpu) == stream && !capture_of(stream));
  }

  bool may_share_memory(const Table& now) const {
    std::vector<Span> spans;
    for (const auto& [slot, low, high, is_written] : footprints) {
      const u64 address = now.at(index_of(slot, now));
      spans.push_back({address + low, address + high, is_written});
    }
    return may_overlap(spans);
  }

  bool fits_graph(const Table& now) const {
    return std::all_of(fixed_slots.begin(), fixed_slots.end(), [&](i64 slot) {
      return now.at(index_of(slot, now)) == table.at(index_of(slot, table));
    });
  }

  // Makes the results, and puts their addresses in a table. Returns whether it could.
  bool make_results(std::vector<nb::object>& made, Table& now) const try {
    std::vector<u64> addresses;
    for (const nb::handle allocator : allocators) {
      std::optional<NewArray> array = new_array(allocator);
      if (!array) return false;
      made.push_back(std::move(array->object));
      addresses.push_back(array->address);
    }
    for (const auto& [slot, index] : result_slots)
      now.at(index_of(slot, now)) = addresses.at(index);
    return true;
  } catch (const nb::python_error& error) {  // Python tries again, and tells the other ranks.
    if (!error.matches(PyExc_Exception)) throw;
    return false;
  }

  nb::weakref source;
  Time::time_point expiry;
  nb::handle executable, replay;
  const ArrayType* array_type;
  int gpu;
  Context context;
  Stream stream;
  Table table;
  std::vector<i64> fixed_slots;
  std::vector<std::tuple<i64, i64, i64, bool>> footprints;
  std::vector<std::pair<nb::handle, u64>> tensors;
  std::vector<nb::handle> allocators;
  std::vector<std::pair<i64, size_t>> result_slots;
  nb::handle result, pipes;
};

// The warm traces of one function, in one thread.
class WarmTraces {
 public:
  // Each is good for some `seconds`, after which Python sees a call again.
  WarmTraces(nb::type_object placeholder, double seconds)
      : placeholder_(std::move(placeholder)), seconds_(seconds) {}

  // Returns a tuple of the function's result, or None to decline. It sets `state.pipes`.
  nb::object call(nb::handle args, nb::handle kwargs, nb::handle state) {
    CallSignature signature;
    const auto* const found =
        signature.add(args) && signature.add(kwargs) ? cache_.find(signature.key) : nullptr;
    if (!found) return nb::none();
    const std::shared_ptr<const WarmTrace> warm = *found;  // A finalizer may change the cache.
    std::vector<nb::object> made;
    const nb::object source = warm->source();
    if (source.is_none() || !run(*warm, source, signature.addresses, made)) return nb::none();
    static const nb::handle kPipes = interned("pipes");
    nb::setattr(state, kPipes, warm->pipes);
    return nb::make_tuple(ResultFiller{placeholder_, signature.arrays, made}.filled(warm->result));
  }

  void remember(nb::handle args, nb::handle kwargs, nb::handle source) {
    CallSignature signature;
    if (!signature.add(args) || !signature.add(kwargs)) return;
    auto warm = std::make_shared<const WarmTrace>(source, seconds_);
    // The function, or another thread, may have changed a list of arguments meanwhile.
    const std::vector<u64>& addresses = signature.addresses;
    const bool is_as_read = addresses.size() == field_of<size_t>(source, "arguments") &&
                            std::equal(addresses.begin(), addresses.end(), warm->table.begin());
    if (!is_as_read || !warm->array_type) return;
    source.attr("keyed_by_address") = signature.others;
    cache_.put(signature.key, std::move(warm));
  }

  void clear() { cache_.clear(); }

 private:
  static bool run(const WarmTrace& warm, nb::handle source, const std::vector<u64>& addresses,
                  std::vector<nb::object>& made) {
    static const nb::handle kIsReusable = interned("is_reusable");
    const nb::object executable = warm.executable();
    if (executable.is_none() || !nb::getattr(executable, kIsReusable).is(Py_True)) return false;
    if (Time::now() > warm.expiry || warm.have_tensors_moved()) return false;

    Table table = warm.table;
    if (!std::equal(addresses.begin(), addresses.end(), table.begin())) {
      std::copy(addresses.begin(), addresses.end(), table.begin());
      if (warm.may_share_memory(table)) return false;
    }
    const InContext scope(warm.context);
    if (!warm.suits_current_stream() || !warm.make_results(made, table)) return false;
    if (warm.replay.is_none()) {
      unless_python_has_ended([&] { source.attr("run")(table, warm.stream); });
      return true;
    }
    const nb::object replay = warm.replay();
    return !replay.is_none() && warm.fits_graph(table) &&
           nb::cast<const Replay&>(replay).run(table, warm.stream);
  }

  const nb::type_object placeholder_;
  const double seconds_;
  WarmCache<std::shared_ptr<const WarmTrace>> cache_;
};

}  // namespace

void bind_warm_traces(nb::module_& module) {
  nb::class_<Replay>(module, "Replay", nb::is_weak_referenceable())
      .def(nb::init<nb::object>())
      .def(nb::init<nb::object, nb::object>());
  nb::class_<WarmTraces>(module, "WarmTraces")
      .def(nb::init<nb::type_object, double>())
      .def("call", &WarmTraces::call)
      .def("remember", &WarmTraces::remember)
      .def("clear", &WarmTraces::clear);
}

}  // namespace allreduce::host
