"""What the built-in plugin costs, and how fast it answers. Run: python -m tests.plugin.benchmark"""

import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests.plugin.layouts import SLICE
from tests.support.kubelet import StandInKubelet
from tests.support.lab import until

IDLE_SECONDS = 30
PLUGIN = """
import sys
from agent.plugin import DevicePlugin
from tests.plugin.layouts import gpu, layout, slices, uuids
offered = layout(*(gpu(index, *(slices(3, gb) for gb in (1, 2, 4, 8))) for index in range(8)))
input()
plugin = DevicePlugin(sys.argv[1], None)
plugin.offer(offered, uuids(offered), ())
sys.stdin.read()
plugin.stop()
"""


def idle_cost(process):
    def milliseconds():
        threads = Path(f"/proc/{process.pid}/task").glob("*/schedstat")
        return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e6

    time.sleep(6)
    before = milliseconds()
    time.sleep(IDLE_SECONDS)
    return f"{(milliseconds() - before) * 60 / IDLE_SECONDS:.0f} ms of CPU a minute"


def timed(action, times, prepare=lambda: None):
    samples = []
    for _ in range(times):
        prepare()
        began = time.perf_counter()
        action()
        samples.append((time.perf_counter() - began) * 1000)
    return f"median {statistics.median(samples):.1f} ms, most {max(samples):.1f} ms, of {times}"


def main():
    with (
        StandInKubelet() as kubelet,
        subprocess.Popen([sys.executable, "-c", PLUGIN, kubelet.directory], stdin=subprocess.PIPE) as child,
    ):

        def await_lists():
            until(lambda: len(kubelet.counts()) == 4, interval=0.001)

        def restart():
            kubelet.stop()
            time.sleep(0.5)
            kubelet.start()

        process = psutil.Process(child.pid)
        time.sleep(1)
        bare = process.memory_info().rss
        child.stdin.write(b"\n")
        child.stdin.flush()
        await_lists()
        print("idle:", idle_cost(process))
        print(
            f"memory added: {(process.memory_info().rss - bare) >> 20} MiB; threads: {process.num_threads()}"
        )
        print("Allocate:", timed(lambda: kubelet.plugins[SLICE].allocate("GPU-0::2::0"), 500))
        print("kubelet restart to every list:", timed(await_lists, 20, restart))
        kubelet.stop()
        print("idle with the kubelet down:", idle_cost(process))


if __name__ == "__main__":
    main()
