// The kernels for the CPU, as a library for ctypes. It is built once for each instruction set.
#include <fenv.h>

#include "collectives/kernels.h"

// From Python's stable ABI, found in the interpreter at load time: one build serves all versions.
extern "C" {
void* PyEval_SaveThread();
void PyEval_RestoreThread(void* thread);
int PyErr_CheckSignals();
}

namespace allreduce {
namespace {

using Entry = void (*)(const Call&);

constexpr u64 kSignalCheckNs = 50'000'000;
thread_local void* python_thread;
thread_local u64 signals_checked_ns;

template <Kernel kKernel, DType kDType, Op kOp>
__attribute__((flatten)) void entry(const Call& __restrict call) {
  run<kKernel, kDType, kOp, StridedView>(call);
}

template <Kernel kKernel, DType kDType>
Entry find_op(Op op) {
  // Copies do no arithmetic, so one of each serves every op.
  if constexpr (kKernel != Kernel::stage && kKernel != Kernel::unstage) {
    if (op == Op::min) return entry<kKernel, kDType, Op::min>;
    if (op == Op::max) return entry<kKernel, kDType, Op::max>;
    if constexpr (kDType <= DType::float64) {
      if (op == Op::avg) return entry<kKernel, kDType, Op::avg>;
    }
  }
  return entry<kKernel, kDType, Op::sum>;
}

template <Kernel kKernel>
Entry find_dtype(DType dtype, Op op) {
  switch (dtype) {
    case DType::float32:
      return find_op<kKernel, DType::float32>(op);
    case DType::float16:
      return find_op<kKernel, DType::float16>(op);
    case DType::bfloat16:
      return find_op<kKernel, DType::bfloat16>(op);
    case DType::float64:
      return find_op<kKernel, DType::float64>(op);
    case DType::int32:
      return find_op<kKernel, DType::int32>(op);
    case DType::int64:
      return find_op<kKernel, DType::int64>(op);
    case DType::uint8:
      return find_op<kKernel, DType::uint8>(op);
  }
  return nullptr;
}

}  // namespace

// Runs Python's signal handlers. If one raises, ctypes passes that on when the kernel returns.
bool interrupted() {
  if (clock_ns() - signals_checked_ns < kSignalCheckNs) return false;
  signals_checked_ns = clock_ns();
  PyEval_RestoreThread(python_thread);
  const bool raised = PyErr_CheckSignals() != 0;
  python_thread = PyEval_SaveThread();
  return raised;
}

#pragma GCC visibility push(default)

// Null for the kernels that only the nccl path uses.
extern "C" Entry find_kernel(Kernel kernel, DType dtype, Op op) {
  switch (kernel) {
    case Kernel::oneshot:
      return find_dtype<Kernel::oneshot>(dtype, op);
    case Kernel::twoshot_stamped:
      return find_dtype<Kernel::twoshot_stamped>(dtype, op);
    case Kernel::twoshot_flagged:
      return find_dtype<Kernel::twoshot_flagged>(dtype, op);
    case Kernel::ring:
      return find_dtype<Kernel::ring>(dtype, op);
    case Kernel::stage:
      return find_dtype<Kernel::stage>(dtype, op);
    case Kernel::unstage:
      return find_dtype<Kernel::unstage>(dtype, op);
    case Kernel::fold:
      return find_dtype<Kernel::fold>(dtype, op);
    case Kernel::probe:
      return probe;
    default:
      return nullptr;
  }
}

// Call it holding the GIL, which it lets go while the kernel runs.
extern "C" void run_kernel(Entry kernel, const Call* call) {
  python_thread = PyEval_SaveThread();
  // Another library may have set this thread to flush subnormals, or to round another way.
  fenv_t callers;
  fegetenv(&callers);
  fesetenv(FE_DFL_ENV);
  kernel(*call);
  fesetenv(&callers);
  PyEval_RestoreThread(python_thread);
}

#pragma GCC visibility pop

}  // namespace allreduce
