import uuid
from contextlib import ExitStack

import pytest

from agent.kube import Api
from agent.kube.errors import Backoff
from tests.support.api_server import StandInApiServer
from tests.support.lab import ControlPlane, write_kubeconfig


@pytest.fixture(autouse=True)
def _isolated(no_cluster_but_ours):
    """For every test in this folder: `pytestmark` has no effect in a conftest."""


@pytest.fixture(autouse=True)
def _short_backoff(monkeypatch):
    monkeypatch.setattr(Backoff, "FIRST", 0.02)
    monkeypatch.setattr(Backoff, "LONGEST", 0.5)


@pytest.fixture(scope="session")
def plane():
    with ControlPlane() as plane:
        yield plane


@pytest.fixture
def name():
    """For this test's own Node, ConfigMap and account."""
    return f"t-{uuid.uuid4().hex[:8]}"


@pytest.fixture
def account(plane, name):
    return plane.service_account(name)


@pytest.fixture
def server():
    with StandInApiServer() as server:
        yield server


@pytest.fixture
def kubeconfig(server, tmp_path):
    (tmp_path / "token").write_text(f"{server.token}\n")
    return write_kubeconfig(tmp_path / "kubeconfig", server.url, {"tokenFile": "token"})


@pytest.fixture
def api(kubeconfig):
    return Api(kubeconfig)


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack.callback
