"""A run's bytes and seconds, with one bootstrap. See docs/design/scaling.md."""

import math
from dataclasses import dataclass, replace

import numpy as np

from pulse_swarm.node.disk_needs import (
    HOLDER_BYTES_PER_PARAMETER,
    NEEDS,
    VERIFIER_BYTES_PER_PARAMETER,
    disk_needs,
)
from pulse_swarm.protocol.exchanges import DITHERED, MAX_STEPS_FACTOR
from pulse_swarm.protocol.records import COPIES, MAX_ENTRIES
from pulse_swarm.protocol.slices import usual_slices
from pulse_swarm.storage.payloads import MIN_CHUNK

GOODPUT = 0.93  # of a link's rate, after the headers of Ethernet, TCP and libp2p
LATENCY_SECONDS = 0.3  # of an exchange: announcements, first chunks and the vote
HOP_SECONDS = (
    0.5  # of a dithered round's each transfer: its announcement, the first chunks and the news of its end
)
SPREAD_FACTOR = 1.7  # a patch reaches everyone in this many times one transfer over a home's uplink
MONTH_SECONDS = 30 * 86400
# A dithered round's CPU time, as scripts/bench_verifier measures it.
VERIFYING_SECONDS_PER_PARAMETER, VERIFYING_SECONDS_PER_ENTRY = 1e-8, 2e-8
ASSEMBLY_SECONDS_PER_PARAMETER = 5e-9
VERIFIER_CORES = 4
# How many times fewer rounds than one trainer so many need, in the crowd benchmark of docs/benchmarks.md.
CROWD_GAINS = {1: 1.0, 4: 2.3, 16: 4.7, 64: 5.8}


@dataclass(frozen=True)
class Setup:
    parameters: int
    trainers: int
    inference_peers: int
    inner_steps: int
    step_seconds: float
    coding_seconds: float
    upload: float  # bytes a second, as are the next two
    download: float
    bootstrap_link: float
    sent: float
    changed: float


@dataclass(frozen=True)
class Method:
    title: str
    entry_bytes: float  # for each entry of a contribution
    weight_bytes: float  # for each weight of a new version
    sparse: bool
    every_step: bool = False
    dithered: bool = False
    sliced: bool = False


METHODS = {
    "ddp": Method("DDP", 4, 2, sparse=False, every_step=True),
    "diloco": Method("DiLoCo", 4, 2, sparse=False),
    "paper": Method("paper", 4.1, 3.4, sparse=True),
    # As scripts/learning measures them at a few percent of entries. Sparser payloads take up to 0.8.
    "pulse": Method("pulse", 0.65, 0.55, sparse=True),
    "dither": Method("dither", 0.85, 0.55, sparse=True, dithered=True),
    "sliced": Method("sliced", 0.85, 0.55, sparse=True, dithered=True, sliced=True),
}


@dataclass(frozen=True)
class Volume:
    sent: float
    received: float

    def times(self, factor: float) -> "Volume":
        return Volume(self.sent * factor, self.received * factor)

    def seconds(self, up: float, down: float) -> tuple[float, float]:
        return self.sent / (GOODPUT * up), self.received / (GOODPUT * down)


@dataclass(frozen=True)
class Cost:
    contribution_bytes: float
    patch_bytes: float
    exchange_seconds: float
    round_seconds: float
    steps_per_round: float
    utilisation: float
    bottleneck: str
    round_bytes: dict[str, Volume]  # by role
    month_bytes: dict[str, Volume]
    disk_bytes: dict[str, float] | None


def _link_seconds(setup: Setup, traffic: dict[str, Volume]) -> dict[str, float]:
    up, down = traffic["trainer"].seconds(setup.upload, setup.download)
    return {
        "upload": up,
        "download": max(down, traffic["inference"].seconds(setup.upload, setup.download)[1]),
        "bootstrap": max(traffic["bootstrap"].seconds(setup.bootstrap_link, setup.bootstrap_link)),
    }


