"""Builds the engine for a command, on the real node or on a simulated one."""

from pathlib import Path
from typing import TYPE_CHECKING

from agent.model.problems import UsageError
from agent.model.settings import Settings

if TYPE_CHECKING:
    from agent.sim import Simulator


def simulator(settings: Settings) -> "Simulator":
    from agent.sim import Simulator

    if not settings.sim or not settings.sim_dir:
        raise UsageError("not-simulated", "no simulated node is named", "add --sim, such as --sim 4xrtx5080")
    return Simulator(settings.sim, Path(settings.sim_dir))
