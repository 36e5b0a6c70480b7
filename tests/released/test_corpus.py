"""What each release stored opens whole, gives the bits that it gave then, and can be trained on."""

import json
import math
import shutil
import tomllib
from contextlib import closing

import pytest
from safetensors import safe_open

from pulse_peers.organiser.config import load_config
from pulse_peers.organiser.exporting import export_from_home
from pulse_swarm.protocol.identity import peer_name
from pulse_swarm.protocol.joincode import JoinCode
from pulse_swarm.retention import pruning
from pulse_swarm.storage.history import History
from pulse_swarm.storage.home import Home, read_key
from tests.released.outputs import WATCHED, outputs, released
from tests.released.stored import FIRST, RELEASES, SECOND, Stored
from tests.released.write_corpus import tensors_hash
from tests.swarm.harness import Cluster
from tests.swarm.inspection import commits, contributors, folder_digest, round_of

TRAINER = {FIRST: "trainer", SECOND: "first"}  # the home of a trainer that stopped cleanly


@pytest.fixture(params=RELEASES)
def release(request):
    return request.param


@pytest.fixture
def stored(release, tmp_path):
    return Stored(release, tmp_path)


@pytest.fixture
def cluster(stored):
    stored.move_to_a_free_port()
    with Cluster(stored.folder, None) as cluster:
        yield cluster


def only(release):
    return pytest.mark.parametrize("release", [release])


def start_bootstrap(cluster, **options):
    bootstrap = cluster.bootstrap(**options)
    cluster.until(lambda: "the join code is in" in bootstrap.log)
    return bootstrap


def test_the_log_replays(release, stored):
    home, reported = Home(stored.folder / "run"), stored.reported
    with home.locked(), closing(History(home.log, home.run())) as history:
        chain = history.chain
        assert history.intact and chain.run.id.hex() == reported["run"]
        assert (chain.round, chain.sealed_round) == (reported["round"], reported["sealed_round"])
        assert (chain.snapshot.round, chain.lr(chain.round + 1)) == (
            reported["snapshot_round"],
            reported["lr"],
        )
        sealed = {
            version.round: version.digest.hex() for version in history.versions_back(chain.sealed_round)
        }
        assert len(sealed) > 3 and sealed.items() <= stored.digests.items()
    assert peer_name(Home(stored.folder / TRAINER[release]).identity().id) == reported["trainer"]


def test_the_same_choices_give_the_same_run(stored, monkeypatch):
    monkeypatch.chdir(stored.folder)
    home = Home(stored.folder / "run")
    run, config = home.run(), load_config(home.path / "run.toml", {})
    written = tomllib.loads((home.path / "run.toml").read_text())
    written.pop("codec", None)  # which is no longer a choice
    assert config.model_dump(exclude_unset=True) == written
    assert config.settings().model_copy(update={"task": run.spec.settings.task}) == run.spec.settings
    assert read_key(home.owner_key).id == run.spec.owner


def test_join_codes_open(release, stored):
    texts = [*stored.codes.values(), (stored.folder / "run" / "join.txt").read_text().strip()]
    codes = [JoinCode.parse(text) for text in texts]
    assert [code.encode() for code in codes] == texts
    assert {code.run.hex() for code in codes} == {stored.reported["run"]}
    tickets = [(code.invite.ticket.grant, code.invite.ticket.uses) for code in codes]
    assert tickets == [("trainer", {FIRST: 2, SECOND: 3}[release]), ("inference", 0), ("trainer", 0)]


def test_every_version_that_the_release_could_export_has_the_same_bits(release, stored):
    last, homes = stored.reported["sealed_round"], {FIRST: ["trainer"], SECOND: ["server"]}[release]
    assert stored.exported.keys() >= {0, stored.reported["snapshot_round"], last}
    for home, round in [*(("run", round) for round in stored.exported), *((home, last) for home in homes)]:
        export_from_home(Home(stored.folder / home), out := stored.folder / f"{home}-{round}", round)
        assert tensors_hash(out) == stored.exported[round]
        assert folder_digest(out) == stored.digests[round]


def test_a_patch_file_applies(stored, cluster):
    base, out = stored.folder / "base", stored.folder / "out"
    export_from_home(Home(cluster.run), base, 0)
    cluster.command("patch", "apply", base, stored.patch, "-o", out)
    assert tensors_hash(out) == stored.exported[stored.reported["sealed_round"]] != stored.exported[0]


