"""The pass, through the command line, on simulated nodes."""

import json
import os
import shutil
import signal
import subprocess
from functools import partial

import pytest
import yaml

from tests.support.lab import until
from tests.support.nodes import SimulatedNode, codes, kinds, mps, snapshot, time_slicing


def in_force(node):
    return [(sorted(daemon.memory_mib.values()), daemon.thread_percent) for daemon in node.sim.daemons()]


QUARTERS, HALVES = [([4075, 4075], 25)], [([8151, 8151], 50)]
FAULTS = [
    ("nvmlDeviceSetPersistenceMode", "fail"),
    ("nvmlDeviceSetComputeMode", "fail"),
    ("nvmlDeviceSetComputeMode", "ignore"),
    ("start_daemon", "fail"),
    ("start_daemon", "ignore"),
    ("set_default_device_pinned_mem_limit", "ignore"),
    ("set_default_active_thread_percentage", "ignore"),
]


@pytest.mark.parametrize(("call", "how"), FAULTS)
def test_a_step_that_fails_restores_last_good(simulated, call, how):
    simulated.apply("sliced")
    simulated.sim.fault(call, times=None if how == "ignore" else 1, how=how)

    document = simulated.apply("quarters", exits=5)

    assert (document["profile"]["effective"], document["resources"]) == ("sliced", {"nvidia.com/gpu": 6})
    assert simulated.sim.daemons() == []
    assert simulated.sim.compute_modes() == ["DEFAULT"] * 2
    assert simulated.marker.exists()
    assert simulated.agent("status", exits=5)["problems"][0] == document["problems"][0]


def test_a_plugin_config_that_cannot_be_written_restores_last_good(simulated):
    simulated.configure(plugin="stock")
    simulated.apply("quarters")
    simulated.plugin_config.with_name(".config.yaml.new").mkdir()

    assert codes(simulated.apply("halves", exits=5))[0] == "step-failed"

    assert in_force(simulated) == QUARTERS
    assert "replicas: 4" in simulated.plugin_config.read_text()


def test_with_no_last_good_a_failure_puts_the_node_back_as_it_was_found(simulated):
    simulated.sim.fault("set_default_active_thread_percentage", times=None, how="ignore")

    document = simulated.apply("quarters", exits=1)

    assert (document["profile"]["effective"], document["resources"]) == (None, {})
    assert simulated.sim.daemons() == []
    assert (simulated.sim.compute_modes(), simulated.sim.persistence_modes()) == (
        ["DEFAULT"] * 2,
        [False] * 2,
    )
    assert not simulated.mps_root.exists()


def test_a_first_profile_that_is_missing_changes_nothing(simulated):
    document = simulated.apply("quartres", exits=1)
    assert (document["steps"], document["problems"][0]["fix"]) == ([], 'did you mean "quarters"?')


def test_an_unfit_profile_is_refused_before_any_change(simulated):
    simulated.apply("quarters")
    simulated.put(ninth=mps(2, devices=[8]))
    document = simulated.apply("ninth", exits=5)
    assert (codes(document)[0], document["steps"]) == ("no-such-device", [])


def test_a_limit_that_reads_back_the_same_is_still_changed(simulated):
    simulated.put(a=mps(2, memory="4000M"), b=mps(2, memory="3100M"))
    simulated.apply("a")
    assert kinds(simulated.apply("b")) == ["withdraw", "limits", "ready-marker"]
    assert in_force(simulated) == [([3100, 3100], 50)]


def test_each_gpu_gets_its_own_memory_limit_whatever_order_cuda_prefers():
    with SimulatedNode("1xt4+1xl4") as node:
        node.apply("halves")
        clients = [node.sim.add_client(gpu, pipe_dir=node.pipe_dir) for gpu in (0, 1)]
        assert [node.sim.client_limits(client).memory_mib for client in clients] == [7680, 11517]


def test_a_client_blocks_a_change_of_limits_and_not_their_repair(simulated):
    simulated.apply("quarters")
    client = simulated.sim.add_client(0, "trainer", simulated.pipe_dir)

    assert f"trainer (pid {client})" in simulated.apply("halves", exits=4)["problems"][0]["message"]
    simulated.sim.drift_limits()
    assert not any(step["disruptive"] for step in simulated.apply("quarters")["steps"])

    assert in_force(simulated) == QUARTERS
    assert [each.pid for each in simulated.sim.clients()] == [client]


def test_a_jobs_name_that_was_cut_in_mid_character_is_still_text(simulated):
    simulated.sim.add_client(0, "a训练任务训练")
    assert "a训练任务" in simulated.apply("halves", exits=4)["problems"][0]["message"]


def test_a_server_that_lingers_with_old_limits_is_retired(simulated):
    simulated.apply("quarters")
    simulated.sim.end_client(simulated.sim.add_client(0, pipe_dir=simulated.pipe_dir))
    assert simulated.apply("quarters")["steps"] == []

    simulated.apply("halves")

    limits = simulated.sim.client_limits(simulated.sim.add_client(0, pipe_dir=simulated.pipe_dir))
    assert (limits.memory_mib, limits.thread_percent) == (8151, 50)


