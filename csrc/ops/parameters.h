// The parameters of the ops' kernels, which host/op_layout.cpp shows to Python. Strides and steps
// count bytes.
#pragma once

#include "layout.h"

namespace allreduce::ops {

constexpr int kOperands = ALLREDUCE_OPERANDS;
constexpr int kAxes = ALLREDUCE_AXES;

// A number, and the constants with which `divide` divides by it.
struct Divisor {
  u64 value;
  u64 multiplier;
  u64 shift;
};

// Where each operand lies for each item of work: their broadcast and merged axes, fastest first.
struct TensorIterator {
  u64 count;
  Divisor extents[kAxes];
  i64 strides[kAxes][kOperands];
};

// The axis along which an array of indices chooses.
struct LookupAxis {
  u64 extent;
  i64 stride;
};

struct MapSettings {
  LookupAxis lookup;
};

struct BlockSettings {
  LookupAxis lookup;
  i64 step;  // Of the dense operand's elements.
};

struct ReduceSettings {
  TensorIterator reduced;  // The packs of one result.
  u64 part_packs;
  float divisor;
};

struct RowSettings {
  i64 steps[kOperands];  // From pack to pack.
  u64 packs;
  float columns;
  float eps;
};

constexpr int kMaxRopeParts = 3;

struct RopeSettings {
  double log2_ratio;  // Of one pair's frequency to that of the pair before.
  i64 frequency_step;
  i64 head_steps[kOperands];
  i64 partner_steps[kOperands];
  u64 heads[kMaxRopeParts];  // Of each part, as is the next.
  LookupAxis lookups[kMaxRopeParts];
};

struct SortSettings {
  i64 steps[2];
  u32 columns;
  u32 kept;  // Of each run, from its start.
  u32 run;   // The length of those that are merged.
  u32 descending;
};

struct FwhtSettings {
  float scale;
};

constexpr int kTileFetchers = 2;  // Warps. One cannot start copies as quickly as they are done.
constexpr int kMaxShare = 128;
constexpr int kMaxMatrices = 3;

struct MatVecSettings {
  LookupAxis lookup;
  i64 row_steps[kOperands];
  i64 output_steps[kOperands];
  i64 x_step;  // From column to column, as is the next.
  i64 weight_step;
  i64 weights_ends[kMaxMatrices];   // From their first element to the end of the highest.
  u64 outputs[kMaxMatrices];        // Of each part.
  u64 first_outputs[kMaxMatrices];  // Where the counter comes to each part.
  u64 columns;
  u32 rows;
  u32 share;  // The lines of a row group.
};

struct HeadSteps {
  i64 token;
  i64 head;
  i64 element;
};

struct AttentionSettings {
  HeadSteps result;
  HeadSteps queries;
  HeadSteps keys;
  HeadSteps values;
  Divisor group;  // The query heads of a KV head.
  Divisor parts;
  i64 part_step;
  i32 tokens;
  i32 context;
  i32 dim;
  i32 causal;
  float log2_scale;  // The scale, for powers of 2.
};

struct ConvolutionSettings {
  i64 result_steps[2];
  i64 input_steps[2];
  i64 weight_steps[3];
  Divisor stride;
  i64 padding;
  i64 dilation;
  i64 tap_period;  // Between the taps that reach one position.
  i64 spacing;     // Of a thread's positions, in strides.
  i64 taps;
  i64 channels_in;
  i64 channels_out;
  i64 positions_in;
  i64 positions_out;
};

}  // namespace allreduce::ops
