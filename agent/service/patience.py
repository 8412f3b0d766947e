"""When to stop trying a profile, and when to try it again."""

import math
from dataclasses import dataclass

from agent.engine.assessment import Wish
from agent.engine.engine import Outcome
from agent.model.problems import Problem, error, errors

FIRST_DELAY, LONGEST_DELAY = 5.0, 3600.0


@dataclass
class Patience:
    """Each try of a profile that fails halfway takes the shares away for a moment, so tries grow rare."""

    retry_at: float = math.inf
    _subject: object = None
    _verdict: Problem | None = None
    _delay: float = FIRST_DELAY
    _blocked_since: float | None = None

    def temper(self, wish: Wish, now: float) -> Wish:
        """The wish itself, or, while it is given up, one that says why."""
        subject = (wish.request.profile and wish.request.profile.digest, wish.placement, wish.policy)
        if subject != self._subject:
            self._subject, self._delay, self._blocked_since = subject, FIRST_DELAY, None
            self.try_now()
        if now >= self.retry_at:
            self.try_now()
        return wish.given_up(self._verdict) if self._verdict else wish

    @property
    def given_up(self) -> bool:
        return self._verdict is not None

    def try_now(self) -> None:
        self._verdict, self.retry_at = None, math.inf

    def note(self, outcome: Outcome, timeout: float | None, now: float) -> None:
        seen = outcome.seen
        if outcome.failure:
            self._verdict, self.retry_at = outcome.failure, now + self._delay
            self._delay = min(4 * self._delay, LONGEST_DELAY)
        if not (seen and seen.is_change and seen.plan.awaited):
            self._blocked_since = None
            return
        self._blocked_since = now if self._blocked_since is None else self._blocked_since
        if timeout is not None and now - self._blocked_since >= timeout:
            message = f"gave up after {timeout:g}s: {errors(seen.plan.blockers)[0].message}"
            self._verdict = error("wait-timed-out", message, "try again with `agent apply`, or SIGHUP")
