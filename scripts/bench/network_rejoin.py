"""A real trainer on a tiny model comes back after 20 rounds, on a downlink of 1.5 times what rounds need."""

import sys
import time
from functools import partial
from pathlib import Path

import network_lab as lab

sys.path.append(str(Path(__file__).parents[2]))  # for the tests' tiny model, and their way to start peers

AWAY, MARGIN, ROUND_SECONDS = 20, 1.5, 2.0
MEASURED = 6
MOST_ROUNDS = 150  # with no overhead it would take about 55, since it gains half a round in each
EXCHANGES, LOSSES = ("pulse", "dither"), (0.0, 0.01)


def _rejoin(exchange: str, loss: float, lr: float, folder: Path, model: Path) -> bool:
    from tests.swarm.harness import Cluster
    from tests.swarm.inspection import commits, contributors
    from tests.swarm.saboteurs import prune_at_once

    homes = lab.build(["keeping"] * 3, lab.ROUND_TRIP, loss)
    folder.mkdir()
    with Cluster(folder, model) as cluster:

        def inside(namespace: str) -> list[object]:
            return [partial(lab.enter, namespace), prune_at_once]  # which makes up for the short rounds

        cluster.init(exchange=exchange, lr=lr, inner_steps=1, min_round_seconds=ROUND_SECONDS)
        bootstrap = cluster.bootstrap(
            "run", "--listen", f"/ip4/{lab.SERVER_IP}/tcp/4001", prepare=inside("server")
        )
        trainer, *others = [cluster.add("train", home, prepare=inside(home)) for home in homes]
        cluster.until(lambda: all(peer.round > 0 for peer in (trainer, *others)))
        first, received = cluster.advance(2, trainer), lab.received(homes[0])
        cluster.until(lambda: trainer.round >= first + MEASURED)
        need = (lab.received(homes[0]) - received) / (trainer.round - first)
        trainer.stop()
        left, started = bootstrap.round, time.monotonic()
        cluster.until(lambda: bootstrap.round >= left + AWAY)
        back, rate = bootstrap.round, MARGIN * need * (bootstrap.round - left) / (time.monotonic() - started)
        lab.limit_downlink(0, rate)
        trainer.start()
        started = time.monotonic()

        def rejoined() -> int | None:
            return next(
                (one["round"] for one in commits(bootstrap)[back:] if trainer.id in contributors(one)), None
            )

        while not (round := rejoined()) and bootstrap.round < back + MOST_ROUNDS:
            cluster.advance(1, bootstrap)
        margin = rate * (time.monotonic() - started) / (need * (bootstrap.round - back))
        cluster.digests()
    outcome = (
        f"contributed again {round - back} rounds later"
        if round
        else f"was not back after {MOST_ROUNDS} rounds"
    )
    link = f"on {rate / 1e3:.0f} kB/s, which came to {margin:.2f} times that"
    claim = f"{exchange}, {loss:.0%} loss: rounds need {need / 1e3:.0f} kB; {link}, a trainer {outcome}"
    return lab.judge(claim, bool(round))


def measure(scratch: Path, exchanges: list[str], losses: list[float], lr: float) -> list[bool]:
    from tests.tiny import make_tiny_model

    scratch.mkdir()
    model = make_tiny_model(scratch / "model")
    return [
        _rejoin(exchange, loss, lr, scratch / f"{exchange}-{loss}", model)
        for exchange in exchanges
        for loss in losses
    ]
