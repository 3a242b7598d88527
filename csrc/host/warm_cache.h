// How a warm call is recognised: by a key of all that Python's checks and plans depended on.
#pragma once

#include <unordered_map>
#include <vector>

#include "host/python.h"

namespace allreduce::host {

class Key {
 public:
  Key() { words_.reserve(kUsualWords); }

  void clear() { words_.clear(); }
  void add(u64 word) { words_.push_back(word); }
  size_t size() const { return words_.size(); }
  void erase(size_t first, size_t end) {
    words_.erase(words_.begin() + first, words_.begin() + end);
  }
  size_t bytes() const { return words_.size() * sizeof(u64); }
  bool operator==(const Key& other) const { return words_ == other.words_; }

  size_t hash() const {
    u64 sum = 0, factor = 0x9E3779B97F4A7C15;  // No product waits for another, as in a hash chain.
    for (const u64 word : words_)
      sum += word * (factor += 0x2545F4914F6CDD1E);
    return sum ^ sum >> 32;
  }

  // Adds None, a bool, int, float or str, or a tuple of them. False for all else, subclasses too:
  // only Python can tell what those mean.
  bool add_value(nb::handle value, int depth = 0);

 private:
  static constexpr size_t kUsualWords = 64;

  std::vector<u64> words_;
};

// What Python has found out about calls, by their keys. It starts anew when it is full.
template <class Entry>
class WarmCache {
 public:
  // The entry is valid until the next `put` or `clear`.
  Entry* find(const Key& key) {
    const auto found = entries_.find(key);
    return found == entries_.end() ? nullptr : &found->second;
  }

  void put(const Key& key, Entry entry) {
    if (Entry* const known = find(key)) return std::swap(*known, entry);
    Entries dropped;  // Freed last, since a finalizer may call back.
    if (entries_.size() >= kMaxEntries || key_bytes_ > kMaxKeyBytes) dropped = take_all();
    entries_.emplace(key, std::move(entry));
    key_bytes_ += key.bytes();
  }

  void clear() { take_all(); }

 private:
  static constexpr size_t kMaxEntries = 4096;
  static constexpr size_t kMaxKeyBytes = 4 << 20;

  struct Hash {
    size_t operator()(const Key& key) const { return key.hash(); }
  };
  using Entries = std::unordered_map<Key, Entry, Hash>;

  Entries take_all() {
    key_bytes_ = 0;
    return std::exchange(entries_, {});
  }

  Entries entries_;
  size_t key_bytes_ = 0;
};

inline bool Key::add_value(nb::handle value, int depth) {
  constexpr int kMaxDepth = 4;
  PyObject* const object = value.ptr();
  add(reinterpret_cast<u64>(Py_TYPE(object)));
  if (value.is_none()) return true;
  if (PyUnicode_CheckExact(object) && PyUnicode_IS_COMPACT_ASCII(object)) {
    const size_t length = PyUnicode_GET_LENGTH(object);
    add(length);
    const u8* const text = PyUnicode_1BYTE_DATA(object);
    u64 word = 0;
    for (size_t index = 0; index < length; ++index) {
      word = word << 8 | text[index];
      if (index % sizeof(word) == sizeof(word) - 1) add(word);
    }
    add(word);
    return true;
  }
  if (PyLong_CheckExact(object) || PyBool_Check(object)) {
    int overflow;
    add(PyLong_AsLongLongAndOverflow(object, &overflow));
    return !overflow;
  }
  if (PyFloat_CheckExact(object)) {
    add(bit_cast<u64>(PyFloat_AS_DOUBLE(object)));
    return true;
  }
  if (!PyTuple_CheckExact(object) || depth == kMaxDepth) return false;
  add(PyTuple_GET_SIZE(object));
  for (const nb::handle item : nb::borrow<nb::tuple>(value)) {
    if (!add_value(item, depth + 1)) return false;
  }
  return true;
}

}  // namespace allreduce::host