def check_follower_resumes(stored):
    with safe_open(stored.folder / "followed" / "model.safetensors", "np") as file:
        round = int(file.metadata()["pulse_round"])
    assert round == stored.reported["followed_round"] < stored.reported["sealed_round"]


def check_one_history(stored, cluster, follower):
    digests = cluster.digests()
    assert all(stored.digests.get(round, digest) == digest for round, digest in digests.items())
    assert folder_digest(stored.folder / "followed") == digests[follower.round] not in stored.digests.values()


def credit_in(status):
    return {row["id"]: row for row in status["contributors"]}


@only(SECOND)
def test_a_dithered_run_goes_on_with_its_credit_and_kept_versions(stored, cluster):
    reported, codes = stored.reported, stored.codes
    check_follower_resumes(stored)
    bootstrap = start_bootstrap(cluster)
    status = cluster.status(codes["inference"])
    for key in ("task", "best", "kept", "keeping"):
        assert status[key] == reported[key]
    counts = ("name", "contributions", "steps", "first_round", "last_round", "clipped", "left_out")
    for peer, row in credit_in(reported).items():
        assert [credit_in(status)[peer][key] for key in counts] == [row[key] for key in counts]
    for now, then in zip(status["rounds"], reported["rounds"], strict=True):
        assert (now["reward"], now["accuracy"]) == (then["reward"], then["accuracy"])

    follower = cluster.add("follow", "follower", "--out", stored.folder / "followed", join=codes["inference"])
    trainer = cluster.add("train", "first", "--name", "first", join=codes["trainer"])
    newcomer = cluster.add("train", "newcomer", join=codes["trainer"])
    peers = (trainer, newcomer, follower, cluster.add("serve", "server"))
    cluster.until(lambda: min(peer.round for peer in peers) > reported["round"] + 1)
    cluster.until(lambda: contributors(commits(bootstrap)[-1]) == {reported["trainer"], newcomer.id})
    assert follower.stop() == trainer.stop() == newcomer.stop() == 0
    assert "resuming after round" in trainer.log and "fresh optimizer" not in trainer.log
    check_one_history(stored, cluster, follower)

    before, after = credit_in(reported), credit_in(cluster.status())
    assert after.keys() == {*before, newcomer.id}
    for peer, row in before.items():
        added = sum(peer in contributors(commit) for commit in commits(bootstrap)[reported["round"] :])
        assert after[peer]["contributions"] == row["contributions"] + added
        assert (after[peer]["steps"] > row["steps"]) == (added > 0) == (peer == trainer.id)
        assert (after[peer]["name"], after[peer]["left_out"]) == (row["name"], row["left_out"])


@only(FIRST)
def test_a_gated_run_goes_on_with_its_credit_and_reports_all_that_it_did(stored, cluster):
    reported, codes = stored.reported, stored.codes
    check_follower_resumes(stored)
    bootstrap = start_bootstrap(cluster)
    follower = cluster.add("follow", "follower", "--out", stored.folder / "followed", join=codes["inference"])
    trainer = cluster.add("train", "trainer", *WATCHED, join=codes["trainer"])
    newcomer = cluster.add("train", "newcomer", join=codes["trainer"])
    server = cluster.add("serve", "server", "--evaluate-every", 1, *WATCHED, join=codes["inference"])
    cluster.until(lambda: min(peer.round for peer in (trainer, newcomer, follower)) > reported["round"] + 1)
    cluster.until(lambda: contributors(commits(bootstrap)[-1]) == {reported["trainer"], newcomer.id})
    shown = outputs(cluster, bootstrap, trainer, server)
    assert not {(part, key) for part, keys in shown.items() for key in set(released(part)) - keys}
    assert {route.split()[1] for route in released("routes")} <= {key.split()[0] for key in shown["api"]}
    assert follower.stop() == trainer.stop() == newcomer.stop() == 0
    assert "resuming after round" in trainer.log and "fresh optimizer" not in trainer.log
    check_one_history(stored, cluster, follower)
    row = credit_in(cluster.status())[reported["trainer"]]
    listed = [commit["round"] for commit in commits(bootstrap) if row["id"] in contributors(commit)]
    assert (row["contributions"], row["first_round"]) == (len(listed), 1) and len(listed) > reported["round"]


