"""The observer's checks. tests/swarm/test_watching.py runs it against a real swarm."""

import pytest

from pulse_peers.monitor.observer.reader import RecordChecker
from pulse_swarm.protocol.wire import BadMessage
from tests.protocol import parts


def test_only_records_that_a_majority_signed_are_printed():
    lines = []
    reader = RecordChecker(parts.make_run(), lines.append)
    chain = reader.chain
    commit, version = parts.next_commit(chain, "tu", size=1_500_000), parts.version(1)
    good = parts.certify(chain, commit)
    altered = good.model_copy(update={"commit": parts.next_commit(chain, "t")})
    for forged in (altered, parts.certify(chain, commit, "A"), parts.certify(chain, commit, "XY")):
        with pytest.raises(BadMessage):
            reader.take(forged, "gossip")
    assert not lines and reader.is_behind(parts.seal(chain, version))

    for _ in range(2):
        reader.take(good, "gossip")
    with pytest.raises(BadMessage):
        reader.take(parts.seal(chain, version, "AX"), "gossip")
    assert len(lines) == 1 and lines[0].startswith("round 1 committed: 2 contributions of 3.00 MB")

    reader.take(parts.certify(chain, parts.next_commit(chain, "t", sealed=version)), "the log")
    assert [line.split(":")[0] for line in lines[1:]] == ["round 1 sealed", "round 2 committed"]
    assert version.digest.hex()[:8] in lines[1]
