from types import SimpleNamespace

import pytest

from pulse_swarm.protocol.records import Anchor
from pulse_swarm.protocol.reports import Score
from pulse_swarm.protocol.retention import BestScore, Kept, KeptVersion
from pulse_swarm.retention.archive import VersionArchive
from pulse_swarm.storage.history import History
from pulse_swarm.storage.home import KEPT, Home
from pulse_swarm.storage.payloads import Store
from tests.protocol.parts import certify, digest, key, make_run, next_commit, ref, seal, version


def start_keeper(home, store, history, role="bootstrap"):
    swarm = SimpleNamespace(
        home=home,
        store=store,
        history=history,
        chain=history.chain,
        is_server=role == "bootstrap",
        router=SimpleNamespace(route=lambda *_: None),
        roster=SimpleNamespace(listeners=[], present=list),
        transfer=SimpleNamespace(disk=SimpleNamespace(text=None)),
        spawn=lambda coroutine: coroutine.close(),
    )
    store.preferred.clear()
    VersionArchive(swarm, None).start()
    store.sweep([ref for wish in swarm.store.preferred for ref in wish()], -1)


@pytest.mark.parametrize(("sealed", "stays"), [("weights", True), ("another history", False)])
def test_the_best_version_waits_for_a_log_that_has_lost_its_end(tmp_path, sealed, stays):
    home = Home(tmp_path)
    store, history = Store(home.payloads), History(home.log, make_run())
    patch, _ = store.add(lambda file: file.write(b"from the base model"))
    best = BestScore(peer=key("s").id, score=Score(round=2, digest=digest("weights"), accuracy=0.9))
    kept = KeptVersion(round=2, digest=digest("weights"), reason="best", patch=patch)
    home.save(KEPT, Kept(scores=(best,), versions=(kept,)))

    chain = history.chain
    for round in range(1, 5):
        start_keeper(home, store, history)
        assert store.holds(patch)
        anchor = Anchor(round=3, digest=digest(sealed), payload=ref("anchor"))
        fields = {"sealed": chain.seal and chain.sealed, "anchor": anchor if round == 4 else None}
        history.add(certify(chain, next_commit(chain, "t", **fields)))
        history.add(seal(chain, version(round, round - 1, sealed)))
    for role in ("bootstrap", "trainer"):  # which is a server no longer
        start_keeper(home, store, history, role)
        record = home.load(KEPT, Kept)
        assert (store.holds(patch), record.scores == (best,), kept in record.versions) == (stays,) * 3
    history.close()
