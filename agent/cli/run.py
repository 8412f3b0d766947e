"""`agent run`."""

import logging
import os
import signal
from contextlib import ExitStack
from functools import partial
from typing import Any

import click

from agent.cli import wiring
from agent.cli.options import merge, node_flags
from agent.model.problems import AgentError, Problem, StateError, UsageError
from agent.service import logs, selection, systemd
from agent.service.loop import Loop, Signals, Wiring
from agent.service.wakeup import Wakeup

log = logging.getLogger(__name__)

STOP_SECONDS = 2.0
"""How long a pass may go on after SIGTERM. It is safe to cut one short, since the next start finishes it."""


@click.command()
@node_flags
def run(flags: dict[str, Any]) -> None:
    """Follow the source and the node's label, and repair drift, until SIGTERM.

    MPS keeps running when this ends. SIGHUP means look now.
    """
    given = merge(flags, with_file=False)
    logs.configure(given.log_format)
    signals = _signals()
    parts = Wiring(partial(merge, flags), wiring.engine, wiring.xid_watcher)
    said: Problem | None = None
    while not signals.stop:
        try:
            with ExitStack() as stack:
                settings = parts.load()
                selection.check(settings)
                logs.configure(settings.log_format)
                loop, said = Loop(settings, parts, signals, stack), None
                loop.run()
        except AgentError as failure:
            # A file or a disk can be put right while we wait. Flags cannot, and nor can a twin of ours.
            mendable = given.config if isinstance(failure, UsageError) else isinstance(failure, StateError)
            if not mendable or failure.problem.code == "state-locked":
                raise
            if failure.problem != said:
                log.error("%s (%s); waiting for that", failure.problem, failure.problem.fix or "correct it")
            said = failure.problem
            systemd.notify("READY=1", "WATCHDOG=1", f"STATUS={failure.problem}")
            signals.wakeup.wait(1)
            signals.wakeup.clear()


def _signals() -> Signals:
    signals = Signals(Wakeup())

    def stop(*_: object) -> None:
        if not signals.stop:
            signal.setitimer(signal.ITIMER_REAL, STOP_SECONDS)
        signals.stop = True

    def look_now(*_: object) -> None:
        signals.look_now = True
        signals.wakeup.set()

    signal.set_wakeup_fd(signals.wakeup.descriptor, warn_on_full_buffer=False)
    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGINT, stop)
    signal.signal(signal.SIGHUP, look_now)
    signal.signal(signal.SIGALRM, lambda *_: os._exit(0))
    return signals
