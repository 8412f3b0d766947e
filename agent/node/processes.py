"""Names, watches and signals processes. Every pid is checked against its start time first."""

import os
import select
import signal
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from agent.model.hardware import Process
from agent.model.problems import NodeError


def pids() -> Iterator[int]:
    return iter(psutil.pids())


def proc_file(pid: int, name: str) -> bytes | None:
    """Without psutil's cost, since every process on the node is read this way."""
    try:
        descriptor = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)
    except OSError:
        return None
    try:
        return os.read(descriptor, 1 << 16)
    except OSError:
        return None
    finally:
        os.close(descriptor)


def _status(pid: int) -> tuple[bool, int] | None:
    """Whether it has ended, and its start in ticks. psutil's start time moves with the wall clock."""
    fields = (proc_file(pid, "stat") or b"").rpartition(b")")[2].split()
    if not fields:
        return None
    # A process whose first thread has exited shows as a zombie while its other threads work on.
    return fields[0] in b"ZX" and int(fields[17]) <= 1, int(fields[19])


def identify(pid: int) -> Process | None:
    """None for a zombie. A pid that cannot be seen from here has no start time."""
    status = _status(pid)
    if status is None:
        return Process(pid)
    ended, started = status
    try:
        process = psutil.Process(pid)
        return None if ended else Process(pid, started, _text(process.name()), process.uids().real)
    except psutil.NoSuchProcess:
        return None
    except psutil.AccessDenied:
        return Process(pid, started)


def _text(raw: str) -> str:
    """Fit for JSON. The kernel cuts a name at 15 bytes, also in the middle of a character."""
    return os.fsencode(raw).decode(errors="replace")


def is_alive(process: Process) -> bool:
    return process.started is not None and _status(process.pid) == (False, process.started)


def age(process: Process) -> float:
    """In seconds."""
    return time.clock_gettime(time.CLOCK_BOOTTIME) - (process.started or 0) / os.sysconf("SC_CLK_TCK")


def has_no_socket(process: Process) -> bool:
    """False where that cannot be seen."""
    try:
        return not any(link.is_socket() for link in Path(f"/proc/{process.pid}/fd").iterdir())
    except OSError:
        return False


def parent(pid: int) -> int | None:
    try:
        return psutil.Process(pid).ppid()
    except psutil.Error:
        return None


def arguments(pid: int) -> list[str]:
    return os.fsdecode(proc_file(pid, "cmdline") or b"").rstrip("\0").split("\0")


def environment(pid: int) -> dict[str, str] | None:
    try:
        return {name: _text(value) for name, value in psutil.Process(pid).environ().items()}
    except (psutil.Error, OSError):
        return None


def handle(process: Process) -> int | None:
    """A descriptor that turns readable when the process ends. None if it has, or before Linux 5.3."""
    try:
        descriptor = os.pidfd_open(process.pid)
    except OSError:
        return None
    if is_alive(process):
        return descriptor
    os.close(descriptor)
    return None


def send(process: Process, number: signal.Signals) -> None:
    if process.pid in (1, os.getpid()):
        raise NodeError(
            "cannot-signal", f"the agent will not signal {process}", "run it with the host's pids"
        )
    descriptor = handle(process)
    try:
        with suppress(ProcessLookupError):
            if descriptor is not None:
                signal.pidfd_send_signal(descriptor, number)
            elif is_alive(process):
                os.kill(process.pid, number)
    except PermissionError:
        raise NodeError("cannot-signal", f"cannot signal {process}", "run the agent as root") from None
    finally:
        if descriptor is not None:
            os.close(descriptor)


def end(victims: Collection[Process], grace: float) -> None:
    """SIGTERM, then SIGKILL for those that outlast `grace` seconds."""
    for number, patience in ((signal.SIGTERM, grace), (signal.SIGKILL, 10)):
        for victim in victims:
            send(victim, number)
        if wait_for(lambda: not any(map(is_alive, victims)), patience):
            return
    left = ", ".join(str(victim) for victim in victims if is_alive(victim))
    raise NodeError("process-stuck", f"{left} outlived SIGKILL", "it is stuck in the driver; reboot the node")


def wait_for(condition: Callable[[], object], seconds: float) -> bool:
    deadline, pause = time.monotonic() + seconds, 0.001
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(pause)
        pause = min(pause * 1.3, 0.05)
    return True


def readable(descriptors: Collection[int], seconds: float) -> set[int]:
    poller = select.poll()
    for descriptor in descriptors:
        poller.register(descriptor, select.POLLIN)
    return {descriptor for descriptor, _ in poller.poll(max(seconds, 0) * 1000)}
