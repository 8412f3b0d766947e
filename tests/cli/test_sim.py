import subprocess
import tempfile
from pathlib import Path

import pytest

from agent.sim import Simulator
from tests.sim.program import Program, alive
from tests.support.nodes import AGENT


@pytest.fixture
def node():
    with tempfile.TemporaryDirectory() as state_dir:
        node = Simulator("2xl4", Path(state_dir, "sim"))
        yield node
        node.destroy()


@pytest.fixture
def daemon(node):
    mps = Program(node.driver_root, node.folder / "run/pipe")
    pid = mps.start(CUDA_VISIBLE_DEVICES=node.uuids[1])
    mps.ask("set_default_device_pinned_mem_limit 0 4075M", "set_default_active_thread_percentage 25")
    return pid


def run(*words):
    return subprocess.run([AGENT, "sim", *words], text=True, capture_output=True)


def sim(node, *words, exit_code=0):
    result = run(*words, "--sim", "2xl4", "--state-dir", node.folder.parent)
    assert result.returncode == exit_code, result.stderr
    assert (
        result.stdout.startswith("simulated 2xl4: ") if exit_code == 0 else "Traceback" not in result.stderr
    )
    return result.stdout or result.stderr


def test_a_client_joins_the_daemon_of_its_gpu_unless_it_is_an_outsider(node, daemon):
    assert "through MPS with 4075 MiB and 25% of threads" in sim(node, "add-client", "--gpu", "1")
    assert "outside MPS" in sim(node, "add-client", "--gpu", "1", "--outsider", "--name", "train")
    clients = node.clients()
    assert [(client.name, client.status) for client in clients] == [("python", "mps"), ("train", "compute")]
    assert f"client {clients[1].pid} on GPU 1: train, compute" in sim(node, "show")

    sim(node, "end-clients")

    assert not any(alive(client.pid) for client in clients)


def test_drift_changes_only_what_it_is_given(node, daemon):
    sim(node, "drift", "--compute-mode", "PROHIBITED", "--gpu", "1")
    sim(node, "drift", "--memory", "100")
    sim(node, "drift")

    assert node.compute_modes() == ["DEFAULT", "PROHIBITED"]
    assert (node.daemons()[0].memory_mib, node.daemons()[0].thread_percent) == ({0: 100}, 12.5)


@pytest.mark.parametrize("verb", ["kill-daemon", "reboot", "destroy"])
def test_a_verb_ends_the_daemon(node, daemon, verb):
    sim(node, verb)

    assert not alive(daemon)
    assert (node.folder / "run/pipe").exists() == (verb == "kill-daemon")
    assert node.folder.exists() == (verb != "destroy")


def test_a_gpu_is_lost_and_restored(node):
    sim(node, "lose-gpu", "--gpu", "1", "--vanish")
    assert [gpu.condition for gpu in node.gpus()] == ["ok", "vanished"]
    sim(node, "restore-gpu", "--gpu", "1")
    assert [gpu.condition for gpu in node.gpus()] == ["ok", "ok"]


def test_a_fault_waits_for_its_call(node):
    sim(node, "fault", "start_daemon", "--times", "2", "--how", "ignore")

    assert [(f.name, f.times, f.how) for f in node.pending_faults()] == [("start_daemon", 2, "ignore")]


def test_what_the_node_does_not_have_is_a_usage_error(node):
    assert "has no GPU 2" in sim(node, "lose-gpu", "--gpu", "2", exit_code=2)
    assert "no simulated MPS daemon runs" in sim(node, "kill-daemon", exit_code=2)


def test_the_simulator_is_never_chosen_silently():
    result = run("show")

    assert result.returncode == 2
    assert "add --sim" in result.stderr
