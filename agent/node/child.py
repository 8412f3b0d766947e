"""Runs a function in a child process that can be given up on.

NVML calls can hang in the kernel, a loaded NVML outlives a driver upgrade, and an open one keeps the driver
from unloading. So the agent's own process never loads it.
"""

import fcntl
import gc
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn, TypeVar

import msgspec

from agent.node.processes import readable, wait_for

T = TypeVar("T")

_MOST_STUCK = 3
_stuck: set[int] = set()


def in_child(function: Callable[[], T], result: type[T], seconds: float) -> T:
    """Raises `TimeoutError` if it hangs, and `ChildProcessError` if it crashes."""
    _stuck.difference_update([pid for pid in _stuck if _reaped(pid)])
    if len(_stuck) >= _MOST_STUCK:
        raise TimeoutError
    reading, writing = os.pipe()
    try:
        if not (pid := os.fork()):
            _serve(function, writing, seconds)
    except OSError:
        os.close(reading)
        raise
    finally:
        os.close(writing)
    try:
        reply = _read_line(reading, time.monotonic() + seconds)
    finally:
        os.close(reading)
        if not _reaped(pid):
            with suppress(ProcessLookupError):  # Where SIGCHLD is ignored, the kernel reaps it.
                os.kill(pid, signal.SIGKILL)
        if not wait_for(lambda: _reaped(pid), 1):
            _stuck.add(pid)
    if not reply.endswith(b"\n"):
        raise ChildProcessError("it crashed")
    if not reply.startswith(b"="):
        raise ChildProcessError(reply.decode(errors="replace").strip())
    return msgspec.json.decode(reply[1:], type=result)


def _serve(function: Callable[[], object], pipe: int, seconds: float) -> NoReturn:
    try:
        # If the agent is killed, a call that returns late must not go on to change a GPU.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, seconds + 1)
        # A child that is stuck must hold neither the agent's lock, nor its sockets, nor its output.
        gc.disable()
        signal.set_wakeup_fd(-1)
        pipe = fcntl.fcntl(pipe, fcntl.F_DUPFD, 3)  # It is a standard stream if those were closed.
        null = os.open(os.devnull, os.O_RDWR)
        for stream in range(3):
            os.dup2(null, stream)
        os.closerange(3, pipe)
        os.closerange(pipe + 1, min(os.sysconf("SC_OPEN_MAX"), 1 << 16))
        try:
            reply = b"=" + msgspec.json.encode(function())
        except Exception as failure:
            reply = repr(failure).encode()
        with os.fdopen(pipe, "wb") as file:
            file.write(reply + b"\n")
    finally:
        os._exit(0)


def _read_line(pipe: int, deadline: float) -> bytes:
    reply = b""
    while not reply.endswith(b"\n"):
        if not readable([pipe], deadline - time.monotonic()):
            raise TimeoutError
        if not (chunk := os.read(pipe, 1 << 16)):
            break
        reply += chunk
    return reply


def _reaped(pid: int) -> bool:
    with suppress(ChildProcessError):
        return os.waitpid(pid, os.WNOHANG)[0] == pid
    return True
