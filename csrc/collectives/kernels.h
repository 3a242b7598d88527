// Every kernel by name: the one entry that both targets compile.
#pragma once

#include "collectives/direct.h"
#include "collectives/exchange.h"
#include "collectives/hierarchy.h"
#include "collectives/mark.h"
#include "collectives/oneshot.h"
#include "collectives/ring.h"
#include "collectives/single_copy.h"
#include "collectives/staging.h"
#include "collectives/twoshot.h"

namespace allreduce {

static_assert(sizeof(ChannelHead) % 512 == 0);

// Proves at set-up that every rank's workspace can be written and read, by a token sent to each.
INLINE void probe(const Call& call) {
  for (u32 peer = lane(); peer < call.ranks; peer += kThreadGroupSize) {
    u64* const cell = &channel_head(call, peer, 0)->probes[call.rank];
    store_release(cell, call.probe_token);
    store_release(&channel_head(call, call.rank, 0)->echoes[peer], load_acquire(cell));
  }
}

// The floor of a small call, for `allreduce bench`: a launch, one store to each peer, and the polls
// that see theirs. Launches take the tokens 1, 2 and 3 in turn, since a peer may be one ahead.
INLINE void ping(const Call& call) {
  const u64 token = call.probe_token;
  NO_UNROLL
  for (int peer = lane(); peer < rank_count(call); peer += kThreadGroupSize) {
    store_word(&channel_head(call, peer, 0)->probes[call.rank], token);
  }
  NO_UNROLL
  for (int peer = lane(); peer < rank_count(call); peer += kThreadGroupSize) {
    const u64* const cell = &channel_head(call, call.rank, 0)->probes[peer];
    const bool has_come = wait_for(call, [&] {
      const u64 seen = load_word(cell);
      return u32(seen != token && seen != token % 3 + 1) << peer;
    });
    if (!has_come) report_fault(call, 0);
  }
  pdl_launch_dependents();
}

// One warp waits for late ranks before a large kernel starts, so that the multiprocessors are left
// to the caller's other work, and to that of the late ranks themselves if they share the GPU.
INLINE void entry_barrier(const Call& call) {
  Channel channel(call);
  if (channel.open() && channel.agree()) channel.barrier();
  channel.close</*kCountsCall=*/false>();
}

// Compares the ranks' calls ahead of NCCL, which compares nothing. NCCL's kernel runs whatever is
// found here, but it writes only to a buffer, and after a fault `unstage` leaves that where it is.
INLINE void nccl_barrier(const Call& call) {
  Channel channel(call);
  if (channel.open() && channel.agree()) channel.advance();
  channel.close</*kCountsCall=*/false>();
  if (lane() == 0) enter_nccl(call);
}

// Where ranks wait for each other while the copy engines move the data. The channel stays claimed
// from the first of a call's barriers to the last, so that calls which overlap are caught.
INLINE void barrier(const Call& call) {
  const Phase phase = call.phase;
  if (phase == Phase::entry) return entry_barrier(call);
  if (phase == Phase::nccl) return nccl_barrier(call);
  Channel channel(call);
  if (phase == Phase::opening) {
    if (channel.open() && channel.agree()) channel.advance();
  } else if (channel.resume() && phase == Phase::transfer) {
    channel.barrier();
  }
  phase == Phase::closing ? channel.close() : channel.suspend();
}

// The kernels of each row of allreduce/collectives.py. A collective that is missing from `oneshot`
// or `ring` does not compile.

INLINE constexpr bool reduces(Collective collective) {
  return collective == Collective::allreduce || collective == Collective::reduce ||
         collective == Collective::reduce_scatter || collective == Collective::reduce_scatterv;
}

// allreduce_many and allreduce_rmsnorm run the kernels of allreduce, and the exchanges that only
// move data that of alltoall. Kernels that belong to no one collective count as allreduce's.
INLINE constexpr bool has_kernel(Collective collective, Kernel kernel) {
  switch (collective) {
    case Collective::allreduce:
      return kernel != Kernel::exchange;
    case Collective::alltoall:
    case Collective::reduce_scatterv:
      return kernel == Kernel::exchange;
    case Collective::allreduce_many:
    case Collective::allreduce_rmsnorm:
    case Collective::gather:
    case Collective::scatter:
    case Collective::allgatherv:
      return false;
    default:
      return kernel == Kernel::oneshot_ll || kernel == Kernel::oneshot_simple ||
             kernel == Kernel::ring ||
             (kernel == Kernel::twoshot_simple && collective == Collective::reduce);
  }
}

template <Collective kCollective, class Reduction, class View, class Mailbox>
INLINE void oneshot(Channel& channel) {
  if constexpr (kCollective == Collective::broadcast) {
    oneshot_broadcast<View, Mailbox>(channel);
  } else if constexpr (kCollective == Collective::allgather) {
    oneshot_allgather<Reduction, View, Mailbox>(channel);
  } else if constexpr (kCollective == Collective::reduce) {
    oneshot_reduce<Reduction, View, Mailbox>(channel);
  } else if constexpr (kCollective == Collective::reduce_scatter) {
    oneshot_reduce_scatter<Reduction, View, Mailbox>(channel);
  } else {
    static_assert(kCollective == Collective::allreduce, "this collective has no one-shot kernel");
    oneshot_allreduce<Reduction, View, Mailbox>(channel);
  }
}

template <Collective kCollective, class Reduction, class View>
INLINE void ring(Channel& channel) {
  if constexpr (kCollective == Collective::broadcast) {
    ring_broadcast<View>(channel);
  } else if constexpr (kCollective == Collective::allgather) {
    ring_allgather<View>(channel);
  } else if constexpr (kCollective == Collective::reduce) {
    ring_reduce<Reduction, View>(channel);
  } else if constexpr (kCollective == Collective::reduce_scatter) {
    ring_reduce_scatter<Reduction, View>(channel);
  } else {
    static_assert(kCollective == Collective::allreduce, "this collective has no ring kernel");
    ring_allreduce<Reduction, View>(channel);
  }
}

template <Kernel kKernel, Collective kCollective, class Reduction, class View>
INLINE void staged(Channel& channel) {
  using Unit = typename Reduction::Unit;
  constexpr bool kHasRoot = kCollective == Collective::reduce;
  if constexpr (kKernel == Kernel::oneshot_ll) {
    oneshot<kCollective, Reduction, View, LLMailbox<Unit>>(channel);
  } else if constexpr (kKernel == Kernel::oneshot_simple) {
    if constexpr (kCanReadProcesses && !reduces(kCollective)) {
      if (!needs_staging_after_single_copy<kCollective, Reduction>(channel)) return;
    }
    oneshot<kCollective, Reduction, View, SimpleMailbox<Unit>>(channel);
  } else if constexpr (kKernel == Kernel::twoshot_ll) {
    twoshot<kHasRoot, Reduction, View, LLMailbox<Unit>>(channel);
  } else if constexpr (kKernel == Kernel::twoshot_simple && !kHasRoot && kIsBlock<Unit>) {
    twoshot_overlapped<Reduction, View>(channel);
  } else if constexpr (kKernel == Kernel::twoshot_simple) {
    twoshot<kHasRoot, Reduction, View, SimpleMailbox<Unit>>(channel);
  } else {
    static_assert(kKernel == Kernel::ring);
    ring<kCollective, Reduction, View>(channel);
  }
}

// allreduce/backends/kernels.py makes offers to these kernels alone. Small messages are always
// staged: LL's stamps cost less than a closing barrier.
INLINE constexpr bool can_be_direct(Collective collective, Kernel kernel) {
  if (collective == Collective::reduce) return false;
  if (kernel == Kernel::ring) return collective == Collective::broadcast;
  return kernel == Kernel::oneshot_simple || kernel == Kernel::twoshot_simple;
}

template <Kernel kKernel, Collective kCollective, class Arrays>
INLINE void direct(const Arrays& arrays) {
  if constexpr (kKernel == Kernel::ring) {
    direct_ring_broadcast(arrays);
  } else if constexpr (kCollective == Collective::broadcast) {
    direct_broadcast(arrays);
  } else if constexpr (kCollective == Collective::allgather) {
    direct_allgather(arrays);
  } else if constexpr (kCollective == Collective::reduce_scatter) {
    direct_reduce_scatter(arrays);
  } else {
    static_assert(kCollective == Collective::allreduce, "this collective has no direct kernel");
    direct_allreduce(arrays);
  }
}

template <Kernel kKernel, Collective kCollective, class Reduction, class View>
INLINE void run_collective(const Call& call) {
  static_assert(has_kernel(kCollective, kKernel), "this collective lacks this kernel");
  // A GPU has a kernel for each view, and only an aligned array is ever offered there.
  constexpr bool kMayOffer = can_be_direct(kCollective, kKernel) && Reduction::kIsExact &&
                             (View::kIsAligned || kPackAlignment == 1);
  Channel channel(call);
  if constexpr (kMayOffer) {
    if (!channel.open<Hints::offer>()) return channel.close();
    u64 last_step = kNever;
    if (const Offers* const offers = accept_offers(channel)) {
      direct<kKernel, kCollective>(OfferedArrays<Reduction, View>{channel, *offers});
      last_step = give_back_offers(channel);
    } else if (channel.healthy()) {
      staged<kKernel, kCollective, Reduction, View>(channel);
    }
    channel.close();
    if (!channel.healthy()) withdraw_offer(channel, last_step);
  } else {
    // A kernel of one pass opens its channel in `hand_out`.
    const bool is_open = kIsOnePass || channel.open();
    // Feedback changes as the first data leaves, so the headers cannot be compared beside that.
    if (is_open && (!feeds_back<Reduction>(call) || channel.agree</*kAcquires=*/true>()))
      staged<kKernel, kCollective, Reduction, View>(channel);
    channel.close();
  }
}

template <Kernel kKernel, Collective kCollective, class Reduction, class Arrays>
INLINE void run(const Call& call) {
  using View = typename Choose<Reduction::kIsExact, Arrays, WithFeedback<Reduction, Arrays>>::Type;
  if constexpr (kKernel == Kernel::barrier) {
    barrier(call);
  } else if constexpr (kKernel == Kernel::stage) {
    stage<Reduction, View>(call);
  } else if constexpr (kKernel == Kernel::unstage) {
    unstage<Reduction, View>(call);
  } else if constexpr (kKernel == Kernel::stage_wide) {
    stage_wide<Reduction, View>(call);
  } else if constexpr (kKernel == Kernel::unstage_wide) {
    unstage_wide<Reduction, View>(call);
  } else if constexpr (kKernel == Kernel::reduce_staged) {
    reduce_staged<Reduction>(call);
  } else if constexpr (kKernel == Kernel::accumulate) {
    accumulate<Reduction, View>(call);
  } else if constexpr (kKernel == Kernel::divide) {
    divide<Reduction, View>(call);
  } else if constexpr (kKernel == Kernel::copy) {
    copy<View>(call);
  } else if constexpr (kKernel == Kernel::stage_segment) {
    stage_segment<Reduction>(call);
  } else if constexpr (kKernel == Kernel::unstage_segment) {
    unstage_segment<Reduction>(call);
  } else if constexpr (kKernel == Kernel::copy_segment) {
    copy_segment<Reduction>(call);
  } else if constexpr (kKernel == Kernel::exchange) {
    exchange<reduces(kCollective), Reduction>(call);
  } else if constexpr (kKernel == Kernel::group_barrier) {
    group_barrier(call);
  } else if constexpr (kKernel == Kernel::deal) {
    deal<Reduction>(call);
  } else if constexpr (kKernel == Kernel::combine_members) {
    combine_members<Reduction>(call);
  } else if constexpr (kKernel == Kernel::combine_groups) {
    combine_groups<Reduction>(call);
  } else if constexpr (kKernel == Kernel::hand_on) {
    hand_on<Reduction>(call);
  } else if constexpr (kKernel == Kernel::collect) {
    collect<Reduction>(call);
  } else if constexpr (kKernel == Kernel::before_trade) {
    before_trade<Reduction>(call);
  } else if constexpr (kKernel == Kernel::after_trade) {
    after_trade<Reduction>(call);
  } else if constexpr (kKernel == Kernel::probe) {
    probe(call);
  } else if constexpr (kKernel == Kernel::mark) {
    mark(call);
  } else if constexpr (kKernel == Kernel::ping) {
    ping(call);
  } else {
    run_collective<kKernel, kCollective, Reduction, View>(call);
  }
}

}  // namespace allreduce
