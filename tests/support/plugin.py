"""A process that stands for NVIDIA's device plugin, and records what it would have seen at each reload."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.support.driver import CONTROL, SOURCES
from tests.support.lab import until


@dataclass(frozen=True)
class Reload:
    config: str | None
    marker: bool
    limits: dict
    """By resource, as its daemon printed them: {"threads": "25.0", "memory": ["3G", "3G"]}."""


class StandInPlugin:
    """It looks for the marker and the daemons under `mps_root`, with the control program of `driver_root`."""

    def __init__(
        self,
        config,
        argv0="nvidia-device-plugin",
        by="env",
        kubelet_dir=None,
        mps_root=None,
        driver_root=None,
    ):
        assert by in ("env", "flag")
        assert driver_root or not mps_root, "the limits under mps_root are read with driver_root's program"
        options = {
            "--config-file": config if by == "flag" else None,
            "--kubelet-dir": kubelet_dir,
            "--mps-root": mps_root,
            "--control": driver_root and Path(driver_root, CONTROL),
        }
        # Python finds its own library through argv[0] unless it is told.
        env = {"PYTHONHOME": sys.base_prefix} | ({"CONFIG_FILE": str(config)} if by == "env" else {})
        arguments = [word for flag, value in options.items() if value for word in (flag, value)]
        self._records = tempfile.TemporaryFile()  # noqa: SIM115
        self._final = None
        self._process = subprocess.Popen(
            [argv0, "-S", SOURCES / "device_plugin.py", *arguments],
            executable=sys.executable,
            env=env,
            stdout=self._records,
        )
        self.pid = self._process.pid

        def started():
            assert self._process.poll() is None, "the stand-in plugin exited"
            return self._loads() and (not kubelet_dir or any(Path(kubelet_dir).glob("*/nvidia-gpu.sock")))

        until(started, "the stand-in plugin to start")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    @property
    def reloads(self):
        """One record for each SIGHUP. The load at start is not among them."""
        return self._loads()[1:]

    def stop(self):
        self._process.kill()
        self._process.wait()
        self._final = self._loads()
        self._records.close()

    def _loads(self):
        if self._final is not None:
            return self._final
        lines = os.pread(self._records.fileno(), 1 << 22, 0).split(b"\n")[:-1]
        return [Reload(**json.loads(line)) for line in lines]
