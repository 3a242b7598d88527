#include "host/op_steps.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <string>

#include "host/module.h"

namespace allreduce::host {
namespace {

// Those of `op_kernel` in ops/entry.cu.
class OpArguments : public KernelArguments {
 public:
  OpArguments(Locations operands, const nb::bytes& iterator, const nb::bytes& settings)
      : KernelArguments(std::move(operands)),
        iterator_(iterator.c_str(), iterator.size()),
        settings_(settings.c_str(), settings.size()) {}

  Pointers pointers(std::vector<u64>& addresses) const override {
    return {addresses.data(), iterator_.data(), settings_.data()};
  }

 private:
  mutable std::string iterator_, settings_;  // The driver only reads them.
};

// Those of a collective's kernel. They are the pipeline's, whose lock must be held.
class CollectiveArguments : public KernelArguments {
 public:
  CollectiveArguments(Locations arrays, Parameter& parameter, const GpuLaunch& launch)
      : KernelArguments(std::move(arrays)), parameter_(parameter), launch_(launch) {}

  Pointers pointers(std::vector<u64>& addresses) const override {
    parameter_.set_pointers(addresses);
    return {launch_.argument_for_graph()};
  }

 private:
  Parameter& parameter_;
  const GpuLaunch& launch_;
};

// Launches an op's kernel. No run changes it, so threads may share it.
class LaunchOp : public Step {
 public:
  LaunchOp(const OpArguments& arguments, u64 function, u32 blocks, u32 threads, u32 shared_bytes,
           bool uses_pdl)
      : arguments_(arguments),
        function_(function),
        config_{{blocks, 1, 1}, {threads, 1, 1}, shared_bytes, 0, &kPdl, uses_pdl} {}

  void run(Frame& frame) const override {
    std::vector<u64> addresses;
    arguments_.find_addresses(frame.addresses, addresses);
    KernelArguments::Pointers pointers = arguments_.pointers(addresses);
    LaunchConfig config = config_;
    config.stream = frame.streams[0];
    require_success(driver().launch(&config, function_, pointers.data(), nullptr));
  }

 private:
  const OpArguments& arguments_;
  const u64 function_;
  const LaunchConfig config_;
};

}  // namespace

void KernelArguments::find_addresses(const Table& table, std::vector<u64>& addresses) const {
  addresses.clear();
  addresses.reserve(locations_.size());
  for (const auto& [slot, offset] : locations_)
    addresses.push_back(table.at(index_of(slot, table)) + offset);
}

void LaunchGraph::track(u64 node, const KernelArguments& arguments, const Table& table) {
  TrackedKernel kernel{node, {}, &arguments, {}};
  require_success(driver().get_kernel_node(node, &kernel.parameters));
  arguments.find_addresses(table, kernel.addresses);
  kernels_.push_back(std::move(kernel));
}

void LaunchGraph::run(Frame& frame) const {
  if (const u64 removals = HeapIndex::removals; removals != heap_removals_) {
    table_.clear();
    for (TrackedKernel& kernel : kernels_)
      kernel.addresses.clear();
    heap_removals_ = removals;
  }
  if (frame.addresses != table_) patch(frame.addresses);
  require_success(driver().launch_graph(executable, frame.streams[0]));
  ++launches;
}

// Earlier launches keep their arguments.
void LaunchGraph::patch(const Table& table) const {
  table_.clear();  // In case this is cut short.
  std::vector<u64> addresses;
  for (TrackedKernel& kernel : kernels_) {
    kernel.arguments->find_addresses(table, addresses);
    if (addresses == kernel.addresses) continue;
    KernelArguments::Pointers pointers = kernel.arguments->pointers(addresses);
    KernelNodeParameters parameters = kernel.parameters;
    parameters.arguments = pointers.data();
    require_success(driver().set_kernel_node(executable, kernel.node, &parameters));
    kernel.addresses = addresses;
  }
  table_ = table;
}

void bind_op_steps(nb::module_& module) {
  using Locations = KernelArguments::Locations;
  nb::class_<KernelArguments>(module, "KernelArguments");
  nb::class_<OpArguments, KernelArguments>(module, "OpArguments")
      .def(nb::init<Locations, const nb::bytes&, const nb::bytes&>());
  nb::class_<CollectiveArguments, KernelArguments>(module, "CollectiveArguments")
      .def(nb::init<Locations, Parameter&, const GpuLaunch&>(), nb::keep_alive<1, 3>(),
           nb::keep_alive<1, 4>());
  nb::class_<LaunchOp, Step>(module, "LaunchOp")
      .def(nb::init<const OpArguments&, u64, u32, u32, u32, bool>(), nb::keep_alive<1, 2>());
  nb::class_<LaunchGraph, Step>(module, "LaunchGraph")
      .def(nb::init<>())
      .def_rw("_executable", &LaunchGraph::executable)
      .def_ro("launches", &LaunchGraph::launches)
      .def("_track", &LaunchGraph::track, nb::keep_alive<1, 3>());
}

}  // namespace allreduce::host
