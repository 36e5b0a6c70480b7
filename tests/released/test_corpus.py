"""What the release stored opens whole. write_corpus.py had it write the corpus, and corpus.json is what it reported."""

import json
import tarfile
import tomllib
from contextlib import closing

import pytest
from safetensors import safe_open

from pulse_peers.organiser.config import load_config
from pulse_peers.organiser.exporting import export_from_home
from pulse_swarm.protocol.identity import peer_name
from pulse_swarm.protocol.joincode import JoinCode
from pulse_swarm.protocol.spec import SignedSpec
from pulse_swarm.storage.history import History
from pulse_swarm.storage.home import Home, read_key
from tests.released.outputs import WATCHED, outputs, released
from tests.released.release import HERE
from tests.swarm.harness import Cluster
from tests.swarm.inspection import commits, contributors, folder_digest

EXPECTED = json.loads((HERE / "corpus.json").read_text())
DIGESTS = {int(round): digest for round, digest in EXPECTED["digests"].items()}


@pytest.fixture
def corpus(tmp_path):
    with tarfile.open(HERE / "corpus.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def test_the_log_replays(corpus):
    home = Home(corpus / "run")
    with home.locked(), closing(History(home.log, home.run())) as history:
        chain = history.chain
        assert history.intact and chain.run.id.hex() == EXPECTED["run"]
        assert (chain.round, chain.sealed_round) == (EXPECTED["round"], EXPECTED["sealed_round"])
        assert (chain.snapshot.round, chain.lr(chain.round + 1)) == (
            EXPECTED["snapshot_round"],
            EXPECTED["lr"],
        )
        sealed = {
            version.round: version.digest.hex() for version in history.versions_back(chain.sealed_round)
        }
        assert len(sealed) > 3 and sealed.items() <= DIGESTS.items()
    assert peer_name(Home(corpus / "trainer").identity().id) == EXPECTED["trainer"]


def test_the_same_choices_give_the_same_run(corpus, monkeypatch):
    monkeypatch.chdir(corpus)
    home = Home(corpus / "run")
    run, config = home.run(), load_config(home.path / "run.toml", {})
    written = tomllib.loads((home.path / "run.toml").read_text())
    assert config.model_dump(exclude_unset=True) == written
    assert config.settings().model_copy(update={"task": run.spec.settings.task}) == run.spec.settings
    assert SignedSpec.by(read_key(home.owner_key), run.spec.with_codec_needed()) == run.signed


def test_join_codes_open(corpus):
    stored = EXPECTED["codes"] | {"join.txt": (corpus / "run" / "join.txt").read_text().strip()}
    codes = [JoinCode.parse(text) for text in stored.values()]
    assert [code.encode() for code in codes] == list(stored.values())
    assert {code.run.hex() for code in codes} == {EXPECTED["run"]}
    tickets = [(code.invite.ticket.grant, code.invite.ticket.uses) for code in codes]
    assert tickets == [("trainer", 2), ("inference", 0), ("trainer", 0)]


@pytest.mark.parametrize(
    ("home", "round"), [("run", "snapshot_round"), ("trainer", "sealed_round"), ("run", "sealed_round")]
)
def test_a_stored_version_exports(corpus, home, round):
    export_from_home(Home(corpus / home), corpus / "out", EXPECTED[round])
    assert folder_digest(corpus / "out") == DIGESTS[EXPECTED[round]]


def test_the_run_goes_on_and_reports_all_that_it_did(corpus):
    with safe_open(corpus / "followed" / "model.safetensors", "np") as file:
        assert int(file.metadata()["pulse_round"]) == EXPECTED["followed_round"] < EXPECTED["sealed_round"]
    codes = EXPECTED["codes"]
    with Cluster(corpus, None) as cluster:
        bootstrap = cluster.bootstrap()
        cluster.until(lambda: "the join code is in" in bootstrap.log)
        follower = cluster.add("follow", "follower", "--out", corpus / "followed", join=codes["inference"])
        trainer = cluster.add("train", "trainer", *WATCHED, join=codes["trainer"])
        newcomer = cluster.add("train", "newcomer", join=codes["trainer"])
        server = cluster.add("serve", "server", "--evaluate-every", 1, *WATCHED, join=codes["inference"])
        cluster.until(
            lambda: min(peer.round for peer in (trainer, newcomer, follower)) > EXPECTED["round"] + 1
        )
        cluster.until(lambda: contributors(commits(bootstrap)[-1]) == {EXPECTED["trainer"], newcomer.id})
        shown = outputs(cluster, bootstrap, trainer, server)
        assert follower.stop() == trainer.stop() == 0
        digests = cluster.digests()
    assert "resuming after round" in trainer.log
    assert all(DIGESTS.get(round, digest) == digest for round, digest in digests.items())
    assert folder_digest(corpus / "followed") == digests[follower.round] not in DIGESTS.values()
    assert {(corpus / name / "pulse-swarm-home").read_text() for name in ("run", "trainer", "newcomer")} == {
        "1\n"
    }
    assert {part: set(released(part)) - keys for part, keys in shown.items()} == {
        part: set() for part in shown
    }
    assert {route.split()[1] for route in released("routes")} <= {key.split()[0] for key in shown["api"]}


def test_no_command_takes_over_a_folder_of_the_users(corpus):
    theirs, code = corpus / "theirs", EXPECTED["codes"]["trainer"]
    files = {theirs / "model" / "config.json": "{}", theirs / "notes" / "join.txt": "how to join"}
    for path, text in files.items():
        path.parent.mkdir(parents=True)
        path.write_text(text)
    before = set(theirs.rglob("*"))
    with Cluster(corpus, None) as cluster:
        for command in (
            ("id", "--home", theirs),
            ("train", code, "--home", theirs),
            ("follow", code, "--out", corpus / "out", "--home", theirs),
            ("export", code, "--out", corpus / "out", "--home", theirs),
            ("bootstrap", theirs, "--join", code),
        ):
            assert "would delete or replace its model;" in cluster.failure(*command)
        assert "would replace" in cluster.failure("bootstrap", theirs / "notes", "--join", code)
        assert "not empty" in cluster.failure("init", theirs)
        assert "not an empty folder" in cluster.failure("export", cluster.run, "--out", theirs)
    assert set(theirs.rglob("*")) == before and {path: path.read_text() for path in files} == files
