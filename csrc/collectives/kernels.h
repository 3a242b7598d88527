// Every kernel by name: the one entry that both targets compile.
#pragma once

#include "collectives/oneshot.h"
#include "collectives/ring.h"
#include "collectives/staging.h"
#include "collectives/twoshot.h"

namespace allreduce {

// Writes the token into every rank's workspace, to prove at set-up that such writes arrive.
INLINE void probe(const Call& call) {
  for (u32 peer = lane(); peer < call.ranks; peer += kTeamSize) {
    store_release(&channel_head(call, peer, 0)->probes[call.rank], call.token);
  }
}

// Brackets an NCCL call on its stream, so that the watchdog can time it without calling CUDA.
INLINE void mark(const Call& call) {
  if (lane() == 0) store_word(&call.statuses[call.rank].nccl_entered, call.token ? clock_ns() : 0);
}

template <Kernel kKernel, class Reduction, class View>
INLINE void run_collective(const Call& call) {
  Channel channel(call);
  if constexpr (kKernel == Kernel::oneshot) {
    oneshot<Reduction, View>(channel);
  } else if constexpr (kKernel == Kernel::twoshot_stamped) {
    twoshot_stamped<Reduction, View>(channel);
  } else if constexpr (kKernel == Kernel::twoshot_flagged) {
    twoshot_flagged<Reduction, View>(channel);
  } else {
    static_assert(kKernel == Kernel::ring);
    ring<Reduction, View>(channel);
  }
  channel.close();
}

template <Kernel kKernel, DType kDType, Op kOp, template <class> class View>
INLINE void run(const Call& call) {
  using Chosen = Reduction<kDType, kOp>;
  if constexpr (kKernel == Kernel::stage || kKernel == Kernel::stage_wide) {
    stage<Chosen, kKernel == Kernel::stage_wide>(call);
  } else if constexpr (kKernel == Kernel::unstage || kKernel == Kernel::unstage_wide) {
    unstage<Chosen, kKernel == Kernel::unstage_wide>(call);
  } else if constexpr (kKernel == Kernel::fold) {
    fold<Chosen>(call);
  } else if constexpr (kKernel == Kernel::divide) {
    divide<Chosen>(call);
  } else if constexpr (kKernel == Kernel::probe) {
    probe(call);
  } else if constexpr (kKernel == Kernel::mark) {
    mark(call);
  } else {
    run_collective<kKernel, Chosen, View<typename Chosen::Bits>>(call);
  }
}

}  // namespace allreduce