def test_wait_applies_once_the_gpu_is_idle_or_gives_up(simulated):
    simulated.apply("quarters")
    simulated.sim.add_client(0, pipe_dir=simulated.pipe_dir)
    simulated.apply("halves", "--on-busy", "wait", "--timeout", "1s", exits=4)
    waiting = simulated.start("apply", "--profile", "halves", "--on-busy", "wait")
    until(lambda: "waiting: GPUs 0-1 are in use" in waiting.log.read_text())
    assert in_force(simulated) == QUARTERS
    assert simulated.marker.exists()

    simulated.sim.end_clients()

    assert waiting.wait(60) == 0
    assert in_force(simulated) == HALVES


def test_force_detaches_a_client_before_it_is_signalled(simulated):
    simulated.apply("quarters")
    client = simulated.sim.add_client(0, "trainer", simulated.pipe_dir)
    (server,) = simulated.sim.servers()

    document = simulated.apply("sliced", "--on-busy", "force")

    assert f"ending trainer (pid {client})" in document["steps"][0]["after"]
    assert f"terminate_client {server.pid} {client}" in (simulated.mps_root / "log/control.log").read_text()
    assert simulated.sim.clients() == []


def test_an_ignored_process_does_not_block(simulated):
    simulated.sim.add_client(0, "dcgm-exporter")
    simulated.apply("quarters", exits=4)
    assert simulated.apply("quarters", "--ignore-process", "dcgm*")["ready"]
    assert len(simulated.sim.clients()) == 1


def test_a_process_outside_mps_keeps_the_node_unready_until_it_ends(simulated):
    simulated.apply("quarters")
    simulated.sim.kill_daemon()
    simulated.sim.add_client(1, "unlimited", simulated.pipe_dir)

    assert "gpu-held-outside-mps" in codes(simulated.apply("quarters", exits=4))
    assert not simulated.marker.exists()
    assert len(simulated.sim.clients()) == 1

    simulated.sim.end_clients()
    assert kinds(simulated.apply("quarters")) == ["ready-marker"]


def test_a_blocked_apply_still_removes_the_marker_of_a_dead_daemon(simulated):
    simulated.apply("halves")
    simulated.sim.kill_daemon()
    simulated.sim.add_client(0)
    simulated.apply("quarters", exits=4)
    assert not simulated.marker.exists()


def test_an_orphaned_server_is_ended_only_once_it_has_no_clients(simulated):
    simulated.apply("quarters")
    simulated.sim.add_client(0, pipe_dir=simulated.pipe_dir)
    simulated.sim.kill_daemon()

    assert not simulated.apply("quarters", exits=4)["ready"]
    assert len(simulated.sim.servers()) == len(simulated.sim.clients()) == 1

    simulated.sim.end_clients()
    assert simulated.apply("quarters")["ready"]
    assert simulated.sim.servers() == []


@pytest.mark.parametrize("vanish", [False, True])
def test_a_lost_gpu_keeps_its_index_and_costs_only_itself(vanish):
    with SimulatedNode("3xl4") as node:
        node.put(last=mps(2, devices=[2], rename="half"))
        daemons = node.apply("last")["daemons"]
        node.sim.lose_gpu(0, vanish)

        document = node.apply("last", exits=5)

        assert document["resources"] == {"nvidia.com/gpu": 1, "nvidia.com/half": 2}
        assert (document["daemons"], kinds(document)) == (daemons, ["ready-marker"])
        node.sim.restore_gpu(0)
        assert node.apply("last")["daemons"] == daemons


def test_a_failed_read_restarts_nothing(simulated):
    daemons = simulated.apply("quarters")["daemons"]
    simulated.sim.fault("nvmlDeviceGetComputeMode", times=None, gpu=1)

    document = simulated.apply("quarters", exits=5)
    assert (codes(document), document["steps"], document["daemons"]) == (["gpu-unreadable"], [], daemons)
    assert simulated.marker.exists()
    assert simulated.apply("halves", exits=4)["steps"] == []


def test_no_gpu_is_no_error_and_a_broken_driver_is(simulated):
    with SimulatedNode("none") as empty:
        assert empty.apply("quarters")["state"] == "no-gpu"
    simulated.apply("quarters")
    simulated.sim.break_driver()

    assert codes(simulated.apply("quarters", exits=1)) == ["driver-not-loaded"]
    assert not simulated.marker.exists()
    assert in_force(simulated) == QUARTERS


def test_a_silent_driver_leaves_the_marker_only_while_the_limits_hold(simulated):
    simulated.apply("quarters")
    simulated.sim.fault("nvmlInit", times=None)
    simulated.apply("quarters", exits=1)
    assert simulated.marker.exists()

    simulated.sim.drift_limits()
    simulated.apply("quarters", exits=1)
    assert not simulated.marker.exists()


def test_a_daemon_that_is_not_ours_is_named_and_left_alone(simulated):
    daemons = simulated.apply("quarters")["daemons"]
    (simulated.state_dir / "state.json").unlink()

    document = simulated.apply("halves", "--on-busy", "force", exits=4)

    assert f"pid {daemons[0]['pid']}" in document["problems"][0]["message"]
    assert simulated.agent("reset", exits=4)["steps"] == []
    assert in_force(simulated) == QUARTERS


