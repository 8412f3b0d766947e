"""A simulated GPU node. Its NVML and MPS programs sit beneath the real adapters, which run unchanged."""

__all__ = ["Simulator"]

# The simulated programs import this package at every start, so it loads nothing itself, not even `typing`.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from agent.sim.simulator import Simulator


def __getattr__(name: str) -> object:
    if name != "Simulator":
        raise AttributeError(name)
    from agent.sim.simulator import Simulator

    return Simulator
