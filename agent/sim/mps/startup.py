"""Starts the daemon: claims the pipe directory, makes its files, and detaches."""

import fcntl
import os
import signal
import socket
import time
from contextlib import suppress
from pathlib import Path

from agent.sim import cuda
from agent.sim.mps.control import pipe_directory
from agent.sim.mps.daemon import Listener
from agent.sim.mps.log import Log
from agent.sim.process import start_time
from agent.sim.state import Daemon, NodeFile

LONGEST_PIPE_DIR = 87
PID_FILE = "nvidia-cuda-mps-control.pid"


def start(folder: str, foreground: bool, multi_user: bool) -> int:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    file = NodeFile(Path(folder))
    with file.edit() as node:
        fault = node.take_fault("start_daemon")
    if fault and fault.how != "hang":
        return 1 if fault.how == "fail" else 0

    # An fcntl lock does not pass through fork, so the child claims the directory and reports back.
    result, report = os.pipe()
    if not foreground:
        if os.fork():
            os.close(report)
            return 0 if os.read(result, 1) else 1
        os.setsid()

    log = Log(folder, "Control", to_stdout=foreground)
    pipe_dir = Path(pipe_directory(folder))
    sockets = _claim(pipe_dir)
    if not sockets:
        return 1
    if not foreground and not log.create():
        print(f"Warning: Failed writing log files to directory [{log.directory}]. No logs will be available.")
    _register(file, pipe_dir, multi_user, wedged=fault is not None)
    log("Starting control daemon using socket " + str(pipe_dir / "control"))
    if not foreground:
        _detach()
        os.write(report, b"1")

    with suppress(FileNotFoundError):  # The node's folder was deleted.
        listener = Listener(file, sockets, log)
        listener.serve()
        for name in ("log", PID_FILE):
            (pipe_dir / name).unlink(missing_ok=True)
        listener.confirm_quit()
        time.sleep(0.004)  # The real daemon's lock outlives its answer to `quit`, too.
    return 0


def _claim(pipe_dir: Path) -> list[socket.socket]:
    try:
        with suppress(FileExistsError):
            pipe_dir.mkdir()
            pipe_dir.chmod(0o777)
        lock = os.open(pipe_dir / "control_lock", os.O_RDWR | os.O_CREAT)
    except OSError:
        print(f"Cannot access CUDA_MPS_PIPE_DIRECTORY={pipe_dir}")
        return []
    try:
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        print("An instance of this daemon is already running")
        return []
    os.fchmod(lock, 0o666)
    for name in ("log", "control", "control_privileged"):
        (pipe_dir / name).unlink(missing_ok=True)
    os.mkfifo(pipe_dir / "log")
    (pipe_dir / "log").chmod(0o777)
    if len(bytes(pipe_dir)) > LONGEST_PIPE_DIR:
        return []
    sockets = [_listen(pipe_dir / "control"), _listen(pipe_dir / "control_privileged")]
    (pipe_dir / "control").chmod(0o666)
    return sockets


def _listen(path: Path) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(str(path))
    listener.listen(128)
    return listener


def _register(file: NodeFile, pipe_dir: Path, multi_user: bool, wedged: bool) -> None:
    pid, env = os.getpid(), os.environ
    with file.edit() as node:
        daemon = Daemon(
            pid=pid,
            started=start_time(pid),
            gpus=cuda.visible_gpus(node, env),
            uid=os.getuid(),
            thread_percent=cuda.percentage(env.get("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", "")) or 100.0,
            priority=int(env.get("CUDA_MPS_CLIENT_PRIORITY") == "1"),
            pipe_dir=pipe_dir.absolute(),
            multi_user=multi_user,
            wedged=wedged,
        )
        node.daemons.append(daemon)
    if node.driver >= 550:
        (pipe_dir / PID_FILE).write_text(str(pid))
        (pipe_dir / PID_FILE).chmod(0o666)


def _detach() -> None:
    print(end="", flush=True)
    null = os.open(os.devnull, os.O_RDWR)
    for stream in range(3):
        os.dup2(null, stream)
