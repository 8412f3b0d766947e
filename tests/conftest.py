import pytest

from tests.support.nodes import SimulatedNode, StandInNode


@pytest.fixture
def simulated():
    with SimulatedNode() as node:
        yield node


@pytest.fixture
def stand_in():
    with StandInNode() as node:
        yield node
