"""Options that change between applies, and what `reset` gives back."""

import shutil
import signal
import subprocess
from functools import partial

import pytest

from tests.support.nodes import codes, kinds, snapshot


def test_dropping_keep_compute_mode_needs_consent(simulated):
    simulated.apply("halves", "--keep-compute-mode")
    simulated.sim.add_client(0, pipe_dir=simulated.pipe_dir)
    assert simulated.apply("halves", exits=4)["steps"] == []


def test_a_refused_mps_root_casts_no_doubt_on_last_good(simulated):
    simulated.configure(plugin="stock", profile="halves")
    simulated.agent("apply")
    elsewhere = ["--mps-root", simulated.folder / "other"]

    for command in ("plan", "apply", "status"):
        document = simulated.agent(command, *elsewhere, exits=5)
        assert (codes(document)[0], document["steps"], document["ready"]) == ("mps-root-changed", [], True)


def test_a_plugin_config_that_cannot_work_is_refused_before_force_ends_a_job(simulated):
    simulated.apply("halves")
    simulated.sim.add_client(0, pipe_dir=simulated.pipe_dir)
    simulated.configure(plugin="stock", on_busy="force")

    unusable = simulated.apply("halves", "--plugin-config", simulated.folder, exits=5)
    the_source = simulated.apply("halves", "--plugin-config", simulated.source / "halves.yaml", exits=2)

    assert (codes(unusable)[0], codes(the_source)) == ("plugin-config-unusable", ["bad-option"])
    assert len(simulated.sim.clients()) == 1


def test_a_blocked_apply_still_removes_the_marker_of_a_dead_daemon(simulated):
    simulated.apply("halves")
    simulated.sim.kill_daemon()
    simulated.sim.add_client(0)
    simulated.apply("quarters", exits=4)
    assert not simulated.marker.exists()


def test_a_jobs_name_that_was_cut_in_mid_character_is_still_text(simulated):
    simulated.sim.add_client(0, "a训练任务训练")
    assert "a训练任务" in simulated.apply("halves", exits=4)["problems"][0]["message"]
    assert codes(simulated.apply("caf\udce9", exits=2)) == ["bad-option"]


def test_drift_is_not_taken_for_the_mode_that_was_found(simulated):
    simulated.apply("sliced")
    simulated.sim.set_compute_mode(0, "PROHIBITED")
    simulated.apply("sliced")
    simulated.agent("reset")
    assert simulated.sim.compute_modes() == ["DEFAULT"] * 2


def test_reset_sets_a_mode_that_cannot_last_only_once(simulated):
    simulated.sim.set_compute_mode(0, "EXCLUSIVE_PROCESS")
    simulated.apply("sliced")
    assert kinds(simulated.agent("reset")).count("compute-mode") == 1


def test_a_gpu_that_is_no_longer_shared_keeps_the_mode_that_it_is_given(simulated):
    simulated.apply("halves")
    simulated.apply("unshared")
    simulated.sim.set_compute_mode(0, "EXCLUSIVE_PROCESS")
    assert simulated.apply("unshared")["steps"] == []


def test_reset_gives_back_a_configs_mode_and_empties_a_pipe_directory_that_was_there(simulated):
    simulated.pipe_dir.mkdir()
    simulated.plugin_config.parent.mkdir()
    simulated.plugin_config.touch(0o640)
    for plugin in ("none", "stock"):
        simulated.apply("halves", "--plugin", plugin)

    simulated.agent("reset")

    assert list(simulated.pipe_dir.iterdir()) == []
    assert simulated.plugin_config.stat().st_mode & 0o777 == 0o640


@pytest.mark.real
def test_a_simulation_never_acts_on_the_real_nodes_directories(stand_in):
    daemons = stand_in.apply("halves")["daemons"]
    before = snapshot(stand_in.folder / "run")
    forced = ["--sim", "1xl4", "--on-busy", "force"]

    assert stand_in.agent("reset", *forced, exits=1)["steps"] == []
    assert stand_in.apply("sliced", *forced, "--state-dir", stand_in.folder / "s", exits=2)["steps"] == []

    assert snapshot(stand_in.folder / "run") == before
    assert stand_in.agent("status")["daemons"] == daemons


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
