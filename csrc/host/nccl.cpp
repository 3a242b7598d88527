// Where a collective calls NCCL: in the library that CuPy has loaded, on CuPy's communicator.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <atomic>
#include <chrono>
#include <mutex>

#include "host/control.h"
#include "host/module.h"
#include "host/plan.h"

namespace allreduce::host {
namespace {

using Comm = u64;

// Each function returns an ncclResult_t. Addresses are numbers.
struct Nccl {
  int (*group_start)();
  int (*group_end)();
  int (*allreduce)(u64 source, u64 target, size_t count, int dtype, int op, Comm, Stream);
  int (*reduce_scatter)(u64 source, u64 target, size_t count, int dtype, int op, Comm, Stream);
  int (*reduce)(u64 source, u64 target, size_t count, int dtype, int op, int root, Comm, Stream);
  int (*broadcast)(u64 source, u64 target, size_t count, int dtype, int root, Comm, Stream);
  int (*allgather)(u64 source, u64 target, size_t count, int dtype, Comm, Stream);
  int (*send)(u64 source, size_t count, int dtype, int peer, Comm, Stream);
  int (*receive)(u64 target, size_t count, int dtype, int peer, Comm, Stream);
};

Nccl load_nccl() {
  void* const library = open_library("libnccl.so.2");  // The one that is loaded under this name.
  Nccl found;
  find_function(library, "ncclGroupStart", found.group_start);
  find_function(library, "ncclGroupEnd", found.group_end);
  find_function(library, "ncclAllReduce", found.allreduce);
  find_function(library, "ncclReduceScatter", found.reduce_scatter);
  find_function(library, "ncclReduce", found.reduce);
  find_function(library, "ncclBroadcast", found.broadcast);
  find_function(library, "ncclAllGather", found.allgather);
  find_function(library, "ncclSend", found.send);
  find_function(library, "ncclRecv", found.receive);
  return found;
}

const Nccl& nccl() {
  static const Nccl functions = load_nccl();
  return functions;
}

void require_nccl_success(int status) {
  if (status) raise_status("allreduce.backends.nccl_link", "raise_nccl_error", status);
}

// The base of `NcclLink` in backends/nccl_link.py, which connects, watches and aborts it.
struct NcclLink : Connection {
  explicit NcclLink(nb::handle monitor) : health(monitor) {}

  // Waits until no call is inside NCCL, and then clears the handles, so that none can use them once
  // they are freed. Returns false if a call is still inside after `seconds`.
  bool withdraw(double seconds) {
    const WithoutGil released;
    const std::unique_lock lock(in_use, std::chrono::duration<double>(seconds));
    if (lock) comm = pair_comm = 0;
    return lock.owns_lock();
  }

  const Health health;
  Comm comm = 0;
  Comm pair_comm = 0;  // Of this gateway and its one peer, if the link `has_pairs`.
  std::timed_mutex in_use;
  u64 loans = 0;
  std::atomic<u64> loan = 0;  // The number of the host's call that is inside NCCL, if one is.
};

// Borrows the communicator, unless a fault means that it is being freed. A call may block the host:
// NCCL connects to a peer when an algorithm first needs that.
class Loan {
 public:
  explicit Loan(NcclLink& link) : link_(link), lock_(link.in_use) {
    link.health.check();
    link.loan = ++link.loans;
  }
  Loan(Loan&&) = default;
  ~Loan() {
    if (lock_) link_.loan = 0;
  }

 private:
  NcclLink& link_;
  std::unique_lock<std::timed_mutex> lock_;
};

// A fixed address, or one in an array of the plan's, which moves on with the frame's offset.
struct Address {
  u64 in(const Frame& frame) const {
    return offset + (operand < 0 ? 0 : frame.addresses.at(operand) + frame.offset * unit_bytes);
  }

  u64 offset;
  int operand = -1;
  u64 unit_bytes = 0;
};

enum class NcclMethod {
  allreduce,
  reduce,
  reduce_scatter,
  broadcast,
  allgather,
  send,
  receive,
  // These two take what there is of an exchange's segment at the frame's offset, as bytes.
  send_segment,
  receive_segment
};

struct NcclCall {
  int run(Comm comm, Stream stream, const Frame& frame) const {
    const u64 from = source.in(frame), to = target.in(frame);
    switch (method) {
      case NcclMethod::allreduce:
        return nccl().allreduce(from, to, count, dtype, op, comm, stream);
      case NcclMethod::reduce:
        return nccl().reduce(from, to, count, dtype, op, peer, comm, stream);
      case NcclMethod::reduce_scatter:
        return nccl().reduce_scatter(from, to, count, dtype, op, comm, stream);
      case NcclMethod::broadcast:
        return nccl().broadcast(from, to, count, dtype, peer, comm, stream);
      case NcclMethod::allgather:
        return nccl().allgather(from, to, count, dtype, comm, stream);
      case NcclMethod::send:
        return nccl().send(from, count, dtype, peer, comm, stream);
      case NcclMethod::receive:
        return nccl().receive(to, count, dtype, peer, comm, stream);
      case NcclMethod::send_segment:
        return move(nccl().send, source, frame.exchange.pairs.at(peer).sent, comm, stream, frame);
      case NcclMethod::receive_segment:
        return move(nccl().receive, target, frame.exchange.pairs.at(peer).received, comm, stream,
                    frame);
    }
    throw std::logic_error("NCCL has no such method");
  }

