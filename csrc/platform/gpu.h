// The GPU target of the collectives.
#pragma once

#include "platform/gpu_basics.h"

namespace allreduce {

// Threads.

constexpr int kThreadGroupSize = ALLREDUCE_THREAD_GROUP_SIZE;
constexpr int kBlockSize = ALLREDUCE_BLOCK_SIZE;
constexpr int kLockstepLanes = kWarpSize;
constexpr int kRankCapacity = ALLREDUCE_RANKS ? ALLREDUCE_RANKS : kMaxRanks;
constexpr int kPacksInFlight = ALLREDUCE_PACKS_IN_FLIGHT;

// These are constants, so that loops over the ranks unroll and their loads overlap. A local kernel
// is compiled for 0 ranks, which stands for any number.
INLINE int rank_count(const Call& call) {
  return ALLREDUCE_RANKS ? ALLREDUCE_RANKS : call.ranks;
}

INLINE Op op_of(const Call&) {
  return Op::ALLREDUCE_OP;
}

INLINE bool is_pinned(const Call&) {
  return ALLREDUCE_PINNED;
}

INLINE bool pulls(const Call&) {
  return ALLREDUCE_PULLS;
}

INLINE u32 source_array(const Call&) {
  return ALLREDUCE_OUT_OF_PLACE;
}

INLINE bool has_feedback(const Call&) {
  return ALLREDUCE_FEEDBACK;
}

// A small call is bound by the instructions that one warp runs. So it has a kernel with no loops,
// for one round and at most one unit a thread. A block is then one thread group, of any size.
constexpr bool kIsOnePass = ALLREDUCE_ONE_PASS;

INLINE u32 thread_group_size() {
  return kIsOnePass ? blockDim.x : kThreadGroupSize;
}

INLINE u32 index_in_block() {
  return kIsOnePass ? 0 : threadIdx.y;
}

INLINE u32 lane() {
  return threadIdx.x;
}

// Consecutive ones lie in different blocks, which spreads a small call over multiprocessors.
INLINE u32 thread_group_index() {
  return index_in_block() * gridDim.x + blockIdx.x;
}

INLINE u32 thread_group_count() {
  return blockDim.y * gridDim.x;
}

// Polling splits a warp, and only an aligned barrier rejoins it. Its pieces would else run the next
// loop one after another, at a cost of up to a quarter of the bandwidth.
INLINE void thread_group_sync() {
  if (kIsOnePass) return __syncthreads();
  __syncwarp();
  asm volatile("barrier.sync.aligned %0, %1;" ::"r"(threadIdx.y), "n"(kThreadGroupSize) : "memory");
}

template <u32 kThreads>
INLINE bool all_at_barrier(u32 barrier, bool vote) {
  __syncwarp();
  u32 all;
  asm volatile(
      "{ .reg .pred vote, all;"
      "  setp.ne.u32 vote, %1, 0;"
      "  barrier.red.and.aligned.pred all, %2, %3, vote;"
      "  selp.u32 %0, 1, 0, all; }"
      : "=r"(all)
      : "r"(u32{vote}), "r"(barrier), "n"(kThreads)
      : "memory");
  return all;
}

INLINE bool thread_group_all(bool vote) {
  if (kIsOnePass) return __syncthreads_and(vote);
  return all_at_barrier<kThreadGroupSize>(threadIdx.y, vote);
}

// Releasing a flag takes microseconds. So an exchange, whose block is one thread group, leaves that
// to its first warp. The other threads, the *movers*, go on meanwhile.
constexpr u32 kSignallingLanes = kWarpSize;

INLINE bool movers_all(bool vote) {
  return all_at_barrier<kThreadGroupSize - kSignallingLanes>(1, vote);
}

// The one value of this type that a thread group's threads share.
template <class Value>
INLINE Value& thread_group_shared() {
  __shared__ Value values[kBlockSize / kThreadGroupSize];
  return values[index_in_block()];
}

// Plain memory.

template <class Number>
struct alignas(kGpuPackBytes) Vector : Several<Number, kGpuPackBytes / sizeof(Number)> {};

using Pack = Vector<u32>;

// What `elementwise` passes to its function.
template <class Number>
using Register = Number;

constexpr int kPackAlignment = sizeof(Pack);
// The piece of an array that a thread group takes in a direct call. It is from H100 sweeps.
constexpr u32 kMaxDirectPacks = 1024;
// Links between GPUs carry writes better than reads, so a reply is written to its reader's memory.
constexpr bool kReplyInPlace = false;
// A thread moves units of several slices at once, so that their trips to memory overlap.
constexpr bool kInterleavesSlices = true;

// single_copy.h is for the CPU, and no kernel here calls it.
constexpr bool kCanReadProcesses = false;
constexpr u64 kMinSingleCopyBytes = ~u64{0}, kSingleCopyPieceBytes = ~u64{0};
bool read_process(u64 pid, const u8* source, u8* target, u64 bytes);
void order_stores();

// Reads part of the kernel's parameter now. The compiler would else put that off to each use.
INLINE u32 fetched(u32 value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Callers' arrays pass through once, so they are first to leave L2, and the slots stay in it.
INLINE Pack load_streaming(const void* address) {
  Pack pack;
  asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(pack[0]), "=r"(pack[1]), "=r"(pack[2]), "=r"(pack[3])
               : "l"(address));
  return pack;
}

INLINE void store_streaming(void* address, const Pack& pack) {
  asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(pack[0]),
               "r"(pack[1]), "r"(pack[2]), "r"(pack[3]));
}

