import os

import pytest

from agent.model.layout import DaemonSpec, Limits
from agent.model.problems import NodeError
from agent.model.settings import Placement
from agent.node import files, premises


@pytest.fixture
def victim(tmp_path):
    (path := tmp_path / "victim").write_text("precious")
    return path


@pytest.fixture
def placement(tmp_path):
    return Placement(mps_root=str(tmp_path / "mps"), pipe_dir=str(tmp_path / "pipe"))


def prepare(placement):
    premises.prepare(placement, DaemonSpec(placement.pipe_dir, (), Limits(())))


def test_a_write_replaces_a_link_at_the_file_or_at_its_draft(tmp_path, victim):
    path = tmp_path / "state.json"
    for name in (path, files.draft_of(path)):
        name.symlink_to(victim)

    files.write(path, b"new")

    assert (files.read(path), victim.read_text()) == (b"new", "precious")
    assert sorted(tmp_path.iterdir()) == [path, victim]


def test_a_write_that_fails_leaves_the_old_content_and_no_draft(tmp_path, victim, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: os.fstat(-1))

    with pytest.raises(OSError, match="Bad file descriptor"):
        files.write(victim, b"new")

    assert (list(tmp_path.iterdir()), victim.read_text()) == ([victim], "precious")


@pytest.mark.parametrize("read", [files.read, files.tail])
def test_only_a_plain_file_is_read(tmp_path, victim, read):
    (tmp_path / "link").symlink_to(victim)
    os.mkfifo(tmp_path / "fifo")

    assert read(victim, 8) == b"precious"
    for name in ("link", "fifo", "."):
        with pytest.raises(OSError, match=r"symbolic links|not a plain file"):
            read(tmp_path / name, 1 << 20)


def test_a_long_file_is_refused_or_cut(victim):
    assert files.tail(victim, 4) == b"ious"
    with pytest.raises(OSError, match="at most 4 bytes"):
        files.read(victim, 4)


@pytest.mark.parametrize(("mode", "safe"), [(0o755, True), (0o775, True), (0o1777, True), (0o777, False)])
def test_a_path_is_safe_unless_others_can_replace_a_part_of_it(tmp_path, mode, safe):
    (parent := tmp_path / "parent").mkdir()
    parent.chmod(mode)
    (tmp_path / "link").symlink_to("parent/../parent")

    assert (files.distrust(tmp_path / "link/a/b") is None) == safe
    assert files.distrust(parent) is None


def test_a_pipe_directory_that_a_daemon_left_open_is_closed_and_cleared_of_links(tmp_path, placement, victim):
    (pipe := tmp_path / "pipe").mkdir()
    pipe.chmod(0o777)
    (pipe / "control_lock").symlink_to(victim)
    (pipe / "nvidia-cuda-mps-control.pid").hardlink_to(victim)
    (pipe / "notes").touch()
    inode = pipe.stat().st_ino

    prepare(placement)

    assert (pipe.stat().st_mode & 0o7777, pipe.stat().st_ino) == (0o755, inode)
    assert ([entry.name for entry in pipe.iterdir()], victim.read_text()) == (["notes"], "precious")


@pytest.mark.parametrize("name", ["pipe", "mps/log", "mps/lib"])
def test_a_sticky_directory_is_neither_used_nor_closed(tmp_path, placement, name):
    (sticky := tmp_path / name).mkdir(parents=True)
    sticky.chmod(0o1777)

    with pytest.raises(NodeError, match="other users can put files in it"):
        prepare(placement)

    assert sticky.stat().st_mode & 0o7777 == 0o1777


@pytest.mark.parametrize("kind", ["file", "link"])
def test_a_library_directory_that_holds_anything_else_is_neither_used_nor_emptied(placement, victim, kind):
    prepare(placement)
    foreign = premises.library_dir(placement) / "libc.so.6"
    foreign.touch() if kind == "file" else foreign.symlink_to(victim)

    with pytest.raises(NodeError, match=r"did not put libc\.so\.6 there"):
        premises.link_libraries(placement, {})

    assert foreign.exists()


def test_a_long_log_is_cut_in_place_at_a_line(tmp_path, placement):
    prepare(placement)
    log = tmp_path / "mps/log/control.log"
    with log.open("a", buffering=1) as daemon:
        daemon.write("an old line\n" * 100_000)
        premises.trim_logs(placement, [placement.pipe_dir])
        daemon.write("a new line\n")

    *old, new = log.read_text().splitlines()
    assert (set(old), new) == ({"an old line"}, "a new line")
    assert log.stat().st_size < premises.LONGEST_LOG / 2


def test_removal_spares_what_somebody_else_has_put_there(tmp_path, placement, victim):
    prepare(placement)
    premises.link_libraries(placement, {"libcuda.so.1": victim})
    for name in ("pipe/control_lock", "pipe/notes", "mps/log/control.log"):
        (tmp_path / name).touch()

    premises.remove(str(tmp_path / name) for name in ("mps", "mps/lib", "mps/log", "pipe"))

    assert sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*")) == [
        "pipe",
        "pipe/notes",
        "victim",
    ]
