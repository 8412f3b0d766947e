"""`control.log` and `server.log`, in the real programs' format."""

import os
import time
from contextlib import suppress
from pathlib import Path


class Log:
    def __init__(self, folder: str, program: str, to_stdout: bool = False) -> None:
        self.directory = Path(os.environ.get("CUDA_MPS_LOG_DIRECTORY", f"{folder}/run/nvidia-mps-log"))
        self._program = program
        self._to_stdout = to_stdout

    def create(self) -> bool:
        try:
            self.directory.mkdir(exist_ok=True)
            for name in ("control.log", "server.log"):
                (self.directory / name).touch(0o644)
        except OSError:
            return False
        return True

    def __call__(self, message: str) -> None:
        now = time.time()
        stamp = f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(now))}.{int(now % 1 * 1000):03}"
        line = f"[{stamp} {self._program} {os.getpid():5}] {message}"
        with suppress(OSError):
            if self._to_stdout:
                print(line, flush=True)
                return
            with (self.directory / f"{self._program.lower()}.log").open("a") as file:
                print(line, file=file)
