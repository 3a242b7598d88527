"""The file in which `allreduce tune` keeps its tables, one for each hardware and rank count."""

import platform
from pathlib import Path


def processor_name() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()
