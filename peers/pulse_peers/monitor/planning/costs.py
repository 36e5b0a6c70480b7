"""A run's bytes and seconds, with every volunteer behind NAT and one bootstrap. See docs/design/scaling.md."""

from dataclasses import dataclass, replace

from pulse_swarm.loco import MAX_STEPS_FACTOR
from pulse_swarm.node.disk_needs import NEEDS, VERIFIER_BYTES_PER_PARAMETER, disk_needs
from pulse_swarm.protocol.chain import SNAPSHOT_BYTES_PER_PARAMETER
from pulse_swarm.protocol.exchanges import DITHERED
from pulse_swarm.protocol.records import MAX_ENTRIES

GOODPUT = 0.93  # of a link's rate, after the headers of Ethernet, TCP and libp2p
LATENCY_SECONDS = 0.3  # of an exchange: announcements, first chunks and the vote
MONTH_SECONDS = 30 * 86400
ANCHOR_BYTES_PER_PARAMETER = 2
# A dithered round's CPU time on the bootstrap, as scripts/bench_verifier measures it.
VERIFYING_SECONDS_PER_PARAMETER, VERIFYING_SECONDS_PER_ENTRY = 1e-8, 2e-8
VERIFIER_CORES = 4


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


METHODS = {
    "ddp": Method("DDP", 4, 2, sparse=False, every_step=True),
    "diloco": Method("DiLoCo", 4, 2, sparse=False),
    "paper": Method("paper", 4.1, 3.4, sparse=True),
    # As scripts/learning measures them at a few percent of entries. Sparser payloads take up to 0.8.
    "pulse": Method("pulse", 0.65, 0.55, sparse=True),
    "dither": Method("dither", 0.85, 0.55, sparse=True, dithered=True),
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
    snapshots_keep_up: bool | None  # if not, the log outgrows `disk_bytes`
    round_bytes: dict[str, Volume]  # by role, without snapshots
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
        return _predict_dithered(setup, contribution, patch)
    exchanges = setup.inner_steps if method.every_step else 1
    up = exchanges * contribution
    if method.sparse:
        # Every trainer needs every contribution, and the log is pruned behind snapshots.
        down, published = (setup.trainers - 1) * up, patch
        snapshot = SNAPSHOT_BYTES_PER_PARAMETER + ANCHOR_BYTES_PER_PARAMETER
        snapshots = (setup.trainers * up + patch) * snapshot / SNAPSHOT_BYTES_PER_PARAMETER
    else:
        # The server sums as the bytes arrive, and so has the new weights without being sent them.
        down, published, snapshots = up, 0.0, 0.0
    exchanging = _link_seconds(setup, _traffic(setup, up, down, 0, 0))
    exchange = max(exchanging.values()) + exchanges * LATENCY_SECONDS
    steps = setup.inner_steps * setup.step_seconds
    coding = setup.coding_seconds if method.sparse else 0.0

    # Patches travel during the steps, so they hold a round up only once a link is never idle.
    busy = _link_seconds(setup, _traffic(setup, up, down, published, patch))
    seconds = max(steps + coding + exchange, *busy.values())
    links = busy if seconds > steps + coding + exchange else exchanging

    # Snapshots yield to all else, and come less often if the idle time does not carry them.
    idle_up = GOODPUT * setup.upload * seconds * setup.trainers - (setup.trainers * up + published)
    idle_down = GOODPUT * setup.bootstrap_link * seconds - (setup.trainers * up + published)
    carried = max(0.0, min(snapshots, idle_up, idle_down))
    everything = _traffic(setup, up, down, published + carried, patch)
    return Cost(
        contribution_bytes=contribution,
        patch_bytes=patch,
        exchange_seconds=exchange,
        round_seconds=seconds,
        steps_per_round=setup.inner_steps,
        utilisation=steps / seconds,
        bottleneck=max(links, key=links.__getitem__),
        snapshots_keep_up=carried == snapshots if method.sparse else None,
        round_bytes=_traffic(setup, up, down, published, patch),
        month_bytes={role: traffic.times(MONTH_SECONDS / seconds) for role, traffic in everything.items()},
        disk_bytes={role: needs.disk * setup.parameters for role, needs in NEEDS.items()}
        if method.sparse
        else None,
    )


def _predict_dithered(setup: Setup, contribution: float, patch: float) -> Cost:
    """The bootstrap is the verifier, so it makes the patches and the snapshots itself."""
    traffic = _traffic(setup, contribution, patch, 0, patch)
    up, down = traffic["trainer"].seconds(setup.upload, setup.download)
    spreading, gathering = traffic["bootstrap"].seconds(setup.bootstrap_link, setup.bootstrap_link)
    per_parameter = (
        VERIFYING_SECONDS_PER_PARAMETER + setup.trainers * setup.sent * VERIFYING_SECONDS_PER_ENTRY
    )
    verifying = setup.parameters * per_parameter / VERIFIER_CORES
    exchange = max(up, gathering) + verifying + max(down, spreading) + 2 * LATENCY_SECONDS
    waits = {"upload": up, "download": down, "bootstrap": max(gathering, spreading), "verifier": verifying}

    # Trainers step through the exchange, past H if it takes longer, and stop only to code.
    least = setup.inner_steps * setup.step_seconds
    stepping = min(max(least, exchange), MAX_STEPS_FACTOR * least)
    seconds = max(least, exchange) + setup.coding_seconds
    disk = {role: float(disk_needs(role, DITHERED).disk * setup.parameters) for role in NEEDS}
    disk["bootstrap"] += VERIFIER_BYTES_PER_PARAMETER * setup.parameters
    return Cost(
        contribution_bytes=contribution,
        patch_bytes=patch,
        exchange_seconds=exchange,
        round_seconds=seconds,
        steps_per_round=stepping / setup.step_seconds,
        utilisation=stepping / seconds,
        bottleneck=max(waits, key=waits.__getitem__),
        snapshots_keep_up=True,
        round_bytes=traffic,
        month_bytes={role: volume.times(MONTH_SECONDS / seconds) for role, volume in traffic.items()},
        disk_bytes=disk,
    )


def most_trainers(setup: Setup, method: Method, utilisation: float = 0.5) -> int:
    """The largest swarm, of two or more, that spends this share of its time in steps; 0 if there is none."""
    counts = range(2, MAX_ENTRIES + 1)
    return max(
        (n for n in counts if predict(replace(setup, trainers=n), method).utilisation >= utilisation),
        default=0,
    )
