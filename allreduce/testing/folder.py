"""The files of a job, in a folder that only its user can enter."""

from pathlib import Path


class Folder:
    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self.socket = self.path / "socket"
        self.lock = self.path / "lock"
        self.output = self.path / "output"

    def stacks(self, rank: int) -> Path:
        return self.path / f"stacks-{rank}"
