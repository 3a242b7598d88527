// The kernels for the CPU, as a library for ctypes. It is built once for each instruction set.
#include <fenv.h>
#include <pthread.h>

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

struct ThreadGroup {
  Entry kernel;
  const Call* call;
  u32 index;
  u32 count;
  pthread_t thread;
  bool has_thread;
};

thread_local const ThreadGroup* own_thread_group;

void* play(void* thread_group) {
  own_thread_group = static_cast<const ThreadGroup*>(thread_group);
  own_thread_group->kernel(*own_thread_group->call);
  return nullptr;
}

template <Kernel kKernel, Collective kCollective, DType kDType, Wire kWire>
__attribute__((flatten)) void entry(const Call& __restrict call) {
  using Chosen = Reduction<kDType, kWire>;
  // The commonest large call gets a copy of the kernel in which the compiler knows these fields.
  if constexpr (kKernel == Kernel::twoshot_simple && kWire == Wire::exact &&
                kDType <= DType::bfloat16) {
    if (call.ranks == 2 && op_of(call) == Op::sum && !is_pinned(call)) {
      return run<kKernel, kCollective, Chosen, ListView<Chosen>>(call);
    }
  }
  run<kKernel, kCollective, Chosen, ListView<Chosen>>(call);
}

// Each of these turns one more field of a signature into a template argument, and returns null for
// a value that makes no sense.

template <Kernel kKernel, Collective kCollective>
struct Finder {
  static constexpr bool kOnlyMoves =
      kKernel == Kernel::stage || kKernel == Kernel::unstage || kKernel == Kernel::copy ||
      kCollective == Collective::broadcast || kCollective == Collective::allgather;
  static constexpr bool kTakesWires =
      kCollective == Collective::allreduce && kKernel != Kernel::copy;

  template <DType kDType>
  static Entry by_wire(const Signature& signature) {
    if constexpr (kTakesWires && kDType == DType::float32) {
      if (signature.wire == Wire::bf16) return entry<kKernel, kCollective, kDType, Wire::bf16>;
    }
    if constexpr (kTakesWires && kDType <= DType::bfloat16) {
      if (signature.wire == Wire::q8_0) return entry<kKernel, kCollective, kDType, Wire::q8_0>;
    }
    // Bytes that are only moved travel as the first dtype of their size.
    constexpr bool kIsAlias = kOnlyMoves && (kDType == DType::bfloat16 || kDType == DType::int32 ||
                                             kDType == DType::int64);
    if constexpr (!kIsAlias) {
      if (signature.wire == Wire::exact) return entry<kKernel, kCollective, kDType, Wire::exact>;
    }
    return nullptr;
  }

  static Entry by_dtype(const Signature& signature) {
    switch (signature.dtype) {
      case DType::float32:
        return by_wire<DType::float32>(signature);
      case DType::float16:
        return by_wire<DType::float16>(signature);
      case DType::bfloat16:
        return by_wire<DType::bfloat16>(signature);
      case DType::float64:
        return by_wire<DType::float64>(signature);
      case DType::int32:
        return by_wire<DType::int32>(signature);
      case DType::int64:
        return by_wire<DType::int64>(signature);
      case DType::uint8:
        return by_wire<DType::uint8>(signature);
    }
    return nullptr;
  }
};

template <Kernel kKernel>
Entry for_allreduce(const Signature& signature) {
  return Finder<kKernel, Collective::allreduce>::by_dtype(signature);
}

template <Kernel kKernel>
Entry by_collective(const Signature& signature) {
  switch (signature.collective) {
    case Collective::broadcast:
      return Finder<kKernel, Collective::broadcast>::by_dtype(signature);
    case Collective::allgather:
      return Finder<kKernel, Collective::allgather>::by_dtype(signature);
    case Collective::reduce_scatter:
      return Finder<kKernel, Collective::reduce_scatter>::by_dtype(signature);
    default:
      return for_allreduce<kKernel>(signature);
  }
}