def _traffic(setup: Setup, up: float, down: float, published: float, patch: float) -> dict[str, Volume]:
    """Each trainer sends `up` and gets `down`. Between them they upload `published` once."""
    trainers, served = setup.trainers, setup.inference_peers
    return {
        "trainer": Volume(up + published / trainers, down),
        "inference": Volume(0, patch if served else 0),
        "bootstrap": Volume(trainers * down + served * patch, trainers * up + published),
    }


def predict(setup: Setup, method: Method) -> Cost:
    contribution = setup.parameters * method.entry_bytes * (setup.sent if method.sparse else 1)
    patch = setup.parameters * method.weight_bytes * (setup.changed if method.sparse else 1)
    if method.dithered:
        return (_predict_sliced if method.sliced else _predict_dithered)(setup, contribution, patch)
    exchanges = setup.inner_steps if method.every_step else 1
    up = exchanges * contribution
    if method.sparse:
        # Every trainer needs every contribution.
        down, published = (setup.trainers - 1) * up, patch
    else:
        # The server sums as the bytes arrive, and so has the new weights without being sent them.
        down, published = up, 0.0
    exchanging = _link_seconds(setup, _traffic(setup, up, down, 0, 0))
    exchange = max(exchanging.values()) + exchanges * LATENCY_SECONDS
    steps = setup.inner_steps * setup.step_seconds
    coding = setup.coding_seconds if method.sparse else 0.0

    # Patches travel during the steps, so they hold a round up only once a link is never idle.
    busy = _link_seconds(setup, _traffic(setup, up, down, published, patch))
    seconds = max(steps + coding + exchange, *busy.values())
    links = busy if seconds > steps + coding + exchange else exchanging

    traffic = _traffic(setup, up, down, published, patch)
    return Cost(
        contribution_bytes=contribution,
        patch_bytes=patch,
        exchange_seconds=exchange,
        round_seconds=seconds,
        steps_per_round=setup.inner_steps,
        utilisation=steps / seconds,
        bottleneck=max(links, key=links.__getitem__),
        round_bytes=traffic,
        month_bytes=_monthly(traffic, seconds),
        disk_bytes={role: needs.disk * setup.parameters for role, needs in NEEDS.items()}
        if method.sparse
        else None,
    )


def _predict_dithered(setup: Setup, contribution: float, patch: float) -> Cost:
    """The bootstrap is the verifier, so it takes in every contribution and makes the patch."""
    traffic = _traffic(setup, contribution, patch, 0, patch)
    up, down = traffic["trainer"].seconds(setup.upload, setup.download)
    spreading, gathering = traffic["bootstrap"].seconds(setup.bootstrap_link, setup.bootstrap_link)
    verifying = _verifying_seconds(setup)
    exchange = max(up, gathering) + verifying + max(down, spreading) + 2 * HOP_SECONDS
    waits = {"upload": up, "download": down, "bootstrap": max(gathering, spreading), "verifier": verifying}
    disk = _dithered_disk(setup)
    disk["bootstrap"] += VERIFIER_BYTES_PER_PARAMETER * setup.parameters
    return _overlapped(setup, contribution, patch, exchange, waits, traffic, disk)