@only(FIRST)
def test_a_run_of_the_first_release_can_roll_back_and_change_its_task(stored, cluster):
    bootstrap, samples = start_bootstrap(cluster), stored.folder / "samples.jsonl"
    trainer = cluster.add("train", "trainer", "--samples", samples, join=stored.codes["trainer"])
    cluster.until(lambda: any(event["steps"] for event in trainer.events("trained")))
    assert trainer.stop() == 0  # or the run would soon leave the old round too far behind

    target = stored.reported["sealed_round"]
    back = round_of(cluster.command("amend", cluster.run, "--rollback", target))
    rows = [json.dumps({"prompt": f"Twice {number}?", "answer": str(2 * number)}) for number in range(20)]
    (stored.folder / "twice.jsonl").write_text("\n".join(rows))
    (config := stored.folder / "next.toml").write_text('task = "twice.jsonl"')
    changed = round_of(cluster.command("amend", cluster.run, "--config", config))
    cluster.command("export", cluster.join, "--round", back, "--out", stored.folder / "back")
    assert tensors_hash(stored.folder / "back") == stored.exported[target]

    trainer.start()
    cluster.until(lambda: trainer.events("trained")[-1]["round"] > changed + 1)
    assert trainer.stop() == 0
    prompts = {
        (line["round"] > changed, line["prompt"][0]["content"].split()[0])
        for line in map(json.loads, samples.read_text().splitlines())
    }
    assert prompts == {(False, "Last"), (True, "Twice")}
    status = cluster.status()
    assert status["task"] == "twice.jsonl" and status["digest"] == cluster.digests()[status["sealed_round"]]
    assert contributors(commits(bootstrap)[changed]) == {stored.reported["trainer"]}


def prune_nothing():
    pruning.IDLE_SECONDS = math.inf


@only(SECOND)
def test_verify_reproduces_every_seal_of_a_recorded_run(stored, cluster):
    """The auditor is given every contribution, or it would save bytes by starting from the snapshot."""
    shutil.rmtree(cluster.run)
    (stored.folder / "recorded").rename(cluster.run)
    last = stored.reported["recorded_round"]
    bootstrap = start_bootstrap(cluster, prepare=[prune_nothing])
    log = commits(bootstrap)
    assert len(log) == last and any("snapshot" in c for c in log) and any("amendment" in c for c in log)
    cluster.identify("auditor")
    (payloads := stored.folder / "auditor" / "payloads").mkdir(exist_ok=True)
    for entry in (entry for commit in log for entry in commit.get("entries", ())):
        shutil.copy(cluster.run / "payloads" / entry["payload"]["id"].hex(), payloads)

    auditor = cluster.add("verify", "auditor", prepare=[prune_nothing])
    cluster.until(lambda: f"round {last}: the seal is reproduced" in auditor.log)
    replayed = {event["round"]: event["digest"] for event in auditor.events("commit")}
    assert replayed == {round: stored.digests[round] for round in range(1, last + 1)}
    assert "starting from the snapshot" not in auditor.log


@only(FIRST)
def test_no_command_takes_over_a_folder_of_the_users(stored, cluster):
    theirs, code, out = stored.folder / "theirs", stored.codes["trainer"], stored.folder / "out"
    files = {theirs / "model" / "config.json": "{}", theirs / "notes" / "join.txt": "how to join"}
    for path, text in files.items():
        path.parent.mkdir(parents=True)
        path.write_text(text)
    before = set(theirs.rglob("*"))
    for command in (
        ("id", "--home", theirs),
        ("train", code, "--home", theirs),
        ("follow", code, "--out", out, "--home", theirs),
        ("export", code, "--out", out, "--home", theirs),
        ("bootstrap", theirs, "--join", code),
    ):
        assert "would delete or replace its model;" in cluster.failure(*command)
    assert "would replace" in cluster.failure("bootstrap", theirs / "notes", "--join", code)
    assert "not empty" in cluster.failure("init", theirs)
    assert "not an empty folder" in cluster.failure("export", cluster.run, "--out", theirs)
    assert set(theirs.rglob("*")) == before and {path: path.read_text() for path in files} == files
