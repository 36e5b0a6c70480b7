"""Times a round's exchange and a patch's spread among peers behind NATs, on shaped links.

It needs Linux with iproute2, nftables and util-linux, and makes namespaces that have no route out.
"""

import argparse
import os
import sys
import time
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory

import network_direct
import network_lab as lab
import network_members
import network_peers as peers
import network_rejoin
import network_status
import network_upload
import record_payloads
from network_lab import Driver, ask, crew, judge
from network_stock import averager

from pulse_swarm.errors import PulseError
from pulse_swarm.net.transfer import transfer

PARAMETERS = 134_515_008
TRAINERS, INFERENCE_PEERS = 4, 8
LARGE_PARAMETERS, LARGE_BYTES = 1_500_000_000, 18_000_000
REPEATS = 5
SETTLE_SECONDS = 8  # for peers to find each other
SPEED_UP, SPREAD, UPLOADS = 20, 3, 2  # the targets
PARTS = {
    "small": "the 135M model",
    "stock": "its baseline",
    "large": "the 18 MB exchange",
    "direct": "direct links and a 20 MB patch",
    "rejoin": "a trainer that comes back on a slow link",
    "upload": "a contribution over a far, lossy link",
    "status": "`status` on a long log",
}
SOURCES = {"bootstrap": "the bootstrap", "trainer": "a trainer"}


class Meter:
    """The time and the server's traffic from now on."""

    def __init__(self) -> None:
        self._traffic = lab.server_traffic()
        self.started = time.monotonic()

    def traffic(self) -> str:
        sent, received = (
            (now - then) / 1e6 for now, then in zip(lab.server_traffic(), self._traffic, strict=True)
        )
        return f"the bootstrap sent {sent:.1f} MB and received {received:.1f} MB"


def show(what: str, seconds: list[float], note: str = "") -> float:
    spread = f" ({min(seconds):.2f} to {max(seconds):.2f})" if len(seconds) > 1 else ""
    print(f"{what:<46}{median(seconds):>7.2f} s{spread}{note and '; ' + note}", flush=True)
    return median(seconds)


def exchange(trainers: list[Driver], round: int) -> tuple[float, str]:
    """From the moment that all have stored a contribution until all hold the commit and all that it lists."""
    ask(trainers, ("store", round, None))
    meter = Meter()
    ends, counts = zip(*ask(trainers, ("exchange", round)), strict=True)
    if set(counts) != {len(trainers)}:
        raise PulseError(f"round {round} closed with {min(counts)} of {len(trainers)} contributions")
    return max(ends) - meter.started, meter.traffic()


def spread(
    trainers: list[Driver], followers: list[Driver], patch: Path, round: int
) -> tuple[float, str, float]:
    """From the moment that the trainers attest until every inference peer holds the seal and the patch."""
    ask(trainers, ("store", round, patch))
    meter = Meter()
    for trainer in trainers:
        trainer.tell(("attest", round))
    seconds = max(ask(followers, round)) - meter.started
    return seconds, meter.traffic(), max(ask(trainers, "uploaded"))


def plain_transfer(home: str, patch: Path) -> float:
    with crew() as start:
        sink, source = start("server", peers.sink), start(home, peers.source)
        sink.reply()
        seconds = []
        for _ in range(REPEATS):
            started = time.monotonic()
            source.tell(patch)
            seconds.append(sink.reply() - started)
    return show("the patch over one uplink, by plain TCP", seconds)


