"""What a release has stored opens whole in every later one. The samples are never regenerated."""

import json
import shutil
from pathlib import Path

import msgspec

from agent.engine import history
from agent.engine.store import Store

VERSION_1 = Path(__file__).parents[1] / "cases/state-v1"


def within(stored, read):
    """A later release may add fields."""
    if isinstance(stored, dict):
        return all(key in read and within(value, read[key]) for key, value in stored.items())
    if isinstance(stored, list):
        return len(stored) == len(read) and all(map(within, stored, read))
    return stored == read


def as_json(value):
    return json.loads(msgspec.json.encode(value))


def test_state_of_format_1_is_read_whole(tmp_path):
    shutil.copy(VERSION_1 / "state.json", tmp_path)

    assert within(json.loads((VERSION_1 / "state.json").read_text()), as_json(Store(tmp_path).load()))


def test_history_of_format_1_is_read_whole():
    stored = [json.loads(line) for line in (VERSION_1 / "history.jsonl").read_text().splitlines()]

    assert stored
    assert within(stored, as_json(history.read(VERSION_1)))
