// The flight recorder's log of a rank's calls: one process appends to it, and the others read it
// without locks. allreduce/fault/flight_recorder.py has the rest.
#pragma once

#include "platform/platform.h"

namespace allreduce {

constexpr int kEntryWords = sizeof(Header) / sizeof(u64);
static_assert(sizeof(LogEntry::header) == sizeof(Header));

// Returns the call's sequence number, counted from 1.
inline u64 append(Log& log, const Header& header) {
  const auto words = bit_cast<Several<u64, kEntryWords>>(header);
  const u64 number = log.posted + 1;
  LogEntry& entry = log.entries[number % kLogEntries];
  store_word(&entry.number, 0);
  for (int i = 0; i < kEntryWords; ++i) {
    store_word(&entry.header[i], words[i]);
  }
  store_word(&entry.number, number);
  store_word(&log.posted, number);
  return number;
}

// False if the call is not logged yet, or so long ago that its entry has been reused.
inline bool look_up(const Log& log, u64 number, Header& header) {
  const LogEntry& entry = log.entries[number % kLogEntries];
  if (load_word(&entry.number) != number) return false;
  Several<u64, kEntryWords> words;
  for (int i = 0; i < kEntryWords; ++i) {
    words[i] = load_word(&entry.header[i]);
  }
  header = bit_cast<Header>(words);
  return load_word(&entry.number) == number;
}

}  // namespace allreduce
