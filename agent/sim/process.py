"""Starts, watches and ends the real processes that play daemons, servers and clients."""

import os
import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(kw_only=True)
class Process:
    pid: int
    started: int
    """With `pid`, names one process for good, so that a reused pid is never signalled."""

    @property
    def run_state(self) -> str:
        state, started = _stat(self.pid)
        return state if started == self.started else "X"

    @property
    def alive(self) -> bool:
        return self.run_state not in "ZX"

    def signal(self, number: int) -> None:
        if self.alive:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        self.signal(signal.SIGKILL)
        while self.alive:
            time.sleep(0.002)
        with suppress(ChildProcessError):
            if self.run_state == "Z":
                os.waitpid(self.pid, os.WNOHANG)


def start_time(pid: int) -> int:
    return _stat(pid)[1]


def spawn(argv: Sequence[str], env: Mapping[str, str]) -> int:
    """Starts a program that holds none of our streams and survives us."""
    quiet = [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_RDWR, 0) for stream in range(3)]
    return os.posix_spawnp(argv[0], list(argv), env, file_actions=quiet, setpgroup=0)


def _stat(pid: int) -> tuple[str, int]:
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return "X", 0
    return fields[0].decode(), int(fields[19])
