#include "host/streams.h"

#include <nanobind/stl/vector.h>

#include "host/module.h"

namespace allreduce::host {
namespace {

constexpr int kNotReady = 600;
constexpr u32 kDisableTiming = 2;
constexpr u32 kNonBlocking = 1;
constexpr size_t kBatchArrays = 64;
constexpr u64 kBatchBytes = 16 << 20;

// Returns the answer of a query.
bool is_ready(int status) {
  if (status != kNotReady) require_success(status);
  return status != kNotReady;
}

// A failure is ignored: it means that the context has broken, or that the driver has shut down.
void destroy(int (*function)(u64), u64 handle, const OwnProcess& owner) {
  if (owner.has_forked()) return;
  const WithoutGil released;
  function(handle);
}

bool is_stream_idle(const StreamOrder& order, Stream stream) {
  const Aside aside(order.context);
  return is_ready(driver().query_stream(stream));
}

}  // namespace

std::optional<u64> capture_of(Stream stream) {
  u32 status = 0;
  u64 id = 0;
  require_success(driver().capture_info(stream, &status, &id, nullptr, nullptr, nullptr));
  return status ? std::optional(id) : std::nullopt;
}

bool is_capturing(Stream stream, Context context) {
  const InContext scope(context);
  return capture_of(stream).has_value();
}

Context context_of(Stream stream, Context own) {
  const InContext scope(own);
  Context context = 0;
  require_success(driver().stream_context(stream, &context));
  return context;
}

bool is_blocking(Stream stream, Context context) {
  const InContext scope(context);
  if (capture_of(stream)) return false;
  u32 flags = 0;
  require_success(driver().stream_flags(stream, &flags));
  return !(flags & kNonBlocking);
}

Event::Event(Context context) : context_(context) {
  const Aside aside(context);
  require_success(driver().create_event(&handle_, kDisableTiming));
}

Event::~Event() {
  destroy(driver().destroy_event, handle_, process_);
}

void Event::record(Stream stream) const {
  const WithoutGil released;
  const InContext scope(context_);
  require_success(driver().record_event(handle_, stream));
}

void Event::hold_up(Stream stream, Context context) const {
  const WithoutGil released;
  const InContext scope(context);
  require_success(driver().wait_event(stream, handle_, 0));
}

bool Event::has_passed() const {
  const Aside aside(context_);
  return is_ready(driver().query_event(handle_));
}

SideStreams::SideStreams(Context context, u32 count, Stream adopted)
    : context(context), count_(count), is_adopted_(adopted), link_(context) {
  if (adopted) eager_ = captured_ = {adopted};
}

SideStreams::~SideStreams() {
  if (is_adopted_) return;
  for (const Stream stream : eager_)
    destroy(driver().destroy_stream, stream, process_);
  for (const Stream stream : captured_)
    destroy(driver().destroy_stream, stream, process_);
}

const std::vector<Stream>& SideStreams::fork(Stream origin, const SideStreams& home) {
  const WithoutGil released;
  const std::vector<Stream>& sides =
      streams_for(!is_adopted_ && is_capturing(origin, home.context));
  home.link_.record(origin);
  for (const Stream side : sides)
    home.link_.hold_up(side, context);
  return sides;
}

void SideStreams::join(Stream origin, Stream side, const SideStreams& home) const {
  const WithoutGil released;
  link_.record(side);
  link_.hold_up(origin, home.context);
}

std::unique_ptr<Event> SideStreams::lend_event() {
  if (spare_events_.empty()) return std::make_unique<Event>(context);
  std::unique_ptr<Event> event = std::move(spare_events_.back());
  spare_events_.pop_back();
  return event;
}

const std::vector<Stream>& SideStreams::streams_for(bool is_capturing) {
  std::vector<Stream>& streams = is_capturing ? captured_ : eager_;
  while (streams.size() < count_) {
    // At the highest priority, so that no peer waits while this GPU works through other kernels.
    const Aside aside(context);
    int lowest, highest;
    Stream stream;
    require_success(driver().priority_range(&lowest, &highest));
    require_success(driver().create_stream(&stream, kNonBlocking, highest));
    streams.push_back(stream);
  }
  return streams;
}

StreamOrder::StreamOrder(Context context)
    : context(context), last_eager_call_(context), last_captured_call_(context) {}

void StreamOrder::enter(Stream stream) {
  const InContext scope(context);
  const std::optional<u64> capture = capture_of(stream);
  is_capturing_ = capture.has_value();
  if (is_capturing_) {
    if (capture == last_capture_ && stream != last_captured_stream_) {
      last_captured_call_.hold_up(stream, context);
    }
    has_captured = true;
    last_capture_ = capture;
    last_captured_stream_ = stream;
    return;
  }
  // A handle may be reused, and the per-thread stream has one for all threads; ids are unique.
  u64 id = 0;
  require_success(driver().stream_id(stream, &id));
  if (id != last_stream_id_) last_eager_call_.hold_up(stream, context);
  last_stream_id_ = id;
}

void StreamOrder::keep_until_done(const std::vector<HeldArray>& arrays, Stream stream) {
  if (is_capturing_) return;
  ++keeping_calls_;
  for (const auto& [object, bytes] : arrays) {
    if (open_batch_.arrays.try_emplace(object.ptr(), object).second) open_batch_.bytes += bytes;
  }
  if (open_batch_.arrays.size() < kBatchArrays && open_batch_.bytes < kBatchBytes) return;
  Batch batch = std::exchange(open_batch_, {});
  if (spare_events_.empty()) spare_events_.push_back(std::make_shared<Event>(context));
  batch.ended = std::move(spare_events_.back());
  spare_events_.pop_back();
  batch.ended->record(stream);
  batches_.push_back(std::move(batch));
  let_go_of_ended_batches();
}

// A query lets go of the GIL. So here and below, another thread may have made a call meanwhile.
bool StreamOrder::is_idle() {
  const u64 calls = keeping_calls_;
  const bool has_passed = last_eager_call_.has_passed();
  if (has_passed && calls == keeping_calls_) std::exchange(open_batch_, {});
  let_go_of_ended_batches();
  return has_passed;
}

void StreamOrder::let_go_of_ended_batches() {
  while (!batches_.empty()) {
    const u64 calls = keeping_calls_;
    const std::shared_ptr<Event> ended = batches_.front().ended;
    if (!ended->has_passed()) return;
    if (calls != keeping_calls_ || batches_.empty() || batches_.front().ended != ended) continue;
    const Batch freed_last = std::move(batches_.front());
    batches_.pop_front();
    spare_events_.push_back(ended);
  }
}

void bind_streams(nb::module_& module) {
  module.def("is_capturing", is_capturing);
  nb::class_<Event>(module, "Event").def(nb::init<Context>());
  nb::class_<SideStreams>(module, "SideStreams")
      .def(nb::init<Context, u32, Stream>(), "context"_a, "count"_a = 1, "adopted"_a = 0)
      .def_ro("context", &SideStreams::context)
      .def("context_of",
           [](const SideStreams& self, Stream stream) { return context_of(stream, self.context); })
      .def("fork", &SideStreams::fork)
      .def("join", &SideStreams::join);
  nb::class_<StreamOrder>(module, "StreamOrder")
      .def_ro("has_captured", &StreamOrder::has_captured)
      .def("is_idle", &StreamOrder::is_idle)
      .def("is_stream_idle", is_stream_idle);
}

}  // namespace allreduce::host
