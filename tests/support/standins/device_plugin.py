"""Plays NVIDIA's device plugin: at start and at each SIGHUP it reads its config, probes MPS and serves anew.

It prints one JSON record for each of these loads. tests/support/plugin.py starts it.
"""

import argparse
import json
import os
import signal
import socket
import subprocess
from pathlib import Path


def probe(control, pipe_dir):
    """None where the daemon gave no whole answer. Like the real plugin, this asks only once."""
    queries = [f"get_default_device_pinned_mem_limit {ordinal}\nnext\n" for ordinal in range(32)]
    answer = subprocess.run(
        [control],
        input="".join(queries) + "get_default_active_thread_percentage\n",
        env={"CUDA_MPS_PIPE_DIRECTORY": str(pipe_dir)},
        text=True,
        capture_output=True,
    )
    *memory, threads = (reply.strip() for reply in answer.stdout.split('Unknown command "next"'))
    return {"threads": threads, "memory": [limit for limit in memory if limit]} if threads else None


def load(config, mps_root, control):
    pipes = mps_root.glob("*/*/pipe") if mps_root else ()
    limits = {str(pipe.parent.relative_to(mps_root)): probe(control, pipe) for pipe in pipes}
    return {
        "config": config.read_text() if config.exists() else None,
        "marker": mps_root is not None and (mps_root / ".ready").exists(),
        "limits": {resource: found for resource, found in limits.items() if found},
    }


def serve(kubelet_dir):
    path = kubelet_dir / "device-plugins/nvidia-gpu.sock"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    os.chdir(path.parent)  # A socket's path is limited to 107 bytes.
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(path.name)


def main():
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})
    parser = argparse.ArgumentParser()
    parser.add_argument("--config-file", type=Path, default=os.environ.get("CONFIG_FILE"))
    for name in ("--mps-root", "--kubelet-dir", "--control"):
        parser.add_argument(name, type=Path)
    options, parent = parser.parse_args(), os.getppid()
    while True:
        print(json.dumps(load(options.config_file, options.mps_root, options.control)), flush=True)
        if options.kubelet_dir:
            serve(options.kubelet_dir)
        while not signal.sigtimedwait({signal.SIGHUP}, 1):
            if os.getppid() != parent:
                return


if __name__ == "__main__":
    main()
