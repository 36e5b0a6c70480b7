import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from pulse_swarm.errors import PulseError
from pulse_swarm.protocol.paxos import Votes
from pulse_swarm.protocol.records import Anchor, Snapshot
from pulse_swarm.protocol.spec import CODEC
from pulse_swarm.protocol.wire import BadMessage
from pulse_swarm.retention.backlog import Backlog
from pulse_swarm.storage.catch_up import essential, plans, replayable, require_plans, spare
from pulse_swarm.storage.history import History
from pulse_swarm.storage.home import Home
from pulse_swarm.storage.payloads import Store
from tests.protocol.parts import PARAMETERS, certify, digest, make_run, next_commit, ref, seal, version

ANCHOR = Anchor(round=8, digest=digest("weights"), payload=ref("anchor", 3500))


def fill(history):
    """Ten rounds with patches of 1000 bytes. Round 9 is never sealed, and round 8 has an anchor."""
    chain = history.chain
    for round in range(1, 11):
        sealed = version(round - 1, base=round - 2) if 1 < round < 10 else None
        commit = next_commit(chain, "x", sealed=sealed, anchor=ANCHOR if round == 10 else None)
        assert history.add(certify(chain, commit))
    assert history.add(seal(chain, version(10, base=8)))


@pytest.fixture
def history(tmp_path):
    with closing(History(tmp_path / "log.sqlite", make_run())) as history:
        fill(history)
        history.vouch()
        yield history


def test_a_log_reopens_where_it_ended(history, tmp_path):
    with closing(History(tmp_path / "log.sqlite", make_run())) as again:
        assert (again.chain.round, again.chain.sealed_round, again.intact) == (10, 10, True)
        assert [version.round for version in again.versions_back(10)] == [10, 8, 7, 6, 5, 4, 3, 2, 1]


def test_a_forged_record_changes_nothing(history):
    with pytest.raises(BadMessage):
        history.add(certify(history.chain, next_commit(history.chain), signers="AZ"))
    assert history.chain.round == 10 and not list(history.commits(10))


@pytest.mark.parametrize(("damage", "kept"), [("row", 6), ("file", 0)])
def test_a_damaged_log_keeps_what_checks_and_stays_in_doubt(history, tmp_path, damage, kept):
    history.close()
    path = tmp_path / "log.sqlite"
    if damage == "file":
        path.write_bytes(b"x" * 8192)
    else:
        with closing(sqlite3.connect(path, isolation_level=None)) as log:
            (data,) = log.execute("SELECT data FROM certificates WHERE round = 7").fetchone()
            log.execute(
                "UPDATE certificates SET data = ? WHERE round = 7", (data[:-1] + bytes([data[-1] ^ 1]),)
            )
    for _ in range(2):
        with closing(History(path, make_run())) as again:
            assert (again.chain.round, again.intact) == (kept, False)


def test_what_is_retained(history):
    assert essential(history) == {ANCHOR.payload: 8, version(10).patch: 10}
    assert set(spare(history)) == {ref(("x", r)) for r in range(1, 11)} | {
        version(r).patch for r in (5, 6, 7, 8)
    }


