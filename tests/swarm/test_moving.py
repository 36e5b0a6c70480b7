"""Moving a run to a new server with `amend --voters`, and switching the old one off at once."""

from tests.swarm import saboteurs
from tests.swarm.inspection import commits, folder_digest


def test_a_moved_run_keeps_its_credit_its_metrics_and_its_versions(cluster, tmp_path):
    cluster.init(exchange="dither", inner_steps=1)
    old = cluster.bootstrap(prepare=[saboteurs.prune_at_once])
    cluster.command("keep", cluster.run, "--pin", 2)
    scorer = cluster.add("serve", "scorer", "--evaluate-every", 3)
    leaver, stayer = (cluster.add("train", name, "--name", name) for name in ("leaver", "stayer"))
    cluster.advance(3, leaver, stayer)
    cluster.until(lambda: len(scorer.events("evaluated")) > 1)
    assert leaver.stop() == scorer.stop() == 0
    patch = old.home / "payloads" / commits(old)[2]["sealed"]["patch"]["id"].hex()
    cluster.until(lambda: not patch.exists())  # so that the pinned round lives only as a kept version
    assert stayer.stop() == 0
    before = cluster.status()
    assert all(row["steps"] for row in before["contributors"]) and len(before["contributors"]) == 2

    new_id = cluster.identify("new")
    new = cluster.bootstrap("new", prepare=[saboteurs.prune_at_once])
    moved = cluster.command("amend", cluster.run, "--voters", new_id).splitlines()[-1]
    old.kill()
    assert (
        cluster.command("amend", cluster.run, "--voters", new_id).splitlines()[-1] == moved
    )  # with no new commit

    after = cluster.status()  # through the run folder's join.txt
    assert [voter["id"] for voter in after["voters"]] == [new_id] and after["reached"]
    for key in ("best", "contributors"):
        assert after[key] == before[key]
    assert after["keeping"]["pinned"] == [2]
    assert after["rounds"][: len(before["rounds"]) - 1] == before["rounds"][:-1]
    digests = cluster.digests()
    for name, flags, round in (("pinned", ("--round", 2), 2), ("best", ("--best",), before["best"]["round"])):
        cluster.command("export", cluster.join, *flags, "--out", tmp_path / name)
        assert folder_digest(tmp_path / name) == digests.get(round, before["best"]["digest"])

    stayer.start()
    cluster.advance(2, stayer, new)
    steps = {row["name"]: row["steps"] for row in before["contributors"]}
    later = {row["name"]: row["steps"] for row in cluster.status()["contributors"]}
    assert later["leaver"] == steps["leaver"] and later["stayer"] > steps["stayer"]
