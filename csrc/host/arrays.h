// Reads NumPy, CuPy and PyTorch arrays and their streams, with no Python frame.
//
// Nothing here raises for a bad argument. It says that it cannot read it, and the call then goes
// through allreduce/arrays.py, which has the errors.
#pragma once

#include <optional>

#include "host/driver.h"
#include "host/warm_cache.h"

namespace allreduce::host {

// A class of arrays that allreduce/arrays.py has registered.
struct ArrayType;

const ArrayType* find_array_type(nb::handle kind);

Stream current_stream(const ArrayType& type, int gpu);

// The handle of a CuPy or PyTorch stream, or the handle itself.
std::optional<Stream> read_stream(nb::handle stream);

constexpr int kOnCpu = -1;

// Where an array lies.
struct ArrayView {
  const ArrayType* type;
  int gpu;
  u32 itemsize;
  u64 address;
  u64 bytes;    // Of its elements.
  u64 start;    // Its lowest byte.
  u64 end;      // The one after its highest, or `start` if it has none.
  u64 entries;  // Along its first axis, or 1 if it has none.
  bool is_contiguous;
  bool may_be_complex;
  u32 first_axis_word, axis_words;  // Where its key has its axes.
};

// Reads an array, and adds to `key` its library, device, dtype, shape and strides, and whether it
// can be written. Its alignment is left to the caller.
std::optional<ArrayView> read_array(nb::handle array, Key& key);

// The same, but the key leaves out the shape and strides of a contiguous array.
std::optional<ArrayView> read_array_of_any_length(nb::handle array, Key& key);

// The bytes from an array's lowest to its highest.
struct Span {
  u64 start, end;
  bool is_written;
};

// Whether one that is written meets another. This sorts them.
bool may_overlap(std::vector<Span>& spans);

}  // namespace allreduce::host
