"""The manual's links, examples and tables are true."""

import re
import subprocess
from pathlib import Path

import pytest

from scripts import reference
from tests.support.nodes import AGENT, SimulatedNode

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_every_test_that_the_manual_names_exists():
    named = {name for page in PAGES for name in re.findall(r"`(test_\w+)`", page.read_text())}
    defined = {
        name
        for file in ROOT.glob("tests/**/*.py")
        for name in re.findall(r"def (test_\w+)", file.read_text())
    }
    assert len(named) > 40
    assert named - defined == set()


def test_every_problem_code_of_a_real_node_is_in_the_manual():
    files = set(ROOT.glob("agent/**/*.py")) - set(ROOT.glob("agent/sim/**/*.py"))
    source = "".join(file.read_text() for file in files)
    codes = set(re.findall(r'\b(?:error|warning|[A-Z]\w+Error)\(\s*"([a-z-]+)",', source))
    manual = "".join(page.read_text() for page in PAGES)
    assert len(codes) > 80
    assert {code for code in codes if f"`{code}`" not in manual} == set()


def test_the_command_reference_is_current():
    assert reference.PAGE.read_text() == reference.render(), "run `make generated`"


def test_the_manuals_profiles_are_valid():
    blocks = [block for page in PAGES for block in re.findall(r"(?ms)^```yaml\n(.*?)^```", page.read_text())]
    profiles = [block for block in blocks if re.search(r"(?m)^version: v1", block)]
    assert profiles
    for profile in profiles:
        done = subprocess.run([AGENT, "validate", "-"], input=profile, text=True, capture_output=True)
        assert done.returncode == 0, profile + done.stdout


def test_the_readmes_plan_is_real():
    (command, *shown) = re.search(r"(?ms)^```console\n\$ agent (.*?)^```", PAGES[0].read_text())[
        1
    ].splitlines()
    with SimulatedNode("2xrtx5080") as node:
        node.agent("apply", "-f", ROOT / "profiles")
        text = node.run(*command.split(), cwd=ROOT).stdout.replace(str(node.mps_root), "/run/nvidia/mps")
    assert [line.split() for line in shown] == [line.split() for line in text.splitlines()[2:]]
