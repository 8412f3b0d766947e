"""Makes each pass known: in the log, to systemd, and on the Node."""

from typing import TYPE_CHECKING

from agent.model.problems import errors
from agent.model.report import Report, State
from agent.service import logs, systemd
from agent.service.wishes import Wishes

if TYPE_CHECKING:
    from agent.kube import NodeReporter


class Herald:
    def __init__(self, wishes: Wishes) -> None:
        self._wishes = wishes
        self._last: Report | None = None
        self._reporter: NodeReporter | None = None
        if wishes.api and wishes.settings.node_name:
            from agent import kube

            self._reporter = kube.NodeReporter(wishes.api, wishes.settings.node_name)

    def announce(self, report: Report) -> None:
        logs.announce(self._last, report, observing=not report.changed and report.state is State.PENDING)
        self._last = report
        systemd.notify(f"STATUS={logs.summary(report)}")
        if not self._reporter:
            return
        from agent.kube import NodeStatus

        due = [f"{step.kind} {step.target}" for step in report.steps if report.state is State.PENDING]
        reasons = [*map(str, errors(report.problems))] or ([f"due: {', '.join(due)}"] if due else [])
        profile = report.profile
        self._reporter.report(
            NodeStatus(
                report.state,
                profile.requested,
                profile.effective,
                "; ".join(reasons) or None,
                profile.requested_digest,
                profile.digest,
                report.resources,
                self._wishes.label,
            )
        )
        if self._wishes.labels is not None:
            self._reporter.refresh(self._wishes.labels)

    def stop(self) -> None:
        if self._reporter:
            self._reporter.stop()
