// NVRTC compiles this once for each kernel, dtype, op, view and rank count that a program uses.
#include "collectives/kernels.h"

using namespace allreduce;

extern "C" __global__ void __launch_bounds__(kBlockSize, 1)
    allreduce_kernel(const __grid_constant__ Call call) {
  await_previous_kernel();
  run<Kernel::ALLREDUCE_KERNEL, DType::ALLREDUCE_DTYPE, Op::ALLREDUCE_OP, ALLREDUCE_VIEW>(call);
}
