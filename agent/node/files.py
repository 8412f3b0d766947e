"""Reads and writes files as root should: whole or not at all, and never through a planted link."""

import errno
import os
import stat
from contextlib import suppress
from pathlib import Path

from agent.model.problems import NodeError, Problem, error

_MOST_LINKS = 40


def is_trusted(uid: int) -> bool:
    """Root, the user that the agent runs as, and the one who started it through sudo."""
    return uid in (0, os.geteuid()) or str(uid) == os.environ.get("SUDO_UID")


def distrust(path: str | Path) -> Problem | None:
    """Why another user could decide what `path` leads to. Its last part may be open to all."""
    here, parts, links = Path("/"), list(Path(path).parts[1:]), 0
    while parts:
        mode = here.stat().st_mode
        if mode & stat.S_IWOTH and not mode & stat.S_ISVTX:
            return _untrusted(path, f"every user can replace what is in {here}", f"run `chmod o-w {here}`")
        step = here / parts.pop(0)
        try:
            status = step.lstat()
        except OSError:
            return None
        if not is_trusted(status.st_uid):
            fix = "remove it, or choose another directory"
            return _untrusted(path, f"{step} belongs to uid {status.st_uid}", fix)
        if stat.S_ISLNK(status.st_mode) and (links := links + 1) <= _MOST_LINKS:
            here, parts = Path("/"), [*(here / step.readlink()).parts[1:], *parts]
        elif stat.S_ISDIR(status.st_mode):
            here = step
        else:
            return None
    return None


def _untrusted(path: str | Path, reason: str, fix: str) -> Problem:
    return error("untrusted-directory", f"{path} is not safe to use: {reason}", fix)


def missing(path: Path) -> list[Path]:
    """The directories that making `path` would make, outermost first."""
    return [each for each in (*reversed(path.parents), path) if not os.path.lexists(each)]


def make_directory(path: Path) -> None:
    """Afterwards only the agent can write in `path`."""

    def check() -> None:
        if problem := distrust(path):
            raise NodeError(problem.code, problem.message, problem.fix)

    for directory in missing(path):
        check()  # Each time, since another user can win the race for a name in /tmp.
        with suppress(FileExistsError):
            directory.mkdir(0o755)
    check()
    mode = stat.S_IMODE(path.stat().st_mode)
    if mode & 0o022 and not mode & stat.S_ISVTX:
        path.chmod(mode & ~0o022)


def read(path: Path, limit: int = 16 << 20) -> bytes:
    """A plain file's content. A link, or a FIFO that would block, is an `OSError`."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode) or status.st_size > limit:
            raise OSError(errno.EINVAL, f"not a plain file of at most {limit} bytes", str(path))
        return os.read(descriptor, status.st_size)
    finally:
        os.close(descriptor)


def draft_of(path: Path) -> Path:
    """One name for each file, so that crashes cannot pile drafts up. The lock keeps writers apart."""
    return path.with_name(f".{path.name.lstrip('.')}.new")


def write(path: Path, content: bytes, *, durable: bool = True) -> None:
    draft = draft_of(path)
    draft.unlink(missing_ok=True)
    try:
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644), "wb") as file:
            file.write(content)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        draft.replace(path)
    except OSError:
        draft.unlink(missing_ok=True)
        raise
    if durable:
        directory = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)


def resolve_in(root: Path, path: str) -> Path:
    """Follows links as a process whose root is `root` would."""
    inside, parts, links = Path(), list(Path(path).parts), 0
    while parts:
        part = parts.pop(0)
        if part in ("/", ".."):
            inside = Path() if part == "/" else inside.parent
            continue
        try:
            target = (root / inside / part).readlink()
        except OSError:
            target = None
        if target and (links := links + 1) <= _MOST_LINKS:
            parts[:0] = target.parts
        else:
            inside /= part
    return root / inside


def same_file(one: str | Path, other: str | Path) -> bool:
    try:
        return Path(one).samefile(other)
    except OSError:
        return False
