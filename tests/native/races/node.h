// The memory that the ranks share: the control block, and each one's workspace and arrays.
#pragma once

#include <vector>

#include "contents.h"

namespace allreduce::races {

struct Setting {
  u32 ranks;
  bool is_pinned;
  bool has_gpu_ordering;
  u64 first_step;
  u64 timeout_ns;
  u64 ring_order;
};

class Node {
 public:
  const Setting setting;

  explicit Node(const Setting& setting) : setting(setting), statuses_(setting.ranks) {
    for (u32 rank = 0; rank < setting.ranks; ++rank) {
      memories_.emplace_back(kMaxThreadGroups * channel_bytes());
      for (u32 channel = 0; channel < kMaxThreadGroups; ++channel) {
        age(rank, channel);
      }
    }
  }

  u32* abort_word() { return &abort_; }
  Status& status(u32 rank) { return statuses_[rank]; }
  u8* arrays(u32 rank) { return memories_[rank].arrays.data(); }
  u8* copy_slot(u32 rank) { return memories_[rank].copy_slot.data(); }

  // These three are for a rank's own host between its kernels, or for after all have ended.
  Fault fault(u32 rank) { return Fault(u32(state(rank, 0).failure)); }
  const Report& report(u32 rank) { return status(rank).reports[int(Target::cpu)]; }
  u64 steps(u32 rank, u32 channel) { return state(rank, channel).counter / kCountsAStep; }

  // With all that does not depend on the task.
  Call new_call(u32 rank) {
    Call call{};
    call.rank = rank;
    call.ranks = setting.ranks;
    call.ll_slot_packs = call.simple_slot_packs = kSlotPacks;
    call.channel_bytes = channel_bytes();
    call.is_pinned = setting.is_pinned;
    call.states = &state(rank, 0);
    call.abort = &abort_;
    call.statuses = statuses_.data();
    call.ring_order = setting.ring_order;
    for (u32 peer = 0; peer < setting.ranks; ++peer) {
      call.workspaces[peer] = memories_[peer].workspace.data();
    }
    return call;
  }

 private:
  static constexpr u32 kCountsAStep = 4;
  static constexpr u32 kSlotBytes = kSlotPacks * kCpuPackBytes;
  // More than any task's arrays and their guards take.
  static constexpr u32 kArrayBytes = kMaxRanks * kMaxRounds * kMaxThreadGroups * kSlotBytes;

  struct Memory {
    explicit Memory(u32 workspace_bytes) : workspace(workspace_bytes) {}

    Bytes workspace;
    Bytes arrays = Bytes(kArrayBytes);
    Bytes copy_slot = Bytes(kArrayBytes);
    ChannelState pinned_states[kMaxThreadGroups]{};
  };

  // Two banks, with a slot of each protocol for every rank. LL's stamps double the data.
  u32 simple_bytes() const { return 2 * setting.ranks * kSlotBytes; }
  u32 ll_bytes() const { return 2 * simple_bytes(); }
  u32 channel_bytes() const { return sizeof(ChannelHead) + ll_bytes() + simple_bytes(); }

  ChannelHead& head(u32 rank, u32 channel) {
    return reinterpret_cast<ChannelHead&>(memories_[rank].workspace[channel * channel_bytes()]);
  }

  ChannelState& state(u32 rank, u32 channel) {
    return setting.is_pinned ? memories_[rank].pinned_states[channel] : head(rank, channel).state;
  }

  // Leaves a channel as `first_step` steps could have.
  void age(u32 rank, u32 channel) {
    const u64 step = setting.first_step, ll_word = step << 32;
    ChannelHead& aged = head(rank, channel);
    state(rank, channel).counter = step * kCountsAStep;
    state(rank, channel).pid = !setting.is_pinned && !setting.has_gpu_ordering;
    for (u32 peer = 0; peer < setting.ranks; ++peer) {
      aged.flags[peer].step = step;
      aged.flags[peer].progress = ll_word;
      std::fill_n(aged.headers[0][peer], kHeaderWords, ll_word);
      std::fill_n(aged.headers[1][peer], kHeaderWords, ll_word);
    }
    std::fill_n(reinterpret_cast<u64*>(&aged + 1), ll_bytes() / sizeof(u64), ll_word);
  }

  u32 abort_ = 0;
  std::vector<Status> statuses_;
  std::vector<Memory> memories_;
};

}  // namespace allreduce::races