// Ctrl-C must also end a wait in which only another thread group is left.
void join(const ThreadGroup& thread_group) {
  for (u64 spins = 1; pthread_tryjoin_np(thread_group.thread, nullptr); ++spins) {
    if (spins % kSpinsPerCheck == 0 && interrupted()) {
      set_if_zero(workspace_failure(*thread_group.call), u32(Fault::interrupted));
    }
    pause(spins);
  }
}

// Threads live for one call, which leaves nothing to close or to fork. Thread groups that get none
// run here, in turn: every rank takes them in the same order, and channels never wait for each
// other.
void run_thread_groups(Entry kernel, const Call* call, u32 count) {
  ThreadGroup thread_groups[kMaxCpuThreadGroups];
  for (u32 index = 0; index < count; ++index) {
    ThreadGroup& thread_group = thread_groups[index] = {kernel, call, index, count, {}, false};
    thread_group.has_thread =
        index > 0 && pthread_create(&thread_group.thread, nullptr, play, &thread_group) == 0;
  }
  for (u32 index = 0; index < count; ++index) {
    if (!thread_groups[index].has_thread) play(&thread_groups[index]);
  }
  for (u32 index = 0; index < count; ++index) {
    if (thread_groups[index].has_thread) join(thread_groups[index]);
  }
}

}  // namespace

__attribute__((noinline)) u32 thread_group_index() {
  return own_thread_group->index;
}

__attribute__((noinline)) u32 thread_group_count() {
  return own_thread_group->count;
}

// Runs Python's signal handlers. If one raises, ctypes passes that on when the kernel returns.
bool interrupted() {
  if (!python_thread || clock_ns() - signals_checked_ns < kSignalCheckNs) return false;
  signals_checked_ns = clock_ns();
  PyEval_RestoreThread(python_thread);
  const bool raised = PyErr_CheckSignals() != 0;
  python_thread = PyEval_SaveThread();
  return raised;
}

#pragma GCC visibility push(default)

// Null for the staging kernels that only the nccl path uses.
extern "C" Entry find_kernel(Kernel kernel, const Signature* signature) {
  switch (kernel) {
    case Kernel::oneshot_ll:
      return by_collective<Kernel::oneshot_ll>(*signature);
    case Kernel::oneshot_simple:
      return by_collective<Kernel::oneshot_simple>(*signature);
    case Kernel::twoshot_ll:
      return for_allreduce<Kernel::twoshot_ll>(*signature);
    case Kernel::twoshot_simple:
      return for_allreduce<Kernel::twoshot_simple>(*signature);
    case Kernel::ring:
      return by_collective<Kernel::ring>(*signature);
    case Kernel::stage:
      return for_allreduce<Kernel::stage>(*signature);
    case Kernel::unstage:
      return for_allreduce<Kernel::unstage>(*signature);
    case Kernel::reduce_staged:
      return for_allreduce<Kernel::reduce_staged>(*signature);
    case Kernel::accumulate:
      return for_allreduce<Kernel::accumulate>(*signature);
    case Kernel::copy:
      return for_allreduce<Kernel::copy>(*signature);
    case Kernel::barrier:
      return barrier;
    case Kernel::probe:
      return probe;
    case Kernel::mark:
      return mark;
    default:
      return nullptr;
  }
}

// Call it holding the GIL, which it lets go while the kernel runs.
extern "C" void run_kernel(Entry kernel, const Call* call, u32 thread_groups) {
  python_thread = PyEval_SaveThread();
  // Another library may have set this thread to flush subnormals, or to round another way.
  // New threads inherit the setting.
  fenv_t callers;
  fegetenv(&callers);
  fesetenv(FE_DFL_ENV);
  run_thread_groups(kernel, call, thread_groups);
  fesetenv(&callers);
  PyEval_RestoreThread(python_thread);
}

#pragma GCC visibility pop

}  // namespace allreduce
