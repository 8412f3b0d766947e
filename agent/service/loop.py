"""`agent run`: the same pass as `apply`, again whenever anything may have changed."""

import logging
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING

from agent.engine import reports
from agent.engine.assessment import Wish
from agent.engine.engine import Engine, Manner, Outcome
from agent.engine.store import RUN_LOCK, Store
from agent.model.offering import Gate
from agent.model.problems import AgentError, Problem, error, warning
from agent.model.report import Report, State, timestamp
from agent.model.settings import OnBusy, Plugin, Settings
from agent.model.value import replace
from agent.node import processes
from agent.node.nvml import DRIVER_SILENT
from agent.plugin import DevicePlugin
from agent.service import delegation, systemd
from agent.service.herald import Herald
from agent.service.patience import Patience
from agent.service.sentry import Deaths, Xids
from agent.service.vitals import Vitals
from agent.service.wakeup import Wakeup
from agent.service.wishes import Wishes, fingerprint

if TYPE_CHECKING:
    from agent.service.drain import Drain

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5
"""How often files are looked at. Unlike inotify, a poll sees through links and network mounts."""
BLOCKED_SECONDS = 1.0
FIRST_READ_SECONDS = 0.5
"""How long the first pass waits for the API, before it restores last-good without it."""


@dataclass(frozen=True)
class Wiring:
    """What the command line supplies."""

    load: Callable[[], Settings]
    engine: Callable[[Settings, Gate | None], Engine]
    xid_watcher: Callable[[Engine], Sequence[str] | None]


@dataclass
class Signals:
    wakeup: Wakeup
    stop: bool = False
    look_now: bool = False


def standing_parts(settings: Settings) -> tuple[object, ...]:
    """The settings behind what outlives a pass. When one changes, the loop is built anew."""
    builtin = settings.placement.plugin is Plugin.BUILTIN
    kubernetes = (settings.node_name, settings.configmap, settings.kubelet_dir, settings.driver_root)
    return *kubernetes, builtin, settings.state_dir, settings.observe, settings.listen, settings.log_format


