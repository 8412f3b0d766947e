"""Running things as a user who is not root. The tests that do so are root themselves."""

import os
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import contextmanager
from pathlib import Path

NOBODY = 65534
AS_NOBODY = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]

# The interpreter and the checkout may lie in root's home, so a private namespace shows them elsewhere.
_VIEW = """
view=$1
for part in python packages project; do shift; mount --bind -o ro "$1" "$view/$part"; done
shift
eval "$1"
shift
exec "$@"
"""


def as_nobody(script, *words):
    """Runs a shell script, which has `words` as "$1" and so on."""
    assert os.geteuid() == 0, "this test needs root"
    subprocess.run([*AS_NOBODY, "sh", "-ec", script, "-", *map(str, words)], check=True, cwd="/")


@contextmanager
def nobodys_python(env, mounts=":"):
    """The command and environment of this interpreter for that user. `mounts` is a script that runs first."""
    assert os.geteuid() == 0, "this test needs root"
    parts = {
        "python": sys.base_prefix,
        "packages": sysconfig.get_path("purelib"),
        "project": Path(__file__).parents[2],
    }
    # Not under /tmp, which `mounts` may cover.
    view = Path(tempfile.mkdtemp(prefix="view", dir="/var/tmp"))
    view.chmod(0o755)
    for part in parts:
        (view / part).mkdir()
    python = view / "python" / Path(sys.executable).resolve().relative_to(Path(sys.base_prefix).resolve())
    libraries = [*filter(None, [env.get("LD_LIBRARY_PATH")]), f"{view}/python/lib"]
    private = ["unshare", "--mount", "--propagation", "private", "sh", "-ec", _VIEW, "-"]
    try:
        yield (
            [*private, view, *parts.values(), mounts, *AS_NOBODY, python, "-SP"],
            env
            | {
                "PYTHONHOME": f"{view}/python",
                "PYTHONPATH": f"{view}/project:{view}/packages",
                "LD_LIBRARY_PATH": ":".join(libraries),
            },
        )
    finally:
        for directory in (*view.iterdir(), view):
            directory.rmdir()


def agent_as_nobody(env, *words, mounts=":"):
    with nobodys_python(env, mounts) as (python, variables):
        command = [*python, "-m", "agent", *map(str, words)]
        done = subprocess.run(command, env=variables, cwd="/", text=True, capture_output=True, timeout=120)
    assert "Traceback" not in done.stderr, done.stderr
    return done


@contextmanager
def running(command, **options):
    """A process that prints a line once it is set up, and is ended afterwards."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*map(str, command)], cwd="/", **pipes, **options) as process:
        try:
            assert process.stdout.readline(), f"{command} ended early"
            yield process
        finally:
            process.kill()


@contextmanager
def nobody_running(code, *words):
    """Python code that then stays, with whatever it has opened."""
    program = f"import sys\n{code}\nprint(flush=True)\nsys.stdin.read()"
    with (
        nobodys_python({"PATH": os.environ["PATH"]}) as (python, env),
        running([*python, "-c", program, *words], env=env) as process,
    ):
        yield process
