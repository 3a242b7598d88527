// Shows ThreadSanitizer the GPU's ordering. There, words are relaxed, and order only this:
//  - a word's store comes after all that its rank did before the kernel began;
//  - a word's load comes before all that its rank does after the kernel ends.
//
// Those are fences, which the sanitizer cannot see. So two of its fibers, each with a clock of its
// own, touch the words for the thread group: one that stays at the kernel's start, and one that
// gathers what the loads have learnt until the thread group may use it.
#pragma once

#include <sanitizer/tsan_interface.h>

#include "layout.h"

namespace allreduce::races {

class GpuOrdering {
 public:
  GpuOrdering() = default;
  GpuOrdering(const GpuOrdering&) = delete;

  ~GpuOrdering() {
    __tsan_destroy_fiber(storer_);
    __tsan_destroy_fiber(loader_);
  }

  void begin_kernel() const { visit(storer_, kOrdered, kUnordered); }

  void end_kernel() const {
    visit(storer_, kUnordered, kOrdered);
    visit(loader_, kUnordered, kOrdered);
  }

  u64 load_word(const u64* address) const {
    void* const thread_group = __tsan_get_current_fiber();
    __tsan_switch_to_fiber(loader_, kUnordered);
    const u64 word = __atomic_load_n(address, __ATOMIC_ACQUIRE);
    __tsan_switch_to_fiber(thread_group, kUnordered);
    return word;
  }

  void store_word(u64* address, u64 word) const {
    void* const thread_group = __tsan_get_current_fiber();
    __tsan_switch_to_fiber(storer_, kUnordered);
    __atomic_store_n(address, word, __ATOMIC_RELEASE);
    __tsan_switch_to_fiber(thread_group, kUnordered);
  }

 private:
  // Whether a switch puts all that came before it ahead of all that follows.
  static constexpr unsigned kOrdered = 0;
  static constexpr unsigned kUnordered = __tsan_switch_to_fiber_no_sync;

  static void visit(void* fiber, unsigned there, unsigned back) {
    void* const thread_group = __tsan_get_current_fiber();
    __tsan_switch_to_fiber(fiber, there);
    __tsan_switch_to_fiber(thread_group, back);
  }

  void* const storer_ = __tsan_create_fiber(0);
  void* const loader_ = __tsan_create_fiber(0);
};

}  // namespace allreduce::races
