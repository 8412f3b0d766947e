"""`agent run` and `agent mps-host`, set up as the chart does it."""

import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.stack import PATIENCE, Stack
from tests.service.running import Run
from tests.support.lab import ControlPlane, until

PLUGIN = "nvidia-device-plugin"
_REST_SECONDS = 0.1


class Ours(Stack):
    """Under `stock` the plugin is NVIDIA's, from `programs`, or else a stand-in."""

    def __init__(self, plane: ControlPlane, programs: Path | None, mode: str, resync: str = "30s") -> None:
        super().__init__(plane, programs)
        self.mode, self._resync = mode, resync
        self._plugin = None

    def _start(self) -> None:
        node, socket = self.node, self.node.folder / "host.sock"
        node.env |= {"KUBECONFIG": str(self.account.kubeconfig)}
        node.configure(source=None, configmap=f"default/{self.name}", node_name=self.name, plugin=self.mode)
        node.configure(mps_host=socket, driver_root=node.driver.root)
        self._host = node.start("mps-host")
        until(socket.exists, "mps-host", PATIENCE)
        self.run = Run(node, resync=self._resync, log_format=None)
        self.run.reaches("converged", "halves")
        if self.mode == "stock":
            program = self.programs / PLUGIN if self.programs else self._stand_in()
            self._plugin = self._contain(node.plugin_config.parent, program)

    def _stand_in(self) -> Path:
        script = self.node.folder / PLUGIN
        start = f'exec -a {PLUGIN} "$PYTHON" -m benchmarks.stock_plugin'
        paths = ":".join([str(Path(__file__).parents[1]), *sys.path[1:]])
        # Python finds its own library through argv[0] unless it is told.
        env = {"PYTHON": sys.executable, "PYTHONHOME": sys.base_prefix, "PYTHONPATH": paths}
        self.node.driver.env |= env | {"GPUS": ",".join(self.node.driver.uuids)}
        script.write_text(f"#!/bin/bash\n{start}\n")
        script.chmod(0o755)
        return script

    def programs_running(self) -> dict[str, psutil.Process]:
        agent = psutil.Process(self.run.process.pid)
        found = {"agent run": agent, "agent mps-host": psutil.Process(self._host.pid)}
        for child in agent.children():
            with suppress(psutil.Error):
                if any("xid_watcher" in word for word in child.cmdline()):
                    found["XID watcher"] = child
        return found | ({PLUGIN: psutil.Process(self._plugin.pid)} if self._plugin else {})

    def settle(self, replicas: int) -> None:
        shares = replicas * len(self.node.driver.uuids)

        def converged() -> bool:
            report = self.run.report
            return bool(report) and (report.state, sum(report.resources.values())) == ("converged", shares)

        self.run.until(converged, f"{shares} shares")
        super().settle(replicas)
        time.sleep(_REST_SECONDS)  # The Node's status and its Event follow the pass.
