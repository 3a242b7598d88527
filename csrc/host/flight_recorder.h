// The flight recorder's log of a rank's calls: one process appends to it, and the others read it
// without locks. allreduce/fault/flight_recorder.py has the rest.
#pragma once

#include <cstddef>

#include "platform/platform.h"

namespace allreduce {

constexpr int kEntryWords = sizeof(LoggedCall) / sizeof(u64);

inline u64 wall_clock_ns() {
  timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  return now.tv_sec * u64{1'000'000'000} + now.tv_nsec;
}

// Returns the call's sequence number, counted from 1.
inline u64 append(Log& log, const LoggedCall& call) {
  const auto words = bit_cast<Several<u64, kEntryWords>>(call);
  const u64 number = log.posted + 1;
  LogEntry& entry = log.entries[number % kLogEntries];
  store_word(&entry.number, 0);
  for (int i = 0; i < kEntryWords; ++i) {
    store_word(&entry.call[i], words[i]);
  }
  store_word(&entry.ended_ns, 0);
  store_word(&entry.number, number);
  store_word(&log.posted, number);
  return number;
}

// Says of a call that is still open that the GPU will time it.
inline void set_span(Log& log, u64 number) {
  constexpr int kWord = offsetof(LoggedCall, span) / sizeof(u64);
  store_word(&log.entries[number % kLogEntries].call[kWord], number);
}

// Ends the last calls, as far back as they are open.
inline void end_calls(Log& log) {
  const u64 now_ns = wall_clock_ns();
  for (u64 number = log.posted; number; --number) {
    LogEntry& entry = log.entries[number % kLogEntries];
    if (entry.ended_ns) return;
    store_word(&entry.ended_ns, now_ns);
  }
}

struct FoundCall : LoggedCall {
  u64 ended_ns;
};

// False if the call is not logged yet, or so long ago that its entry has been reused.
inline bool look_up(const Log& log, u64 number, FoundCall& found) {
  const LogEntry& entry = log.entries[number % kLogEntries];
  if (load_word(&entry.number) != number) return false;
  Several<u64, kEntryWords> words;
  for (int i = 0; i < kEntryWords; ++i) {
    words[i] = load_word(&entry.call[i]);
  }
  found = {bit_cast<LoggedCall>(words), load_word(&entry.ended_ns)};
  return load_word(&entry.number) == number;
}

}  // namespace allreduce
