import pytest

from pulse_swarm.node.lag import Lag


@pytest.mark.parametrize(
    ("passes", "warns"), [([20, 30, 20, 13, 0], False), ([1, 1, 2, 2, 2], False), ([10, 12, 15], True)]
)
def test_only_a_peer_that_keeps_losing_ground_is_told_that_it_is_too_slow(passes, warns, caplog):
    lag = Lag()
    for behind in passes:
        lag.note(behind)
    assert ("too slow for the run" in caplog.text) == warns
