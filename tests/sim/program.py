"""Drives a control program, simulated or real, the way a shell user would."""

import fcntl
import os
import struct
import subprocess
from contextlib import suppress

import psutil

from tests.support.driver import CONTROL

FLOCK = "hhqqi4x"


def alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


class Program:
    def __init__(self, root, pipe_dir, **env):
        self.path, self.pipe_dir, self.log_dir = root / CONTROL, pipe_dir, pipe_dir.with_name("log")
        self.env = {
            "PATH": str(self.path.parent),
            "CUDA_MPS_PIPE_DIRECTORY": str(pipe_dir),
            "CUDA_MPS_LOG_DIRECTORY": str(self.log_dir),
            **env,
        }

    def run(self, *flags, text="", timeout=30, env=None, **options):
        env = self.env | (env or {})
        return subprocess.run(
            [self.path, *flags],
            input=text,
            env=env,
            text=True,
            capture_output=True,
            timeout=timeout,
            **options,
        )

    def open(self, *flags, text=None):
        """A process that runs on; a front end stays connected until its stdin is closed."""
        pipe = subprocess.PIPE
        process = subprocess.Popen([self.path, *flags], env=self.env, stdin=pipe, stdout=pipe, text=True)
        if text:
            process.stdin.write(text)
            process.stdin.flush()
        return process

    def start(self, *flags, **env):
        started = self.run("-d", *flags, env=env)
        assert (started.returncode, started.stdout, started.stderr) == (0, "", "")
        return self.holder()

    def ask(self, *commands):
        answer = self.run(text="".join(f"{command}\n" for command in commands))
        assert (answer.returncode, answer.stderr) == (0, "")
        return answer.stdout.splitlines()

    def holder(self):
        """The pid that holds `control_lock`."""
        with (self.pipe_dir / "control_lock").open() as lock:
            answer = fcntl.fcntl(lock, fcntl.F_GETLK, struct.pack(FLOCK, fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0))
        kind, *_, pid = struct.unpack(FLOCK, answer)
        return None if kind == fcntl.F_UNLCK else pid

    def files(self):
        return {path.name for path in self.pipe_dir.iterdir()}

    def log(self, name="control"):
        return (self.log_dir / f"{name}.log").read_text()
