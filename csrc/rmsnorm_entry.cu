// NVRTC compiles this for each kernel of `allreduce_rmsnorm` that a program uses.
// allreduce/devices/compiler.py defines the macros, from a `KernelSpec`.
#include "collectives/rmsnorm.h"

using namespace allreduce;
using ops::bfloat16, ops::float16, ops::float32;

using Part = RowPack<ALLREDUCE_DTYPE, ALLREDUCE_RESIDUAL, ALLREDUCE_WEIGHT, ALLREDUCE_IS_DENSE>;

struct Parameter {
  Call call;
  u8 arrays[ALLREDUCE_ARRAY_BYTES];
};

extern "C" __global__ void __launch_bounds__(kBlockSize, 1)
    allreduce_kernel(const __grid_constant__ Parameter parameter) {
#if ALLREDUCE_RANKS
  static_assert(kIsOnePass);
  Channel channel(parameter.call);
  oneshot_rmsnorm<Reduction<DType::ALLREDUCE_DTYPE, Wire::exact>, Part>(channel);
  channel.is_healthy_throughout();  // The norm has waits of its own.
  channel.close();
#else
  rmsnorm<Part>(parameter.call);
#endif
}
