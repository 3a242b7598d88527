// The CPU target: a thread group is one thread, and a pack is a few SIMD registers.
#pragma once

#include <sched.h>
#include <string.h>
#include <sys/uio.h>
#include <time.h>
#ifdef __F16C__
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define OUTLINE inline __attribute__((noinline))
#define COLD OUTLINE
#define INLINE_ON_GPU OUTLINE
#define UNROLL
#define NO_UNROLL
#define ALWAYS_UNROLL _Pragma("GCC unroll 32")
#define FOR_PARTS(part) ALWAYS_UNROLL for (int part = 0; part < kParts; ++part)

#include "platform/bits.h"

namespace allreduce {

// Threads.

constexpr int kThreadGroupSize = 1;
constexpr int kLockstepLanes = 1;
constexpr int kRankCapacity = kMaxRanks;
constexpr int kPacksInFlight = 1;  // The processor overlaps loads by itself.

INLINE int rank_count(const Call& call) {
  return call.ranks;
}

INLINE Op op_of(const Call& call) {
  return call.op;
}

// Only tests say so, to run the pinned transport's protocol without a GPU.
INLINE bool is_pinned(const Call& call) {
  return call.is_pinned;
}

INLINE bool pulls(const Call& call) {
  return call.header.signature.motion == Motion::pulled;
}

INLINE u32 source_array(const Call& call) {
  return call.source_array;
}

INLINE bool has_feedback(const Call& call) {
  return call.has_feedback;
}

constexpr bool kIsOnePass = false;

INLINE u32 thread_group_size() {
  return 1;
}

INLINE u32 lane() {
  return 0;
}

// The program that runs the kernels defines these. Neither changes while a thread runs one.
__attribute__((const)) u32 thread_group_index();
__attribute__((const)) u32 thread_group_count();

INLINE void thread_group_sync() {}

INLINE bool thread_group_all(bool vote) {
  return vote;
}

constexpr u32 kSignallingLanes = 0;

INLINE bool movers_all(bool vote) {
  return vote;
}

template <class Value>
INLINE Value& thread_group_shared() {
  static thread_local Value value;
  return value;
}

INLINE void pdl_launch_dependents() {}  // The CPU has no PDL.

// Plain memory.

#ifdef __AVX2__
constexpr int kSimdBytes = 32;
#else
constexpr int kSimdBytes = 16;
#endif

// Several registers, so that finding a pack's address costs little beside moving it.
constexpr int kParts = kCpuPackBytes / kSimdBytes;

template <class Number>
struct Vector {
  typedef Number Simd __attribute__((vector_size(kSimdBytes)));
  Simd parts[kParts];
};

using Pack = Vector<u32>;

// What `elementwise` passes to its function.
template <class Number>
using Register = typename Vector<Number>::Simd;

constexpr int kPackAlignment = 1;
constexpr u32 kMaxDirectPacks = ~u32{0};
// A reply that overwrites its question moves half as many cache lines between cores.
constexpr bool kReplyInPlace = true;
// A core is quicker on one slice after another than on several at once.
constexpr bool kInterleavesSlices = false;

template <class Value>
INLINE Value read(const void* address) {
  Value value;
  memcpy(&value, address, sizeof(Value));
  return value;
}

template <class Value>
INLINE void write(void* address, const Value& value) {
  memcpy(address, &value, sizeof(Value));
}

INLINE Pack load_streaming(const void* address) {
  Pack pack;
  FOR_PARTS (i)
    pack.parts[i] = read<Pack::Simd>(static_cast<const u8*>(address) + i * kSimdBytes);
  return pack;
}

INLINE void store_streaming(void* address, const Pack& pack) {
  FOR_PARTS (i)
    write(static_cast<u8*>(address) + i * kSimdBytes, pack.parts[i]);
}

template <int kCount>
INLINE void store_packs(u8* address, const Several<Pack, kCount>& packs) {
  ALWAYS_UNROLL
  for (int i = 0; i < kCount; ++i) {
    store_streaming(address + i * sizeof(Pack), packs[i]);
  }
}

// A slot's lines come from another core's cache, and the processor itself asks for too few at once.
INLINE Pack load_slot(const Pack* address) {
  constexpr int kAheadBytes = 2048, kCacheLineBytes = 64;
  for (int offset = 0; offset < kCpuPackBytes; offset += kCacheLineBytes) {
    __builtin_prefetch(reinterpret_cast<const u8*>(address) + kAheadBytes + offset, 0, 2);
  }
  return load_streaming(address);
}

INLINE void store_slot(Pack* address, const Pack& pack) {
  store_streaming(address, pack);
}

INLINE void discard_slot(Pack*, u32) {}  // A core cannot.

// Another process's memory.

constexpr bool kCanReadProcesses = true;
// Slots are quicker for less, if its sender has just written it: their two copies overlap.
constexpr u64 kMinSingleCopyBytes = 4 << 20;
constexpr u64 kSingleCopyPieceBytes = 16 << 20;

// Returns whether all was read. Later loads come after it.
INLINE bool read_process(u64 pid, const u8* source, u8* target, u64 bytes) {
  const iovec local{target, bytes}, remote{const_cast<u8*>(source), bytes};
  const i64 got = process_vm_readv(pid, &local, 1, &remote, 1, 0);
  __atomic_thread_fence(__ATOMIC_ACQUIRE);
  return got == i64(bytes);
}

// Later stores come after earlier ones.
INLINE void order_stores() {
  __atomic_thread_fence(__ATOMIC_RELEASE);
}

// Atomic memory. Words are release/acquire as well: on the GPU the end of a kernel orders one
// call before the next, and here nothing else would.

template <class Value>
INLINE Value load_acquire(const Value* address) {
  return __atomic_load_n(address, __ATOMIC_ACQUIRE);
}

template <class Value>
INLINE void store_release(Value* address, Value value) {
  __atomic_store_n(address, value, __ATOMIC_RELEASE);
}

INLINE u64 load_word(const u64* address) {
  return load_acquire(address);
}

INLINE void store_word(u64* address, u64 word) {
  store_release(address, word);
}

INLINE Line load_line(const Line* address) {
  return {{load_word(&address->words[0]), load_word(&address->words[1])}};
}

INLINE void store_line(Line* address, const Line& line) {
  store_word(&address->words[0], line.words[0]);
  store_word(&address->words[1], line.words[1]);
}

INLINE u64 fetch_or(u64* address, u64 bits) {
  return __atomic_fetch_or(address, bits, __ATOMIC_ACQ_REL);
}

INLINE void add_to(u64* address, u64 amount) {
  __atomic_fetch_add(address, amount, __ATOMIC_RELAXED);
}

INLINE void set_if_zero(u64* address, u64 value) {
  u64 zero = 0;
  __atomic_compare_exchange_n(address, &zero, value, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
}

// Waiting.

constexpr u32 kQuickPolls = 0;
constexpr u32 kSpinsPerCheck = 256;

// Of a set of ranks that is not empty.
INLINE u32 highest_bit(u32 ranks) {
  return 31 - __builtin_clz(ranks);
}

OUTLINE u64 clock_ns() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * u64{1'000'000'000} + now.tv_nsec;
}

// The deadlines' clock, which is never 0. Of a long gap between two readings, the rest is time in
// which the process was stopped. Its peers may have been too, so that does not count.
OUTLINE u64 awake_ns(const Status&) {
  constexpr u64 kMaxGapNs = 200'000'000;
  static thread_local u64 awake = 1, last = clock_ns();
  const u64 gap = clock_ns() - last;
  last += gap;
  return awake += gap < kMaxGapNs ? gap : kMaxGapNs;
}

// Spins briefly, then yields, since ranks may outnumber cores, and at last sleeps.
OUTLINE void pause(u32 spins) {
  if (spins < 128) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  } else if (spins < 16384) {
    sched_yield();
  } else {
    const timespec nap{0, 50'000};
    nanosleep(&nap, nullptr);
  }
}

// Whether the user wants the wait to end. The program that runs the kernels defines it.
bool interrupted();

// Arithmetic.

// Applies a function of numbers to each element of some vectors, a register at a time.
template <class Function, class Number, class... Others>
INLINE Vector<Number> elementwise(Function function, const Vector<Number>& first,
                                  const Others&... others) {
  Vector<Number> result;
  FOR_PARTS (i)
    result.parts[i] = function(first.parts[i], others.parts[i]...);
  return result;
}

template <class Floats>
INLINE auto sign_bit(Floats floats) {
  return bit_cast<decltype(floats < floats)>(floats) < 0;
}

// A pack of 16-bit floats, widened. The order of its elements is private to each format.
using Widened = Several<Vector<float>, 2>;

#ifdef __F16C__

INLINE float widen_float16(u16 half) {
  return _cvtsh_ss(half);
}

INLINE u16 narrow_float16(float value) {
  return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT);
}

// The floats keep their order, as they do below: a node without F16C may be sent them.
INLINE Widened widen_float16(const Pack& pack) {
  Widened wide;
  FOR_PARTS (i) {
    const __m256i halves = bit_cast<__m256i>(pack.parts[i]);
    auto* const floats = &wide[2 * i / kParts].parts[2 * i % kParts];
    floats[0] = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
    floats[1] = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1));
  }
  return wide;
}