class Loop:
    def __init__(self, settings: Settings, wiring: Wiring, signals: Signals, stack: ExitStack) -> None:
        self._first, self._wiring, self._signals = settings, wiring, signals
        self._store = Store(settings.state_dir)
        self._vitals = Vitals(settings.observe)
        self._patience, self._deaths, self._xids = Patience(), Deaths(), Xids()
        self._raised: dict[str, int] = {}
        self._trouble_seconds = 0.0
        self._desk = self._gate = None
        self._drain: Drain | None = None
        if settings.listen:
            from agent.service.probes import Probes

            stack.callback(Probes(settings.listen, self._vitals).close)
        if not settings.observe:
            wiring.engine(settings, None)  # A simulator wants to find its folder empty.
            stack.enter_context(self._store.locked(RUN_LOCK, seconds=5))
            self._desk = delegation.Desk(settings.state_dir, lambda: self._vitals.report, signals.wakeup.set)
            stack.callback(self._desk.close)
        self._wishes = Wishes(settings, wiring.load, signals.wakeup.set)
        self._herald = Herald(self._wishes)
        if settings.placement.plugin is Plugin.BUILTIN and not settings.observe:
            self._gate = DevicePlugin(settings.kubelet_dir, settings.driver_root)
            stack.callback(self._gate.stop)
        for closing in (self._wishes.stop, self._herald.stop, self._deaths.close, self._xids.close):
            stack.callback(closing)

    def run(self) -> None:
        """Returns on SIGTERM, and when the settings need another loop."""
        processes.wait_for(lambda: not self._wishes.awaited, FIRST_READ_SECONDS)
        while not self._signals.stop:
            self._signals.wakeup.clear()
            callers = self._desk.waiting() if self._desk else []
            if self._signals.look_now or callers:
                self._signals.look_now = False
                self._wishes.forget()
                self._patience.try_now()
            self._wishes.reload()
            if standing_parts(self._wishes.settings) != standing_parts(self._first):
                for _, connection in callers:
                    delegation.Desk.answer(connection, delegation.STARTING)
                return
            pause = fingerprint(self._store.pause_file)
            outcome = self._turn(callers)
            systemd.notify("READY=1")
            self._sleep(self._next_look(outcome), pause)

    def _turn(self, callers: Sequence[tuple[Settings, socket.socket]]) -> Outcome:
        settings, started = self._wishes.settings, time.monotonic()
        objections = [delegation.objection(theirs, settings) for theirs, _ in callers]
        welcome = [theirs for (theirs, _), objected in zip(callers, objections, strict=True) if not objected]
        if forceful := next((theirs for theirs in welcome if theirs.on_busy is OnBusy.FORCE), None):
            settings = replace(settings, on_busy=forceful.on_busy)
        ignored = (glob for theirs in welcome for glob in theirs.ignore_process)
        settings = replace(
            settings, ignore_process=tuple(dict.fromkeys((*settings.ignore_process, *ignored)))
        )
        awaited = self._wishes.awaited
        try:
            outcome = self._pass(settings, asked=bool(welcome), remember=not awaited)
        except Exception as failure:
            # A bug must not end the repairs of every later pass.
            log.error("the pass failed", exc_info=not isinstance(failure, AgentError))
            problem = failure.problem if isinstance(failure, AgentError) else error("internal", repr(failure))
            outcome = Outcome(Report(state=State.FAILED, problems=(problem,)))
        same = outcome.report.profile.digest == self._vitals.report.profile.digest
        self._vitals.note(outcome.report, time.monotonic() - started, repairing=same and not outcome.failure)
        self._deaths.watch(outcome.seen.facts if outcome.seen else None)
        if not awaited:
            self._herald.announce(outcome.report)
        for (_, connection), objected in zip(callers, objections, strict=True):
            refusal = Report(state=State.BLOCKED, problems=(objected,)) if objected else None
            delegation.Desk.answer(connection, refusal or outcome.report)
        return outcome

    def _pass(self, settings: Settings, *, asked: bool, remember: bool) -> Outcome:
        engine = self._wiring.engine(settings, self._gate)
        wish = Wish.of(self._wishes.request(), settings)
        if settings.observe:
            seen = engine.preview(wish)
            return Outcome(reports.describe(seen), seen)
        paused_until = 0 if asked else self._store.paused_until()
        paused = paused_until > time.time()
        cordon = settings.on_busy in (OnBusy.CORDON, OnBusy.DRAIN) and not paused
        manner = Manner("run", True, cordon, paused, remember, self._raised)
        outcome = engine.apply(self._patience.temper(wish, time.monotonic()), manner)
        self._raised = {} if outcome.seen else self._raised
        notes = [_pause_note(paused_until)] if paused else self._follow_up(outcome, settings)
        facts = outcome.seen.facts if outcome.seen and self._gate and not paused else None
        if facts is None or not facts.driver_problem or facts.driver_problem.code != DRIVER_SILENT:
            working = [gpu.card.uuid for gpu in facts.gpus if not gpu.trouble] if facts else []
            self._xids.watch(
                self._wiring.xid_watcher(engine), working, facts.driver_version if facts else None
            )
        report = replace(outcome.report, problems=(*outcome.report.problems, *notes))
        return Outcome(report, outcome.seen, outcome.failure)

    def _follow_up(self, outcome: Outcome, settings: Settings) -> list[Problem]:
        self._patience.note(outcome, settings.timeout, time.monotonic())
        # Just after a change the kubelet has had no time to take the new list.
        notes = (
            list(self._gate.problems())
            if self._gate and self._vitals.passes > 1 and not outcome.report.changed
            else []
        )
        if settings.on_busy is OnBusy.DRAIN and outcome.seen:
            from agent.service.drain import Drain

            plan = outcome.seen.plan
            pointless = plan.failures or any(problem.code != "gpu-busy" for problem in plan.blockers)
            self._drain = self._drain or Drain(self._wishes.api)
            notes += self._drain.evict(() if pointless or self._patience.given_up else plan.holders)
        return notes

    def _next_look(self, outcome: Outcome) -> float:
        settings, state = self._wishes.settings, outcome.report.state
        now, pause_left = time.monotonic(), self._store.paused_until() - time.time()
        waiting = state is State.BLOCKED and outcome.seen and not outcome.seen.plan.contested
        troubled = state in (State.FAILED, State.BLOCKED)
        self._trouble_seconds = min(2 * self._trouble_seconds or 1, settings.resync) if troubled else 0
        seconds = BLOCKED_SECONDS if waiting else self._trouble_seconds or settings.resync
        if settings.observe or pause_left > 0:
            seconds = min(settings.resync, pause_left if pause_left > 0 else settings.resync)
        return min(now + min(seconds, settings.resync) * (not self._deaths.missed), self._patience.retry_at)

    def _sleep(self, until: float, pause: object) -> None:
        while (left := until - time.monotonic()) > 0 and not self._signals.stop:
            self._vitals.beat = time.monotonic()
            systemd.notify("WATCHDOG=1")
            alarms = [*self._deaths.descriptors, *self._xids.descriptors]
            if self._signals.wakeup.wait(min(left, POLL_SECONDS, systemd.watchdog_period()), alarms):
                self._raised |= self._xids.raised(self._wishes.settings.ignore_xids)
                stricken = [*self._deaths.bereft(), *self._raised]
                if self._gate and stricken:
                    self._gate.withdraw(stricken)
                if stricken or self._signals.wakeup.wait(0):
                    break
            elif self._wishes.files_changed() or fingerprint(self._store.pause_file) != pause:
                break
        self._vitals.beat = time.monotonic()


def _pause_note(until: float) -> Problem:
    return warning("paused", f"no step is taken until {timestamp(until)}", "`agent resume` ends the pause")
