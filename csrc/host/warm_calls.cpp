#include "host/warm_calls.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <unordered_set>

#include "host/module.h"

namespace allreduce::host {
namespace {

// The constants of other libraries that name a reduction. They are never freed.
auto& op_constants = *new std::unordered_set<PyObject*>();

// The names of the collectives that are exchanges even without counts, as interned strings.
std::vector<PyObject*> exchange_names;

bool is_exchange(const Arguments& arguments) {
  const auto is_given = [](nb::handle counts) { return !counts.is_none(); };
  if (arguments.counts.count == 0 || arguments.call.count == 0) return false;
  return std::any_of(arguments.counts.begin(), arguments.counts.end(), is_given) ||
         std::count(exchange_names.begin(), exchange_names.end(), *arguments.call.begin());
}

// Whether its address stands for its value, as long as it lives.
bool is_unique(nb::handle value) {
  return value.is_none() ||
         (PyUnicode_CheckExact(value.ptr()) && PyUnicode_CHECK_INTERNED(value.ptr()));
}

// All that a plan may depend on in an address: see `Planner.bind`. The more arrays a call has, the
// less that is, so that their mixes stay few.
u64 alignment_of(const ArrayView& view, size_t arrays) {
  constexpr size_t kMaxOperands = 3;
  const u64 address = view.address;
  return u64{view.itemsize && address % view.itemsize} |
         u64{arrays <= kMaxOperands && address % kGpuPackBytes} << 1 |
         u64{arrays == 1 && address % 64} << 2;
}

bool is_capturing(const RankCall& call) {
  return host::is_capturing(call.stream, call.home->context());
}

}  // namespace

WarmCalls::Turn::Turn(WarmCalls& owner) : owner_(owner) {
  if (owner.process_.has_forked() || tracer) return;
  is_locked_ = owner.lock_->try_acquire();
  is_taken_ = is_locked_ && !owner.calls_.empty();
}

WarmCalls::Turn::~Turn() {
  if (!is_locked_) return;
  owner_.drop_arguments();
  owner_.lock_->release();
}

WarmCalls::WarmCalls(nb::handle lock, nb::iterable executors, bool is_local)
    : lock_(nb::borrow(lock)), is_local_(is_local) {
  for (const nb::handle executor : executors) {
    calls_.emplace_back().executor = Shared<Executor>(nb::borrow(executor));
  }
  views_.resize(calls_.size());
}

template <class Work>
auto WarmCalls::failing_on_error(Work work) -> std::optional<decltype(work())> {
  try {
    return work();
  } catch (const nb::python_error& error) {
    if (!calls_[0].executor->health.fail_and_defer(error)) throw;
  }
  return std::nullopt;
}

bool WarmCalls::run_bound() {
  const auto work = [&] {
    host::run(calls_);
    return true;
  };
  return failing_on_error(work).has_value();
}

bool WarmCalls::run(const Arguments& arguments) {
  const Turn turn(*this);
  return turn && bind(arguments, /*in_background=*/false) && run_bound();
}

std::optional<Handle> WarmCalls::start(const Arguments& arguments, nb::object result,
                                       const Shared<SideStreams>& own_streams) {
  const Turn turn(*this);
  if (!turn || !bind(arguments, /*in_background=*/true)) return std::nullopt;
  return failing_on_error([&] { return host::start(calls_, std::move(result), own_streams); });
}

bool WarmCalls::run_prepared(nb::handle prepared, const std::vector<u64>& addresses,
                             Stream stream) {
  const Turn turn(*this);
  if (!turn) return false;
  RankCall& call = calls_[0];
  call.prepared = Shared<PreparedCall>(nb::borrow(prepared));
  call.addresses = addresses;
  call.stream = stream;
  call.home = &*call.executor;
  call.is_foreign = false;
  if (!call.executor->is_ready(/*goes_to_worker=*/false)) return false;
  if (call.prepared->on_gpu && call.prepared->blocks_host && is_capturing(call)) return false;
  return run_bound();
}

void WarmCalls::remember(const Arguments& arguments, nb::handle made) {
  if (read(arguments)) {
    Entry entry;
    for (const nb::handle field : arguments.call)
      entry.fields.push_back(nb::borrow(field));
    bool is_as_read = true;  // Another thread may have changed a list meanwhile.
    for (const RankCall& rank : read_calls(made)) {
      RankCall& call = calls_.at(entry.ranks.size());
      drop_unused_array(entry.ranks.size(), *rank.prepared);
      call.frame.exchange = rank.frame.exchange;
      const std::vector<u64>& addresses = call.addresses;
      is_as_read &= rank.arrays.empty() ? addresses.empty() : addresses == rank.addresses;
      entry.ranks.push_back(
          {Weak(rank.prepared), rank.arrays.empty() ? rank.addresses : std::vector<u64>()});
    }
    entry.checked_offsets = offsets();
    if (is_as_read) cache_.put(key_, std::move(entry));
  }
  drop_arguments();
}

void WarmCalls::close() {
  std::exchange(calls_, {});
  cache_.clear();
}

// Fills in `calls_`, and returns whether they can be made at once.
bool WarmCalls::bind(const Arguments& arguments, bool in_background) {
  const Entry* const entry = read(arguments) ? cache_.find(key_) : nullptr;
  if (!entry || !take_plans(*entry, in_background)) return false;
  try {
    return cut_exchanges(arguments.counts) && are_apart(*entry) && choose_streams(arguments.stream);
  } catch (const nb::python_error& error) {  // Python meets it again, and lets the peers know.
    if (!error.matches(PyExc_Exception)) throw;
  }
  return false;
}

// Reads a call's key, and its arrays.
bool WarmCalls::read(const Arguments& arguments) {
  key_.clear();
  key_.add(arguments.call.count);
  for (const nb::handle field : arguments.call) {
    if (is_unique(field)) {
      key_.add(reinterpret_cast<u64>(field.ptr()));
    } else if (!key_.add_value(field)) {
      if (!op_constants.count(field.ptr())) return false;
      key_.add(reinterpret_cast<u64>(field.ptr()));
    }
  }
  key_.add(has_any_length_ = is_exchange(arguments));
  const Items arrays = arguments.arrays;
  const auto read_by_rank = [&](nb::handle list) { return read_one_a_rank(list); };
  if (!(is_local_ ? std::all_of(arrays.begin(), arrays.end(), read_by_rank)
                  : read_each(0, arrays))) {
    return false;
  }
  for (const std::vector<ArrayView>& views : views_) {
    for (const ArrayView& view : views)
      key_.add(alignment_of(view, views.size()));
  }
  return true;
}

bool WarmCalls::read_one_a_rank(nb::handle list) {
  key_.add(list.is_none());
  for (size_t rank = 0; !list.is_none() && rank < calls_.size(); ++rank) {
    if (!is_sequence(list) || length_of(list) != calls_.size()) return false;
    const nb::object operand = item_of(list, rank);
    const bool is_list = is_sequence(operand);
    key_.add(is_list);
    if (!(is_list ? read_each(rank, items_of(nb::tuple(operand))) : read_operand(rank, operand))) {
      return false;
    }
  }
  return true;
}

bool WarmCalls::read_each(size_t rank, Items arrays) {
  key_.add(arrays.count);
  for (const nb::handle array : arrays) {
    if (!read_operand(rank, array)) return false;
  }
  return true;
}

bool WarmCalls::read_operand(size_t rank, nb::handle operand) {
  key_.add(operand.is_none());
  if (operand.is_none()) return true;
  const std::optional<ArrayView> view =
      (has_any_length_ ? read_array_of_any_length : read_array)(operand, key_);
  if (!view) return false;
  views_[rank].push_back(*view);
  calls_[rank].addresses.push_back(view->address);
  calls_[rank].arrays.push_back({nb::borrow(operand), view->bytes});
  return true;
}

bool WarmCalls::take_plans(const Entry& entry, bool in_background) {
  for (size_t rank = 0; rank < calls_.size(); ++rank) {
    RankCall& call = calls_[rank];
    // A job that has ended must not keep alive a plan that the planner has dropped.
    if (call.executor->worker) call.executor->worker->free_ended_jobs();
    call.prepared = entry.ranks[rank].prepared.lock();
    if (!call.prepared) return false;
    drop_unused_array(rank, *call.prepared);
    if (call.arrays.empty()) call.addresses = entry.ranks[rank].stand_in_addresses;
    // Only Python knows which threads may call MPI.
    if (call.prepared->blocks_host && (in_background || is_local_)) return false;
    const bool goes_to_worker = !call.prepared->on_gpu && (in_background || rank > 0);
    if (!call.executor->is_ready(goes_to_worker)) return false;
  }
  return true;
}

// A rank that is not the root may have been given a last array, which only the root needs.
void WarmCalls::drop_unused_array(size_t rank, const PreparedCall& prepared) {
  if (!prepared.exchange_layout || views_[rank].size() <= prepared.is_written.size()) return;
  views_[rank].pop_back();
  calls_[rank].addresses.pop_back();
  calls_[rank].arrays.pop_back();
}

// Gives each rank of an exchange its pairs. The ranks of one process must agree on them here.
bool WarmCalls::cut_exchanges(Items counts) {
  if (!calls_[0].prepared->exchange_layout) return true;
  counts_.resize(counts.count);
  u64 balances = 0;
  for (size_t rank = 0; rank < calls_.size(); ++rank) {
    for (size_t index = 0; index < counts.count; ++index) {
      if (!read_counts(counts.first[index], rank, counts_[index])) return false;
    }
    extents_.clear();
    for (const ArrayView& view : views_[rank])
      extents_.push_back({view.bytes, view.entries, view.itemsize});
    Exchange& exchange = calls_[rank].frame.exchange;
    if (!calls_[rank].prepared->exchange_layout->cut(extents_, counts_, exchange)) return false;
    balances += exchange.balance;
  }
  return !is_local_ || balances == 0;
}

// Takes None, or a list, tuple or array of ints; for local ranks also a list of such lists.
bool WarmCalls::read_counts(nb::handle given, size_t rank, Counts& counts) const {
  counts.clear();
  if (given.is_none()) return true;
  static const nb::handle kToList = interned("tolist");
  nb::object list = nb::borrow(given);
  if (!is_sequence(list) && nb::hasattr(list, kToList)) list = list.attr(kToList)();
  if (!is_sequence(list) || length_of(list) == 0) return false;
  if (is_local_ && length_of(list) == calls_.size() && is_sequence(item_of(list, 0))) {
    list = item_of(list, rank);
    if (!is_sequence(list)) return false;
  }
  for (size_t index = 0; index < length_of(list); ++index) {
    PyObject* const item = PySequence_Fast_GET_ITEM(list.ptr(), index);
    int overflow;  // It then gives -1.
    const i64 count = PyLong_CheckExact(item) ? PyLong_AsLongLongAndOverflow(item, &overflow) : -1;
    if (count < 0) return false;
    counts.push_back(count);
  }
  return !counts.empty();
}

// Whether no array that is written can share memory with another, or only as Python has allowed.
bool WarmCalls::are_apart(const Entry& entry) {
  if (entry.checked_offsets.size() == 1) return true;
  spans_.clear();
  for (size_t rank = 0; rank < calls_.size(); ++rank) {
    for (size_t index = 0; index < views_[rank].size(); ++index) {
      const ArrayView& view = views_[rank][index];
      const bool is_written = calls_[rank].prepared->is_written.at(index);
      if (view.bytes) spans_.push_back({view.start, view.end, is_written});
    }
  }
  return !may_overlap(spans_) || offsets() == entry.checked_offsets;
}

// Of each array from the first, and all else that an overlap may depend on and the key lacks.
std::vector<u64> WarmCalls::offsets() const {
  std::vector<u64> found;
  for (const std::vector<ArrayView>& views : views_) {
    for (const ArrayView& view : views)
      found.push_back(view.address);
  }
  const u64 first = found.empty() ? 0 : found[0];
  for (u64& address : found)
    address -= first;
  for (const RankCall& call : calls_) {
    for (const Pair& pair : call.frame.exchange.pairs)
      found.insert(found.end(), {pair.sent.bytes, pair.received.bytes});
  }
  return found;
}

bool WarmCalls::choose_streams(nb::handle stream) {
  if (!calls_[0].prepared->on_gpu) return stream.is_none();
  const bool has_one_a_rank = is_local_ && is_sequence(stream);
  const RankCall* model = nullptr;
  for (size_t rank = 0; rank < calls_.size(); ++rank) {
    if (has_one_a_rank && length_of(stream) != calls_.size()) return false;
    if (views_[rank].empty()) continue;
    if (!choose_stream(rank, has_one_a_rank ? item_of(stream, rank) : nb::borrow(stream))) {
      return false;
    }
    if (!model) model = &calls_[rank];
  }
  for (RankCall& call : calls_) {
    if (call.arrays.empty()) {  // It has no stream of its own, but must be in the others' capture.
      call.stream = model->stream;
      call.home = model->home;
    }
    const bool is_as_model = call.stream == model->stream && call.home->gpu == model->home->gpu;
    if (!is_as_model && is_capturing(call) != is_capturing(*model)) return false;
  }
  return !(model->prepared->blocks_host && is_capturing(*model));
}

bool WarmCalls::choose_stream(size_t rank, nb::handle stream) {
  RankCall& call = calls_[rank];
  const Stream current = current_stream(*views_[rank][0].type, call.executor->gpu);
  const std::optional<Stream> chosen = stream.is_none() ? current : read_stream(stream);
  if (!chosen) return false;
  call.stream = *chosen;
  call.is_foreign = *chosen != current;
  call.home = &*call.executor;
  if (!call.is_foreign) return true;
  const Context context = context_of(*chosen, call.executor->context());
  for (const RankCall& other : calls_) {
    if (call.home->context() != context) call.home = &*other.executor;
  }
  return call.home->context() == context;
}

void WarmCalls::drop_arguments() {
  for (RankCall& call : calls_) {
    call.prepared = {};
    call.addresses.clear();
    call.arrays.clear();
    call.frame.exchange.pairs.clear();
    call.frame.exchange.source_bytes = 0;
  }
  for (std::vector<ArrayView>& views : views_)
    views.clear();
}

namespace {

// For Python, which gives a call's key and its counts as plain tuples, and its arrays as anything.
template <class Method>
auto with_arguments(nb::handle call, nb::handle arrays, nb::handle stream, const nb::tuple& counts,
                    Method method) {
  using Result = decltype(method(Arguments()));
  if (!PyTuple_CheckExact(call.ptr()) || !is_sequence(arrays)) return Result();
  return method({items_of(nb::tuple(call)), items_of(nb::tuple(arrays)), stream, items_of(counts)});
}

bool run_given(WarmCalls& self, nb::handle call, nb::handle arrays, nb::handle stream,
               const nb::tuple& counts) {
  return with_arguments(call, arrays, stream, counts,
                        [&](const Arguments& all) { return self.run(all); });
}

std::optional<Handle> start_given(WarmCalls& self, nb::handle call, nb::handle arrays,
                                  nb::handle stream, nb::object result, nb::object streams,
                                  const nb::tuple& counts) {
  return with_arguments(call, arrays, stream, counts, [&](const Arguments& all) {
    return self.start(all, result, Shared<SideStreams>::unless_none(streams));
  });
}

void remember_given(WarmCalls& self, nb::handle call, nb::handle arrays, nb::handle made,
                    const nb::tuple& counts) {
  with_arguments(call, arrays, {}, counts, [&](const Arguments& all) { self.remember(all, made); });
}

}  // namespace

void bind_warm_calls(nb::module_& module) {
  nb::class_<Lock>(module, "Lock")
      .def(nb::init<>())
      .def("run", &Lock::run)
      .def("is_owned", &Lock::is_owned)
      .def("acquire", &Lock::acquire, "seconds"_a)
      .def("release", &Lock::release);
  nb::class_<WarmCalls>(module, "WarmCalls")
      .def(nb::init<nb::handle, nb::iterable, bool>(), "lock"_a, "executors"_a, nb::kw_only(),
           "is_local"_a)
      .def("run", run_given, nb::arg(), nb::arg().none(), nb::arg().none(),
           "counts"_a = nb::tuple())
      .def("start", start_given, nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg().none(),
           nb::arg().none(), "counts"_a = nb::tuple())
      .def("run_prepared", &WarmCalls::run_prepared)
      .def("remember", remember_given, nb::arg(), nb::arg(), nb::arg(), "counts"_a = nb::tuple())
      .def("close", &WarmCalls::close);
  module.def("register_exchange",
             [](const char* name) { exchange_names.push_back(interned(name).ptr()); });
  module.def("register_op_constant", [](nb::handle op) {
    if (op_constants.insert(op.ptr()).second) op.inc_ref();
  });
}

}  // namespace allreduce::host
