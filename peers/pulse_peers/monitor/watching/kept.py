"""The old versions that a run's servers keep, as `status` and `keep` show them."""

from collections.abc import Iterator
from typing import Any

from rich.filesize import decimal

from pulse_peers.monitor.watching.text import line, passage
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.retention import Kept

SHOWN = 32


def kept_status(chain: Chain, kept: Kept | None) -> dict[str, Any]:
    """`kept` is None while no server has answered."""
    rules, best = (kept or Kept()).rules, kept and kept.best
    return {
        "about": {
            "title": line(rules.about.title),
            "description": passage(rules.about.description),
            "how_to_join": passage(rules.about.how_to_join),
        },
        "best": best and {"round": best.round, "digest": best.digest.hex(), "accuracy": best.accuracy},
        "keeping": kept
        and {
            "every": rules.every,
            "pinned": list(rules.pinned),
            "budget_bytes": rules.budget_for(chain.run.spec),
            "all_from": chain.anchor_round,
        },
        "kept": [
            {
                "round": v.round,
                "digest": v.digest.hex(),
                "reason": v.reason,
                "bytes": v.patch and v.patch.size,
            }
            for v in sorted(kept.versions if kept else (), key=lambda version: version.round)
        ],
    }


def describe_kept(status: dict[str, Any]) -> Iterator[str]:
    if best := status["best"]:
        yield f"best: round {best['round']}, held-out accuracy {best['accuracy']:.3f}"
    if rules := status["keeping"]:
        older = [version for version in status["kept"] if version["round"] < rules["all_from"]]
        rounds = [str(version["round"]) for version in older]
        rounds = rounds if len(rounds) <= SHOWN else [*rounds[: SHOWN // 2], "...", *rounds[-SHOWN // 2 :]]
        notes = [
            f"{decimal(sum(version['bytes'] or 0 for version in older))} of {decimal(rules['budget_bytes'])}"
        ]
        notes += [f"every {rules['every']} rounds"] if rules["every"] else []
        notes += [f"pinned: {', '.join(map(str, rules['pinned']))}"] if rules["pinned"] else []
        listed = f"rounds {', '.join(rounds)} and " if rounds else ""
        yield f"kept: {listed}all from round {rules['all_from']} on ({'; '.join(notes)})"
