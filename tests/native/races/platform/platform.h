// Found before csrc's header of this name: the CPU target, but with several thread groups a rank,
// which stall at random wherever they touch memory that others can see.
#pragma once

#define kReplyInPlace kCpuRepliesInPlace
#define kInterleavesSlices kCpuInterleavesSlices
#define kIsOnePass kCpuIsOnePass
#define kQuickPolls kCpuQuickPolls
#define thread_group_index cpu_thread_group_index
#define thread_group_count cpu_thread_group_count
#define load_streaming cpu_load_streaming
#define store_streaming cpu_store_streaming
#define load_slot cpu_load_slot
#define store_slot cpu_store_slot
#define discard_slot cpu_discard_slot
#define load_acquire cpu_load_acquire
#define store_release cpu_store_release
#define load_word cpu_load_word
#define store_word cpu_store_word
#define load_line cpu_load_line
#define store_line cpu_store_line
#define pause cpu_pause
#define kMinSingleCopyBytes kCpuMinSingleCopyBytes
#define kSingleCopyPieceBytes kCpuSingleCopyPieceBytes
#define read_process cpu_read_process
#include "platform/cpu.h"
#undef kReplyInPlace
#undef kInterleavesSlices
#undef kIsOnePass
#undef kQuickPolls
#undef thread_group_index
#undef thread_group_count
#undef load_streaming
#undef store_streaming
#undef load_slot
#undef store_slot
#undef discard_slot
#undef load_acquire
#undef store_release
#undef load_word
#undef store_word
#undef load_line
#undef store_line
#undef pause
#undef kMinSingleCopyBytes
#undef kSingleCopyPieceBytes
#undef read_process

// Forced inlining would only slow the build.
#undef INLINE
#define INLINE inline

#include "thread_group.h"
#include "variants.h"

namespace allreduce {

// Not constants here, so that one build runs both the CPU's way and the GPU's.
inline const bool& kReplyInPlace = races::replies_in_place;
inline const bool& kInterleavesSlices = races::interleaves_slices;

#define kIsOnePass races::this_thread_group->is_one_pass
constexpr u32 kQuickPolls = 2;

INLINE u32 thread_group_index() {
  return races::this_thread_group->index;
}

INLINE u32 thread_group_count() {
  return races::this_thread_group->count;
}

INLINE Pack load_streaming(const void* address) {
  races::this_thread_group->maybe_straggle();
  races::this_thread_group->maybe_stall();
  return cpu_load_streaming(address);
}

INLINE void store_streaming(void* address, const Pack& pack) {
  races::this_thread_group->maybe_stall();
  cpu_store_streaming(address, pack);
}

INLINE Pack load_slot(const Pack* address) {
  races::this_thread_group->maybe_stall();
  return cpu_load_slot(address);
}

INLINE void store_slot(Pack* address, const Pack& pack) {
  races::this_thread_group->maybe_stall();
  cpu_store_slot(address, pack);
}

INLINE void discard_slot(Pack* packs, u32 count) {
  races::this_thread_group->maybe_stall();
  memset(packs, 0xDD, count * sizeof(Pack));
}

constexpr u64 kMinSingleCopyBytes = 2 * kCpuPackBytes, kSingleCopyPieceBytes = kCpuPackBytes;

// The ranks are threads. A read that fails may have written some of its target.
INLINE bool read_process(u64, const u8* source, u8* target, u64 bytes) {
  races::this_thread_group->maybe_stall();
  if (const u32 us = races::this_thread_group->read_us) races::nap(us);
  const std::atomic<bool>* const may_read = races::this_thread_group->reads_wait_for;
  while (may_read && !*may_read)
    races::nap(100);
  const bool fails = races::this_thread_group->random.one_in(128);
  memcpy(target, source, fails ? bytes / 2 : bytes);
  return !fails;
}

template <class Value>
INLINE Value load_acquire(const Value* address) {
  races::this_thread_group->maybe_stall();
  return cpu_load_acquire(address);
}

template <class Value>
INLINE void store_release(Value* address, Value value) {
  races::this_thread_group->maybe_stall();
  cpu_store_release(address, value);
}

INLINE u64 load_word(const u64* address) {
  const auto* ordering = races::this_thread_group->gpu_ordering;
  return ordering ? ordering->load_word(address) : cpu_load_word(address);
}

INLINE void store_word(u64* address, u64 word) {
  const auto* ordering = races::this_thread_group->gpu_ordering;
  ordering ? ordering->store_word(address, word) : cpu_store_word(address, word);
}

// A pack has many lines, so each stalls more rarely. It may do so between a line's two words.
INLINE Line load_line(const Line* address) {
  const u64 first = load_word(&address->words[0]);
  if (races::this_thread_group->random.one_in(8)) races::this_thread_group->maybe_stall();
  return {{first, load_word(&address->words[1])}};
}

INLINE void store_line(Line* address, const Line& line) {
  store_word(&address->words[0], line.words[0]);
  if (races::this_thread_group->random.one_in(8)) races::this_thread_group->maybe_stall();
  store_word(&address->words[1], line.words[1]);
}

// Threads far outnumber cores, and a poll is slow under the sanitizer.
INLINE void pause(u32) {
  races::nap(50);
}

}  // namespace allreduce
