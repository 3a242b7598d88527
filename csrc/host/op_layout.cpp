// The structs of ops/parameters.h, as allreduce/devices/layout.py offers them.
//
// Some of their arrays have a length for each kernel. Here those have the greatest, and `narrowed`
// cuts out the elements that a kernel lacks. These are whole words, so no padding changes.
#define ALLREDUCE_OPERANDS 64
#define ALLREDUCE_AXES 64

#include <algorithm>
#include <vector>

#include "host/module.h"
#include "host/structs.h"
#include "ops/parameters.h"

namespace allreduce::host {
namespace {

using namespace ops;

// Notes which words of a struct a kernel of some size has.
class Narrower {
 public:
  template <class Struct>
  Narrower(const Struct& whole, size_t operands, size_t axes)
      : start_(reinterpret_cast<const char*>(&whole)),
        bytes_(sizeof(Struct)),
        operands_(operands),
        axes_(axes),
        is_cut_(bytes_ / sizeof(u64) + 1) {
    if (operands > kOperands || axes > kAxes) throw nb::value_error("the kernel is too large");
    narrow(whole);
  }

  nb::bytes rest() const {
    std::string kept;
    for (size_t offset = 0; offset < bytes_; offset += sizeof(u64)) {
      if (is_cut_[offset / sizeof(u64)]) continue;
      kept.append(start_ + offset, std::min(sizeof(u64), bytes_ - offset));
    }
    return nb::bytes(kept.data(), kept.size());
  }

 private:
  void narrow(const TensorIterator& iterator) {
    cut(iterator.extents, axes_);
    cut(iterator.strides, axes_);
    for (size_t axis = 0; axis < axes_; ++axis)
      cut(iterator.strides[axis], operands_);
  }

  void narrow(const ReduceSettings& settings) { narrow(settings.reduced); }
  void narrow(const RowSettings& settings) { cut(settings.steps, operands_); }

  void narrow(const RopeSettings& settings) {
    cut(settings.head_steps, operands_);
    cut(settings.partner_steps, operands_);
  }

  void narrow(const MatVecSettings& settings) {
    cut(settings.row_steps, operands_);
    cut(settings.output_steps, operands_);
  }

  template <class Struct>
  void narrow(const Struct&) {
    static_assert(sizeof(Struct) < kOperands * sizeof(u64), "say which of its arrays vary");
  }

  template <class Element, size_t kLength>
  void cut(const Element (&array)[kLength], size_t length) {
    static_assert(alignof(Element) == sizeof(u64));
    std::fill(word_at(array + length), word_at(array + kLength), true);
  }

  std::vector<bool>::iterator word_at(const void* address) {
    return is_cut_.begin() + (static_cast<const char*>(address) - start_) / sizeof(u64);
  }