  int move(decltype(Nccl::send) function, const Address& address, const Segment& segment, Comm comm,
           Stream stream, const Frame& frame) const {
    const u64 done = frame.offset * frame.exchange.pack_bytes;
    if (done >= segment.bytes) return 0;
    const u64 start = address.in(frame) + (address.operand < 0 ? 0 : segment.start);
    return function(start, std::min(count, segment.bytes - done), dtype, peer, comm, stream);
  }

  NcclMethod method;
  Address source, target;
  u64 count;
  int dtype, op;
  int peer;  // Or the root.
};

// Makes calls of an NCCL communicator as one group. Those `of_pair` go to the last stream that the
// plan has forked, and so run beside the others. A capture makes those `if_captured` instead.
class NcclCalls : public Step {
 public:
  NcclCalls(NcclLink& link, std::vector<NcclCall> calls, bool of_pair,
            std::optional<std::vector<NcclCall>> if_captured)
      : Step(/*is_collective=*/true),
        link_(link),
        calls_(std::move(calls)),
        if_captured_(if_captured.value_or(calls_)),
        of_pair_(of_pair) {}

  void run(Frame& frame) const override {
    const Loan loan(link_);
    if (calls_in(frame).size() <= 1) return require_nccl_success(make_calls(frame));
    as_one_group([&] { return make_calls(frame); });
  }

  void run_together(const std::vector<RankStep>& ranks) const override {
    std::vector<Loan> loans;
    loans.reserve(ranks.size());
    for (const RankStep& rank : ranks)
      loans.emplace_back(of(rank).link_);
    as_one_group([&] {
      for (const RankStep& rank : ranks) {
        if (const int status = of(rank).make_calls(*rank.frame)) return status;
      }
      return 0;
    });
  }

 private:
  static const NcclCalls& of(const RankStep& rank) {
    return dynamic_cast<const NcclCalls&>(*rank.step);
  }

  // In a group left open, none of this thread's later calls would start.
  template <class Calls>
  static void as_one_group(Calls calls) {
    require_nccl_success(nccl().group_start());
    const int status = calls(), end_status = nccl().group_end();
    require_nccl_success(status ? status : end_status);
  }

  const std::vector<NcclCall>& calls_in(const Frame& frame) const {
    return frame.is_captured ? if_captured_ : calls_;
  }

  int make_calls(const Frame& frame) const {
    const Comm comm = of_pair_ ? link_.pair_comm : link_.comm;
    const Stream stream = of_pair_ ? frame.streams.back() : frame.streams[0];
    for (const NcclCall& call : calls_in(frame)) {
      if (const int status = call.run(comm, stream, frame)) return status;
    }
    return 0;
  }

  NcclLink& link_;
  const std::vector<NcclCall> calls_, if_captured_;
  const bool of_pair_;
};

}  // namespace

void bind_nccl(nb::module_& module) {
  nb::class_<NcclLink, Connection>(module, "NcclLink")
      .def(nb::init<nb::handle>())
      .def_rw("_handle", &NcclLink::comm)
      .def_rw("_pair_handle", &NcclLink::pair_comm)
      .def_prop_ro("_loan", [](const NcclLink& self) { return self.loan.load(); })
      .def("_withdraw", &NcclLink::withdraw);
  nb::class_<Address>(module, "Address")
      .def(nb::init<u64, int, u64>(), "offset"_a = 0, nb::kw_only(), "operand"_a = -1,
           "unit_bytes"_a = 0);
  nb::enum_<NcclMethod>(module, "NcclMethod")
      .value("allreduce", NcclMethod::allreduce)
      .value("reduce", NcclMethod::reduce)
      .value("reduce_scatter", NcclMethod::reduce_scatter)
      .value("broadcast", NcclMethod::broadcast)
      .value("allgather", NcclMethod::allgather)
      .value("send", NcclMethod::send)
      .value("receive", NcclMethod::receive)
      .value("send_segment", NcclMethod::send_segment)
      .value("receive_segment", NcclMethod::receive_segment);
  nb::class_<NcclCall>(module, "NcclCall")
      .def(nb::init<NcclMethod, Address, Address, u64, int, int, int>(), "method"_a, "source"_a,
           "target"_a, "count"_a, "dtype"_a, nb::kw_only(), "op"_a = 0, "peer"_a = 0);
  nb::class_<NcclCalls, Step>(module, "NcclCalls")
      .def(nb::init<NcclLink&, std::vector<NcclCall>, bool, std::optional<std::vector<NcclCall>>>(),
           "link"_a, "calls"_a, nb::kw_only(), "of_pair"_a = false, "if_captured"_a = nb::none(),
           nb::keep_alive<1, 2>());
}

}  // namespace allreduce::host
