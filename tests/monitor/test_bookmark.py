"""A second `status` reads only what is new, and says what a first one would. So do its links."""

import json

import pytest
import pytest_asyncio

from pulse_peers.monitor.watching import bookmark, table
from pulse_peers.monitor.watching.summary import RunSummary
from pulse_swarm.net.log import replication
from pulse_swarm.net.nat import linking
from pulse_swarm.node.config import PeerConfig
from pulse_swarm.protocol.identity import peer_name
from pulse_swarm.protocol.records import Anchor, Certificate
from pulse_swarm.storage.history import History
from tests.net.swarms import Network, connect, eventually, fetch, put
from tests.protocol.parts import digest, next_commit, ref, version

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def net(tmp_path_factory):
    network = Network(tmp_path_factory.mktemp("run"))
    await network.start_bootstrap()
    yield network
    await network.close()


@pytest.fixture
def look(net, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    async def look(as_json=True):
        await table.show(PeerConfig(net.code, None), as_json)
        text = capsys.readouterr().out
        return json.loads(text) if as_json else text

    return look


def extend(bootstrap, rounds):
    chain = bootstrap.chain
    bootstrap.history.hurry()
    for before in range(chain.round, chain.round + rounds):
        frozen = Anchor(round=before, digest=digest("weights"), payload=ref("anchor"))
        commit = next_commit(
            chain,
            "ab"[: 1 + before % 2],
            size=10**6 + before,
            sealed=version(before, before - 1) if before else None,
            anchor=frozen if before % 100 == 50 else None,
        )
        signatures = (
            (bootstrap.identity.id, bootstrap.identity.sign(bootstrap.run.id, chain.vote(0, commit))),
        )
        bootstrap.history.add(Certificate(commit=commit, ballot=0, signatures=signatures))


async def test_status_shows_links_and_the_bytes_that_they_carry(net, look, monkeypatch):
    monkeypatch.setattr(linking, "REPORT_SECONDS", linking.TICK_SECONDS)
    one, other = await net.several(2)
    await connect(one, other)
    await fetch(one, put(other, bytes(300)), other)
    await fetch(one, put(net.bootstrap, bytes(100)))
    names = [peer_name(swarm.identity.id) for swarm in (one, other)]
    await eventually(lambda: one.mesh.neighbours() and other.mesh.neighbours())
    for _ in range(100):
        status = await look()
        links = {peer["id"]: peer["links"] for peer in status["peers"] if peer["links"]}
        if (links, status["direct_share"]) == ({names[0]: names[1:], names[1]: names[:1]}, 0.75):
            break
    else:
        pytest.fail(f"{links}, {status['direct_share']}")
    assert "75% of peers' downloads bypass the bootstraps" in await look(as_json=False)
    await net.remove(one, other)


async def test_a_second_status_reads_only_new_rounds_and_agrees_with_a_first(
    net, look, tmp_path, monkeypatch, caplog
):
    added, add = [], History.add

    async def counted_look():
        added.clear()
        status = await look()
        from_the_server = "peers", "direct_share", "kept"
        return len(added), {key: value for key, value in status.items() if key not in from_the_server}

    extend(net.bootstrap, 530)
    # This names any attribute that Chain or Account has gained, and that bookmark.py has to list.
    bookmark.Bookmark.of(net.bootstrap.history, RunSummary(net.bootstrap.history))
    monkeypatch.setattr(replication, "PROGRESS_SECONDS", 0)
    with caplog.at_level("INFO", "pulse_swarm"):
        await look()
    assert "reading the log: round 256 of 530" in caplog.text

    extend(net.bootstrap, 7)
    monkeypatch.setattr(History, "add", lambda *both: added.append(0) or add(*both))
    count, second = await counted_look()
    assert count == 7 and second["totals"]["contributions"] == 537 + 268
    assert await counted_look() == (0, second)

    (path,) = (tmp_path / "pulse-swarm" / "bookmarks").iterdir()
    saved = bookmark.Bookmark.decode(path.read_bytes())
    saved.chain.head = digest("another history")
    for spoilt in (path.read_bytes()[:-1], saved.encode()):
        path.write_bytes(spoilt)
        assert await counted_look() == (537, second)
