"""How `apply`, `reset` and `wait` talk to a running `agent run`: one line of JSON each way, over a socket."""

import os
import queue
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from agent.model.problems import Problem, error
from agent.model.report import Report, State
from agent.model.settings import OnBusy, Placement, Settings
from agent.model.value import Value
from agent.node.launch import peer_uid

NAME = "run.sock"
_DECISIVE = ("source", "profile", "configmap", "node_name", "node_label", *Placement.__struct_fields__)


STARTING = Report(state=State.BLOCKED, problems=(error("agent-starting", "`agent run` is starting"),))


class Question(Value, frozen=True):
    settings: Settings | None = None
    """Those of an `apply`, which wants a pass. None asks only for the last pass's document."""


@contextmanager
def _address(state_dir: str) -> Iterator[str]:
    """A socket's path may have only 107 bytes, and the state directory's may have more."""
    descriptor = os.open(state_dir, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/{NAME}"
    finally:
        os.close(descriptor)


def ask(state_dir: str, question: Question) -> Report | None:
    """None if no `run` is there, or if it ended before it answered."""
    try:
        with socket.socket(socket.AF_UNIX) as connection, _address(state_dir) as address:
            connection.settimeout(600 if question.settings else 5)
            connection.connect(address)
            connection.sendall(msgspec.json.encode(question) + b"\n")
            with connection.makefile("rb") as answers:
                return msgspec.json.decode(answers.readline(), type=Report)
    except (OSError, msgspec.DecodeError):
        return None


def refusal(message: str, fix: str) -> Report:
    return Report(state=State.BLOCKED, problems=(error("agent-running", message, fix),))


def objection(theirs: Settings, ours: Settings) -> Problem | None:
    """Why an `apply` with `theirs` would fight a `run` with `ours`. What it leaves unsaid cannot."""

    def value(settings: Settings, name: str) -> Any:
        return getattr(settings.placement if name in Placement.__struct_fields__ else settings, name)

    names = [name for name in _DECISIVE if name in theirs.given]
    names += ["config"] * bool(theirs.config and not (theirs.source or theirs.configmap))
    names += ["on_busy"] * (theirs.on_busy in (OnBusy.CORDON, OnBusy.DRAIN))
    clashes = [
        f"--{name.replace('_', '-')} {value(ours, name) or 'unset'}, not {value(theirs, name)}"
        for name in names
        if value(theirs, name) != value(ours, name) or value(theirs, name) == "-"
    ]
    if not clashes:
        return None
    place = ours.config or "the options of `agent run`"
    place = f"the label {ours.node_label} of Node {ours.node_name}" if ours.node_name else place
    message = f"`agent run` looks after this node, and would undo this; it has {'; '.join(clashes)}"
    return error("agent-running", message, f"change {place} instead, or stop `agent run` first")


class Desk:
    """Takes the questions for the loop."""

    def __init__(self, state_dir: str, latest: Callable[[], Report], wake: Callable[[], None]) -> None:
        self._path, self._latest, self._wake = Path(state_dir, NAME), latest, wake
        self._callers: queue.SimpleQueue[tuple[Settings, socket.socket]] = queue.SimpleQueue()
        self._listener = socket.socket(socket.AF_UNIX)
        self._path.unlink(missing_ok=True)
        with _address(state_dir) as address:
            self._listener.bind(address)
        self._path.chmod(0o600)
        self._listener.listen()
        threading.Thread(target=self._accept, name="desk", daemon=True).start()

    @staticmethod
    def answer(connection: socket.socket, report: Report) -> None:
        with connection, suppress(OSError):
            connection.sendall(msgspec.json.encode(report) + b"\n")

    def waiting(self) -> list[tuple[Settings, socket.socket]]:
        """The callers that want a pass."""
        return [self._callers.get() for _ in range(self._callers.qsize())]

    def close(self) -> None:
        with suppress(OSError):
            self._path.unlink()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        for _, connection in self.waiting():
            self.answer(connection, STARTING)

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                self._receive(self._listener.accept()[0])

    def _receive(self, connection: socket.socket) -> None:
        try:
            connection.settimeout(5)
            if peer_uid(connection) not in (0, os.geteuid()):
                raise PermissionError
            with connection.makefile("rb") as lines:
                question = msgspec.json.decode(lines.readline(1 << 20), type=Question)
        except OSError:
            connection.close()
        except msgspec.DecodeError:
            self.answer(connection, refusal("`agent run` is of another version", "restart it"))
        else:
            if question.settings:
                self._callers.put((question.settings, connection))
                self._wake()
            else:
                self.answer(connection, self._latest())
