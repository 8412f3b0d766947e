"""Notices at once what must not wait for a resync: a daemon's death, and a critical XID."""

import os
import subprocess
import time
from collections.abc import Collection, Sequence

from agent.model.facts import Facts
from agent.node import processes

RESTART_SECONDS = 10.0


class Deaths:
    def __init__(self) -> None:
        self.descriptors: dict[int, tuple[str, ...]] = {}
        """For each daemon, a descriptor that turns readable at its end, and its GPUs."""
        self.missed = False
        """A daemon ended before it could be watched."""

    def watch(self, facts: Facts | None) -> None:
        self.close()
        for daemon in filter(facts.is_ours, facts.daemons) if facts else ():
            if facts and (descriptor := processes.handle(daemon.process)) is not None:
                self.descriptors[descriptor] = facts.gpus_of(daemon)
            elif daemon.process.started and not processes.is_alive(daemon.process):
                self.missed = True

    def bereft(self) -> list[str]:
        """The GPUs whose daemon has ended."""
        return [gpu for ended in processes.readable(self.descriptors, 0) for gpu in self.descriptors[ended]]

    def close(self) -> None:
        for descriptor in self.descriptors:
            os.close(descriptor)
        self.descriptors, self.missed = {}, False


class Xids:
    """The watcher is a process of its own, since it keeps NVML loaded. It prints a UUID and an XID a line."""

    def __init__(self) -> None:
        self._watcher: subprocess.Popen[bytes] | None = None
        self._subject: object = None
        self._started = -RESTART_SECONDS

    @property
    def descriptors(self) -> list[int]:
        return [self._watcher.stdout.fileno()] if self._watcher and self._watcher.stdout else []

    def watch(self, command: Sequence[str] | None, gpus: Collection[str], driver: str | None) -> None:
        subject = (command, gpus, driver) if command and gpus else None
        if subject != self._subject:
            self.close()
            self._subject, self._started = subject, -RESTART_SECONDS
        if command and subject and not self._watcher and time.monotonic() > self._started + RESTART_SECONDS:
            self._started = time.monotonic()
            self._watcher = subprocess.Popen([*command, *gpus], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def raised(self, ignored: Collection[int]) -> dict[str, int]:
        text = ""
        while ready := processes.readable(self.descriptors, 0):
            if not (chunk := os.read(ready.pop(), 1 << 16)):
                self.close()
            text += chunk.decode(errors="replace")
        events = (line.partition(" ") for line in text.splitlines())
        return {gpu: int(xid) for gpu, _, xid in events if xid.isdecimal() and int(xid) not in ignored}

    def close(self) -> None:
        if watcher := self._watcher:
            self._watcher = None
            watcher.kill()
            processes.wait_for(lambda: watcher.poll() is not None, 1)
            for stream in filter(None, (watcher.stdin, watcher.stdout)):
                stream.close()
