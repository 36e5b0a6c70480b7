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

from pulse_peers.monitor.watching.kept import describe_kept
from pulse_peers.terminal import plain_console, table
from pulse_swarm.node.config import PeerConfig
from pulse_swarm.protocol.reports import PHASES
from pulse_swarm.storage.home import Home

if TYPE_CHECKING:
    from pulse_peers.monitor.watching.summary import Status

SHOWN_ROUNDS = 8
SHOWN_CONTRIBUTORS = 20  # and any others that are marked
_YES_NO = {True: "yes", False: "no", None: ""}
_LEARNING = {
    "signal": ("signal", ".0%"),
    "length": ("length", ".1f"),
    "cut_off": ("cut off", ".0%"),
    "entropy": ("entropy", ".3g"),
    "kl": ("KL", ".3g"),
    "grad_norm": ("gradient norm", ".3g"),
}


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
            yield Text(
                f"voter {voter['id'][-8:]} {voter['name']}".rstrip() + f": {trouble}",
                "" if status["ended"] else "red",
            )
    if status["reached"] and (verifiers := status["verifiers"]):
        yield Text(f"{sum(verifier['up'] for verifier in verifiers)} of {len(verifiers)} verifiers up")
        for verifier in verifiers:
            health = f"at round {verifier['round']}" if verifier["up"] else "is not present"
            style = "" if verifier["up"] or status["ended"] else "red"
            yield Text(f"verifier {verifier['id'][-8:]} {verifier['name']}".rstrip() + f": {health}", style)
    if status["paused"]:
        yield Text(f"paused: {status['paused']}", "bold red")
    elif status["waiting"]:
        yield Text(f"waiting: {status['waiting']}", "yellow")
    if status["no_signal"]:
        yield Text(f"not learning: {status['no_signal']}", "yellow")
    if trend := status["trends"]["accuracy"]:
        ends = dict.fromkeys(
            f"{trend[end]:.2f} at round {trend[f'{end}_round']}" for end in ("first", "last")
        )
        yield Text(f"held-out accuracy: {', '.join(ends)}")
    yield from map(Text, describe_kept(status))
    totals = status["totals"]
    for what, ours, other, name in (
        ("contributions", totals["contribution_bytes"], totals["diloco_bytes"], "DiLoCo"),
        ("patches", totals["patch_bytes"], totals["full_weight_bytes"], "full weights"),
    ):
        if ours:
            yield Text(f"{what}: {_size(ours)}, against {_size(other)} for {name} ({other / ours:.0f}x)")
    if status["direct_share"] is not None:
        yield Text(f"direct links: {status['direct_share']:.0%} of peers' downloads bypass the bootstraps")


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


def _learning(rows: list[dict[str, Any]]) -> Iterator[Text]:
    rows = [row for row in rows if row["signal"] is not None]
    names = list(dict.fromkeys(name for row in rows for name in row["rewards"]))
    keys = [key for key in _LEARNING if any(row[key] is not None for row in rows)]
    cells = [
        [
            str(row["round"]),
            *(_figure(row["rewards"].get(name), ".2f") for name in names),
            *(_figure(row[key], _LEARNING[key][1]) for key in keys),
        ]
        for row in rows
    ]
    if rows:
        yield from (table(["round", *names, *(_LEARNING[key][0] for key in keys)], cells), Text())


def _contributors(rows: list[dict[str, Any]]) -> Iterator[Text]:
    shown = [row for rank, row in enumerate(rows) if rank < SHOWN_CONTRIBUTORS or row["marks"]]
    columns = ["contributor", "name", "contributions", "steps", "rounds", "present", "clipped", "left out"]
    cells = [
        [
            row["id"][-8:],
            row["name"],
            str(row["contributions"]),
            _figure(row["steps"], "d"),
            f"{row['first_round']} to {row['last_round']}",
            _YES_NO[row["present"]],
            _figure(row["clipped"], "d"),
            _figure(row["left_out"], "d"),
            _figure(row["agreement"], "+.3f"),
            ", ".join(row["marks"]).upper(),
        ]
        for row in shown
    ]
    if rows:
        left = {"contributor", "name", "present", "marks"}
        yield from (Text(), table([*columns, "agreement", "marks"], cells, left))
    if len(rows) > len(shown):
        yield Text(f"and {len(rows) - len(shown)} more, which --json lists")


def _peer(peer: dict[str, Any], voters: set[str]) -> list[str]:
    return [
        peer["id"][-8:],
        peer["name"],
        peer["role"] + (", voter" if peer["id"] in voters else ""),
        peer["state"],
        str(peer["lag"]),
        _YES_NO[peer["reachable"]],
        "" if peer["links"] is None else str(len(peer["links"])),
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
        parts += _learning(status["rounds"][-SHOWN_ROUNDS:])
    voters = {voter["id"] for voter in status["voters"]}
    columns = [
        "peer",
        "name",
        "role",
        "state",
        "lag",
        "reachable",
        "links",
        "contributions",
        "steps",
        "digest",
    ]
    rows = [_peer(peer, voters) for peer in status["peers"]]
    parts.append(table(columns, rows, left={"peer", "name", "role", "state", "reachable", "digest"}))
    parts += _contributors(status["contributors"])
    for entry in status["left_out"][-8:]:
        parts.append(
            Text(
                f"round {entry['round']} left out {entry['id']}: {entry['reason']} "
                f"(reported by {len(entry['reported_by'])})"
            )
        )
    return Group(*parts)


async def _look(config: PeerConfig, home: Home | None) -> "Status":
    from pulse_peers.monitor.watching import bookmark
    from pulse_peers.monitor.watching.stored import stored_status
    from pulse_peers.monitor.watching.view import View
    from pulse_swarm.node.joining import Unreachable

    try:
        async with config.join(None) as swarm:
            account = await bookmark.synced_account(swarm)
            status = await View(swarm, account=account).first()
            if status["reached"]:
                bookmark.save(swarm, account)
            return status
    except Unreachable:
        stored = await stored_status(home, config.code.run) if home else None
        if stored and stored["ended"]:  # else the outage is the news
            return stored
        raise


async def show(config: PeerConfig, as_json: bool, home: Home | None = None) -> bool:
    """`home` is a hub's folder, which can tell of an ended run when no hub is up."""
    status = await _look(config, home)
    if as_json:
        print(json.dumps(status, indent=2))
    else:
        plain_console().print(render(status))
    return True


async def watch(config: PeerConfig, as_json: bool) -> None:
    """A terminal is redrawn. A pipe gets the whole account again whenever the run's state has changed."""
    console: Console = plain_console()
    live = Live(console=console, auto_refresh=False) if console.is_terminal and not as_json else None
    shown = None

    def update(status: "Status") -> None:
        nonlocal shown
        if live:
            live.update(render(status), refresh=True)
        elif status != shown and as_json:
            print(json.dumps(status), flush=True)
        elif status != shown:
            console.print(time.strftime("%Y-%m-%d %H:%M:%S"), render(status), "", sep="\n")
        shown = status

    async with config.join(None) as swarm:
        from pulse_peers.monitor.watching import bookmark
        from pulse_peers.monitor.watching.view import View

        account = await bookmark.synced_account(swarm)
        with live or nullcontext():
            await View(swarm, account=account).follow(update)
