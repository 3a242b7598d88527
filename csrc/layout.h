// Every layout that the host and the kernels share. host/layout.cpp shows Python what it needs.
#pragma once

namespace allreduce {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;

constexpr int kMaxRanks = 16;
constexpr int kCpuPackBytes = 128;
constexpr int kGpuPackBytes = 16;
constexpr int kMaxCpuThreadGroups = 4;
constexpr int kWarpSize = 32;
constexpr int kChannelStretches = 8;  // For `Trade` in rmsnorm.h.
constexpr int kQ8Elements = 32;
constexpr int kQ8Bytes = 34;
constexpr int kHeaderWords = 8;
constexpr int kEnvelopeBytes = 128;
constexpr int kEpochBits = 30;
constexpr int kLogEntries = 4096;
constexpr int kFileNameBytes = 65535;
constexpr int kTickNs = 8192;        // The unit of a `Wait`.
constexpr int kIsLocalRank = 32768;  // Marks the rank in a `Wait` as counted within its node.
constexpr int kNoteBytes = 3072;
constexpr int kOwnerDied = 1073741824;  // What Linux writes into a lifeline: FUTEX_OWNER_DIED.

// Collective, DType and Wire each have a table, with a row for each member in this order: see
// collectives.py, dtypes.py and wires.py in allreduce/. `kEnd` lets cpu_entry.cpp visit them all,
// so a member that lacks its kernels does not compile.
enum class Collective : u8 {
  allreduce,
  allreduce_many,
  allreduce_rmsnorm,
  broadcast,
  allgather,
  reduce_scatter,
  reduce,
  alltoall,
  gather,
  scatter,
  allgatherv,
  reduce_scatterv,
  kEnd
};
enum class DType : u8 {
  float32,
  float16,
  bfloat16,
  float64,
  int32,
  int64,
  uint8,
  bool_,
  int8,
  int16,
  uint16,
  uint32,
  uint64,
  complex64,
  complex128,
  float8_e4m3fn,
  float8_e5m2,
  kEnd
};
enum class Wire : u8 { exact, bf16, q8_0, q4, kEnd };

// What a header announces: a collective, or another call that all ranks must make in order.
enum class CallKind : u8 {
  collective,
  barrier,
  replay,
  empty,
  close,
  rejected,
  left,
  fallback,
  split,
  commit
};

// The last three are no reductions of their own, but what `min`, `max` and `prod` are to the
// kernels for a dtype that borrows those of another.
enum class Op : u8 {
  sum,
  avg,
  min,
  max,
  prod,
  bit_and,
  bit_or,
  bit_xor,
  logical_and,
  logical_or,
  logical_xor,
  signed_min,
  signed_max,
  complex_prod
};

enum class Path : u8 { oneshot, twoshot, ring, nccl, mpi, hierarchical };
enum class Target : u8 { cpu, gpu };
enum class Fault : u32 { none, mismatch, timeout, departed, overlap, interrupted, spoilt, aborted };

// What a rank's notes tell: the pipeline's fault, why the rank left, an argument error, and who the
// rank is.
enum class Topic : u8 { verdict, departure, argument_error, identity };

// How the nccl and hierarchical paths add: as NCCL does, in F32, or in rank order.
enum class Arithmetic : u8 { native, widened, ordered };

// How our paths move a large call's bytes between the ranks.
enum class Motion : u8 { pushed, pulled, copy_engines };

// What the kernel `barrier` is: one of the three in a call that the copy engines carry, the entry
// barrier of another kernel, or that of an NCCL call. `group_barrier` is one of the first three.
enum class Phase : u8 { opening, transfer, closing, entry, nccl };

// Where `mark` stands in an NCCL call. Between nodes, `vote` and `count_votes` come before `leave`.
// The last two enclose any call that is traced.
enum class Mark : u8 { enter, vote, count_votes, leave, span_begins, span_ends };

// LL and Simple are the two protocols of collectives/mailbox.h. The ring is always Simple.
enum class Kernel : u8 {
  oneshot_ll,
  oneshot_simple,
  twoshot_ll,
  twoshot_simple,
  ring,
  exchange,
  barrier,
  stage,
  unstage,
  stage_wide,
  unstage_wide,
  reduce_staged,
  accumulate,
  divide,
  copy,
  stage_segment,
  unstage_segment,
  copy_segment,
  group_barrier,
  deal,
  combine_members,
  combine_groups,
  hand_on,
  collect,
  before_trade,
  after_trade,
  probe,
  mark,
  ping,
  kEnd
};

// What else ranks must agree on. The kind of call, or its collective, says which member is in use.
union Detail {
  u32 root;          // Of a collective that has one.
  u32 has_feedback;  // Of allreduce.
  u32 norm_columns;  // Of allreduce_rmsnorm.
  u32 digest;        // Of a list's launches, or of a replayed graph.
};

// What all ranks must agree on for a call.
struct Signature {
  u64 count;  // 0 for an exchange, whose counts are compared pair by pair.
  CallKind kind;
  Collective collective;
  DType dtype;
  Op op;
  Wire wire;
  Path path;
  Arithmetic arithmetic;
  Target target;
  Motion motion;
  u8 channels;
  u16 variant;  // A digest of a dtype of which only bytes are moved, or of what a caller adds.
  Detail detail;
};

// What ranks may differ in. Their hosts take a shortcut only if all give the same hint, and not 0.
union Hint {
  u64 balance;         // An exchange: see collectives/pairs.h.
  u64 is_contiguous;   // NCCL: whether it could take the arrays as they are.
  u64 capture_number;  // A replay: the sequence number at which its graph was captured.
  u64 votes_no;        // A commit: whether the rank wants the pipeline to regroup.
};

// What each rank announces of a call: to the flight recorder, and to its peers' kernels.
struct Header {
  Signature signature;
  Hint hint;
};

struct Axis {
  u64 extent;
  i64 stride;  // In bytes.
};

// An array that is cut into a *segment* for each rank has the `count` of one segment.
struct Array {
  u8* base;
  u64 count;
  u64 first_unit;  // In a list, where each array begins at a whole unit.
  u16 axis_count;
  u16 is_stand_in;  // It holds the op's identity for a rank that has no array, and is not written.
  u32 axes_offset;  // The bytes from here to its axes, which come fastest first.
};

// The bytes of an array, in logical order, that go to one rank or come from it in an exchange.
struct Segment {
  u64 start;
  u64 bytes;
  // A short one travels by LL, and a long one by Simple. The other's field is 0.
  u32 ll_units;
  u32 slice_units;
};

// What this rank exchanges with one other, or with itself.
struct Pair {
  Segment sent;
  Segment received;
  u32 rounds;          // Of the Simple protocol.
  u32 discards_slots;  // Whether a slot is dropped from the cache once it is read.
};

// The Simple protocol's flag: the last step that a rank has signalled. It has a cache line to
// itself, so that polling one flag does not slow the writer of another.
struct Flag {
  u64 step;
  u64 has_withdrawn;  // For offers and loans: the rank has failed, and will touch no array again.
  u64 progress;       // For exchange.h: the rounds that it has sent us, stamped with their step.
  const u8* loan;     // This and the next two are for single_copy.h.
  u64 lends;          // Twice the step, plus 1 for yes.
  u64 receipt;        // Likewise: whether the rank got all that it was to read.
  u64 padding[2];
};

// For `Pipeline.stats`. The device keeps them, so that graph replays count too.
struct Counters {
  u64 calls;
  u64 bytes;
  u64 waited_ns[kMaxRanks];  // For each peer to come to a call.
};

// What a rank keeps to itself about a channel. It lies on its device, where atomics work.
struct ChannelState {
  u64 counter;  // Steps made, times 4; plus 2 after an odd number of calls; plus 1 during a call.
  u64 missing;  // The ranks that a failed wait did not hear from, a bit each.
  u64 failure;  // Channel 0 only: the workspace's first Fault, and the channel that found it.
  Counters counters;               // Channel 0's are complete: it takes part in every call.
  u64 squares[kChannelStretches];  // This and the next are for `Trade` in rmsnorm.h.
  u64 tickets;
  u64 pid;  // Channel 0 only: the rank's process if all ranks can read each other's memory, or 0.
  u64 pieces_read;  // Of single copies, by which peers see that it goes on.
};

// The start of each channel's part of a workspace. Its LL and its Simple slots follow, so its size
// is a multiple of the 512 bytes that a warp moves at once.
struct ChannelHead {
  ChannelState state;  // Unless the workspace is host memory.
  u64 probes[kMaxRanks];
  u64 headers[2][kMaxRanks][kHeaderWords];
  Flag flags[kMaxRanks];
  u64 echoes[kMaxRanks];  // What `probe` read back from each rank.
};

// Where a rank stands in a hierarchical call.
struct Place {
  u16 group;
  u8 member;
  u8 members;  // Of its group.
};

struct Range {
  u16 first;
  u16 count;
};

// What follows the channel of a group's workspace. Then come the microseconds for which its rank
// has waited for each rank of the job, as u64, and then its boxes.
struct GroupHead {
  u64 entered_ns;
  u32 spent_us[kMaxRanks];  // By each member, in the last call.
  u32 last_key;             // Of that call, and of this one: see collectives/wait_log.h.
  u32 key;
};

// The start of every message between groups.
struct Envelope {
  Signature signature;
  u64 vote;  // Made from the count of the sender's calls, or 0 if it has failed.
  u32 spent_us[kMaxRanks];
};

// The shape of a hierarchical call, as one rank sees it: see collectives/hierarchy.h.
struct Hierarchy {
  const Place* places;  // Of every rank of the job.
  GroupHead* head;
  u8* boxes;
  u8* messages;
  u32 box_bytes;
  u32 message_bytes;  // The room for each.
  u32 ranks;          // Of the job. Those of the `Call` are the group's.
  u32 pieces;         // Of a slice, as it is dealt.
  u16 groups;
  u16 group;
  u16 rails;
  u8 deals;  // Whether this rank's array is read, and whether it is written.
  u8 collects;
  // Whose arrays count: in a broadcast only the root's.
  Range adding_members;
  Range adding_groups;
};

// A call that a device has begun, and that waits in another library. The watchdog times it.
struct RunningCall {
  u64 since_ns;  // By the device's clock. 0 if there is none.
  u64 number;    // Its sequence number, as in `Call`.
  // These two are for a hierarchical call, whose replay can be told from another only by them.
  u64 kernel_call;
  Signature signature;
};

// Why a kernel gave up.
struct Report {
  Fault fault;
  u32 missing;
  u64 number;       // The sequence number, as in `Call`.
  u64 kernel_call;  // The channel's own count, which includes graph replays.
  Signature signatures[kMaxRanks];
  u64 sent_bytes[kMaxRanks];  // This and the next are for an exchange.
  u64 expected_bytes[kMaxRanks];
};

// A text that a rank leaves for the others on its node.
struct Note {
  u32 length;
  u8 text[kNoteBytes];
};

// One of the words that collectives/wait_log.h writes.
struct Wait {
  u32 ticks;
  u16 rank;
  u16 tag;
};

// When a GPU ran a traced call, by its own clock. Each is 0 until then.
struct GpuSpan {
  u64 began_ns;
  u64 ended_ns;
};

// One rank's part of the node's control block, which lies in shared host memory.
struct Status {
  u32 departed;
  u32 lifeline;            // Becomes kOwnerDied the moment that the process dies.
  u64 awake_ns;            // How long the host has run, for its GPU's deadlines.
  u64 timeout_ns;          // It lies here so that it can change, for the calls in a graph too.
  RunningCall running[2];  // By Target.
  Report reports[2];       // By Target.
  Note notes[4];           // By Topic.
  u64 waits[2][kLogEntries];
  GpuSpan spans[kLogEntries];
};

// A line of the user's program. It is all zeros if that is not known.
struct SourceLine {
  u32 number;
  u16 name_start;  // Of its file, in a log's `file_names`.
  u16 name_bytes;
};

// What the flight recorder knows of a call as it begins.
struct LoggedCall {
  Header header;
  SourceLine line;
  u64 began_ns;    // Since 1970, so that it means the same in every process.
  u64 replay_key;  // If it is in a graph: see collectives/wait_log.h.
  u64 span;        // If a GPU times it: the sequence number under which it does.
};

struct LogEntry {
  u64 number;
  u64 call[sizeof(LoggedCall) / sizeof(u64)];
  u64 ended_ns;  // When the host was done with it, or 0.
};

// One rank's log in the flight recorder, which keeps its latest eager calls.
struct Log {
  u64 posted;
  u64 traced;  // The last call that is in the trace. If the rank dies, a peer goes on from there.
  u64 padding[6];
  LogEntry entries[kLogEntries];
  char file_names[kFileNameBytes + 1];
};

// The one parameter of every collective kernel. Its arrays follow it, then an exchange's pairs,
// and then the arrays' axes: `Parameter` in allreduce/devices/parameter.py lays them out.
struct Call {
  Header header;
  u32 rank;
  u32 ranks;
  u32 rounds;
  u32 slice_units;
  u32 ll_slot_packs;
  u32 simple_slot_packs;
  u32 channel_bytes;
  u8 is_pinned;          // The workspaces are host memory.
  Phase phase;           // For `barrier`.
  Mark mark;             // For `mark`, and for an `unstage` that ends an NCCL call.
  u8 segmented_array;    // For the staging kernels: the index of the array that has `segments`.
  ChannelState* states;  // Channel 0's; if `is_pinned`, the others follow it.
  u8* workspaces[kMaxRanks];
  u64 offers[kMaxRanks];  // The address at which each rank can use our array, or 0: see offers.h.
  u32* abort;
  Status* statuses;
  // For each rank of the call, its local rank XOR that rank. Only a group's are not 0.
  u16 local_ranks[kMaxRanks];
  u64 probe_token;  // What `probe` or `ping` writes.

  // The staging kernels work on `units` units, from unit `offset` of the array, and on `buffer`.
  // `reduce_staged` finds this rank's slice at `own`, and it and `accumulate` put the result there.
  u8* buffer;
  u8* own;
  u64 offset;
  u32 units;
  u32 buffer_units;  // From one slice of the buffer to the next.
  u32 segments;
  u32 hop;   // For `accumulate`: how many ranks have added to the sum.
  u32 turn;  // For a hierarchical call: which of two sets of buffers its chunk takes.
  Hierarchy hierarchy;

  u16 array_count;
  // A GPU's kernels are compiled for these three.
  Op op;
  u8 source_array;   // Of an allreduce: 1 if its result goes to another array, which is then first.
  u8 has_feedback;   // The last array is then its feedback.
  u8 shares_result;  // Every rank encodes the same result, and feeds back a share of what that
                     // drops.

  // For the norm after a sum.
  u64 columns;
  float eps;
  u32 channels;  // Of the workspace.

  // Four bits for each position in the ring: its rank XOR the position. So 0 is rank order.
  u64 ring_order;

  u64 number;  // Its sequence number in the flight recorder, or 0 in a graph.
  u64 bytes;   // For `Counters`.
};

}  // namespace allreduce
