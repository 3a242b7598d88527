// Finds the line of the user's program that a call comes from, quickly enough for every call.
#pragma once

#include "host/python.h"

namespace allreduce::host {

// The names of the files that this process has made calls from, end to end. It only grows, and each
// log copies as much of it as its calls need.
inline char file_names[kFileNameBytes];

// The innermost line of this thread that is not a library's. It needs the GIL.
SourceLine caller_line();

// Takes a `Line` of allreduce/tracing_state.py.
SourceLine read_line(nb::handle line);

// For a scope, this thread makes its calls on behalf of a line that its stack does not show.
class OnBehalfOf {
 public:
  explicit OnBehalfOf(SourceLine line) : outer_(std::exchange(current, line)) {}
  OnBehalfOf(const OnBehalfOf&) = delete;
  ~OnBehalfOf() { current = outer_; }

  static inline thread_local SourceLine current = {};

 private:
  const SourceLine outer_;
};

}  // namespace allreduce::host
