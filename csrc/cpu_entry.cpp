// The kernels for the CPU, as a library that the executor loads. It is built once for each
// instruction set.
#include <fenv.h>
#include <pthread.h>
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include <type_traits>

#include "collectives/kernels.h"
#include "host/cpu_kernels.h"

namespace allreduce {
namespace {

constexpr u64 kSignalCheckNs = 50'000'000;
thread_local bool (*caller_is_interrupted)();  // Null on the threads that a call starts.
thread_local u64 signals_checked_ns;

// One thread, and the channel of a call that it serves.
struct ThreadGroup {
  CpuKernel kernel;
  const Call* call;
  u32 index;
  u32 count;
  pthread_t thread;
  bool has_thread;
};

thread_local const ThreadGroup* own_thread_group;

void* run_thread_group(void* thread_group) {
  own_thread_group = static_cast<const ThreadGroup*>(thread_group);
  own_thread_group->kernel(*own_thread_group->call);
  return nullptr;
}

template <Kernel kKernel, Collective kCollective, DType kDType, Wire kWire>
__attribute__((flatten)) void entry(const Call& __restrict call) {
  using Chosen = Reduction<kDType, kWire>;
  constexpr bool kMayHaveOut = kCollective == Collective::allreduce && kKernel != Kernel::copy;
  using View = std::conditional_t<kMayHaveOut, OutOfPlace<ListView<Chosen>>, ListView<Chosen>>;
  // The commonest large call gets a copy of the kernel in which the compiler knows these fields.
  if constexpr (kKernel == Kernel::twoshot_simple && kCollective == Collective::allreduce &&
                kWire == Wire::exact && kIsUsualFloat<kDType>) {
    if (call.ranks == 2 && op_of(call) == Op::sum && !is_pinned(call) && !source_array(call)) {
      return run<kKernel, kCollective, Chosen, ListView<Chosen>>(call);
    }
  }
  run<kKernel, kCollective, Chosen, View>(call);
}

constexpr bool is_unsigned(DType dtype) {
  return dtype == DType::uint8 || dtype == DType::uint16 || dtype == DType::uint32 ||
         dtype == DType::uint64;
}

constexpr bool is_for_segments(Kernel kernel) {
  return kernel == Kernel::stage_segment || kernel == Kernel::unstage_segment ||
         kernel == Kernel::copy_segment;
}

// Null for what makes no sense, and for the kernels that only GPUs use.
template <Kernel kKernel, Collective kCollective, DType kDType, Wire kWire>
constexpr CpuKernel entry_if_any() {
  constexpr bool kIsForGpus = kKernel == Kernel::stage_wide || kKernel == Kernel::unstage_wide ||
                              kKernel == Kernel::divide || kKernel == Kernel::before_trade ||
                              kKernel == Kernel::after_trade;
  constexpr bool kCopies = kKernel == Kernel::copy || is_for_segments(kKernel);
  constexpr bool kStages = kKernel == Kernel::stage || kKernel == Kernel::unstage ||
                           kKernel == Kernel::deal || kKernel == Kernel::hand_on ||
                           kKernel == Kernel::collect;
  constexpr bool kOnlyMoves = kStages || kCopies || !reduces(kCollective);
  constexpr bool kTakesWires = kCollective == Collective::allreduce && !kCopies;
  // Bytes that are only moved travel as unsigned integers.
  constexpr bool kTakesFormat = kWire == Wire::exact
                                    ? (kOnlyMoves ? is_unsigned(kDType) : has_own_kernels(kDType))
                                    : kTakesWires && WireDTypes<kWire>::template kHas<kDType>;
  if constexpr (kKernel == Kernel::barrier) {
    return barrier;
  } else if constexpr (kKernel == Kernel::group_barrier) {
    return group_barrier;
  } else if constexpr (kKernel == Kernel::probe) {
    return probe;
  } else if constexpr (kKernel == Kernel::mark) {
    return mark;
  } else if constexpr (kKernel == Kernel::ping) {
    return ping;
  } else if constexpr (kTakesFormat && !kIsForGpus) {
    return entry<kKernel, kCollective, kDType, kWire>;
  } else {
    return nullptr;
  }
}

// Turns an enum's value into a constant, and returns `visit` of that. Null if it is no member.
template <int kIndex = 0, class Enum, class Visit>
CpuKernel with_constant(Enum value, Visit visit) {
  if constexpr (Enum(kIndex) == Enum::kEnd) {
    return nullptr;
  } else {
    if (value == Enum(kIndex)) return visit(std::integral_constant<Enum, Enum(kIndex)>{});
    return with_constant<kIndex + 1>(value, visit);
  }
}

// Another library may have set this thread to flush subnormals, or to round another way. For a
// scope it does neither, and nor do the threads that it starts.
class DefaultArithmetic {
#ifdef __x86_64__  // <fenv.h> would also save the x87 unit, which takes a tenth of a small call.
 public:
  DefaultArithmetic() { _mm_setcsr(_MM_MASK_MASK); }
  ~DefaultArithmetic() { _mm_setcsr(callers_); }

