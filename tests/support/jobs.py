"""Jobs for a planner's process to import, which do what a real one does only by mishap."""

import os
import time
from dataclasses import dataclass
from pathlib import Path


class Pid:
    def run(self):
        print("a solver's chatter")
        return os.getpid()


@dataclass
class Spins:
    pid_file: Path

    def run(self):
        (draft := self.pid_file.with_suffix(".draft")).write_text(str(os.getpid()))
        draft.rename(self.pid_file)
        deadline = time.monotonic() + 300
        while time.monotonic() < deadline:
            pass


@dataclass
class Raises:
    text: str

    def run(self):
        raise KeyError(self.text)


class Dies:
    def run(self):
        os._exit(7)
