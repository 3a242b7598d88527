// Events, our side streams, and the order of a rank's GPU calls across streams.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "host/driver.h"

namespace allreduce::host {

// The id of the capture that a stream is in, if it is in one. Its context must be current.
std::optional<u64> capture_of(Stream stream);

bool is_capturing(Stream stream, Context context);

// The context of a stream. A default stream is that of `own`.
Context context_of(Stream stream, Context own);

// Whether a stream's work is ordered with that of the legacy default stream. A captured one's is
// not.
bool is_blocking(Stream stream, Context context);

// A CUDA event of one GPU. Its methods leave the caller's context as it was.
class Event {
 public:
  explicit Event(Context context);
  Event(const Event&) = delete;
  ~Event();

  void record(Stream stream) const;
  // Makes a stream of any GPU wait for what was last recorded.
  void hold_up(Stream stream, Context context) const;
  bool has_passed() const;

 private:
  const Context context_;
  const OwnProcess process_;
  u64 handle_ = 0;
};

// Streams that fork from a caller's stream, and join it again: the package's one way to do so.
class SideStreams {
 public:
  const Context context;

  // With `adopted`, they consist of that one stream of another library's.
  SideStreams(Context context, u32 count, Stream adopted = 0);
  ~SideStreams();

  // Returns the side streams, ordered after all that `origin` holds. `home` is the side streams of
  // the origin's GPU.
  const std::vector<Stream>& fork(Stream origin, const SideStreams& home);

  // Orders `origin` after all that a side stream holds.
  void join(Stream origin, Stream side, const SideStreams& home) const;

  // Events that are lent to handles, since making one costs as much as a launch. With the GIL.
  std::unique_ptr<Event> lend_event();
  void take_back(std::unique_ptr<Event> event) { spare_events_.push_back(std::move(event)); }

 private:
  const std::vector<Stream>& streams_for(bool is_capturing);

  const u32 count_;
  const bool is_adopted_;
  const OwnProcess process_;
  const Event link_;
  // A stream that has joined a capture stays in it to its end, and no eager call can use it.
  std::vector<Stream> eager_, captured_;
  std::vector<std::unique_ptr<Event>> spare_events_;
};

// An array that a call uses, and must keep alive.
struct HeldArray {
  nb::object object;
  u64 bytes;
};

// Keeps a rank's GPU calls in host order, whichever streams they are queued on.
class StreamOrder {
 public:
  const Context context;
  bool has_captured = false;  // Whether a graph may replay calls on streams that we never see.

  explicit StreamOrder(Context context);

  // Begins a call: orders its stream after the last eager call, or the last of the same capture.
  void enter(Stream stream);
  void leave(Stream stream) const { last_call().record(stream); }

  // These two tell of the latest call.
  bool is_capturing() const { return is_capturing_; }
  const Event& last_call() const { return is_capturing_ ? last_captured_call_ : last_eager_call_; }

  // Keeps the arrays of the call just queued alive at least until that call has ended. An allocator
  // reuses memory in the order of the array's own stream, and knows of no other. With the GIL.
  void keep_until_done(const std::vector<HeldArray>& arrays, Stream stream);

  // Whether every eager call has ended. With the GIL.
  bool is_idle();

 private:
  // Kept arrays share an event: one each would cost small calls more than their launch.
  struct Batch {
    std::unordered_map<PyObject*, nb::object> arrays;
    u64 bytes = 0;
    std::shared_ptr<Event> ended;
  };

  void let_go_of_ended_batches();

  const Event last_eager_call_, last_captured_call_;
  bool is_capturing_ = false;
  std::optional<u64> last_stream_id_, last_capture_;
  Stream last_captured_stream_ = 0;
  Batch open_batch_;
  u64 keeping_calls_ = 0;
  std::deque<Batch> batches_;
  std::vector<std::shared_ptr<Event>> spare_events_;
};

}  // namespace allreduce::host
