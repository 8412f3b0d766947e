import tempfile
from pathlib import Path

import pytest

from agent.sim import Simulator


@pytest.fixture
def folder():
    """Short enough for a pipe directory, which pytest's `tmp_path` is not."""
    with tempfile.TemporaryDirectory(prefix="sim") as name:
        yield Path(name)


@pytest.fixture
def simulate(folder):
    nodes = []

    def create(spec="4xrtx5080"):
        nodes.append(Simulator(spec, folder / f"n{len(nodes)}"))
        return nodes[-1]

    yield create
    for node in nodes:
        node.destroy()
