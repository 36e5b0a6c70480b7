"""`status`: the account of a run as text. Nothing in it is read as markup."""

import json
import time
from collections.abc import Iterator
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from rich.console import Console, Group, RenderableType
from rich.filesize import decimal
from rich.live import Live
from rich.text import Text

from pulse_peers.terminal import plain_console, table
from pulse_swarm.node.config import PeerConfig
from pulse_swarm.protocol.presence import PHASES

if TYPE_CHECKING:
    from pulse_peers.monitor.watching.view import Status

SHOWN_ROUNDS = 8


def _figure(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _size(value: float | None) -> str:
    return "" if value is None else decimal(round(value))


def _heading(status: "Status") -> Iterator[Text]:
    ended = ", ended" if status["ended"] else ""
    yield Text(f"run {status['run'][:12]}, {status['model']}", "bold")
    yield Text(
        f"round {status['round']}{ended}; sealed round {status['sealed_round']}, digest {status['digest'][:8]}"
    )
    yield Text(f"{sum(voter['up'] for voter in status['voters'])} of {len(status['voters'])} voters up")
    for voter in status["voters"]:
        if trouble := voter["trouble"] or (None if voter["up"] else "does not answer"):
            yield Text(f"voter {voter['id'][-8:]} {voter['name']}".rstrip() + f": {trouble}", "red")
    if status["paused"]:
        yield Text(f"paused: {status['paused']}", "bold red")
    elif status["waiting"]:
        yield Text(f"waiting: {status['waiting']}", "yellow")
    if scored := [row for row in status["rounds"] if row["accuracy"] is not None]:
        ends = dict.fromkeys(
            f"{row['accuracy']:.2f} at round {row['round']}" for row in (scored[0], scored[-1])
        )
        yield Text(f"held-out accuracy: {', '.join(ends)}")
    totals = status["totals"]
    for what, ours, other, name in (
        ("contributions", totals["contribution_bytes"], totals["diloco_bytes"], "DiLoCo"),
        ("patches", totals["patch_bytes"], totals["full_weight_bytes"], "full weights"),
    ):
        if ours:
            yield Text(f"{what}: {_size(ours)}, against {_size(other)} for {name} ({other / ours:.0f}x)")


def _round(row: dict[str, Any]) -> list[str]:
    return [
        str(row["round"]),
        _figure(row["reward"], ".2f"),
        _figure(row["accuracy"], ".2f"),
        _figure(row["sent"], ".1%"),
        _figure(row["contributions"], ".0f"),
        _size(row["contribution_bytes"]),
        _size(row["patch_bytes"]),
        *(f"{seconds:.1f} s" for seconds in (row["phase_seconds"] or {}).values()),
    ]


def _peer(peer: dict[str, Any], voters: set[str]) -> list[str]:
    return [
        peer["id"][-8:],
        peer["name"],
        peer["role"] + (", voter" if peer["id"] in voters else ""),
        peer["state"],
        str(peer["lag"]),
        {True: "yes", False: "no", None: ""}[peer["reachable"]],
        str(peer["contributions"] or ""),
        _figure(peer["phase_seconds"] and peer["phase_seconds"]["steps"], ".1f")
        + " s" * bool(peer["phase_seconds"]),
        (peer["digest"] or "")[:8] + (" DIFFERS" if peer["digest_sealed"] is False else ""),
    ]


def render(status: "Status") -> RenderableType:
    parts: list[RenderableType] = [*_heading(status), Text()]
    if status["rounds"]:
        columns = ["round", "reward", "accuracy", "sent", "trainers", "contribution", "patch", *PHASES]
        parts += [table(columns, map(_round, status["rounds"][-SHOWN_ROUNDS:])), Text()]
    voters = {voter["id"] for voter in status["voters"]}
    columns = ["peer", "name", "role", "state", "lag", "reachable", "contributions", "steps", "digest"]
    rows = [_peer(peer, voters) for peer in status["peers"]]
    parts.append(table(columns, rows, left={"peer", "name", "role", "state", "reachable", "digest"}))
    for entry in status["left_out"][-8:]:
        parts.append(
            Text(
                f"round {entry['round']} left out {entry['id']}: {entry['reason']} "
                f"(reported by {len(entry['reported_by'])})"
            )
        )
    return Group(*parts)


async def show(config: PeerConfig, as_json: bool) -> bool:
    async with config.join(None) as swarm:
        from pulse_peers.monitor.watching.view import View

        status = await View(swarm).first()
    if as_json:
        print(json.dumps(status, indent=2))
    else:
        plain_console().print(render(status))
    return True


async def watch(config: PeerConfig, as_json: bool) -> None:
    """A terminal is redrawn. A pipe gets the whole account again whenever the run's state has changed."""
    console: Console = plain_console()
    redrawn = console.is_terminal and not as_json
    async with config.join(None) as swarm:
        from pulse_peers.monitor.watching.view import View

        shown = None
        with Live(console=console, auto_refresh=False) if redrawn else nullcontext() as live:
            async for status in View(swarm).updates():
                if live:
                    live.update(render(status), refresh=True)
                elif status != shown and as_json:
                    print(json.dumps(status), flush=True)
                elif status != shown:
                    console.print(time.strftime("%Y-%m-%d %H:%M:%S"), render(status), "", sep="\n")
                shown = status