def test_contributions_are_kept_while_they_fit_the_window_or_wait_for_a_seal(history):
    chain = history.chain
    for round in range(11, 19):
        sealed = chain.seal.version if chain.seal else version(round - 1, round - 2) if round < 18 else None
        assert history.add(certify(chain, next_commit(chain, "x", size=3 * PARAMETERS // 2, sealed=sealed)))
    assert [round for round, _ in replayable(history)] == [14, 15, 16, 17, 18]
    assert [round for ref, round in essential(history).items() if ref.size > PARAMETERS] == [17, 18]
    assert history.add(certify(chain, next_commit(chain, restart=True)))
    assert [round for round, _ in replayable(history)] == [17, 18, 19]


def test_a_stored_log_keeps_its_snapshot_and_all_contributions_since_until_it_is_taken_over(tmp_path):
    snapshot = Snapshot(round=1, digest=digest("weights"), state=ref("state"), anchor=ref("anchor"))
    with closing(History(tmp_path / "log.sqlite", make_run(codec=2))) as history:
        chain = history.chain
        for round in range(1, 13):
            fields = {"sealed": version(round - 1, round - 2) if round > 1 else None}
            fields |= {"snapshot": snapshot} if round == 3 else {}
            assert history.add(certify(chain, next_commit(chain, "x", size=2 * PARAMETERS, **fields)))
        assert snapshot.state in spare(history) and len(replayable(history)) == 12
        assert chain.anchor == Anchor(round=1, digest=snapshot.digest, payload=snapshot.anchor, whole=True)
        assert history.add(certify(chain, next_commit(chain, sealed=version(12, 11), anchor=ANCHOR)))
        assert snapshot.state not in spare(history) and len(replayable(history)) == 5


def test_what_is_kept_for_a_peer_that_is_behind(history):
    backlog, chain = Backlog(history), history.chain
    assert backlog.after(8) == []
    assert set(backlog.after(1)) == {version(r).patch for r in range(2, 9)}

    later = [Anchor(round=r, digest=digest(r), payload=ref(("anchor", r))) for r in (10, 11, 12, 13)]
    patches = {10: version(10).patch} | {r: ref(r, 3 * PARAMETERS) for r in (11, 12, 13)}
    for anchor in later:
        sealed = version(anchor.round, base=8 if anchor.round == 10 else anchor.round - 1)
        sealed = sealed.model_copy(update={"patch": patches[anchor.round]})
        assert history.add(certify(chain, next_commit(chain, "x", sealed=sealed, anchor=anchor)))
    assert set(backlog.after(0)) == {patches[12], patches[13]}
    assert backlog.anchors({ANCHOR.payload}.__contains__) == [ANCHOR.payload]
    assert backlog.anchors(lambda _: True) == [later[1].payload, later[2].payload]
    assert essential(history) == {later[3].payload: 13, ref(("x", 14)): 14}


def test_the_cheaper_route_comes_first(history, tmp_path):
    store = Store(tmp_path / "payloads")

    def ways(start):
        return [
            (bool(way.anchor), [v.round for v in way.versions]) for way in plans(history, store, start, 10)
        ]

    assert ways(6) == [(False, [7, 8, 10]), (True, [10])]
    assert ways(3) == ways(0) == [(True, [10])]
    with pytest.raises(PulseError, match="pruned"):
        require_plans(history, store, 3)
    with pytest.raises(PulseError, match="no sealed version"):
        require_plans(history, store, 9)


def test_a_home_tells_lost_votes_from_none_and_refuses_a_newer_layout(tmp_path):
    home = Home(tmp_path)
    with home.locked():
        assert home.load("votes", Votes) == Votes()
        home.save("votes", Votes(round=5, promised=9))
    data = (tmp_path / "votes").read_bytes()
    (tmp_path / "votes").write_bytes(data.replace(b"promised\x09", b"promised\x01"))
    with home.locked():
        assert home.load("votes", Votes) is None
    (tmp_path / "pulse-swarm-home").write_text(f"{CODEC + 1}\n")
    with pytest.raises(PulseError, match="upgrade"), home.locked():
        pass


def test_a_full_disk_at_the_start_is_named(history, tmp_path):
    history.close()
    (tmp_path / "disk").mkdir()
    program = "from pathlib import Path; from pulse_swarm.storage.history import History; " + (
        "from tests.protocol.parts import make_run; History(Path(f'{disk}/log.sqlite'), make_run())"
    )
    script = """mount -t tmpfs -o size=256k none "$1/disk" && cp "$1/log.sqlite" "$1/disk" &&
        { cat /dev/zero > "$1/disk/filler"; "$2" -c "disk = '$1/disk'; $3"; }"""
    command = ["unshare", "-rm", "sh", "-c", script, "sh", tmp_path, sys.executable, program]
    errors = subprocess.run(command, capture_output=True, text=True, check=False).stderr
    assert errors.endswith("log.sqlite: the disk is full; free some space\n"), errors
