import pytest

from tests.faults.kills import kill_applies


@pytest.mark.real
def test_the_next_apply_converges_after_kill_9():
    landed = kill_applies(15)
    assert any(place.startswith("before") for place in landed)
