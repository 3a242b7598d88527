// The counts of an exchange, which are arguments of its plan: see collectives/exchange.h.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "host/python.h"

namespace allreduce::host {

// What one rank sends and receives in one call.
struct Exchange {
  // The units of a segment from `offset` on, but no more than `most`.
  u64 units_left(const Segment& segment, u64 offset, u64 most) const {
    const u64 units = (segment.bytes + pack_bytes - 1) / pack_bytes;
    return units > offset ? std::min(units - offset, most) : 0;
  }

  std::vector<Pair> pairs;  // By rank. It is empty if the call is no exchange.
  u64 pack_bytes = 0;
  u64 balance = 0;
  u64 source_bytes = 0;
  u64 longest_units = 0;  // Of any segment.
};

// An array, as far as its counts go.
struct Extent {
  u64 bytes;
  u64 entries;  // Along the first axis.
  u64 itemsize;
};

// Entries for each rank. It is empty if the caller gave none.
using Counts = std::vector<u64>;

// The fields of `ExchangeLayout` in allreduce/comm/counts.py, where they are explained.
class ExchangeLayout {
 public:
  explicit ExchangeLayout(nb::handle layout);

  // False if the counts do not fit the arrays. Python has the errors.
  bool cut(const std::vector<Extent>& arrays, const std::vector<Counts>& counts,
           Exchange& exchange) const;

 private:
  struct Side {
    explicit Side(nb::handle side);

    std::optional<u32> array;
    bool is_whole;
    std::optional<u32> peer;
    u32 counts;
  };

  bool cut(const Side& side, const std::vector<Extent>& arrays, const std::vector<Counts>& counts,
           Segment Pair::* segment, std::vector<Pair>& pairs) const;

  u32 rank_, ranks_, pack_bytes_;
  Side source_, target_;
};

}  // namespace allreduce::host
