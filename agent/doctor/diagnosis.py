"""The JSON document of `agent doctor`. Text is rendered from it."""

from typing import Literal

from agent.model.problems import Problem
from agent.model.value import Value

Outcome = Literal["ok", "warning", "error", "unknown", "skipped"]


class Check(Value, frozen=True):
    """One thing that was looked into."""

    name: str
    """Stable."""
    outcome: Outcome
    """`unknown`: it could not be made in full, so it has not passed. `skipped`: it does not apply here."""
    detail: str
    """What was seen, for people."""
    codes: tuple[str, ...]
    """Those of its entries in `problems`."""


class Diagnosis(Value, frozen=True, kw_only=True):
    """The output of `agent doctor --json`."""

    format_version: Literal[1] = 1
    healthy: bool = False
    """No problem is an error. Some checks may still be `unknown`."""
    simulated: bool = False
    checks: tuple[Check, ...] = ()
    problems: tuple[Problem, ...] = ()
    """Errors first. Each has a `fix`."""
