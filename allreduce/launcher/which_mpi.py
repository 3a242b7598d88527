"""A script that prints the vendor and the file of the MPI library that mpi4py loads."""

import json
import os
from pathlib import Path

import mpi4py


def main() -> None:
    mpi4py.rc.initialize = False
    from mpi4py import MPI

    lines = Path("/proc/self/maps").read_bytes().splitlines()
    mapped = (os.fsdecode(line.split(maxsplit=5)[-1]) for line in lines)
    libraries = (file for file in mapped if Path(file).name.startswith("libmpi"))
    print(json.dumps([MPI.get_vendor()[0], next(libraries, None)]))


if __name__ == "__main__":
    main()
