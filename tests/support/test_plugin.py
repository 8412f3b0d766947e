import os
import signal

import pytest

from tests.sim.program import Program
from tests.support.lab import until
from tests.support.plugin import Reload, StandInPlugin


@pytest.mark.parametrize("by", ["env", "flag"])
def test_the_stand_in_plugin_records_what_it_finds_at_a_reload(simulated, by):
    node, folder = simulated.sim, simulated.folder
    config, root = folder / "config.yaml", folder / "mps"
    socket = folder / "device-plugins/nvidia-gpu.sock"
    (root / "nvidia.com/gpu").mkdir(parents=True)
    with StandInPlugin(
        config, by=by, kubelet_dir=folder, mps_root=root, driver_root=node.driver_root
    ) as plugin:
        mps = Program(node.driver_root, root / "nvidia.com/gpu/pipe")
        mps.start()
        mps.ask("set_default_device_pinned_mem_limit 0 4075M", "set_default_active_thread_percentage 25")
        config.write_text("version: v1")
        (root / ".ready").touch()
        socket.unlink()

        os.kill(plugin.pid, signal.SIGHUP)

        until(socket.exists)
    assert plugin.reloads == [
        Reload("version: v1", True, {"nvidia.com/gpu": {"threads": "25.0", "memory": ["3G"]}})
    ]
