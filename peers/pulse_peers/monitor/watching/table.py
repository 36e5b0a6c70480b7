"""`status`: the state of a run as text or JSON. No text from the run is read as markup."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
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
_TEXT_COLUMNS = {"peer", "contributor", "name", "role", "state", "reachable", "present", "digest", "marks"}

Cell = Callable[[dict[str, Any]], str]


def _size(value: float | None) -> str:
    return "" if value is None else decimal(round(value))


def _cell(key: str, form: str = "{}", inner: str | None = None) -> Cell:
    """Shows a row's value, or that of `inner` within it. One that is not known is left blank."""

    def show(row: dict[str, Any]) -> str:
        value = (row[key] or {}).get(inner) if inner else row[key]
        return "" if value is None else form.format(value)

    return show


_ROUNDS: dict[str, Cell] = {
    "round": _cell("round"),
    "reward": _cell("reward", "{:.2f}"),
    "accuracy": _cell("accuracy", "{:.2f}"),
    "sent": _cell("sent", "{:.1%}"),
    "trainers": _cell("contributions", "{:.0f}"),
    "contribution": lambda row: _size(row["contribution_bytes"]),
    "patch": lambda row: _size(row["patch_bytes"]),
    **{phase: _cell("phase_seconds", "{:.1f} s", phase) for phase in PHASES},
}
_LEARNING = {
    "signal": _cell("signal", "{:.0%}"),
    "length": _cell("length", "{:.1f}"),
    "cut off": _cell("cut_off", "{:.0%}"),
    "tool calls": _cell("tool_calls", "{:.2f}"),
    "entropy": _cell("entropy", "{:.3g}"),
    "KL": _cell("kl", "{:.3g}"),
    "gradient norm": _cell("grad_norm", "{:.3g}"),
}
_PEERS: dict[str, Cell] = {
    "peer": lambda row: row["id"][-8:],
    **{key: _cell(key) for key in ("name", "role", "state", "lag")},
    "reachable": lambda row: _YES_NO[row["reachable"]],
    "links": lambda row: "" if row["links"] is None else str(len(row["links"])),
    "contributions": lambda row: str(row["contributions"] or ""),
    "steps": _cell("phase_seconds", "{:.1f} s", "steps"),
    "digest": lambda row: (row["digest"] or "")[:8] + (" DIFFERS" if row["digest_sealed"] is False else ""),
}
_CONTRIBUTORS: dict[str, Cell] = {
    "contributor": _PEERS["peer"],
    **{key: _cell(key) for key in ("name", "contributions", "steps")},
    "pieces": lambda row: str(row["pieces"] or ""),
    "rounds": lambda row: f"{row['first_round']} to {row['last_round']}",
    "present": lambda row: _YES_NO[row["present"]],
    "clipped": _cell("clipped"),
    "left out": _cell("left_out"),
    "agreement": _cell("agreement", "{:+.3f}"),
    "marks": lambda row: ", ".join(row["marks"]).upper(),
}


def _table(columns: Sequence[tuple[str, Cell]], rows: Sequence[dict[str, Any]]) -> list[Text]:
    cells = [[cell(row) for _, cell in columns] for row in rows]
    return [Text(), table([title for title, _ in columns], cells, _TEXT_COLUMNS)] if rows else []


