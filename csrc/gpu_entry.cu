// NVRTC compiles this once for each kernel, dtype, op, view and rank count that a program uses.
// allreduce/devices/compiler.py defines the macros, from a `KernelSpec`.
#include "collectives/kernels.h"

using namespace allreduce;

using Chosen = Reduction<DType::ALLREDUCE_DTYPE, Wire::ALLREDUCE_WIRE>;
using InPlace = ALLREDUCE_VIEW<Chosen>;
using View = Choose<ALLREDUCE_OUT_OF_PLACE, OutOfPlace<InPlace>, InPlace>::Type;

// No larger than its arrays need: a launch copies all of it.
struct Parameter {
  Call call;
  u8 arrays[ALLREDUCE_ARRAY_BYTES];
};

extern "C" __global__ void __launch_bounds__(kBlockSize, 1)
    allreduce_kernel(const __grid_constant__ Parameter parameter) {
  pdl_wait();  // Exchanges, and the kernels of short calls, are launched with PDL.
  run<Kernel::ALLREDUCE_KERNEL, Collective::ALLREDUCE_COLLECTIVE, Chosen, View>(parameter.call);
}
