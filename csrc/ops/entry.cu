// NVRTC compiles this once for each kernel that a program uses, after that kernel's headers.
//
// A kernel is a class with `Settings`, `run`, and the layout of its `Shared` memory.
namespace allreduce::ops {

using Chosen = ALLREDUCE_KERNEL;

// The host learns from this symbol's size how much shared memory a launch must give.
extern "C" {
__device__ u8 as_large_as_shared[sizeof(Chosen::Shared)];
}

#if ALLREDUCE_CLUSTER > 1
#define CLUSTERED __cluster_dims__(ALLREDUCE_CLUSTER, 1, 1)
#else
#define CLUSTERED
#endif

extern "C" __global__ void CLUSTERED __launch_bounds__(kThreads, Chosen::kResidentBlocks)
    op_kernel(const Addresses addresses, const __grid_constant__ TensorIterator iter,
              const __grid_constant__ Chosen::Settings settings) {
  if constexpr (!Chosen::kUsesPdl) pdl_sync();
  Chosen::run(addresses, iter, settings);
}

}  // namespace allreduce::ops
