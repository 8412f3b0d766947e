"""The built-in device plugin, as the rest of the agent sees it."""

from collections.abc import Collection
from pathlib import Path

from agent.model.facts import Holder
from agent.model.layout import Layout
from agent.model.problems import Problem
from agent.plugin.inventory import Inventory
from agent.plugin.sockets import plugin_directory


class DevicePlugin:
    """Implements `agent.model.offering.Gate`. It serves from its own thread; only `stop` waits for that.

    `driver_root` is where the agent sees the driver's files; device nodes are looked for there and in `/dev`.
    """

    def __init__(self, kubelet_dir: str | Path, driver_root: str | None = None) -> None:
        from agent.plugin.endpoints import Endpoints

        self._inventory = Inventory()
        self._endpoints = Endpoints(self._inventory, plugin_directory(kubelet_dir), driver_root)

    def withdraw(self, gpus: Collection[str]) -> None:
        """Lasts until an `offer` has them among its verified GPUs. What got in first is in `granted()`."""
        self._inventory.withdraw(gpus)
        self._endpoints.refresh()

    def offer(self, layout: Layout, verified: Collection[str], holders: Collection[Holder]) -> None:
        self._inventory.offer(layout, verified, holders)
        self._endpoints.refresh()

    def granted(self) -> tuple[Holder, ...]:
        return self._inventory.granted()

    def next_expiry(self) -> float | None:
        """The `time.monotonic()` at which the first entry of `granted()` lapses."""
        return self._inventory.next_expiry()

    def problems(self) -> tuple[Problem, ...]:
        """A warning for each resource on offer that the kubelet is not watching, with the reason."""
        return self._endpoints.problems()

    def stop(self) -> None:
        """Closes the sockets. No empty list is sent, so the node keeps its capacity over a restart."""
        self._endpoints.stop()
