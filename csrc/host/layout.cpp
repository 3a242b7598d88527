// The parts of layout.h that Python uses, as allreduce/devices/layout.py offers them.
#include "host/module.h"
#include "host/structs.h"

namespace allreduce::host {
namespace {

void bind_constants(nb::module_& module) {
  module.attr("MAX_RANKS") = kMaxRanks;
  module.attr("CPU_PACK_BYTES") = kCpuPackBytes;
  module.attr("GPU_PACK_BYTES") = kGpuPackBytes;
  module.attr("MAX_CPU_THREAD_GROUPS") = kMaxCpuThreadGroups;
  module.attr("WARP_SIZE") = kWarpSize;
  module.attr("HEADER_WORDS") = kHeaderWords;
  module.attr("ENVELOPE_BYTES") = kEnvelopeBytes;
  module.attr("CHANNEL_STRETCHES") = kChannelStretches;
  module.attr("Q8_ELEMENTS") = kQ8Elements;
  module.attr("Q8_BYTES") = kQ8Bytes;
  module.attr("NOTE_BYTES") = kNoteBytes;
}

void bind_enums(nb::module_& module) {
  bind_enum<Arithmetic>(module, "Arithmetic");
  bind_enum<CallKind>(module, "CallKind");
  bind_enum<Collective>(module, "Collective");
  bind_enum<DType>(module, "DType");
  bind_enum<Fault>(module, "Fault");
  bind_enum<Kernel>(module, "Kernel");
  bind_enum<Mark>(module, "Mark");
  bind_enum<Motion>(module, "Motion");
  bind_enum<Op>(module, "Op");
  bind_enum<Path>(module, "Path");
  bind_enum<Phase>(module, "Phase");
  bind_enum<Target>(module, "Target");
  bind_enum<Topic>(module, "Topic");
  bind_enum<Wire>(module, "Wire");
}

void bind_header(nb::module_& module) {
  StructClass<Detail>(module, "Detail")
      .field("root", &Detail::root)
      .field("has_feedback", &Detail::has_feedback)
      .field("norm_columns", &Detail::norm_columns)
      .field("digest", &Detail::digest);
  StructClass<Signature>(module, "Signature")
      .field("count", &Signature::count)
      .field("kind", &Signature::kind)
      .field("collective", &Signature::collective)
      .field("dtype", &Signature::dtype)
      .field("op", &Signature::op)
      .field("wire", &Signature::wire)
      .field("path", &Signature::path)
      .field("arithmetic", &Signature::arithmetic)
      .field("target", &Signature::target)
      .field("motion", &Signature::motion)
      .field("channels", &Signature::channels)
      .field("variant", &Signature::variant)
      .field("detail", &Signature::detail);
  StructClass<Hint>(module, "Hint")
      .field("balance", &Hint::balance)
      .field("is_contiguous", &Hint::is_contiguous)
      .field("capture_number", &Hint::capture_number)
      .field("votes_no", &Hint::votes_no);
  StructClass<Header>(module, "Header")
      .field("signature", &Header::signature)
      .field("hint", &Header::hint);
}

void bind_hierarchy(nb::module_& module) {
  StructClass<Place>(module, "Place")
      .field("group", &Place::group)
      .field("member", &Place::member)
      .field("members", &Place::members);
  StructClass<Range>(module, "Range").field("first", &Range::first).field("count", &Range::count);
  StructClass<GroupHead>(module, "GroupHead");
  StructClass<Hierarchy>(module, "Hierarchy")
      .field("places", &Hierarchy::places)
      .field("head", &Hierarchy::head)
      .field("boxes", &Hierarchy::boxes)
      .field("messages", &Hierarchy::messages)
      .field("box_bytes", &Hierarchy::box_bytes)
      .field("message_bytes", &Hierarchy::message_bytes)
      .field("ranks", &Hierarchy::ranks)
      .field("pieces", &Hierarchy::pieces)
      .field("groups", &Hierarchy::groups)
      .field("group", &Hierarchy::group)
      .field("rails", &Hierarchy::rails)
      .field("deals", &Hierarchy::deals)
      .field("collects", &Hierarchy::collects)
      .field("adding_members", &Hierarchy::adding_members)
      .field("adding_groups", &Hierarchy::adding_groups);
}

void bind_parameter(nb::module_& module) {
  StructClass<Axis>(module, "Axis").field("extent", &Axis::extent).field("stride", &Axis::stride);
  StructClass<Array>(module, "Array")
      .field("count", &Array::count)
      .field("first_unit", &Array::first_unit)
      .field("axis_count", &Array::axis_count)
      .field("is_stand_in", &Array::is_stand_in)
      .field("axes_offset", &Array::axes_offset);
  StructClass<Pair>(module, "Pair");
  StructClass<Call>(module, "Call")
      .field("header", &Call::header)
      .field("rank", &Call::rank)
      .field("ranks", &Call::ranks)
      .field("rounds", &Call::rounds)
      .field("slice_units", &Call::slice_units)
      .field("ll_slot_packs", &Call::ll_slot_packs)
      .field("simple_slot_packs", &Call::simple_slot_packs)
      .field("channel_bytes", &Call::channel_bytes)
      .field("is_pinned", &Call::is_pinned)
      .field("states", &Call::states)
      .field("workspaces", &Call::workspaces)
      .field("offers", &Call::offers)
      .field("abort", &Call::abort)
      .field("statuses", &Call::statuses)
      .field("local_ranks", &Call::local_ranks)
      .field("hierarchy", &Call::hierarchy)
      .field("probe_token", &Call::probe_token)
      .field("array_count", &Call::array_count)
      .field("op", &Call::op)
      .field("source_array", &Call::source_array)
      .field("has_feedback", &Call::has_feedback)
      .field("shares_result", &Call::shares_result)
      .field("columns", &Call::columns)
      .field("eps", &Call::eps)
      .field("channels", &Call::channels)
      .field("ring_order", &Call::ring_order)
      .field("bytes", &Call::bytes);
}

void bind_shared_state(nb::module_& module) {
  StructClass<Counters>(module, "Counters")
      .field("calls", &Counters::calls)
      .field("bytes", &Counters::bytes)
      .field("waited_ns", &Counters::waited_ns);
  StructClass<ChannelState>(module, "ChannelState")
      .field("counter", &ChannelState::counter)
      .field("counters", &ChannelState::counters)
      .field("tickets", &ChannelState::tickets)
      .field("pid", &ChannelState::pid);
  StructClass<ChannelHead>(module, "ChannelHead")
      .field("probes", &ChannelHead::probes)
      .field("echoes", &ChannelHead::echoes);
  StructClass<Report>(module, "Report")
      .field("fault", &Report::fault)
      .field("missing", &Report::missing)
      .field("number", &Report::number)
      .field("kernel_call", &Report::kernel_call)
      .field("signatures", &Report::signatures)
      .field("sent_bytes", &Report::sent_bytes)
      .field("expected_bytes", &Report::expected_bytes);
  StructClass<RunningCall>(module, "RunningCall")
      .field("since_ns", &RunningCall::since_ns)
      .field("number", &RunningCall::number)
      .field("kernel_call", &RunningCall::kernel_call)
      .field("signature", &RunningCall::signature);
  StructClass<Status>(module, "Status")
      .field("timeout_ns", &Status::timeout_ns)
      .field("running", &Status::running)
      .field("reports", &Status::reports);
}

}  // namespace

void bind_layout(nb::module_& module) {
  bind_constants(module);
  bind_enums(module);
  bind_header(module);
  bind_hierarchy(module);
  bind_parameter(module);
  bind_shared_state(module);
}

}  // namespace allreduce::host
