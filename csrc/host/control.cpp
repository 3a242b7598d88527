// What Python cannot do to the control block by itself: read and write it in a defined order.
#include "host/control.h"

#include <linux/futex.h>
#include <nanobind/stl/optional.h>
#include <sys/syscall.h>

#include <algorithm>

#include "host/module.h"
#include "host/structs.h"

namespace allreduce::host {
namespace {

// Statuses.

Status& status_of(const ControlBlock& control, u32 local_rank) {
  if (local_rank >= control.ranks) throw nb::index_error("the node has no such rank");
  return control.statuses[local_rank];
}

Note& note_of(const ControlBlock& control, u32 local_rank, u32 topic) {
  if (topic >= std::extent_v<decltype(Status::notes)>) throw nb::index_error("no such topic");
  return status_of(control, local_rank).notes[topic];
}

// Meanwhile its peers read an empty one.
void store_note(const ControlBlock& control, u32 topic, const nb::bytes& text) {
  if (text.size() > kNoteBytes) throw nb::value_error("the note is too long");
  Note& note = note_of(control, control.local_rank, topic);
  store_release(&note.length, u32{0});
  memcpy(note.text, text.data(), text.size());
  store_release(&note.length, u32(text.size()));
}

nb::bytes load_note(const ControlBlock& control, u32 local_rank, u32 topic) {
  const Note& note = note_of(control, local_rank, topic);
  return nb::bytes(note.text, std::min<u32>(load_acquire(&note.length), kNoteBytes));
}

nb::list reports(const ControlBlock& control) {
  nb::list found;
  for (u32 local_rank = 0; local_rank < control.ranks; ++local_rank) {
    for (const Report& report : control.statuses[local_rank].reports) {
      if (!load_acquire(reinterpret_cast<const u32*>(&report.fault))) continue;
      found.append(nb::make_tuple(local_rank, Report(report)));
    }
  }
  return found;
}

// The lifeline.

static_assert(kOwnerDied == FUTEX_OWNER_DIED);

// A list of one robust futex, which stands in for the C library's own list of a thread.
struct Lifeline {
  robust_list_head head;
  robust_list entry;
  robust_list_head* replaced;
};

thread_local Lifeline lifeline;

// Has Linux mark the rank when the calling thread dies. Peers' kernels then see the death by
// themselves, even while their hosts are stuck in a launch. False where Linux will not.
bool hold_lifeline(const ControlBlock& control) {
  u32* const word = &control.statuses[control.local_rank].lifeline;
  size_t length;
  if (syscall(SYS_get_robust_list, 0, &lifeline.replaced, &length)) return false;
  const long offset = reinterpret_cast<long>(word) - reinterpret_cast<long>(&lifeline.entry);
  lifeline.head = {{&lifeline.entry}, offset, nullptr};
  lifeline.entry = {&lifeline.head.list};
  store_release(word, u32(syscall(SYS_gettid)));
  return syscall(SYS_set_robust_list, &lifeline.head, sizeof(lifeline.head)) == 0;
}

void drop_lifeline(const ControlBlock&) {
  syscall(SYS_set_robust_list, lifeline.replaced, sizeof(lifeline.head));
}

// The flight recorder.

Log& log_of(const ControlBlock& control, u32 local_rank) {
  if (local_rank >= control.ranks) throw nb::index_error("the node has no such rank");
  return control.logs[local_rank];
}

std::optional<nb::bytes> header(const ControlBlock& control, u32 local_rank, u64 number) {
  FoundCall found;
  if (!look_up(log_of(control, local_rank), number, found)) return std::nullopt;
  return to_bytes(found.header);
}

u64 log_from_python(ControlBlock& control, const nb::bytes& header) {
  return control.log({from_bytes<Header>(header), caller_line(), wall_clock_ns(), 0, 0});
}

Wait wait_of(Status& status, u32 key) {
  const auto wait = bit_cast<Wait>(load_word(wait_word(status, key % (2 * kReplayed))));
  return wait.tag == tag_of(key) ? wait : Wait{};
}

// Returns the fields of an `Entry` of allreduce/fault/history.py, or None.
nb::object entry(const ControlBlock& control, u32 local_rank, u64 number) {
  const Log& log = log_of(control, local_rank);
  FoundCall call;
  if (!number || !look_up(log, number, call)) return nb::none();
  Status& status = control.statuses[local_rank];
  const Wait wait = wait_of(status, call.replay_key ? call.replay_key : eager_key(number));
  const auto awaited = wait.ticks ? std::optional(wait.rank) : std::nullopt;
  const u32 start = call.line.name_start;
  const nb::bytes file(log.file_names + start,
                       std::min<u32>(call.line.name_bytes, kFileNameBytes - start));
  const GpuSpan& span = status.spans[call.span % kLogEntries];
  const u64 gpu_ended_ns = call.span ? load_word(&span.ended_ns) : 0;
  return nb::make_tuple(number, to_bytes(call.header.signature), file, call.line.number,
                        call.began_ns, call.ended_ns, u64{wait.ticks} * kTickNs, awaited,
                        call.replay_key, call.span, call.span ? load_word(&span.began_ns) : 0,
                        gpu_ended_ns);
}

nb::bytes last_line(const ControlBlock& control, size_t max_bytes) {
  FoundCall call;
  const Log& log = control.own_log();
  if (!look_up(log, log.posted, call) || !call.line.number) return nb::bytes("");
  const std::string_view path(file_names + call.line.name_start, call.line.name_bytes);
  std::string text(path.substr(path.rfind('/') + 1));
  text += ':' + std::to_string(call.line.number);
  const size_t bytes = std::min(text.size(), max_bytes);
  return nb::bytes(text.data() + text.size() - bytes, bytes);
}

// Returns the key, the nanoseconds and the rank of every wait that a rank's words tell of.
nb::list waits(const ControlBlock& control, u32 local_rank) {
  nb::list found;
  for (const u32 ring : {u32{0}, kReplayed}) {
    for (u32 index = 0; index < kLogEntries; ++index) {
      const u64* const word = wait_word(status_of(control, local_rank), ring + index);
      const auto wait = bit_cast<Wait>(load_word(word));
      const u32 key = ring + wait.tag * kLogEntries + index;
      if (wait.ticks) found.append(nb::make_tuple(key, u64{wait.ticks} * kTickNs, wait.rank));
    }
  }
  return found;
}

void log_host_wait(const ControlBlock& control, u64 number, u16 rank, double seconds) {
  const u32 ticks = std::clamp(seconds * 1e9 / kTickNs, 0.0, double{~u32{0}});
  if (ticks) log_wait(control.own_status(), eager_key(number), rank, ticks);
}

// True for the first of the node's ranks to ask. The word follows the abort word.
bool claim_report(const ControlBlock& control) {
  return !__atomic_exchange_n(control.abort_word + 1, 1, __ATOMIC_RELAXED);
}

u64 common_calls(const ControlBlock& control) {
  u64 common = load_word(&control.logs[0].posted);
  for (u32 rank = 1; rank < control.ranks; ++rank) {
    common = std::min(common, load_word(&control.logs[rank].posted));
  }
  return common;
}

// Such calls are left to compare their own headers on the GPU, so that those before them can end.
bool is_gpu_kernel(const ControlBlock& control, const Signature& signature) {
  return signature.kind == CallKind::collective && signature.target == Target::gpu &&
         (signature.path != Path::nccl || control.gpu_compares_nccl) && signature.path != Path::mpi;
}

u64 find_mismatch(const ControlBlock& control, u64 first, u64 last, bool with_gpu_kernels) {
  if (last >= first + kLogEntries) first = last - kLogEntries + 1;
  for (u64 number = first; number <= last; ++number) {
    FoundCall lowest, other;
    if (!look_up(control.logs[0], number, lowest)) continue;
    for (u32 rank = 1; rank < control.ranks; ++rank) {
      if (!look_up(control.logs[rank], number, other)) continue;
      const Signature &one = lowest.header.signature, &another = other.header.signature;
      if (memcmp(&one, &another, sizeof(Signature)) == 0) continue;
      if (with_gpu_kernels || !is_gpu_kernel(control, one) || !is_gpu_kernel(control, another)) {
        return number;
      }
    }
  }
  return 0;
}

// Keeps a rank's `awake_ns` up to date.
class Clock {
 public:
  void run(const ControlBlock& control) {
    Status& status = control.statuses[control.local_rank];
    const timespec tick{0, 20'000'000};
    const WithoutGil released;
    while (!load_acquire(&is_stopping_)) {
      store_word(&status.awake_ns, awake_ns(status));
      syscall(SYS_futex, &is_stopping_, FUTEX_WAIT_PRIVATE, 0, &tick);
    }
  }

