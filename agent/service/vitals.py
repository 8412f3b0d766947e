"""What the loop keeps for the probes and the metrics, which other threads read."""

import time
from collections import Counter
from dataclasses import dataclass, field
from typing import get_args

from agent.model.report import Report, State
from agent.model.steps import Kind

STALLED_SECONDS = 300.0
"""Longer than a pass in which every call runs into its time limit."""


@dataclass
class Vitals:
    observing: bool
    report: Report = field(default_factory=lambda: Report(state=State.PENDING))
    beat: float = field(default_factory=time.monotonic)
    passes: int = 0
    pass_seconds: float = 0
    repairs: Counter[str] = field(default_factory=lambda: Counter(dict.fromkeys(get_args(Kind), 0)))
    on_last_good_since: float | None = None

    @property
    def alive(self) -> bool:
        return time.monotonic() - self.beat < STALLED_SECONDS

    @property
    def ready(self) -> bool:
        """An observer puts nothing in force, so it is ready once it has seen the node."""
        return self.report.ready or self.report.state is State.NO_GPU or (self.observing and self.passes > 0)

    def note(self, report: Report, seconds: float, *, repairing: bool) -> None:
        self.report = report
        self.passes += 1
        self.pass_seconds += seconds
        if repairing and report.changed:
            self.repairs.update(step.kind for step in report.steps)
        profile = report.profile
        unmet = report.state is not State.CONVERGED and profile.digest != profile.requested_digest
        if not (profile.effective and unmet):
            self.on_last_good_since = None
        elif self.on_last_good_since is None:
            self.on_last_good_since = time.monotonic()
