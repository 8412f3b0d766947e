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


@pytest.fixture
def no_cluster_but_ours(monkeypatch, tmp_path):
    for name in ("KUBECONFIG", "KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