  const char* const start_;
  const size_t bytes_, operands_, axes_;
  std::vector<bool> is_cut_;
};

// Binds a struct that a kernel takes as a parameter.
template <class Struct>
StructClass<Struct> parameter(nb::module_& module, const char* name) {
  StructClass<Struct> bound(module, name);
  module.def("narrowed", [](const Struct& whole, size_t operands, size_t axes) {
    return Narrower(whole, operands, axes).rest();
  });
  return bound;
}

void bind_parts(nb::module_& module) {
  StructClass<Divisor>(module, "Divisor")
      .field("value", &Divisor::value)
      .field("multiplier", &Divisor::multiplier)
      .field("shift", &Divisor::shift);
  StructClass<LookupAxis>(module, "LookupAxis")
      .field("extent", &LookupAxis::extent)
      .field("stride", &LookupAxis::stride);
  StructClass<HeadSteps>(module, "HeadSteps")
      .field("token", &HeadSteps::token)
      .field("head", &HeadSteps::head)
      .field("element", &HeadSteps::element);
  parameter<TensorIterator>(module, "TensorIterator")
      .field("count", &TensorIterator::count)
      .field("extents", &TensorIterator::extents)
      .field("strides", &TensorIterator::strides);
}

void bind_settings(nb::module_& module) {
  parameter<MapSettings>(module, "MapSettings").field("lookup", &MapSettings::lookup);
  parameter<BlockSettings>(module, "BlockSettings")
      .field("lookup", &BlockSettings::lookup)
      .field("step", &BlockSettings::step);
  parameter<ReduceSettings>(module, "ReduceSettings")
      .field("reduced", &ReduceSettings::reduced)
      .field("part_packs", &ReduceSettings::part_packs)
      .field("divisor", &ReduceSettings::divisor);
  parameter<RowSettings>(module, "RowSettings")
      .field("steps", &RowSettings::steps)
      .field("packs", &RowSettings::packs)
      .field("columns", &RowSettings::columns)
      .field("eps", &RowSettings::eps);
  parameter<RopeSettings>(module, "RopeSettings")
      .field("log2_ratio", &RopeSettings::log2_ratio)
      .field("frequency_step", &RopeSettings::frequency_step)
      .field("head_steps", &RopeSettings::head_steps)
      .field("partner_steps", &RopeSettings::partner_steps)
      .field("heads", &RopeSettings::heads)
      .field("lookups", &RopeSettings::lookups);
  parameter<SortSettings>(module, "SortSettings")
      .field("steps", &SortSettings::steps)
      .field("columns", &SortSettings::columns)
      .field("kept", &SortSettings::kept)
      .field("run", &SortSettings::run)
      .field("descending", &SortSettings::descending);
  parameter<FwhtSettings>(module, "FwhtSettings").field("scale", &FwhtSettings::scale);
  parameter<MatVecSettings>(module, "MatVecSettings")
      .field("lookup", &MatVecSettings::lookup)
      .field("row_steps", &MatVecSettings::row_steps)
      .field("output_steps", &MatVecSettings::output_steps)
      .field("x_step", &MatVecSettings::x_step)
      .field("weight_step", &MatVecSettings::weight_step)
      .field("weights_ends", &MatVecSettings::weights_ends)
      .field("outputs", &MatVecSettings::outputs)
      .field("first_outputs", &MatVecSettings::first_outputs)
      .field("columns", &MatVecSettings::columns)
      .field("rows", &MatVecSettings::rows)
      .field("share", &MatVecSettings::share);
  parameter<AttentionSettings>(module, "AttentionSettings")
      .field("result", &AttentionSettings::result)
      .field("queries", &AttentionSettings::queries)
      .field("keys", &AttentionSettings::keys)
      .field("values", &AttentionSettings::values)
      .field("group", &AttentionSettings::group)
      .field("parts", &AttentionSettings::parts)
      .field("part_step", &AttentionSettings::part_step)
      .field("tokens", &AttentionSettings::tokens)
      .field("context", &AttentionSettings::context)
      .field("dim", &AttentionSettings::dim)
      .field("causal", &AttentionSettings::causal)
      .field("log2_scale", &AttentionSettings::log2_scale);
  parameter<ConvolutionSettings>(module, "ConvolutionSettings")
      .field("result_steps", &ConvolutionSettings::result_steps)
      .field("input_steps", &ConvolutionSettings::input_steps)
      .field("weight_steps", &ConvolutionSettings::weight_steps)
      .field("stride", &ConvolutionSettings::stride)
      .field("padding", &ConvolutionSettings::padding)
      .field("dilation", &ConvolutionSettings::dilation)
      .field("tap_period", &ConvolutionSettings::tap_period)
      .field("spacing", &ConvolutionSettings::spacing)
      .field("taps", &ConvolutionSettings::taps)
      .field("channels_in", &ConvolutionSettings::channels_in)
      .field("channels_out", &ConvolutionSettings::channels_out)
      .field("positions_in", &ConvolutionSettings::positions_in)
      .field("positions_out", &ConvolutionSettings::positions_out);
}

}  // namespace

void bind_op_layout(nb::module_& module) {
  module.attr("MAX_ROPE_PARTS") = kMaxRopeParts;
  module.attr("TILE_FETCHERS") = kTileFetchers;
  module.attr("MAX_SHARE") = kMaxShare;
  module.attr("MAX_MATRICES") = kMaxMatrices;
  bind_parts(module);
  bind_settings(module);
}

}  // namespace allreduce::host
