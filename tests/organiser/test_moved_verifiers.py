import pytest

from pulse_peers.organiser.owner import _moved_verifiers
from pulse_swarm.protocol.chain import Chain
from tests.protocol.parts import ids, make_run


@pytest.mark.parametrize(
    ("old", "verifiers", "new", "expected"),
    [
        ("A", "A", "ABC", "ABC"),
        ("ABC", "A", "DEF", "D"),
        ("ABC", "AVW", "D", "VWD"),
        ("ABC", "AV", "ADE", ""),
        ("A", "", "B", ""),
    ],
)
def test_no_verifier_is_left_among_the_voters_that_go(old, verifiers, new, expected):
    assert _moved_verifiers(Chain(make_run(old, verifiers)), ids(new)) == (ids(expected) or None)