INLINE Pack narrow_float16(const Widened& wide) {
  Pack pack;
  FOR_PARTS (i) {
    const auto* const floats = &wide[2 * i / kParts].parts[2 * i % kParts];
    const __m128i low = _mm256_cvtps_ph(floats[0], _MM_FROUND_TO_NEAREST_INT);
    const __m128i high = _mm256_cvtps_ph(floats[1], _MM_FROUND_TO_NEAREST_INT);
    pack.parts[i] = bit_cast<Pack::Simd>(_mm256_set_m128i(high, low));
  }
  return pack;
}

#else

INLINE float widen_float16(u16 half) {
  const u32 magnitude = u32{half & 0x7FFFu} << 13;
  // Scaling moves the exponent from one bias to the other, and normalises subnormals.
  const u32 finite = bit_cast<u32>(bit_cast<float>(magnitude) * 0x1p112f);
  const u32 bits = (half & 0x7C00) == 0x7C00 ? magnitude | 0x7F800000 : finite;
  return bit_cast<float>(bits | u32{half & 0x8000u} << 16);
}

INLINE u16 narrow_float16(float value) {
  const u32 sign = bit_cast<u32>(value) >> 16 & 0x8000;
  const float magnitude = __builtin_fabsf(value);
  if (magnitude != magnitude) return 0x7FFF;
  if (magnitude >= 65520.0f) return sign | 0x7C00;
  // Floats just above 0.5 are as far apart as F16's subnormals, so the addition does the rounding.
  if (magnitude < 0x1p-14f) return sign | (bit_cast<u32>(magnitude + 0.5f) - bit_cast<u32>(0.5f));
  const u32 rebiased = bit_cast<u32>(magnitude) - (112u << 23);
  return sign | (rebiased + 0xFFF + (rebiased >> 13 & 1)) >> 13;
}

constexpr int kHalves = sizeof(Pack) / sizeof(u16);

OUTLINE Widened widen_float16(const Pack& pack) {
  const auto halves = bit_cast<Several<u16, kHalves> >(pack);
  Several<float, kHalves> floats;
  for (int i = 0; i < kHalves; ++i) {
    floats[i] = widen_float16(halves[i]);
  }
  return bit_cast<Widened>(floats);
}

OUTLINE Pack narrow_float16(const Widened& wide) {
  const auto floats = bit_cast<Several<float, kHalves> >(wide);
  Several<u16, kHalves> halves;
  for (int i = 0; i < kHalves; ++i) {
    halves[i] = narrow_float16(floats[i]);
  }
  return bit_cast<Pack>(halves);
}

#endif

// Rounds the bits of two floats, and joins them in one word.
INLINE Pack::Simd narrow_bfloat16(Pack::Simd low, Pack::Simd high) {
  return round_to_bfloat16(low) | round_to_bfloat16(high) << 16;
}

}  // namespace allreduce
