// The steps of ops and of compiled functions. A frame's addresses are a *table* to them, which they
// find their arrays in: see allreduce/ops/view.py.
#pragma once

#include <array>

#include "host/plan.h"

namespace allreduce::host {

using Table = std::vector<u64>;

// As in Python, a negative slot counts from the end.
inline size_t index_of(i64 slot, const Table& table) {
  return slot < 0 ? table.size() + slot : slot;
}

// The arguments of a kernel, whose arrays lie at some offsets from the addresses in some slots.
class KernelArguments {
 public:
  using Locations = std::vector<std::pair<i64, i64>>;
  using Pointers = std::array<void*, 3>;  // One for each argument, as the driver takes them.

  explicit KernelArguments(Locations locations) : locations_(std::move(locations)) {}
  virtual ~KernelArguments() = default;

  void find_addresses(const Table& table, std::vector<u64>& addresses) const;

  // The result may point into `addresses`.
  virtual Pointers pointers(std::vector<u64>& addresses) const = 0;

 private:
  const Locations locations_;
};

// Launches a CUDA graph, after it has given new arguments to the kernels whose arrays have moved.
// It is the base of `CudaGraph` in allreduce/devices/graphs.py, and serves one thread.
class LaunchGraph : public Step {
 public:
  u64 executable = 0;
  mutable u64 launches = 0;

  // Has a kernel's node, which was captured with this table, follow its arrays.
  void track(u64 node, const KernelArguments& arguments, const Table& table);

  void run(Frame& frame) const override;

 private:
  struct TrackedKernel {
    u64 node;
    KernelNodeParameters parameters;
    const KernelArguments* arguments;
    std::vector<u64> addresses;  // Those that the graph has now.
  };

  void patch(const Table& table) const;

  mutable std::vector<TrackedKernel> kernels_;
  mutable Table table_;                              // One that all kernels are known to follow.
  mutable u64 heap_removals_ = HeapIndex::removals;  // When they were given their offers.
};

}  // namespace allreduce::host
