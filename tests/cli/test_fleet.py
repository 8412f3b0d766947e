import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from agent.cli.fleet import fleet
from agent.kube import NodeStatus
from agent.kube.status import STATUS_ANNOTATION, to_annotation
from agent.model.report import State
from tests.support.lab import ControlPlane, rule

pytestmark = pytest.mark.usefixtures("no_cluster_but_ours")

LABEL = "nvidia.com/device-plugin.config"


def converged(profile, label):
    return NodeStatus(State.CONVERGED, profile, profile, resources={"nvidia.com/gpu": 4}, label=label)


def annotations(status):
    return status and {STATUS_ANNOTATION: status if isinstance(status, str) else to_annotation(status)}


@pytest.fixture(scope="module")
def plane():
    with ControlPlane() as plane:
        plane.operator = plane.service_account("operator", [rule("nodes", "list")])
        yield plane


@pytest.fixture
def add(plane, monkeypatch):
    """Add a Node with a profile label and a report, either of which may be None."""
    monkeypatch.setenv("KUBECONFIG", str(plane.operator.kubeconfig))
    yield lambda name, label, status: plane.create_node(name, label and {LABEL: label}, annotations(status))
    plane.request("DELETE", "/api/v1/nodes")


def run(*arguments):
    return CliRunner().invoke(fleet, arguments, catch_exceptions=False)


def test_a_failure_is_a_json_document_too():
    result = run("--json")
    document = json.loads(result.stdout)
    assert (result.exit_code, document["formatVersion"], document["state"]) == (1, 1, "failed")
    assert document["problems"][0]["code"] == "kube-no-config"


def test_wait_does_not_wait_for_a_missing_kubeconfig():
    result = run("--wait")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "set KUBECONFIG" in result.stderr


@pytest.mark.parametrize("arguments", [("--timeout", "5s"), ("--wait", "--timeout", "5")])
def test_a_timeout_needs_wait_and_a_unit(arguments):
    result = run(*arguments)
    assert result.exit_code == 2
    assert "--timeout" in result.stderr


@pytest.mark.real
def test_the_table_shows_every_node_and_the_worst_state_is_the_exit_code(add):
    add("a", "mps", converged("mps", "mps"))
    add("b", "new", NodeStatus(State.DEGRADED, "new", "mps", "no profile\n\x1b new", label="new"))
    add("c", "new", converged("mps", "mps"))
    add("cpu", None, None)
    result = run()
    assert [" ".join(line.split()) for line in result.stdout.splitlines()] == [
        "NODE REQUESTED EFFECTIVE STATE REASON",
        "a mps mps converged -",
        r"b new mps degraded no profile \x1b new",
        "c new mps pending the agent has not yet seen the new label",
        "cpu - - - -",
        "",
        "1 degraded, 1 pending, 1 converged, 1 without an agent",
    ]
    assert result.exit_code == 5


@pytest.mark.real
@pytest.mark.parametrize(
    ("label", "status", "state", "exit_code"),
    [
        pytest.param("mps", converged("mps", "mps"), "converged", 0, id="label seen"),
        pytest.param(None, converged("default", None), "converged", 0, id="no label"),
        pytest.param("mps", converged("default", None), "pending", 3, id="label added"),
        pytest.param(None, converged("mps", "mps"), "pending", 3, id="label removed"),
        pytest.param("mps", None, "pending", 3, id="no agent yet"),
        pytest.param("mps", "{", "pending", 3, id="damaged report"),
        pytest.param(None, '{"formatVersion": 2, "state": "converged"}', "pending", 3, id="newer report"),
        pytest.param("mps", NodeStatus(State.NO_GPU), "no-gpu", 0, id="no GPU"),
        pytest.param("mps", NodeStatus(State.FAILED), "failed", 1, id="failed before the label"),
    ],
)
def test_a_node_is_converged_only_on_the_label_that_it_has_now(add, label, status, state, exit_code):
    add("a", label, status)
    result = run("--json")
    assert (json.loads(result.stdout)["nodes"][0]["state"], result.exit_code) == (state, exit_code)


@pytest.mark.real
def test_the_selector_and_the_label_can_be_chosen(plane, add):
    add("a", "other", converged("mps", "mps"))
    add("b", "mps", None)
    plane.label_node("a", {"pool": "l4", "profile": "mps"})
    result = run("--selector", "pool in (l4, a10)", "--node-label", "profile", "--json")
    (node,) = json.loads(result.stdout)["nodes"]
    assert (result.exit_code, node["name"], node["resources"]) == (0, "a", {"nvidia.com/gpu": 4})


@pytest.mark.real
@pytest.mark.parametrize(
    ("selector", "exit_code", "message"),
    [("pool=typo", 3, "no node matches 'pool=typo'"), ("", 3, "no node has reported"), ("a b", 1, "parse")],
)
def test_an_empty_fleet_has_not_converged(add, selector, exit_code, message):
    add("cpu", None, None)
    result = run("--selector", selector)
    assert result.exit_code == exit_code
    assert message in result.stderr


@pytest.mark.real
def test_every_page_is_read(plane, add, monkeypatch):
    monkeypatch.setattr("agent.kube.fleet.PAGE_SIZE", 10)
    names = [f"gpu-{index:02}" for index in range(25)]
    for name in names:
        add(name, "mps", converged("mps", "mps"))
    before = len(plane.calls(plane.operator))
    assert [node["name"] for node in json.loads(run("--json").stdout)["nodes"]] == names
    assert plane.calls(plane.operator)[before:] == [("list", "nodes")] * 3


@pytest.mark.real
def test_wait_gives_up_with_the_state_that_it_last_saw(add):
    add("a", "new", converged("mps", "mps"))
    result = run("--wait", "--timeout", "1s", "--json")
    assert (result.exit_code, json.loads(result.stdout)["counts"]) == (3, {"pending": 1})
    assert result.stderr == "waiting: 1 pending\n"


@pytest.mark.real
def test_wait_outlasts_the_api_server_and_ends_with_the_rollout(plane, add):
    add("a", "new", converged("mps", "mps"))
    command = [sys.executable, "-c", "from agent.cli.fleet import fleet; fleet()", "--wait", "--timeout=150s"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as waiting:
        assert waiting.stderr.readline() == "waiting: 1 pending\n"
        plane.stop_api()
        away = waiting.stderr.readline()
        plane.start_api()
        assert "cannot reach the Kubernetes API" in away
        report = {"metadata": {"annotations": annotations(converged("new", "new"))}}
        plane.request("PATCH", "/api/v1/nodes/a", report)
        assert waiting.stdout.read().endswith("\n1 converged\n")
    assert waiting.returncode == 0
