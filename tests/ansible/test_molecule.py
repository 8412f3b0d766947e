import subprocess

import pytest

from tests.ansible.plays import PROJECT, TOOLS

pytestmark = pytest.mark.real


@pytest.mark.timeout(1800)
def test_the_role_passes_its_molecule_scenario():
    assert TOOLS.exists(), f"{TOOLS} is missing: run scripts/fetch-ansible.sh .cache/ansible"
    command = [PROJECT / "molecule/boxed.sh", "molecule", "test"]
    with subprocess.Popen(command, cwd=PROJECT, stdin=subprocess.DEVNULL) as box:
        try:
            assert box.wait() == 0
        finally:
            box.terminate()
