#include "host/exchange.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "collectives/pairs.h"
#include "host/module.h"
#include "host/plan.h"

namespace allreduce::host {
namespace {

// Launches the kernel of an exchange: that of one pass, if there is one and the counts allow.
class LaunchExchange : public Step {
 public:
  LaunchExchange(const ExchangeTiling& tiling, const Launch& in_rounds,
                 const GpuLaunch* in_one_pass, u32 header_lanes)
      : Step(/*is_collective=*/true),
        tiling_(tiling),
        in_rounds_(in_rounds),
        in_one_pass_(in_one_pass),
        header_lanes_(header_lanes) {}

  void run(Frame& frame) const override {
    const Exchange& exchange = frame.exchange;
    Call& call = in_rounds_.call;
    call.number = frame.sequence;
    call.bytes = exchange.source_bytes;
    call.header.hint.balance = exchange.balance;
    std::copy(exchange.pairs.begin(), exchange.pairs.end(), pairs_of(call));
    tiling_.cut(call, pairs_of(call));
    const u32 units = call.ranks * call.slice_units;
    if (!in_one_pass_ || call.rounds > 0 || units > in_one_pass_->lanes()) {
      return in_rounds_.run(frame.streams[0]);
    }
    in_one_pass_->run(frame.streams[0], std::min(units + header_lanes_, in_one_pass_->lanes()));
  }

 private:
  const ExchangeTiling tiling_;
  const Launch& in_rounds_;
  const GpuLaunch* const in_one_pass_;
  const u32 header_lanes_;
};

// Calls a Python function with the exchange and the frame's offset. It may block.
struct ExchangeStep : Step {
  explicit ExchangeStep(nb::callable function) : function(std::move(function)) {}

  void run(Frame& frame) const override {
    in_python([&] { function(nb::cast(&frame.exchange, nb::rv_policy::reference), frame.offset); });
  }

  const nb::callable function;
};

template <Segment Pair::* kSegment, u64 Segment::* kField>
std::vector<u64> of_each_pair(const Exchange& exchange) {
  std::vector<u64> found;
  for (const Pair& pair : exchange.pairs)
    found.push_back(pair.*kSegment.*kField);
  return found;
}

Exchange cut_given(nb::handle layout, nb::iterable arrays, const std::vector<Counts>& counts) {
  std::vector<Extent> extents;
  for (const nb::handle array : arrays)
    extents.push_back({nb::cast<u64>(array[0]), nb::cast<u64>(array[1]), nb::cast<u64>(array[2])});
  Exchange exchange;
  if (!ExchangeLayout(layout).cut(extents, counts, exchange)) {
    throw nb::value_error("the counts do not fit the arrays");
  }
  return exchange;
}

}  // namespace

ExchangeLayout::Side::Side(nb::handle side)
    : array(nb::cast<decltype(array)>(side.attr("array"))),
      is_whole(nb::cast<bool>(side.attr("is_whole"))),
      peer(nb::cast<decltype(peer)>(side.attr("peer"))),
      counts(nb::cast<u32>(side.attr("counts"))) {}

ExchangeLayout::ExchangeLayout(nb::handle layout)
    : rank_(nb::cast<u32>(layout.attr("rank"))),
      ranks_(nb::cast<u32>(layout.attr("ranks"))),
      pack_bytes_(nb::cast<u32>(layout.attr("pack_bytes"))),
      source_(nb::getattr(layout, "source")),
      target_(nb::getattr(layout, "target")) {}

bool ExchangeLayout::cut(const std::vector<Extent>& arrays, const std::vector<Counts>& counts,
                         Exchange& exchange) const {
  std::vector<Pair>& pairs = exchange.pairs;
  pairs.assign(ranks_, {});
  if (!cut(source_, arrays, counts, &Pair::sent, pairs) ||
      !cut(target_, arrays, counts, &Pair::received, pairs) ||
      pairs[rank_].sent.bytes != pairs[rank_].received.bytes) {
    return false;
  }
  u64 longest = 0;
  for (const Pair& pair : pairs)
    longest = std::max({longest, pair.sent.bytes, pair.received.bytes});
  exchange.pack_bytes = pack_bytes_;
  exchange.longest_units = (longest + pack_bytes_ - 1) / pack_bytes_;
  exchange.balance = balance_of(pairs.data(), rank_, ranks_);
  exchange.source_bytes = source_.array ? arrays.at(*source_.array).bytes : 0;
  return true;
}

bool ExchangeLayout::cut(const Side& side, const std::vector<Extent>& arrays,
                         const std::vector<Counts>& all_counts, Segment Pair::* segment,
                         std::vector<Pair>& pairs) const {
  if (!side.array) return true;
  const auto [bytes, entries, itemsize] = arrays.at(*side.array);
  const bool has_counts = side.counts < all_counts.size() && !all_counts[side.counts].empty();
  const u64* const counts = has_counts ? all_counts[side.counts].data() : nullptr;
  if (counts && all_counts[side.counts].size() != ranks_) return false;
  if (!side.is_whole) {
    for (u32 peer = 0; peer < ranks_; ++peer) {
      if (side.peer.value_or(peer) == peer) (pairs[peer].*segment).bytes = bytes;
    }
    return !counts || counts[rank_] == entries;
  }
  const u64 entry_bytes = counts ? bytes / std::max<u64>(entries, 1) : bytes / ranks_;
  u64 taken = 0;
  for (u32 peer = 0; peer < ranks_; ++peer) {
    const u64 count = counts ? counts[peer] : 1;
    if (counts && count > entries - taken) return false;
    pairs[peer].*segment = {taken * entry_bytes, count * entry_bytes, 0, 0};
    taken += count;
  }
  return counts ? taken == entries : bytes == 0 || bytes % (ranks_ * itemsize) == 0;
}

void bind_exchange(nb::module_& module) {
  nb::class_<Exchange>(module, "Exchange")
      .def_prop_ro("sent_starts", of_each_pair<&Pair::sent, &Segment::start>)
      .def_prop_ro("sent_bytes", of_each_pair<&Pair::sent, &Segment::bytes>)
      .def_prop_ro("received_starts", of_each_pair<&Pair::received, &Segment::start>)
      .def_prop_ro("received_bytes", of_each_pair<&Pair::received, &Segment::bytes>)
      .def_rw("longest_units", &Exchange::longest_units);
  module.def("cut_exchange", cut_given);
  nb::class_<ExchangeStep, Step>(module, "ExchangeStep").def(nb::init<nb::callable>());
  nb::class_<LaunchExchange, Step>(module, "LaunchExchange")
      .def(
          "__init__",
          [](LaunchExchange* self, const Launch& in_rounds, const GpuLaunch* in_one_pass,
             u32 header_lanes, u32 channels, u32 pack_bytes, u32 lockstep_lanes, u32 max_ll_units,
             u32 slot_units, u32 even_slot_units) {
            new (self) LaunchExchange(
                {channels, pack_bytes, lockstep_lanes, max_ll_units, slot_units, even_slot_units},
                in_rounds, in_one_pass, header_lanes);
          },
          "in_rounds"_a, "in_one_pass"_a.none(), nb::kw_only(), "header_lanes"_a, "channels"_a,
          "pack_bytes"_a, "lockstep_lanes"_a, "max_ll_units"_a, "slot_units"_a, "even_slot_units"_a,
          nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>());
}

}  // namespace allreduce::host
