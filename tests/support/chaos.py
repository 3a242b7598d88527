"""The record of kills and stalls, which ends a test run's output."""

from collections import Counter

FAULTS = ("kill", "long stall", "short stall")


def summarise(reports):
    """Yield a line for each device. A trial records "begun", then what `test_chaos.judge` says."""
    records = [record for report in reports for record in report.user_properties]
    begun = Counter(device for name, device in records if name == "begun")
    verdicts = [verdict for name, verdict in records if name == "verdict"]
    for device in sorted(begun):
        own = [verdict for verdict in verdicts if verdict["device"] == device]
        unfinished = f"{begun[device] - len(own)} hung or crashed"
        yield f"chaos on the {device.upper()}: {'; '.join([*_phrases(own), unfinished])}"


def _phrases(verdicts):
    def slowest(key, faults):
        return max((each[key] for each in verdicts if each["fault"] in faults), default=0)

    faults = Counter(verdict["fault"] for verdict in verdicts)
    paths = Counter(path for verdict in verdicts for path in verdict["paths"])
    problems = Counter(problem for verdict in verdicts for problem in verdict["problems"])
    return [
        ", ".join(f"{faults[fault]} {fault}s" for fault in FAULTS),
        "by " + ", ".join(f"{path} {count}" for path, count in sorted(paths.items())),
        f"{sum(verdict['calls'] for verdict in verdicts):,} calls verified",
        f"slowest detection {slowest('detection', ['kill']):.2f} s of a kill, "
        f"{slowest('detection', ['long stall']):.2f} s of a stall",
        f"slowest close {slowest('closing', FAULTS):.2f} s",
        ", ".join(f"{count} x {name}" for name, count in problems.items()) or "0 wrong",
    ]