// An even thread ends with its own and the next thread's `first`, and that one with their `second`.
template <class Word>
INLINE void transpose_in_pairs(Word& first, Word& second) {
  const bool is_odd = lane() % 2;
  const Word traded = __shfl_xor_sync(~0u, is_odd ? first : second, 1);
  first = is_odd ? traded : first;
  second = is_odd ? second : traded;
}

// Stores a thread's consecutive packs. A sector of memory holds two, and half of one is slow to
// write. So where a whole warp stores, and the runs are long enough to repay it, each two threads
// fill their sectors together.
template <int kCount>
INLINE void store_packs(u8* address, Several<Pack, kCount> packs) {
  static_assert(kCount % 2 == 0);
  const bool is_paired = kCount > 2 && !kIsOnePass && __activemask() == ~0u;
  u64 even = reinterpret_cast<u64>(address), odd = even + sizeof(Pack);
  if (is_paired) {
    transpose_in_pairs(even, odd);
    UNROLL
    for (int i = 0; i < kCount; i += 2) {
      UNROLL
      for (int word = 0; word < 4; ++word) {
        transpose_in_pairs(packs[i][word], packs[i + 1][word]);
      }
    }
    __syncwarp();  // This and the next keep the stores in order with the neighbour's own accesses.
  }
  UNROLL
  for (int i = 0; i < kCount; i += 2) {
    store_streaming(reinterpret_cast<Pack*>(even) + i, packs[i]);
    store_streaming(reinterpret_cast<Pack*>(odd) + i, packs[i + 1]);
  }
  if (is_paired) __syncwarp();
}

// A slot stays in L2 from its write until its read, and may then make room. A ring's has no policy.
#if __CUDA_ARCH__ >= 800 && ALLREDUCE_HAS_L2_POLICY
#define WITH_L2_POLICY(policy, instruction, operands)                                  \
  "{ .reg .b64 policy; createpolicy.fractional.L2::" policy ".b64 policy;" instruction \
  ".L2::cache_hint.v4.u32 " operands ", policy; }"
#else
#define WITH_L2_POLICY(policy, instruction, operands) instruction ".v4.u32 " operands ";"
#endif

INLINE Pack load_slot(const Pack* address) {
  Pack pack;
  asm volatile(WITH_L2_POLICY("evict_first", "ld.global.cg", "{%0, %1, %2, %3}, [%4]")
               : "=r"(pack[0]), "=r"(pack[1]), "=r"(pack[2]), "=r"(pack[3])
               : "l"(address));
  return pack;
}