def _heading(status: "Status") -> Iterator[Text]:
    ended = ", ended" if status["ended"] else ""
    if title := status["about"]["title"]:
        yield Text(title, "bold")
    yield Text(f"run {status['run'][:12]}, {status['model']}", "bold")
    yield Text(
        f"round {status['round']}{ended}; sealed round {status['sealed_round']}, digest {status['digest'][:8]}"
    )
    if crowd := status["crowd"]:
        yield Text(
            f"a crowd of {crowd['trainers']:g} counts: the rate is {crowd['lr']:.3g}, from lr {status['lr']:g}"
        )
        if crowd["warning"]:
            yield Text(crowd["warning"], "yellow")
    else:
        yield Text(f"the rate is fixed at lr {status['lr']:g}")
    yield Text(f"{sum(voter['up'] for voter in status['voters'])} of {len(status['voters'])} voters up")
    for voter in status["voters"]:
        if trouble := voter["trouble"] or (None if voter["up"] else "does not answer"):
            who = f"voter {voter['id'][-8:]} {voter['name']}".rstrip()
            yield Text(f"{who}: {trouble}", "" if status["ended"] else "red")
    if status["reached"] and (verifiers := status["verifiers"]):
        yield Text(f"{sum(verifier['up'] for verifier in verifiers)} of {len(verifiers)} verifiers up")
        for verifier in verifiers:
            health = f"at round {verifier['round']}" if verifier["up"] else "is not present"
            style = "" if verifier["up"] or status["ended"] else "red"
            yield Text(f"verifier {verifier['id'][-8:]} {verifier['name']}".rstrip() + f": {health}", style)
    if slices := status["slices"]:
        yield Text(f"{slices['holders']} trainers hold the outer step, in {slices['count']} slices")
        if slices["missed"]:
            yield Text(
                f"{slices['missed']} slices missed round {status['sealed_round']}: their holders left, were late "
                "or differed, and the work goes into the next",
                "yellow",
            )
        if slices["holders"] and slices["unheld"]:
            yield Text(
                f"{slices['unheld']} slices have no holder, since no trainer has the disk for them", "red"
            )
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
        newest: dict[str, float] = next(
            (row["accuracies"] for row in reversed(status["rounds"]) if row["accuracy"] is not None), {}
        )
        sources = ", ".join(f"{name} {share:.2f}" for name, share in newest.items())
        yield Text(f"held-out accuracy: {', '.join(ends)}" + (sources and f" ({sources})"))
    yield from map(Text, describe_kept(status))
    for event in status["events"][-3:]:
        yield Text(f"{event['kind']} at round {event['round']}: {event['text']}")
    totals = status["totals"]
    for what, ours, other, name in (
        ("contributions", totals["contribution_bytes"], totals["diloco_bytes"], "DiLoCo"),
        ("patches", totals["patch_bytes"], totals["full_weight_bytes"], "full weights"),
    ):
        if ours:
            yield Text(f"{what}: {_size(ours)}, against {_size(other)} for {name} ({other / ours:.0f}x)")
    if status["direct_share"] is not None:
        yield Text(f"direct links: {status['direct_share']:.0%} of peers' downloads bypass the bootstraps")


def _sections(status: "Status") -> Iterator[Text]:
    yield from _heading(status)
    rounds = status["rounds"][-SHOWN_ROUNDS:]
    yield from _table([*_ROUNDS.items()], rounds)

    rounds = [row for row in rounds if row["signal"] is not None]
    rewards = {name: _cell("rewards", "{:.2f}", name) for row in rounds for name in row["rewards"]}
    known = [(title, cell) for title, cell in _LEARNING.items() if any(map(cell, rounds))]
    yield from _table([("round", _cell("round")), *rewards.items(), *known], rounds)

    voters = {voter["id"] for voter in status["voters"]}
    peers = [peer | {"role": peer["role"] + ", voter" * (peer["id"] in voters)} for peer in status["peers"]]
    yield from _table([*_PEERS.items()], peers)

    shown = [
        row for rank, row in enumerate(status["contributors"]) if rank < SHOWN_CONTRIBUTORS or row["marks"]
    ]
    yield from _table([*_CONTRIBUTORS.items()], shown)
    if more := len(status["contributors"]) - len(shown):
        yield Text(f"and {more} more, which --json lists")
    for entry in status["left_out"][-8:]:
        reporters = f"reported by {len(entry['reported_by'])}"
        yield Text(f"round {entry['round']} left out {entry['id']}: {entry['reason']} ({reporters})")


def render(status: "Status") -> RenderableType:
    return Group(*_sections(status))


async def look(config: PeerConfig, home: Home | None, any_state: bool = False) -> "Status":
    from pulse_peers.monitor.watching import bookmark
    from pulse_peers.monitor.watching.stored import stored_status
    from pulse_peers.monitor.watching.view import View
    from pulse_swarm.node.joining import Unreachable

    try:
        async with config.join(None) as swarm:
            summary = await bookmark.synced_summary(swarm)
            status = await View(swarm, summary=summary).first()
            if status["reached"]:
                bookmark.save(swarm, summary)
            return status
    except Unreachable:
        stored = await stored_status(home, config.code.run) if home else None
        # Of a run that should be going on, the outage is what matters.
        if stored and (any_state or stored["ended"]):
            return stored
        raise


async def show(config: PeerConfig, as_json: bool, home: Home | None = None) -> bool:
    """`home` is the folder of a voter or bootstrap, from which an ended run is shown when no server is up."""
    status = await look(config, home)
    if as_json:
        print(json.dumps(status, indent=2))
    else:
        plain_console().print(render(status))
    return True


async def watch(config: PeerConfig, as_json: bool) -> None:
    """A terminal is redrawn. A pipe gets the whole status again whenever the run's state has changed."""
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

        summary = await bookmark.synced_summary(swarm)
        with live or nullcontext():
            await View(swarm, summary=summary).follow(update)