def _predict_sliced(setup: Setup, contribution: float, patch: float) -> Cost:
    """Parts go straight to their holders, and the bootstrap sends each patch once. A trainer is the busiest holder."""
    count, trainers = usual_slices(setup.parameters), setup.trainers
    copies = min(COPIES, trainers)
    share = math.ceil(copies * count / trainers) / count  # of the model, that it holds
    parts = Volume(
        (copies - share * (trainers <= copies * count)) * contribution, (trainers - 1) * share * contribution
    )
    up, down = parts.seconds(setup.upload, setup.download)
    verifying = share * _verifying_seconds(setup)
    pieces = max(share * patch / setup.upload, patch / setup.bootstrap_link) / GOODPUT
    assembling = ASSEMBLY_SECONDS_PER_PARAMETER * setup.parameters / VERIFIER_CORES
    slowest = min(
        setup.bootstrap_link, setup.download, setup.upload / SPREAD_FACTOR if trainers > 1 else math.inf
    )
    # On the patch's way from peer to peer, each waits for a whole chunk and then sends it to two at once.
    depth = math.log2(trainers + 1)
    spreading = (patch / slowest + 2 * depth * min(patch, MIN_CHUNK) / setup.upload) / GOODPUT
    hops = 2 + depth  # with the parts and the pieces
    exchange = max(up, down) + verifying + pieces + assembling + spreading + hops * HOP_SECONDS
    waits = {
        "upload": up + spreading,
        "download": down,
        "bootstrap": pieces + assembling,
        "holder": verifying,
    }
    followers = trainers + setup.inference_peers
    passed_on = patch * (followers - 1) / followers
    traffic = {
        "trainer": Volume(parts.sent + passed_on + patch / trainers, parts.received + patch),
        "inference": Volume(passed_on, patch).times(bool(setup.inference_peers)),
        "bootstrap": Volume(patch, patch),
    }
    disk = _dithered_disk(setup)
    disk["trainer"] += HOLDER_BYTES_PER_PARAMETER * share * setup.parameters
    return _overlapped(setup, contribution, patch, exchange, waits, traffic, disk)


def _verifying_seconds(setup: Setup) -> float:
    each = VERIFYING_SECONDS_PER_PARAMETER + setup.trainers * setup.sent * VERIFYING_SECONDS_PER_ENTRY
    return setup.parameters * each / VERIFIER_CORES


def _dithered_disk(setup: Setup) -> dict[str, float]:
    return {role: float(disk_needs(role, DITHERED).disk * setup.parameters) for role in NEEDS}


def _overlapped(
    setup: Setup,
    contribution: float,
    patch: float,
    exchange: float,
    waits: dict[str, float],
    traffic: dict[str, Volume],
    disk: dict[str, float],
) -> Cost:
    """Trainers step through the exchange, past H if it takes longer. They finish a step before they take a patch."""
    steps = min(
        max(setup.inner_steps, math.ceil(exchange / setup.step_seconds)), MAX_STEPS_FACTOR * setup.inner_steps
    )
    seconds = max(steps * setup.step_seconds, exchange) + setup.coding_seconds
    return Cost(
        contribution_bytes=contribution,
        patch_bytes=patch,
        exchange_seconds=exchange,
        round_seconds=seconds,
        steps_per_round=steps,
        utilisation=steps * setup.step_seconds / seconds,
        bottleneck=max(waits, key=waits.__getitem__),
        round_bytes=traffic,
        month_bytes=_monthly(traffic, seconds),
        disk_bytes=disk,
    )


def _monthly(traffic: dict[str, Volume], round_seconds: float) -> dict[str, Volume]:
    return {role: volume.times(MONTH_SECONDS / round_seconds) for role, volume in traffic.items()}


def crowd_gain(trainers: float) -> float:
    return float(np.interp(math.log(max(1, trainers)), np.log([*CROWD_GAINS]), [*CROWD_GAINS.values()]))


def progress(setup: Setup, method: Method) -> float:
    """How many times as fast as one trainer the crowd learns, by the clock. Steps past H count for nothing."""
    alone = predict(replace(setup, trainers=1), METHODS["dither"])
    return crowd_gain(setup.trainers) * alone.round_seconds / predict(setup, method).round_seconds


def should_slice(setup: Setup) -> bool:
    whole, sliced = (predict(setup, METHODS[name]).round_seconds for name in ("dither", "sliced"))
    return whole > 1.2 * sliced


def most_trainers(setup: Setup, method: Method, utilisation: float = 0.5) -> int:
    """The largest swarm, of two or more, that spends this share of its time in steps; 0 if there is none."""
    counts = range(2, MAX_ENTRIES + 1)
    return max(
        (n for n in counts if predict(replace(setup, trainers=n), method).utilisation >= utilisation),
        default=0,
    )
