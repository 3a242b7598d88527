// The way into the executor for a call like one that has been made before. It runs no Python.
//
// It only ever declines a call, and does so before anything has happened. Python then makes that
// call, with all its checks, waits and errors, and has it remembered. A call of an elastic pipeline
// that loses a peer is declined too, and Python then ends it at once.
#pragma once

#include "host/executor.h"
#include "host/lock.h"

namespace allreduce::host {

// Some objects that a tuple, or a caller's frame, keeps alive.
struct Items {
  PyObject* const* first;
  size_t count;

  PyObject* const* begin() const { return first; }
  PyObject* const* end() const { return first + count; }
};

inline Items items_of(const nb::tuple& tuple) {
  return {PySequence_Fast_ITEMS(tuple.ptr()), tuple.size()};
}

inline bool is_sequence(nb::handle object) {
  return PyTuple_CheckExact(object.ptr()) || PyList_CheckExact(object.ptr());
}

// These two are for what `is_sequence`.
inline size_t length_of(nb::handle sequence) {
  return PySequence_Fast_GET_SIZE(sequence.ptr());
}

inline nb::object item_of(nb::handle sequence, size_t index) {
  return nb::borrow(PySequence_Fast_GET_ITEM(sequence.ptr(), index));
}

// A call as it was given.
struct Arguments {
  Items call;  // The first fields of a `CollectiveCall`.
  Items arrays;
  nb::handle stream;
  Items counts;  // For each argument that is counts: those, or None.
};

class WarmCalls {
 public:
  // `lock` is that of the ranks' `Lifecycle`. With `is_local`, each of a call's `arrays` is a
  // list, which holds for each rank an array, a list of them, or None.
  WarmCalls(nb::handle lock, nb::iterable executors, bool is_local);

  bool run(const Arguments& arguments);
  std::optional<Handle> start(const Arguments& arguments, nb::object result,
                              const Shared<SideStreams>& own_streams = {});

  // Makes a call of a lone rank that is planned already, on its arrays' current stream.
  bool run_prepared(nb::handle prepared, const std::vector<u64>& addresses, Stream stream);

  // These two need the lock to be held. `made` are the `RankCall`s of a call that has just run.
  void remember(const Arguments& arguments, nb::handle made);
  void close();

  // Holds the ranks for one call, unless they are busy or closed, or this thread may not use them.
  class Turn {
   public:
    explicit Turn(WarmCalls& owner);
    Turn(const Turn&) = delete;
    ~Turn();
    explicit operator bool() const { return is_taken_; }

   private:
    WarmCalls& owner_;
    bool is_locked_ = false, is_taken_ = false;
  };

 private:
  struct Entry {
    struct Rank {
      Weak<PreparedCall> prepared;  // The planner's cache decides how long it is good for.
      std::vector<u64> stand_in_addresses;
    };
    std::vector<Rank> ranks;
    std::vector<u64> checked_offsets;  // As `offsets` gave them, when Python last checked.
    std::vector<nb::object> fields;    // Of the call. The key has some by their addresses.
  };

  bool bind(const Arguments& arguments, bool in_background);
  bool run_bound();
  bool read(const Arguments& arguments);
  bool read_operand(size_t rank, nb::handle operand);
  bool read_one_a_rank(nb::handle list);
  bool read_each(size_t rank, Items arrays);
  bool take_plans(const Entry& entry, bool in_background);
  void drop_unused_array(size_t rank, const PreparedCall& prepared);
  bool cut_exchanges(Items counts);
  bool read_counts(nb::handle given, size_t rank, Counts& counts) const;
  bool are_apart(const Entry& entry);
  bool choose_streams(nb::handle stream);
  bool choose_stream(size_t rank, nb::handle stream);
  std::vector<u64> offsets() const;
  void drop_arguments();

  template <class Work>
  auto failing_on_error(Work work) -> std::optional<decltype(work())>;

  const Shared<Lock> lock_;
  const bool is_local_;
  const OwnProcess process_;
  WarmCache<Entry> cache_;

  // The call that is being made. It has no ranks once they are closed.
  RankCalls calls_;
  Key key_;
  std::vector<std::vector<ArrayView>> views_;  // By rank.
  std::vector<Span> spans_;
  std::vector<Extent> extents_;
  std::vector<Counts> counts_;
  bool has_any_length_ = false;  // Whether the key leaves out the arrays' lengths.
};

}  // namespace allreduce::host
