"""Reads the file of ALLREDUCE_TRACE as a viewer does."""

import json
from collections import defaultdict
from typing import NamedTuple


class Slice(NamedTuple):
    pipeline: int
    track: str
    category: str
    name: str
    start: float  # In microseconds.
    end: float | None  # None if it never ended.
    arguments: dict

    @property
    def seconds(self):
        return (self.end - self.start) / 1e6

    def holds(self, other):
        return self.start <= other.start and other.end <= self.end + 0.002


class Slices(list):
    def of(self, track, category):
        """Return the slices of one category on the tracks whose names begin so."""
        return [each for each in self if each.track.startswith(track) and each.category == category]


def read_trace(file):
    events = json.loads(file.read_text())["traceEvents"]
    tracks = {(e["pid"], e["tid"]): e["args"]["name"] for e in events if e["name"] == "thread_name"}
    slices, begun = Slices(), defaultdict(list)
    for event in events:
        key = event["pid"], event["tid"]
        if event["ph"] == "E":
            index = begun[key].pop()
            slices[index] = slices[index]._replace(end=event["ts"])
        elif event["ph"] != "M":
            start, end = event["ts"], event["ts"] + event.get("dur", 0)
            if event["ph"] == "B":
                begun[key].append(len(slices))
                end = None
            fields = event["cat"], event["name"], start, end, event.get("args", {})
            slices.append(Slice(event["pid"], tracks[key], *fields))
    return Slices(sorted(slices, key=lambda each: each.start))
