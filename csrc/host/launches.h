// A kernel that is ready to launch, on either device, and the parameter that it is launched with.
#pragma once

#include <atomic>
#include <vector>

#include "host/driver.h"

namespace allreduce::host {

// Where the peers find each of a rank's allocations in a symmetric heap: see
// transport/symmetric.py.
struct HeapIndex {
  struct Allocation {
    u64 address;
    u64 bytes;
    std::vector<u64> mapped_at;  // By rank.
  };

  // The one that holds all these bytes, or null.
  const Allocation* find(u64 address, u64 bytes) const;

  std::vector<Allocation> allocations;  // By address.
  // From any heap. After one, an address that was offered may be other memory.
  static inline std::atomic<u64> removals = 0;
};

// Which of a rank's arrays its peers can address, beside those of its heap. Ranks of one process
// reach any on their own device, and on another GPU what cudaMalloc gave.
enum class Reach : u8 { heap, cuda_malloc, any };

// The bytes that a kernel is launched with, as allreduce/devices/parameter.py lays them out.
class Parameter {
 public:
  explicit Parameter(const nb::bytes& content);

  Call& call() { return *reinterpret_cast<Call*>(words_.data()); }

  // Points the next launch at these arrays.
  void set_pointers(const std::vector<u64>& addresses);

  // From now on it offers its last array, of so many bytes, whenever the peers can address that.
  void offer_if_reachable(u64 bytes, const HeapIndex& heap, Reach reach);

 private:
  void offer(u64 address);

  std::vector<u64> words_;
  u64 offered_bytes_ = 0;
  const HeapIndex* heap_ = nullptr;
  Reach reach_ = Reach::heap;
};

// Those in the parameter of an exchange's kernel, after its two arrays.
inline Pair* pairs_of(Call& call) {
  return reinterpret_cast<Pair*>(reinterpret_cast<Array*>(&call + 1) + 2);
}

class Launch {
 public:
  Call& call;  // Of a `Parameter`, which Python keeps alive for it.

  explicit Launch(Call& call) : call(call) {}
  virtual ~Launch() = default;

  // Starts the kernel with its `Call` as it is now, and on the CPU runs it to its end. The GIL must
  // have been released, and a GPU's context be current.
  virtual void run(Stream stream) const = 0;
};

class GpuLaunch : public Launch {
 public:
  GpuLaunch(Call& call, u64 function, u32 blocks, u32 lanes, u32 thread_groups, bool uses_pdl);

  void run(Stream stream) const override { run(stream, lanes()); }

  // A kernel of one pass can do with fewer threads than its most.
  void run(Stream stream, u32 lanes) const;
  u32 lanes() const { return config_.block[0]; }

  // From now on, another kernel is launched just before this one.
  void follow(const GpuLaunch& entry_barrier) { entry_barrier_ = &entry_barrier; }

  // The kernel's one argument, as a graph's node takes it.
  void* argument_for_graph() const;

 private:
  const u64 function_;
  const LaunchConfig config_;
  mutable void* argument_ = &call;
  const GpuLaunch* entry_barrier_ = nullptr;
};

}  // namespace allreduce::host
