// The control block: host memory that the ranks of a node share, and their GPUs can reach. It holds
// the abort word, then each rank's `Status`, then each rank's `Log`.
#pragma once

#include "collectives/wait_log.h"
#include "host/flight_recorder.h"
#include "host/source_lines.h"

namespace allreduce::host {

// One rank's view of it, and the base of `ControlBlock` in allreduce/fault/control_block.py.
struct ControlBlock {
  u32* abort_word;
  Status* statuses;
  Log* logs;
  u32 ranks;  // Of this node.
  u32 local_rank;
  bool gpu_compares_nccl = false;  // Whether a kernel of ours goes ahead of NCCL's.
  u32 copied_name_bytes = 0;       // Of `file_names`, to our log.
  nb::object after_call = {};      // If there is a trace. It is told how many calls that lacks.

  bool is_aborted() const { return load_acquire(abort_word); }
  Log& own_log() const { return logs[local_rank]; }
  Status& own_status() const { return statuses[local_rank]; }

  // Logs a call of this rank's, and returns its sequence number.
  u64 log(const LoggedCall& call) {
    const u32 from = copied_name_bytes, to = call.line.name_start + call.line.name_bytes;
    if (from < to) {
      memcpy(own_log().file_names + from, file_names + from, to - from);
      copied_name_bytes = to;
    }
    return append(own_log(), call);
  }

  void end_calls() const {
    Log& log = own_log();
    allreduce::end_calls(log);
    if (after_call) in_python([&] { after_call(log.posted - load_word(&log.traced)); });
  }
};

// The quick test of whether a rank may go on. Only if it may not is its `Monitor` asked why.
class Health {
 public:
  explicit Health(nb::handle monitor)
      : monitor_(nb::borrow(monitor)), control_(nb::cast<ControlBlock*>(monitor.attr("control"))) {}

  ControlBlock& control() const { return *control_; }
  bool is_well() const { return !control_->is_aborted() && !process_.has_forked(); }

  // Raises the fault, if there is one.
  void check() const {
    if (!is_well()) in_python([&] { monitor_.attr("check")(); });
  }

  // The same, but an elastic pipeline keeps the loss of a peer for its next commit.
  void check_unless_deferred() const {
    if (!is_well()) in_python([&] { monitor_.attr("check_unless_deferred")(); });
  }

  void require_own_process() const {
    if (process_.has_forked()) check();
  }

  // Fails the pipeline, since a call that broke off leaves its ranks out of step.
  void fail_with(const nb::python_error& error) const {
    in_python([&] { monitor_.attr("fail_with")(error.value()); });
  }

  // The same, and returns whether the error is kept for the next commit.
  bool fail_and_defer(const nb::python_error& error) const {
    return in_python(
        [&] { return nb::cast<bool>(monitor_.attr("fail_and_defer")(error.value())); });
  }

 private:
  nb::object monitor_;
  ControlBlock* control_;
  OwnProcess process_;
};

}  // namespace allreduce::host
