"""The release's own code and ours, in one swarm."""

import pytest

from pulse_swarm.protocol.invites import Invite
from pulse_swarm.protocol.spec import Run, SignedSpec
from pulse_swarm.storage.home import Home, read_key
from tests.released.release import released_peers
from tests.swarm.harness import Cluster, Peer
from tests.swarm.inspection import commits, contributors, folder_digest
from tests.tiny import make_tiny_model

COMPILING_SECONDS = 300  # on a new machine, the release's kernels compile first


@pytest.fixture(scope="module")
def kinds():
    with released_peers() as released:
        yield {"ours": Peer, "released": released}


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path, make_tiny_model(tmp_path / "model")) as cluster:
        yield cluster


@pytest.mark.parametrize(("host", "guest"), [("released", "ours"), ("ours", "released")])
def test_both_releases_train_one_run(kinds, cluster, host, guest):
    def side(name):
        cluster.peer_kind = kinds[name]
        return cluster

    side(host).init(exchange="pulse", start_trainers=2)
    bootstrap = cluster.bootstrap()
    trainers = [side(name).add("train", name) for name in (host, guest)]
    follower = side(guest).add("follow", "follower", "--out", cluster.folder / "live")
    cluster.until(lambda: min(peer.round for peer in (*trainers, follower)) >= 2, COMPILING_SECONDS)
    side(guest).command("amend", cluster.run, "--lr", 5e-4)
    cluster.advance(2, *trainers, follower)
    for name in kinds:
        status = side(name).status()
        assert {peer["id"] for peer in status["peers"]} >= {peer.id for peer in (*trainers, follower)}
        assert (status["lr"], status["paused"], status["left_out"]) == (5e-4, None, [])
    # Only our hub keeps reports, and it credits the released trainer too.
    status = side("ours").status()
    assert [bool(row["steps"]) for row in status["contributors"]] == [host == "ours"] * 2
    assert any(row["entropy"] for row in status["rounds"]) == (host == "ours")

    # Each side takes over the home that the other stopped in.
    assert [trainer.stop() for trainer in trainers] == [0, 0]
    ids = {trainer.id for trainer in trainers}
    swapped = [side(name).add("train", home) for name, home in ((guest, host), (host, guest))]
    cluster.advance(2, *swapped, follower)
    cluster.until(lambda: contributors(commits(bootstrap)[-1]) == ids)
    assert follower.stop() == 0
    assert all("resuming after round" in trainer.log for trainer in swapped)
    assert contributors(commits(bootstrap)[0]) == ids
    assert folder_digest(cluster.folder / "live") == cluster.digests()[follower.round]
    assert not [peer.name for peer in cluster.peers if "upgrade" in peer.log]


def test_the_release_is_told_to_upgrade_for_a_later_codec(kinds, cluster):
    cluster.init(exchange="pulse")
    home = Home(cluster.run)
    owner = read_key(home.owner_key)
    run = Run.open(SignedSpec.by(owner, home.run().spec.model_copy(update={"codec": 2})))
    home.save("spec", run.signed)
    home.save("invite", Invite.issue(owner, run.id, bytes(16), "trainer", 0))
    cluster.bootstrap()
    cluster.peer_kind = kinds["released"]
    for command in (("status", cluster.join), ("bootstrap", cluster.run)):
        assert cluster.failure(*command).endswith("comes from a newer pulse-swarm; upgrade this one")
