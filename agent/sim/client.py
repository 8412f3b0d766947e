"""The process that plays a CUDA program. It does nothing, and exits when CUDA would have failed it."""

import os
import time
from contextlib import suppress
from pathlib import Path

from agent.sim.state import NodeFile


def main(folder: str) -> int:
    file = NodeFile(Path(folder))
    with suppress(FileNotFoundError):
        with file.locked():
            pass  # Whoever started us holds the lock until we are on record.
        while any(c.pid == os.getpid() and c.status != "refused" for c in file.settled().clients):
            time.sleep(0.5)
    return 1
