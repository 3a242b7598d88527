// The arguments and results of compiled functions, as allreduce/compiler/pytree.py defines them.
#pragma once

#include "host/operands.h"

namespace allreduce::host {

// What a call's arguments come to. Equal keys make equal `signature`s in Python.
class CallSignature {
 public:
  Key key;
  std::vector<nb::object> arrays;
  std::vector<u64> addresses;
  std::vector<nb::object> others;  // The objects that the key has by their addresses.

  // Returns whether the tree could be read.
  bool add(nb::handle tree, int depth = 0);

 private:
  bool add_array(nb::handle array);
  bool add_leaf(nb::handle leaf);
  bool add_names(nb::handle dict);
  void add_identity(nb::handle object);
};

// Turns what a traced function returned into real arrays.
struct ResultFiller {
  nb::handle placeholder;  // The class `Returned` of allreduce/compiler/trace.py.
  const std::vector<nb::object>& arguments;
  const std::vector<nb::object>& made;

  // A container is copied only if it holds a placeholder.
  nb::object filled(nb::handle tree) const;
};

}  // namespace allreduce::host
