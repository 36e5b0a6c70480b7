"""Who is in a run now, by what the peers say of themselves and what the voters answer."""

from collections.abc import Collection, Mapping

from pulse_peers.monitor.watching.summary import Status, phase_seconds
from pulse_peers.monitor.watching.text import line
from pulse_swarm.net.interfaces import Messaging
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.identity import peer_name
from pulse_swarm.protocol.nat import LinkState
from pulse_swarm.protocol.presence import Presence, SignedPresence
from pulse_swarm.protocol.reports import PeerActivity
from pulse_swarm.protocol.requests import Head

_ROLES = ("bootstrap", "trainer", "verifier", "inference")


def in_order(present: Collection[SignedPresence]) -> list[SignedPresence]:
    return sorted(
        present, key=lambda signed: (_ROLES.index(signed.body.role), signed.body.name, signed.signer)
    )


def waiting(chain: Chain, live: Mapping[bytes, Presence]) -> str | None:
    """Which peers the run is waiting for, other than voters."""
    trainers = [presence for presence in live.values() if presence.role == "trainer"]
    ready = sum(trainer.state == "ready" for trainer in trainers)
    needed = 1 if chain.contributed else chain.run.spec.settings.start_trainers
    if ready < needed:
        coming = f", and {len(trainers) - ready} on the way" if len(trainers) > ready else ""
        return (
            f"{ready} of the {needed} needed trainers ready{coming}"
            if needed > 1
            else f"no trainer is ready{coming}"
        )
    if chain.slices and not any(trainer.room for trainer in trainers):
        return "no trainer has the disk to hold a slice of the outer step"
    if (
        chain.verifiers
        and not chain.run.spec.exchange.needs_verifiers
        and live.keys().isdisjoint(chain.verifiers)
    ):
        return "no verifier is present, so rounds close but none is sealed"
    return None


def too_few_verifiers(chain: Chain, live: Collection[bytes]) -> str | None:
    """Dithered trainers go on only from a sealed round. Voters say so too, but not until a seal is overdue."""
    named = set(chain.verifiers) - chain.revoked
    up, needed = len(named.intersection(live)), len(named) // 2 + 1
    short = chain.run.spec.exchange.needs_verifiers and not chain.slices and up < needed
    return f"{up} of {len(named)} verifiers are up, and a seal needs {needed}" if short else None


def direct_share(links: Collection[LinkState]) -> float | None:
    """Of the payload bytes that present peers have received, the share that no bootstrap sent."""
    total = sum(link.direct_bytes + link.bootstrap_bytes for link in links)
    return sum(link.direct_bytes for link in links) / total if total else None


def left_out(activity: Collection[PeerActivity]) -> list[Status]:
    reports: dict[tuple[int, bytes, str], list[str]] = {}
    for reporter in activity:
        for entry in reporter.left_out:
            reports.setdefault((entry.round, entry.peer, entry.reason), []).append(peer_name(reporter.peer))
    return [
        {"round": round, "id": peer_name(peer), "reason": line(reason), "reported_by": reporters}
        for (round, peer, reason), reporters in sorted(reports.items())
    ]


def voter_row(
    voter: bytes, presence: Presence | None, head: Head | None, mismatch: str | None = None
) -> Status:
    return {
        "id": peer_name(voter),
        "name": line(presence.name) if presence else "",
        "up": head is not None,
        "round": head and head.round,
        "trouble": line(head.trouble) if head and head.trouble else mismatch,
    }


def verifier_row(verifier: bytes, presence: Presence | None, up: bool | None) -> Status:
    return {
        "id": peer_name(verifier),
        "name": line(presence.name) if presence else "",
        "up": up,
        "round": presence.round if presence and up else None,
    }


def peer_row(
    swarm: Messaging, signed: SignedPresence, state: str, activity: PeerActivity, contributions: int
) -> Status:
    chain, presence, score = swarm.chain, signed.body, activity.score
    sealed = swarm.history.digest(presence.round)
    goal = chain.sealed_round if presence.role == "inference" else chain.round
    # This peer listens nowhere, so a connection is one that it dialled.
    dialled = signed.signer in swarm.mesh.connected
    return {
        "id": peer_name(signed.signer),
        "name": line(presence.name),
        "role": presence.role,
        "state": state,
        "round": presence.round,
        "lag": max(0, goal - presence.round),
        "reachable": (dialled or None) if presence.reachable is None else presence.reachable,
        "contributions": contributions,
        "digest": presence.digest and presence.digest.hex(),
        "digest_sealed": presence.digest == sealed if presence.digest and sealed else None,
        "reward": activity.reward,
        "score": score and {"round": score.round, "digest": score.digest.hex(), "accuracy": score.accuracy},
        "phase_seconds": activity.milliseconds and phase_seconds(activity.milliseconds),
    }
