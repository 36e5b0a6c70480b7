from pulse_swarm.protocol.identity import parse_peer
from tests.swarm.inspection import commits, contributors, http


def test_three_voters_survive_one_pause_without_two_and_can_be_replaced(cluster):
    ids = {name: cluster.identify(name) for name in ("b", "c", "d")}
    cluster.init(voters=["bootstrap", ids["b"], ids["c"]])
    a, b, c = cluster.bootstrap(), cluster.bootstrap("b"), cluster.bootstrap("c")
    trainer, server = cluster.add("train", "trainer"), cluster.add("serve", "server")
    cluster.advance(3, trainer, server, a, b, c)
    cluster.until(lambda: len(cluster.join.read_text()) > len((b.home / "join.txt").read_text()) - 5)

    a.kill()
    cluster.advance(3, trainer, server)
    b.kill()
    cluster.until(lambda: "the run is paused" in trainer.log)
    status = cluster.status()
    assert "1 of 3 voters" in status["paused"]
    assert [voter["up"] for voter in status["voters"]] == [False, False, True]
    with http(server) as client:
        assert client.get("/health").status_code == 200

    b.start()
    cluster.advance(3, trainer, server)
    cluster.until(lambda: "has resumed" in trainer.log)

    d = cluster.bootstrap("d")
    cluster.command("amend", cluster.run, "--voters", ",".join(ids.values()), "--lr", 5e-4)
    b.kill()
    cluster.advance(4, trainer, server, c, d)
    status = cluster.status(d.home)
    assert [voter["id"] for voter in status["voters"]] == list(ids.values()) and status["lr"] == 5e-4
    assert {event["left_out"] for voter in (c, d) for event in voter.events("verified")} == {0}
    logs = [commits(peer) for peer in (a, b, c, d, trainer)]
    assert all(log == max(logs, key=len)[: len(log)] for log in logs)
    cluster.digests()


def test_a_full_voter_pauses_the_run_and_says_why(cluster):
    cluster.init()
    bootstrap = cluster.bootstrap("run", "--max-disk", "400kB")
    trainer = cluster.add("train", "trainer")
    cluster.until(lambda: "--max-disk" in trainer.log)
    cluster.until(lambda: "--max-disk" in (cluster.status()["paused"] or ""))  # a small payload may still fit
    assert sum(path.stat().st_size for path in (bootstrap.home / "payloads").iterdir()) <= 400_000

    assert bootstrap.stop() == 0
    bootstrap.arguments[bootstrap.arguments.index("400kB")] = "1GB"
    bootstrap.start()
    cluster.advance(3, trainer)


def test_invites_limit_who_takes_part(cluster):
    cluster.init()
    bootstrap = cluster.bootstrap()
    once = cluster.command("invite", cluster.run, "--uses", 1)
    inference = cluster.command("invite", cluster.run, "--role", "inference", "--uses", 0)
    guest, founder = cluster.add("train", "guest", join=once), cluster.add("train", "founder")
    cluster.advance(3, guest, founder)
    cluster.until(lambda: contributors(commits(bootstrap)[-1]) == {guest.id, founder.id})

    def refusal(code, name):
        return cluster.failure("train", code, "--home", cluster.folder / name)

    assert "used up" in refusal(once, "second")
    assert "inference peers only" in refusal(inference, "third")
    assert cluster.status(once)["round"] >= 3
    guest.kill()
    cluster.advance(2, guest.start())

    cluster.command("revoke", cluster.run, inference)
    assert "revoked" in cluster.failure("serve", inference, "--port", 0, "--home", cluster.folder / "fourth")
    guest.expected = False
    cluster.command("revoke", cluster.run, guest.id)
    assert guest.wait() == 1 and "removed this peer" in guest.log.splitlines()[-1]
    cluster.advance(2, founder)
    log = commits(bootstrap)
    (revoked,) = [
        c["round"]
        for c in log
        if c.get("amendment", {}).get("body", {}).get("revoke") == parse_peer(guest.id)
    ]
    assert [contributors(commit) for commit in log[revoked:]] == [{founder.id}] * (len(log) - revoked)

    for name in ("owner.key", "identity.key", "join.txt", "invite"):
        assert (cluster.run / name).stat().st_mode & 0o777 == 0o600
    assert not any("pulse1-" in peer.log for peer in (bootstrap, guest, founder))


def test_only_a_verifier_seals_and_it_can_be_replaced(cluster):
    old, new = cluster.identify("old"), cluster.identify("new")
    cluster.init(verifiers=[old])
    cluster.bootstrap()
    trainer, first = cluster.add("train", "trainer"), cluster.add("verify", "old")
    follower = cluster.add("follow", "follower", "--out", cluster.folder / "live", "--max-disk", "1MB")
    cluster.advance(2, trainer, first, follower)
    first.kill()
    cluster.until(lambda: "0 of 1 verifiers are up" in trainer.log)
    status = cluster.status()
    assert status["sealed_round"] < status["round"]
    assert "only verifier" in cluster.failure("revoke", cluster.run, old)

    cluster.command("amend", cluster.run, "--verifiers", new)
    second = cluster.add("verify", "new")
    cluster.advance(30, trainer, second, follower)  # more patches than the follower's store holds
    cluster.digests()