def small_model(homes: list[str], payloads: Path, scratch: Path) -> tuple[float, list[bool]]:
    patch = record_payloads.patch_path(payloads)
    one_transfer = plain_transfer(homes[0], patch)
    code = peers.found(scratch / "server", PARAMETERS, TRAINERS)
    with crew() as start:
        start("server", peers.bootstrap, code, scratch / "server").reply()
        pairs = zip(homes, record_payloads.contribution_paths(payloads), strict=False)
        trainers = [start(home, peers.trainer, code, scratch / home, path) for home, path in pairs]
        followers = [start(home, peers.inference_peer, code, scratch / home) for home in homes[TRAINERS:]]
        for driver in trainers + followers:
            driver.reply()
        time.sleep(SETTLE_SECONDS)
        exchanges, from_all, from_one = [], [], []
        for round in range(1, REPEATS + 1):
            exchanges.append(exchange(trainers, round))
            from_all.append(spread(trainers, followers, patch, round))
        for trainer in trainers[1:]:
            trainer.tell("sit out")
        for round in range(REPEATS + 1, 2 * REPEATS + 1):
            exchange(trainers[:1], round)
            from_one.append(spread(trainers[:1], followers, patch, round))
    ours = show(
        f"exchange, {TRAINERS} trainers", [run[0] for run in exchanges], sorted(exchanges)[REPEATS // 2][1]
    )
    results = []
    for seeds, runs in ((f"{TRAINERS} trainers", from_all), ("1 trainer", from_one)):
        what = f"patch from {seeds} to {INFERENCE_PEERS} inference peers"
        ratio = show(what, [run[0] for run in runs], sorted(runs)[REPEATS // 2][1]) / one_transfer
        results.append((seeds, ratio, max(run[2] for run in runs)))
    return ours, [
        judge(
            f"from {seeds}, a patch takes {ratio:.2f} times one transfer (target {SPREAD}), "
            f"and a trainer uploads it at most {uploads:.2f} times (target {UPLOADS})",
            ratio <= SPREAD and uploads <= UPLOADS,
        )
        for seeds, ratio, uploads in results
    ]


def stock(homes: list[str]) -> float:
    """Matchmaking is left out of the time."""
    values = [float(index) for index in range(TRAINERS)]
    with crew() as start:
        auxiliary = start("server", averager, PARAMETERS, TRAINERS + 1, 0.0, [])
        entry = auxiliary.reply()
        pairs = zip(homes, values, strict=False)
        clients = [start(home, averager, PARAMETERS, TRAINERS + 1, value, entry) for home, value in pairs]
        for client in clients:
            client.reply()
        ask([auxiliary, *clients], "match")
        meter = Meter()
        ends, lowest, highest = zip(*ask([auxiliary, *clients], "average")[1:], strict=True)
        if {*lowest, *highest} != {fmean(values)}:
            raise PulseError("the stock averager did not reach the mean")
        return show(
            f"stock averager, {TRAINERS} trainers, dense FP16", [max(ends) - meter.started], meter.traffic()
        )


def large_model(homes: list[str], scratch: Path) -> None:
    code = peers.found(scratch / "server", LARGE_PARAMETERS, len(homes))
    with crew() as start:
        start("server", peers.bootstrap, code, scratch / "server").reply()
        trainers = [start(home, peers.trainer, code, scratch / home, LARGE_BYTES) for home in homes]
        for trainer in trainers:
            trainer.reply()
        time.sleep(SETTLE_SECONDS)
        seconds, traffic = exchange(trainers, 1)
        show(f"exchange, {len(homes)} trainers, {LARGE_BYTES / 1e6:.0f} MB each", [seconds], traffic)
        print(f"direct connections to other trainers: {ask(trainers, 'neighbours')}")


def measure(arguments: argparse.Namespace, parts: list[str]) -> bool:
    payloads, homes = arguments.payloads, lab.build(TRAINERS + INFERENCE_PEERS)
    links = f"homes: {lab.UP} Mbit/s up, {lab.DOWN} down, behind NAT; bootstrap: {lab.SERVER} Mbit/s"
    print(f"{links}; {os.cpu_count()} cores")
    verdicts = []
    with TemporaryDirectory(prefix="pulse-bench-") as scratch:
        if "small" in parts:
            sizes = [path.stat().st_size for path in record_payloads.contribution_paths(payloads)]
            print(
                f"contributions of {sizes} bytes, a patch of {record_payloads.patch_path(payloads).stat().st_size}"
            )
            ours, verdicts = small_model(homes, payloads, Path(scratch, "small"))
            if "stock" in parts:
                ratio = stock(homes) / ours
                claim = f"the exchange is {ratio:.0f} times as fast as the stock averager (target {SPEED_UP})"
                verdicts.append(judge(claim, ratio >= SPEED_UP))
        if "large" in parts:
            large_model(homes, Path(scratch, "large"))
        if "direct" in parts:
            sources = [SOURCES[name] for name in arguments.sources]
            verdicts += network_direct.measure(Path(scratch, "direct"), arguments.networks, sources)
        if "rejoin" in parts:
            verdicts += network_rejoin.measure(
                Path(scratch, "rejoin"), arguments.exchanges, arguments.losses, arguments.lr
            )
        if "upload" in parts:
            verdicts += network_upload.measure(Path(scratch, "upload"))
        if "status" in parts:
            verdicts += network_status.measure(Path(scratch, "status"), arguments.rounds)
    return all(verdicts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--payloads",
        type=Path,
        default=record_payloads.FOLDER,
        help=f"recorded first if absent, which takes minutes (default: {record_payloads.FOLDER})",
    )
    named = "; ".join(f"{name}: {text}" for name, text in PARTS.items())
    parser.add_argument(
        "--only", nargs="+", default=list(PARTS), choices=PARTS, help=f"parts to run ({named})"
    )
    parser.add_argument("--skip", nargs="+", default=[], choices=PARTS, help="parts to leave out")
    networks = list(network_direct.NETWORKS)
    parser.add_argument("--networks", nargs="+", default=networks, choices=networks, help="for `direct`")
    parser.add_argument(
        "--sources", nargs="*", default=list(SOURCES), choices=SOURCES, help="who makes the patch in `direct`"
    )
    exchanges = network_rejoin.EXCHANGES
    parser.add_argument("--exchanges", nargs="+", default=exchanges, choices=exchanges, help="for `rejoin`")
    parser.add_argument("--losses", nargs="+", type=float, default=network_rejoin.LOSSES, help="for `rejoin`")
    parser.add_argument("--lr", type=float, default=1e-3, help="for `rejoin`; less makes rounds smaller")
    parser.add_argument("--rounds", type=int, default=network_status.LONG, help="for `status`")
    parser.add_argument(
        "--slow",
        type=int,
        default=1,
        choices=(1, 2, 4),
        help="divide the links' rates by this, and the pace that a bootstrap makes up, to spare the cores",
    )
    arguments = parser.parse_args()
    lab.UP, lab.DOWN, lab.SERVER = (rate // arguments.slow for rate in (lab.UP, lab.DOWN, lab.SERVER))
    transfer.FAIR_PACE //= arguments.slow
    network_members.PATIENCE_SECONDS *= arguments.slow
    parts = [part for part in arguments.only if part not in arguments.skip]
    lab.check()
    if "small" in parts and not record_payloads.patch_path(arguments.payloads).exists():
        record_payloads.record(arguments.payloads)
    lab.isolate()
    sys.exit(not measure(arguments, parts))


if __name__ == "__main__":
    try:
        main()
    except (PulseError, OSError) as error:
        raise SystemExit(f"error: {error}") from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