def test_a_gpu_that_is_no_longer_shared_keeps_the_mode_that_it_is_given(simulated):
    simulated.apply("halves")
    simulated.apply("unshared")
    simulated.sim.set_compute_mode(0, "EXCLUSIVE_PROCESS")
    assert simulated.apply("unshared")["steps"] == []


def test_an_edited_plugin_config_is_published_again(simulated):
    simulated.configure(plugin="stock")
    simulated.apply("quarters")
    simulated.plugin_config.write_text(yaml.safe_dump(time_slicing(9)))
    assert kinds(simulated.apply("quarters")) == ["plugin-restart"]


def test_a_profile_that_makes_the_stock_plugin_exit_is_taken_back(simulated):
    simulated.configure(plugin="stock")
    simulated.apply("halves")
    env = {"CONFIG_FILE": str(simulated.plugin_config)}
    mortal = partial(signal.signal, signal.SIGHUP, signal.SIG_DFL)  # Also under nohup.
    command = {"args": ["nvidia-device-plugin", "60"], "executable": shutil.which("sleep")}
    with subprocess.Popen(**command, env=env, preexec_fn=mortal):
        document = simulated.apply("quarters", exits=5)

    assert (codes(document)[0], document["profile"]["effective"]) == ("plugin-exited", "halves")
    assert "replicas: 2" in simulated.plugin_config.read_text()


def test_damaged_state_is_rebuilt_from_the_spare_or_refused(simulated):
    daemons = simulated.apply("quarters")["daemons"]
    state = simulated.state_dir / "state.json"
    state.write_bytes(state.read_bytes()[:99])

    document = simulated.apply("absent", exits=5)
    assert (document["profile"]["effective"], document["daemons"]) == ("quarters", daemons)
    assert "state-restored" in codes(document)

    for file in simulated.state_dir.glob("state*.json"):
        file.write_bytes(os.urandom(99))
    assert codes(simulated.apply("halves", exits=1)) == ["state-damaged"]
    assert in_force(simulated) == QUARTERS


def test_state_from_a_newer_version_is_refused_and_untouched(simulated):
    simulated.apply("quarters")
    state = simulated.state_dir / "state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"formatVersion": 2}))
    before = state.read_bytes()

    for command in (["apply", "--profile", "halves"], ["reset"], ["status"]):
        assert codes(simulated.agent(*command, exits=1)) == ["state-too-new"]
    assert state.read_bytes() == before
    assert in_force(simulated) == QUARTERS


@pytest.mark.real
@pytest.mark.parametrize("trouble", ["full", "read-only"])
def test_a_state_disk_that_cannot_be_written_stops_a_change_before_it_starts(stand_in, trouble):
    disk = stand_in.state_dir
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64k,mode=755", "disk", disk], check=True)
    try:
        daemons = stand_in.apply("quarters")["daemons"]
        if trouble == "full":
            subprocess.run(["dd", "if=/dev/zero", f"of={disk}/filler"], capture_output=True)
        else:
            subprocess.run(["mount", "-o", "remount,ro", disk], check=True)
        before = snapshot(stand_in.folder / "run")

        assert "state-unwritable" in codes(stand_in.apply("halves", exits=5 if trouble == "full" else 1))

        assert snapshot(stand_in.folder / "run") == before
        assert stand_in.agent("status")["daemons"] == daemons
    finally:
        subprocess.run(["umount", disk], check=True)


def test_mps_can_run_with_no_limits(simulated):
    simulated.put(uncapped=mps(4, memory="unlimited", threadPercent=100))
    simulated.apply("quarters")
    simulated.apply("uncapped")
    assert in_force(simulated) == [([], 100)]


def test_multi_user_serves_two_uids_at_once():
    with SimulatedNode("1xl4@555") as node:
        node.put(shared=mps(2, {"multiUser": True}))
        node.apply("halves")
        assert kinds(node.apply("shared"))[1:3] == ["mps-daemon", "mps-daemon"]

        for uid in (1000, 1001):
            node.sim.add_client(pipe_dir=node.pipe_dir, uid=uid)
        assert [client.status for client in node.sim.clients()] == ["mps", "mps"]


@pytest.mark.real
def test_shm_has_its_size_and_is_never_replaced(stand_in):
    stand_in.configure(plugin="stock", shm_size="64Mi")
    shm, pipe = stand_in.mps_root / "shm", stand_in.mps_root / "nvidia.com/gpu/pipe"
    stand_in.apply("quarters")
    (shm / "segment").touch()
    mounted_by_pods = os.open(pipe, os.O_PATH)

    for profile in ("sliced", "halves"):
        stand_in.apply(profile)

    assert shutil.disk_usage(shm).total == 64 << 20
    assert (shm / "segment").exists()
    assert pipe.samefile(f"/proc/self/fd/{mounted_by_pods}")
    os.close(mounted_by_pods)
