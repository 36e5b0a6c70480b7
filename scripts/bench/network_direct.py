"""Direct links: how often they are made, and what a large patch then costs the bootstrap."""

import os
import random
import time
from collections import Counter
from pathlib import Path
from typing import Any

import network_lab as lab
import network_peers as peers
import psutil
from network_lab import ROUND_TRIP, Driver, ask, crew, judge
from network_members import await_links, member

from pulse_swarm.net.options import Options
from pulse_swarm.protocol.nat import WANTED_LINKS

HOMES, PATCH_BYTES, PARAMETERS = 16, 20_000_000, 1_500_000_000
# The homes behind NATs that keep a mapping, the loss, and the target for copies that the bootstrap sends.
NETWORKS = {"all": (16, 0.0, 2.5), "mixed": (12, 0.0, 6.0), "lossy": (16, 0.01, 2.5)}
TRANSFERS, PAIRS, CONNECTED, HEARD_SECONDS = 3, 100, 0.95, 1.0  # the other targets


def _is_settled(found: list[dict[str, Any]]) -> bool:
    return all(one["nat"] == "random" or len(one["links"]) >= WANTED_LINKS for one in found)


def _one_transfer(home: str, scratch: Path) -> float:
    (patch := scratch / "patch").write_bytes(random.Random(0).randbytes(PATCH_BYTES))
    with crew() as start:
        sink, source = start("server", peers.sink), start(home, peers.source)
        sink.reply()
        started = time.monotonic()
        source.tell(patch)
        return float(sink.reply() - started)


def _spread(holder: Driver, trainer: Driver, followers: list[Driver], round: int) -> tuple[float, ...]:
    """From the attestation until all hold the patch. Also the copies sent, and how far apart the seal was heard."""
    ask([trainer], ("close", round))
    (patch,) = ask([holder], ("store", PATCH_BYTES, round))
    sent, started = lab.server_traffic()[0], time.monotonic()
    psutil.cpu_percent()
    ask([trainer], ("attest", round, patch))
    heard, ends = zip(*ask(followers, ("follow", round)), strict=True)
    print(f"{'':8}this machine's cores were {psutil.cpu_percent():.0f}% busy; near 100%, they set the pace")
    return max(ends) - started, (lab.server_traffic()[0] - sent) / PATCH_BYTES, max(heard) - min(heard)


def _network(name: str, scratch: Path, sources: list[str]) -> tuple[Counter[str], list[bool]]:
    """The trainer has a home of its own, beside the sixteen."""
    keeping, loss, most = NETWORKS[name]
    os.environ.update(GOMAXPROCS="1", GOGC="off", GOMEMLIMIT="256MiB")  # eighteen daemons share these cores
    nats = [("keeping", "shifting")[index % 2] for index in range(keeping + 1)]
    homes = lab.build(nats + ["random"] * (HOMES - keeping), ROUND_TRIP, loss)
    print(f"{keeping} of {HOMES} NATs keep a mapping; {ROUND_TRIP * 1000:.0f} ms round trip, {loss:.0%} loss")
    code, verdicts = peers.found(scratch / "server", PARAMETERS, 1), []
    with crew() as start:
        bootstrap = start(
            "server", member, code, scratch / "server", "bootstrap", Options(listen=(peers.ADDRESS,))
        )
        bootstrap.reply()
        roles = ["trainer"] + ["inference"] * HOMES
        trainer, *followers = everyone = [
            start(home, member, code, scratch / home, role, Options())
            for home, role in zip(homes, roles, strict=True)
        ]
        one_transfer = _one_transfer(homes[0], scratch) if sources else 0.0
        for driver in everyone:
            driver.reply()
        await_links(everyone, _is_settled)
        for round, source in enumerate(sources, 1):
            holder = bootstrap if source == "the bootstrap" else trainer
            seconds, copies, apart = _spread(holder, trainer, followers, round)
            ratio = seconds / one_transfer
            verdicts += [
                judge(
                    f"from {source}: the bootstrap sent {copies:.2f} copies (target {most})", copies <= most
                ),
                judge(
                    f"all held it after {seconds:.1f} s, {ratio:.2f} times one transfer by plain TCP "
                    f"({one_transfer:.1f} s; target {TRANSFERS})",
                    ratio <= TRANSFERS,
                ),
                judge(f"all heard of the seal within {apart:.2f} s of the first", apart <= HEARD_SECONDS),
            ]
        found = ask(everyone, "links")
    if sources and (behind := found[keeping + 1 :]):
        served = sum(one["bootstrap_bytes"] >= len(sources) * PATCH_BYTES for one in behind)
        verdicts.append(
            judge(f"{served} of {len(behind)} random-port homes fell back", served == len(behind))
        )
    # Both ends count each dial.
    return Counter({key: sum(one[key] for one in found) / 2 for key in ("made", "failed")}), verdicts


def measure(scratch: Path, names: list[str], sources: list[str]) -> list[bool]:
    dials: Counter[str] = Counter()
    verdicts = []
    for name in names:
        counted, met = _network(name, scratch / name, sources)
        print(f"{counted['made']:.0f} of {counted.total():.0f} introductions made a link")
        dials, verdicts = dials + counted, verdicts + met
    while names == list(NETWORKS) and dials.total() < PAIRS:
        dials += _network("all", scratch / f"after-{dials.total()}", [])[0]
    claim = f"{dials['made']:.0f} of {dials.total():.0f} pairs that keep a mapping connected (target {CONNECTED:.0%})"
    return [*verdicts, judge(claim, dials["made"] >= CONNECTED * dials.total())]
