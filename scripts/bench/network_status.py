"""`status` on a long log: the first, which reads it all, and later ones, which start from a bookmark."""

import io
import json
import logging
import os
import time
from contextlib import redirect_stdout
from pathlib import Path

import network_lab as lab
import network_peers as peers
from network_lab import Orders, ask, crew
from network_members import member

from pulse_peers.monitor.watching import table
from pulse_swarm.errors import PulseError
from pulse_swarm.net.options import Options
from pulse_swarm.node.config import PeerConfig
from pulse_swarm.node.swarm import Swarm
from pulse_swarm.protocol.joincode import JoinCode
from pulse_swarm.protocol.records import Anchor, Certificate, Commit, Entry, Version
from pulse_swarm.protocol.spec import Ref

SHORT, LONG, TARGET = 300, 100_000, 2.0
TRAINERS, ANCHOR_ROUNDS, NEW_ROUNDS, REPEATS = 2, 100, 5, 3


async def _extend(swarm: Swarm, rounds: int) -> int:
    """The bootstrap signs commits of invented payloads."""
    chain, voter = swarm.chain, swarm.identity
    swarm.history.hurry()
    for before in range(chain.round, chain.round + rounds):
        ref = Ref(id=before.to_bytes(32), size=1000)
        entries = tuple(Entry(peer=bytes([trainer] * 32), payload=ref) for trainer in range(TRAINERS))
        sealed = (
            Version(round=before, digest=ref.id, state=ref.id, base=before - 1, patch=ref) if before else None
        )
        due = before and before % ANCHOR_ROUNDS == 0
        anchor = Anchor(round=before, digest=ref.id, payload=ref) if due else None
        commit = Commit(round=before + 1, parent=chain.head, entries=entries, sealed=sealed, anchor=anchor)
        signatures = ((voter.id, voter.sign(swarm.run.id, chain.vote(0, commit))),)
        swarm.history.add(Certificate(commit=commit, ballot=0, signatures=signatures))
    return chain.round


async def watcher(orders: Orders, code: JoinCode) -> None:
    """Python's imports are left out of the time, since they would hide any difference."""
    logging.basicConfig(level=logging.INFO, format=f"{'':8}%(message)s")
    async for _ in orders:
        started = time.monotonic()
        with redirect_stdout(io.StringIO()) as output:
            await table.show(PeerConfig(code, None), as_json=True)
        orders.reply((time.monotonic() - started, json.loads(output.getvalue())["totals"]["contributions"]))


def _looks(folder: Path, rounds: int) -> float:
    code, times = peers.found(folder, 10**9, 1), []
    with crew() as start:
        bootstrap = start("server", member, code, folder, "bootstrap", Options(listen=(peers.ADDRESS,)))
        bootstrap.reply()
        looker = start("home0", watcher, code)
        for added in [rounds] + [NEW_ROUNDS] * REPEATS:
            (newest,) = ask([bootstrap], (_extend, added))
            ((seconds, contributions),) = ask([looker], "look")
            if contributions != TRAINERS * newest:
                raise PulseError(f"status counted {contributions} contributions in {newest} rounds")
            times.append(seconds)
    print(
        f"status at {rounds} rounds: first {times[0]:.2f} s, then {', '.join(f'{t:.2f}' for t in times[1:])} s"
    )
    return float(sorted(times[1:])[REPEATS // 2])


def measure(scratch: Path, rounds: int) -> list[bool]:
    lab.build(1, lab.ROUND_TRIP)
    os.environ["XDG_CACHE_HOME"] = str(scratch / "cache")
    short, long = (_looks(scratch / str(count), count) for count in (SHORT, rounds))
    claim = f"a later status at {rounds} rounds takes {long / short:.2f} times one at {SHORT} (target {TARGET:.0f})"
    return [lab.judge(claim, long / short <= TARGET)]
