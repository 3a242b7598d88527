// The real kernels. KERNELS, if it is defined, lists the only ones to build.
#include "variants.h"

#include "collectives/kernels.h"
#include "collectives/pairs.h"

bool allreduce::interrupted() {
  return false;
}

namespace allreduce::races {
namespace {

constexpr bool is_wanted([[maybe_unused]] Kernel kernel) {
#ifdef KERNELS
  constexpr Kernel kWanted[] = {KERNELS};
  for (const Kernel wanted : kWanted) {
    if (kernel == wanted) return true;
  }
  return false;
#else
  return true;
#endif
}

template <Kernel kKernel, Collective kCollective, DType kDType = DType::float32>
constexpr Variant variant() {
  using Chosen = Reduction<kDType, Wire::exact>;
  Variant variant{kKernel, kCollective, kDType, can_be_direct(kCollective, kKernel), nullptr};
  if constexpr (is_wanted(kKernel)) {
    variant.run = run<kKernel, kCollective, Chosen, StridedView<Chosen>>;
  }
  return variant;
}

// The protocol of quantised blocks, with units whose sums can be checked exactly.
constexpr Variant overlapped_variant() {
  using Chosen = Reduction<DType::float32, Wire::exact>;
  Variant variant{Kernel::twoshot_simple, Collective::allreduce, DType::float32, false, nullptr};
  if constexpr (is_wanted(Kernel::twoshot_simple)) {
    variant.run = [](const Call& call) {
      Channel channel(call);
      if (channel.open()) twoshot_overlapped<Chosen, StridedView<Chosen>>(channel);
      channel.close();
    };
  }
  return variant;
}

}  // namespace

// A ring's partial sums of 16-bit floats are twice as wide, and take both banks of slots.
const Variant kVariants[] = {
    variant<Kernel::oneshot_ll, Collective::allreduce>(),
    variant<Kernel::oneshot_ll, Collective::broadcast>(),
    variant<Kernel::oneshot_ll, Collective::allgather>(),
    variant<Kernel::oneshot_ll, Collective::reduce_scatter>(),
    variant<Kernel::oneshot_simple, Collective::allreduce>(),
    variant<Kernel::oneshot_simple, Collective::broadcast>(),
    variant<Kernel::oneshot_simple, Collective::allgather>(),
    variant<Kernel::oneshot_simple, Collective::reduce_scatter>(),
    variant<Kernel::twoshot_ll, Collective::allreduce>(),
    variant<Kernel::twoshot_simple, Collective::allreduce>(),
    variant<Kernel::twoshot_simple, Collective::allreduce, DType::bfloat16>(),
    overlapped_variant(),
    variant<Kernel::ring, Collective::allreduce>(),
    variant<Kernel::ring, Collective::allreduce, DType::bfloat16>(),
    variant<Kernel::ring, Collective::broadcast>(),
    variant<Kernel::ring, Collective::allgather>(),
    variant<Kernel::ring, Collective::reduce_scatter, DType::bfloat16>(),
    variant<Kernel::oneshot_ll, Collective::reduce>(),
    variant<Kernel::oneshot_simple, Collective::reduce>(),
    variant<Kernel::twoshot_simple, Collective::reduce>(),
    variant<Kernel::ring, Collective::reduce, DType::bfloat16>(),
    // Its random counts, of which many are 0, stand for gather, scatter and allgatherv too.
    variant<Kernel::exchange, Collective::alltoall>(),
    variant<Kernel::exchange, Collective::alltoall, DType::bfloat16>(),
    variant<Kernel::exchange, Collective::reduce_scatterv>(),
    variant<Kernel::barrier, Collective::allgather>(),
};
const u32 kVariantCount = sizeof(kVariants) / sizeof(Variant);

void tile_exchange(Call& call, Pair* pairs, u32 channels, u32 max_ll_units) {
  const bool reduces = call.header.signature.collective == Collective::reduce_scatterv;
  const u32 slot = call.simple_slot_packs, even_slot = reduces ? slot : slot / 2;
  ExchangeTiling{channels, kCpuPackBytes, 1, max_ll_units, slot, even_slot}.cut(call, pairs);
  call.header.hint.balance = balance_of(pairs, call.rank, call.ranks);
}

}  // namespace allreduce::races