  void stop() {
    store_release(&is_stopping_, u32{1});
    syscall(SYS_futex, &is_stopping_, FUTEX_WAKE_PRIVATE, 1);
  }

 private:
  u32 is_stopping_ = 0;
};

}  // namespace

void bind_control(nb::module_& module) {
  using Control = const ControlBlock&;
  module.attr("LOG_BYTES") = sizeof(Log);
  module.attr("LOG_ENTRIES") = kLogEntries;
  module.attr("IS_LOCAL_RANK") = kIsLocalRank;
  module.attr("REPLAYED") = kReplayed;
  nb::class_<ControlBlock>(module, "ControlBlock")
      .def("__init__",
           [](ControlBlock* self, u64 abort_word, u64 statuses, u64 logs, u32 ranks, u32 own) {
             new (self) ControlBlock{reinterpret_cast<u32*>(abort_word),
                                     reinterpret_cast<Status*>(statuses),
                                     reinterpret_cast<Log*>(logs), ranks, own};
           })
      .def_rw("gpu_compares_nccl", &ControlBlock::gpu_compares_nccl)
      .def("is_aborted", &ControlBlock::is_aborted)
      .def("status", status_of, nb::rv_policy::reference_internal)
      .def("reports", reports)
      .def("has_departed",
           [](Control self, u32 rank) { return load_acquire(&status_of(self, rank).departed) > 0; })
      .def("log", log_from_python)
      .def("end_calls", &ControlBlock::end_calls)
      .def("log_wait", log_host_wait)
      .def("entry", entry)
      .def("last_line", last_line)
      .def("waits", waits)
      .def("last_traced",
           [](Control self, u32 rank) { return load_word(&log_of(self, rank).traced); })
      .def("set_last_traced", [](Control self, u32 rank,
                                 u64 number) { store_word(&log_of(self, rank).traced, number); })
      .def(
          "set_after_call",
          [](ControlBlock& self, nb::object function) {
            self.after_call = function.is_none() ? nb::object() : function;
          },
          nb::arg().none())
      .def("claim_report", claim_report)
      .def("last_call",
           [](Control self, u32 rank) { return load_word(&log_of(self, rank).posted); })
      .def("header", header)
      .def("common_calls", common_calls)
      .def("find_mismatch", find_mismatch, "first"_a, "last"_a, nb::kw_only(), "with_gpu_kernels"_a)
      .def("_set_aborted", [](Control self) { store_release(self.abort_word, u32{1}); })
      .def("_set_departed",
           [](Control self) { store_release(&self.statuses[self.local_rank].departed, u32{1}); })
      .def("_store_note", store_note)
      .def("_load_note", load_note)
      .def("_hold_lifeline", hold_lifeline)
      .def("_drop_lifeline", drop_lifeline)
      .def("is_marked_dead", [](Control self, u32 rank) {
        return load_acquire(&status_of(self, rank).lifeline) == kOwnerDied;
      });
  nb::class_<Clock>(module, "Clock")
      .def(nb::init<>())
      .def("run", &Clock::run)
      .def("stop", &Clock::stop);
}

}  // namespace allreduce::host
