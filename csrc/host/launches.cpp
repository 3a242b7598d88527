#include "host/launches.h"

#include <nanobind/stl/vector.h>

#include <algorithm>

#include "host/cpu_kernels.h"
#include "host/module.h"

namespace allreduce::host {
namespace {

// One build of the CPU's kernels.
struct CpuKernels {
  explicit CpuKernels(const nb::bytes& path) {
    void* const library = open_library(path.c_str());
    find_function(library, "find_kernel", find);
    find_function(library, "run_kernel", run);
  }

  decltype(&find_kernel) find;
  decltype(&run_kernel) run;
};

class CpuLaunch : public Launch {
 public:
  CpuLaunch(Call& call, const CpuKernels& kernels, CpuKernel kernel, u32 thread_groups)
      : Launch(call), kernels_(kernels), kernel_(kernel), thread_groups_(thread_groups) {}

  void run(Stream) const override {
    kernels_.run(kernel_, &call, thread_groups_, has_handler_raised);
    if (interrupt) std::rethrow_exception(std::exchange(interrupt, nullptr));
  }

 private:
  // Kernels are built without exceptions, so this one waits until the kernel has returned.
  static inline thread_local std::exception_ptr interrupt;

  static bool has_handler_raised() {
    try {
      if (!interrupt) check_signals();
    } catch (const nb::python_error&) {
      interrupt = std::current_exception();
    }
    return bool(interrupt);
  }

  const CpuKernels kernels_;
  const CpuKernel kernel_;
  const u32 thread_groups_;
};

CpuLaunch* prepare_on_cpu(const CpuKernels& kernels, Call& call, u8 kernel,
                          const Signature& signature, u32 thread_groups) {
  const CpuKernel found = kernels.find(Kernel(kernel), &signature);
  return found ? new CpuLaunch(call, kernels, found, thread_groups) : nullptr;
}

bool has_avx2() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx2");  // Every processor with AVX2 has F16C too.
#else
  return false;
#endif
}

void add_allocation(HeapIndex& heap, u64 address, u64 bytes, std::vector<u64> mapped_at) {
  auto& all = heap.allocations;
  const auto is_below = [=](const auto& other) { return other.address < address; };
  all.insert(std::partition_point(all.begin(), all.end(), is_below),
             {address, bytes, std::move(mapped_at)});
}

void remove_allocation(HeapIndex& heap, u64 address) {
  auto& all = heap.allocations;
  const auto is_it = [=](const auto& each) { return each.address == address; };
  all.erase(std::remove_if(all.begin(), all.end(), is_it), all.end());
  ++HeapIndex::removals;
}

// Enabling peer access maps just this kind of memory: not that of a stream-ordered pool, nor what
// was mapped by hand, as PyTorch's expandable segments are. An address that CUDA does not know
// gives 0.
bool is_from_cuda_malloc(u64 address) {
  constexpr int kIsLegacyIpcCapable = 10;
  u64 answer = 0;
  void* const answers[] = {&answer};
  require_success(driver().pointer_attributes(1, &kIsLegacyIpcCapable, answers, address));
  return answer;
}

}  // namespace

const HeapIndex::Allocation* HeapIndex::find(u64 address, u64 bytes) const {
  const auto is_not_above = [=](const Allocation& each) { return each.address <= address; };
  const auto above = std::partition_point(allocations.begin(), allocations.end(), is_not_above);
  if (above == allocations.begin()) return nullptr;
  const Allocation& nearest = above[-1];
  return address + bytes <= nearest.address + nearest.bytes ? &nearest : nullptr;
}

Parameter::Parameter(const nb::bytes& content)
    : words_(std::max(content.size(), sizeof(Call)) / sizeof(u64) + 1) {
  memcpy(words_.data(), content.data(), content.size());
}

void Parameter::set_pointers(const std::vector<u64>& addresses) {
  Call& call = this->call();
  if (addresses.size() != call.array_count) throw std::length_error("a plan has other arrays");
  Array* const arrays = reinterpret_cast<Array*>(&call + 1);
  for (size_t index = 0; index < addresses.size(); ++index) {
    arrays[index].base = reinterpret_cast<u8*>(addresses[index]);
  }
  if (heap_) offer(addresses.back());
}

void Parameter::offer_if_reachable(u64 bytes, const HeapIndex& heap, Reach reach) {
  offered_bytes_ = bytes;
  heap_ = &heap;
  reach_ = reach;
}

void Parameter::offer(u64 address) {
  Call& call = this->call();
  if (const HeapIndex::Allocation* const found = heap_->find(address, offered_bytes_)) {
    for (u32 rank = 0; rank < call.ranks; ++rank) {
      call.offers[rank] = found->mapped_at[rank] + (address - found->address);
    }
    return;
  }
  const bool is_reachable =
      reach_ == Reach::any || (reach_ == Reach::cuda_malloc && is_from_cuda_malloc(address));
  std::fill_n(call.offers, call.ranks, is_reachable ? address : 0);
}

GpuLaunch::GpuLaunch(Call& call, u64 function, u32 blocks, u32 lanes, u32 thread_groups,
                     bool uses_pdl)
    : Launch(call),
      function_(function),
      config_{{blocks, 1, 1}, {lanes, thread_groups, 1}, 0, 0, &kPdl, uses_pdl} {}

void GpuLaunch::run(Stream stream, u32 lanes) const {
  if (entry_barrier_) {
    call.phase = Phase::entry;
    entry_barrier_->run(stream);
  }
  LaunchConfig config = config_;
  config.block[0] = lanes;
  config.stream = stream;
  require_success(driver().launch(&config, function_, &argument_, nullptr));
}

void* GpuLaunch::argument_for_graph() const {
  call.number = 0;
  return argument_;
}

void bind_launches(nb::module_& module) {
  module.def("has_avx2", has_avx2);
  nb::class_<HeapIndex>(module, "HeapIndex")
      .def(nb::init<>())
      .def("add", add_allocation)
      .def("remove", remove_allocation);
  nb::enum_<Reach>(module, "Reach")
      .value("heap", Reach::heap)
      .value("cuda_malloc", Reach::cuda_malloc)
      .value("any", Reach::any);
  nb::class_<Parameter>(module, "Parameter")
      .def(nb::init<const nb::bytes&>())
      .def_prop_ro("call", &Parameter::call)
      .def("offer_if_reachable", &Parameter::offer_if_reachable, nb::keep_alive<1, 3>());
  nb::class_<Launch>(module, "Launch")
      .def_prop_ro(
          "call", [](const Launch& self) { return &self.call; }, nb::rv_policy::reference)
      .def("__call__", &Launch::run, nb::call_guard<WithoutGil>());
  nb::class_<GpuLaunch, Launch>(module, "GpuLaunch")
      .def(nb::init<Call&, u64, u32, u32, u32, bool>(), nb::keep_alive<1, 2>())
      .def("follow", &GpuLaunch::follow, nb::keep_alive<1, 2>());
  nb::class_<CpuLaunch, Launch>(module, "CpuLaunch");
  nb::class_<CpuKernels>(module, "CpuKernels")
      .def(nb::init<const nb::bytes&>())
      .def("prepare", prepare_on_cpu, nb::keep_alive<0, 2>());
}

}  // namespace allreduce::host