INLINE void store_slot(Pack* address, const Pack& pack) {
  asm volatile(WITH_L2_POLICY("evict_last", "st.global.cg", "[%0], {%1, %2, %3, %4}")::"l"(address),
               "r"(pack[0]), "r"(pack[1]), "r"(pack[2]), "r"(pack[3]));
}

// Drops packs of a slot from L2 without writing them back, at most a line for each thread. A whole
// warp calls it, once it has read them. It counts as a write of any value, and is ordered like one.
INLINE void discard_slot(Pack* packs, u32 count) {
#if __CUDA_ARCH__ >= 800
  constexpr u32 kPacksALine = 128 / sizeof(Pack);
  const u32 first = lane() % kWarpSize * kPacksALine;
  __syncwarp();
  if (first + kPacksALine > count) return;
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(packs + first) : "memory");
#endif
}

// Atomic memory, at system scope.

INLINE u64 load_word(const u64* address) {
  u64 word;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(word) : "l"(address));
  return word;
}

INLINE void store_word(u64* address, u64 word) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(address), "l"(word));
}

INLINE Line load_line(const Line* address) {
  Line line;
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(line.words[0]), "=l"(line.words[1])
               : "l"(address));
  return line;
}

INLINE void store_line(Line* address, const Line& line) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(address), "l"(line.words[0]),
               "l"(line.words[1]));
}

INLINE u32 load_acquire(const u32* address) {
  u32 value;
  asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

INLINE u64 load_acquire(const u64* address) {
  u64 value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

INLINE void store_release(u32* address, u32 value) {
  asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}

INLINE void store_release(u64* address, u64 value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

// Words that only this GPU uses.

INLINE u64 load_own_word(const u64* address) {
  u64 word;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(word) : "l"(address));
  return word;
}

INLINE void store_own_word(u64* address, u64 word) {
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(address), "l"(word));
}

// Read-modify-write, on this rank's own workspace only: PCIe need not carry atomics.

INLINE u64 fetch_or(u64* address, u64 bits) {
  return atomicOr(address, bits);
}

INLINE void add_to(u64* address, u64 amount) {
  atomicAdd(address, amount);
}

INLINE void set_if_zero(u64* address, u64 value) {
  atomicCAS(address, u64{0}, value);
}

// Waiting.

constexpr u32 kQuickPolls = 16;
constexpr u32 kSpinsPerCheck = 1024;

// Of a set of ranks that is not empty.
INLINE u32 highest_bit(u32 ranks) {
  return 31 - __clz(ranks);
}

INLINE u64 clock_ns() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// The deadlines' clock. It is the host's, and stands still while the host is stopped.
INLINE u64 awake_ns(const Status& own) {
  return load_word(&own.awake_ns);
}

INLINE void pause(u32) {}

INLINE bool interrupted() {
  return false;
}

// Arithmetic.

// Applies a function of numbers to each element of some vectors.
template <class Function, class Number, class... Others>
INLINE Vector<Number> elementwise(Function function, Vector<Number> first, Others... others) {
  UNROLL
  for (u32 i = 0; i < sizeof(Pack) / sizeof(Number); ++i) {
    first[i] = function(first[i], others[i]...);
  }
  return first;
}

INLINE bool sign_bit(float value) {
  return bit_cast<i32>(value) < 0;
}

INLINE bool sign_bit(double value) {
  return bit_cast<i64>(value) < 0;
}

// A pack of 16-bit floats, widened. The order of its elements is private to each format.
using Widened = Several<Vector<float>, 2>;

INLINE Widened widen_float16(const Pack& pack) {
  Widened wide;
  UNROLL
  for (int i = 0; i < 4; ++i) {
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
        "  cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(wide[0][i]), "=f"(wide[1][i])
        : "r"(pack[i]));
  }
  return wide;
}

INLINE Pack narrow_float16(const Widened& wide) {
  Pack pack;
  UNROLL
  for (int i = 0; i < 4; ++i) {
    asm("{ .reg .b16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2;"
        "  mov.b32 %0, {low, high}; }"
        : "=r"(pack[i])
        : "f"(wide[0][i]), "f"(wide[1][i]));
  }
  return pack;
}

}  // namespace allreduce