 private:
  const unsigned callers_ = _mm_getcsr();
#else
 public:
  DefaultArithmetic() {
    fegetenv(&callers_);
    fesetenv(FE_DFL_ENV);
  }
  ~DefaultArithmetic() { fesetenv(&callers_); }

 private:
  fenv_t callers_;
#endif
};

// Ctrl-C must also end a wait in which only another thread group is left.
void join(const ThreadGroup& thread_group) {
  for (u32 spins = 1; pthread_tryjoin_np(thread_group.thread, nullptr); ++spins) {
    if (spins % kSpinsPerCheck == 0 && interrupted()) {
      set_if_zero(workspace_failure(*thread_group.call), u32(Fault::interrupted));
    }
    pause(spins);
  }
}

// Threads live for one call, which leaves nothing to close or to fork. Thread groups that get no
// thread run here, in turn. That cannot deadlock: every rank takes them in the same order, and
// channels never wait for each other.
void run_thread_groups(CpuKernel kernel, const Call* call, u32 count) {
  ThreadGroup groups[kMaxCpuThreadGroups];
  for (u32 index = 0; index < count; ++index) {
    ThreadGroup& group = groups[index] = {kernel, call, index, count, {}, false};
    group.has_thread =
        index > 0 && pthread_create(&group.thread, nullptr, run_thread_group, &group) == 0;
  }
  for (u32 index = 0; index < count; ++index) {
    if (!groups[index].has_thread) run_thread_group(&groups[index]);
  }
  for (u32 index = 0; index < count; ++index) {
    if (groups[index].has_thread) join(groups[index]);
  }
}

}  // namespace

__attribute__((noinline)) u32 thread_group_index() {
  return own_thread_group->index;
}

__attribute__((noinline)) u32 thread_group_count() {
  return own_thread_group->count;
}

bool interrupted() {
  if (!caller_is_interrupted || clock_ns() - signals_checked_ns < kSignalCheckNs) return false;
  signals_checked_ns = clock_ns();
  return caller_is_interrupted();
}

extern "C" CpuKernel find_kernel(Kernel kernel, const Signature* signature) {
  return with_constant(kernel, [=](auto named) {
    return with_constant(signature->collective, [=](auto collective) -> CpuKernel {
      constexpr Kernel kKernel = decltype(named)::value;
      constexpr Collective kCollective = decltype(collective)::value;
      if constexpr (has_kernel(kCollective, kKernel)) {
        return with_constant(signature->dtype, [=](auto dtype) {
          return with_constant(signature->wire, [=](auto wire) {
            return entry_if_any<kKernel, kCollective, decltype(dtype)::value,
                                decltype(wire)::value>();
          });
        });
      }
      return nullptr;
    });
  });
}

extern "C" void run_kernel(CpuKernel kernel, const Call* call, u32 thread_groups,
                           bool (*is_interrupted)()) {
  caller_is_interrupted = is_interrupted;
  const DefaultArithmetic scope;
  run_thread_groups(kernel, call, thread_groups);
}

}  // namespace allreduce
