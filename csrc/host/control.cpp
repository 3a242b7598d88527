// What Python cannot do to the control block by itself: read and write it in a defined order.
// Its callers are in allreduce/fault/.
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "host/flight_recorder.h"

namespace allreduce {
namespace {

// Such calls are left to compare their own headers on the GPU.
bool is_gpu_kernel(const Signature& signature) {
  return signature.kind == CallKind::collective && signature.target == Target::gpu &&
         signature.path != Path::nccl && signature.path != Path::mpi;
}

static_assert(kOwnerDied == FUTEX_OWNER_DIED);

// A list of one robust futex, which stands in for the C library's own list of a thread.
struct Lifeline {
  robust_list_head head;
  robust_list entry;
  robust_list_head* replaced;
};

thread_local Lifeline lifeline;

}  // namespace

#pragma GCC visibility push(default)

extern "C" u32 read_flag(const u32* flag) {
  return load_acquire(flag);
}

extern "C" void write_flag(u32* flag, u32 value) {
  store_release(flag, value);
}

// Has Linux mark `word` when the calling thread dies. Peers' kernels then see the death by
// themselves, even while their hosts are stuck in a launch. False where Linux will not.
extern "C" bool hold_lifeline(u32* word) {
  size_t length;
  if (syscall(SYS_get_robust_list, 0, &lifeline.replaced, &length)) return false;
  const long offset = reinterpret_cast<long>(word) - reinterpret_cast<long>(&lifeline.entry);
  lifeline.head = {{&lifeline.entry}, offset, nullptr};
  lifeline.entry = {&lifeline.head.list};
  store_release(word, u32(syscall(SYS_gettid)));
  return syscall(SYS_set_robust_list, &lifeline.head, sizeof(lifeline.head)) == 0;
}

extern "C" void drop_lifeline() {
  syscall(SYS_set_robust_list, lifeline.replaced, sizeof(lifeline.head));
}

// Keeps `status->awake_ns` up to date, until `stop_clock`.
extern "C" void run_clock(Status* status, u32* stopping) {
  const timespec tick{0, 20'000'000};
  while (!load_acquire(stopping)) {
    store_word(&status->awake_ns, awake_ns(*status));
    syscall(SYS_futex, stopping, FUTEX_WAIT_PRIVATE, 0, &tick);
  }
}

extern "C" void stop_clock(u32* stopping) {
  store_release(stopping, u32{1});
  syscall(SYS_futex, stopping, FUTEX_WAKE_PRIVATE, 1);
}

// The flight recorder. `logs` are those of the node's ranks, by local rank.

extern "C" u64 log_post(Log* log, const u8* header) {
  return append(*log, header);
}

extern "C" void log_post_all(Log* log, const u8* headers, u64 count) {
  for (u64 call = 0; call < count; ++call) {
    append(*log, headers + call * sizeof(Header));
  }
}

extern "C" bool log_read(const Log* log, u64 number, Header* header) {
  return look_up(*log, number, *header);
}

// How many calls every rank has logged.
extern "C" u64 log_common(const Log* logs, u32 ranks) {
  u64 common = load_word(&logs[0].posted);
  for (u32 rank = 1; rank < ranks; ++rank) {
    const u64 posted = load_word(&logs[rank].posted);
    if (posted < common) common = posted;
  }
  return common;
}

// The first sequence number from `first` to `last` at which the ranks disagree, or 0.
extern "C" u64 log_find_mismatch(const Log* logs, u32 ranks, u64 first, u64 last,
                                 bool with_gpu_kernels) {
  if (last >= first + kLogEntries) first = last - kLogEntries + 1;
  for (u64 number = first; number <= last; ++number) {
    Header lowest, other;
    if (!look_up(logs[0], number, lowest)) continue;
    for (u32 rank = 1; rank < ranks; ++rank) {
      if (!look_up(logs[rank], number, other)) continue;
      if (memcmp(&lowest.signature, &other.signature, sizeof(Signature)) == 0) continue;
      if (with_gpu_kernels || !is_gpu_kernel(lowest.signature) || !is_gpu_kernel(other.signature)) {
        return number;
      }
    }
  }
  return 0;
}

extern "C" bool has_avx2() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx2");  // Every processor with AVX2 has F16C too.
#else
  return false;
#endif
}

#pragma GCC visibility pop

}  // namespace allreduce
