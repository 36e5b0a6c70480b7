"""The commands that take the owner's key."""

import sys
from contextlib import nullcontext, suppress
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from pulse_peers.cli import options as o
from pulse_swarm.errors import PulseError

app = typer.Typer()


Voters = Annotated[
    str | None,
    typer.Option(metavar="ID,...", help="1, 3 or 5 peer ids; `bootstrap` is the run folder's own."),
]
Verifiers = Annotated[
    str | None,
    typer.Option(
        metavar="ID,...",
        help="Peers that alone seal; `bootstrap` is the run folder's own. Or `trainers`.",
    ),
]
Bootstraps = Annotated[
    str | None, typer.Option(metavar="ID,...", help="All further bootstraps that do not vote; '' for none.")
]
Rate = Annotated[float | None, typer.Option("--lr", help="The learning rate of a lone trainer.")]
Rounds = Annotated[int | None, typer.Option(help="The last round; 0 means no end.")]


class Grant(StrEnum):
    trainer = "trainer"
    inference = "inference"


def split_ids(names: str | None) -> list[str] | None:
    return None if names is None else names.replace(",", " ").split()


@app.command(rich_help_panel=o.ORGANISE)
def invite(
    folder: o.RunFolder,
    role: Annotated[Grant, typer.Option(help="A trainer may also host inference.")] = Grant.trainer,
    uses: Annotated[
        int, typer.Option(min=0, max=2**31, help="Peers that it admits; 0 means any number.")
    ] = 1,
    line: Annotated[
        Literal["uvx", "pip"] | None,
        typer.Option(help="Print the one line that installs and joins, with this tool."),
    ] = None,
    repository: Annotated[
        str | None,
        typer.Option(metavar="URL[@COMMIT]", help="What that line installs. By default the same as ours."),
    ] = None,
    packages: Annotated[
        list[str] | None,
        typer.Option("--with", metavar="REQUIREMENT", help="Where that line gets a custom reward or tool."),
    ] = None,
) -> None:
    """Print a new join code."""
    from pulse_peers.organiser.join_line import join_line, pinned_repository, requirements
    from pulse_peers.organiser.owner import Owner

    pasted = None
    code = Owner(folder).invite("trainer" if role is Grant.trainer else "inference", uses).encode()
    if line or sys.stdout.isatty():  # a script gets the code alone
        with nullcontext() if line else suppress(PulseError):
            source, needed = pinned_repository(repository), requirements(folder, packages or ())
            pasted = join_line(
                line or "uvx", source, "train" if role is Grant.trainer else "serve", code, *needed
            )
    print(pasted if line else code)
    if pasted and not line:
        print(
            f"\nA volunteer who has uv joins with this line; --line pip gives one for pip:\n{pasted}",
            file=sys.stderr,
        )


@app.command(rich_help_panel=o.ORGANISE)
def revoke(
    folder: o.RunFolder,
    target: Annotated[
        str,
        typer.Argument(metavar="JOIN_OR_PEER", help="A join code, its file, or a peer's whole or short id."),
    ],
) -> None:
    """Stop a join code from admitting more peers, or remove a peer."""
    from pulse_peers.organiser.owner import Owner

    _amend(folder, revoke=Owner(folder).key_of(target))


@app.command(rich_help_panel=o.ORGANISE)
def amend(
    folder: o.RunFolder,
    voters: Voters = None,
    verifiers: Verifiers = None,
    lr: Rate = None,
    max_crowd: Annotated[
        int | None,
        typer.Option(min=1, max=1024, help="Let the rate follow a crowd of up to this many trainers."),
    ] = None,
    rounds: Annotated[
        int | None, typer.Option(help="The last round; 0 means no end. It reopens a run that has ended.")
    ] = None,
    end: Annotated[bool, typer.Option("--end", help="End the run at the next commit.")] = False,
    bootstraps: Bootstraps = None,
    rollback: Annotated[
        int | None, typer.Option(min=0, metavar="ROUND", help="Go on from the weights of this kept round.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(help="A TOML file with a new task, rewards, length or batch.")
    ] = None,
    weights: Annotated[
        str | None, typer.Option(metavar="SOURCE=WEIGHT,...", help="New weights for sources of a mix.")
    ] = None,
    from_round: Annotated[
        int | None,
        typer.Option(min=1, max=2**31, help="When --config or --weights takes effect. By default at once."),
    ] = None,
    title: Annotated[str | None, typer.Option(help="Heads the run's page.")] = None,
    description: Annotated[str | None, typer.Option(help="What the run is for, under the title.")] = None,
    how_to_join: Annotated[str | None, typer.Option(help="Public instructions for volunteers.")] = None,
) -> None:
    """Change a run's servers, learning rate, task, mix, page or end, or roll it back."""
    from pulse_peers.organiser.config import TRAINERS, load_config, parse_verifiers, parse_voters
    from pulse_peers.organiser.owner import Owner
    from pulse_peers.organiser.task_change import NewSettings, NewWeights
    from pulse_swarm.node import process
    from pulse_swarm.protocol.identity import parse_peer
    from pulse_swarm.protocol.records import MAX_BOOTSTRAPS

    if from_round and not (config or weights):
        raise PulseError("--from-round says when --config or --weights takes effect; give one of them")
    if config and weights is not None:
        raise PulseError("give --config or --weights; a config's [[sources]] have their own weights")
    asked = end or any(
        given is not None
        for given in (voters, verifiers, bootstraps, lr, max_crowd, rounds, rollback, config, weights)
    )
    texts = {"title": title, "description": description, "how_to_join": how_to_join}
    about = {key: text for key, text in texts.items() if text is not None}
    if not (asked or about) or (end and rounds is not None):
        raise PulseError(
            "say what to change: --voters, --verifiers, --bootstraps, --lr, --max-crowd, --rollback, --config, "
            "--weights, --title, --description, --how-to-join, and either --rounds or --end"
        )
    if split_ids(verifiers) == []:
        raise PulseError("--verifiers names no peer; give one or more peer ids")
    load_config(
        None, {"lr": lr, "rounds": rounds, "verifiers": split_ids(verifiers), **about}
    )  # for its checks
    names, own = split_ids(voters), Owner(folder).home.identity().id
    sealers = parse_verifiers(split_ids(verifiers) or [], own) or None
    seats = None if names is None else parse_voters(names, own)
    settings: NewSettings | NewWeights | None = None
    if config:
        settings = NewSettings.read(config, folder / "run.toml", from_round)
    elif weights is not None:
        settings = NewWeights.parse(weights, from_round)
    further = (
        None
        if bootstraps is None
        else tuple(dict.fromkeys([own, *map(parse_peer, split_ids(bootstraps) or [])]))
    )
    if further and len(further) > MAX_BOOTSTRAPS:
        raise PulseError(f"a run has up to {MAX_BOOTSTRAPS - 1} further bootstraps, not {len(further) - 1}")
    if about:
        process.completed(Owner(folder).keep(None, [], [], None, **about))
        print("The run's page has the new text.")
    if not asked:
        return
    last = 1 if end else rounds
    _amend(
        folder,
        voters=seats,
        verifiers=sealers,
        sliced=split_ids(verifiers) == [TRAINERS] or None,
        bootstraps=further,
        lr=lr,
        max_crowd=max_crowd,
        rounds=last,
        back_to=rollback,
        settings=settings,
    )


def _amend(folder: Path, **changes: Any) -> None:
    from pulse_peers.organiser.owner import Owner
    from pulse_swarm.node import process

    round = process.run(Owner(folder).amend(**changes))
    if round is None:
        raise PulseError(
            "stopped before the change was complete; it may yet take effect, so check `status`"
            + (
                ", and keep the old voters up until the same command has returned"
                if changes.get("voters")
                else ""
            )
        )
    if changes.get("back_to") is not None:
        print(f"Round {round} has the weights of round {changes['back_to']}.")
    start = changes["settings"].start if changes.get("settings") else None
    later = f"; the new task starts at round {start}" if start and start > round + 1 else ""
    print(f"In effect after round {round}{later}.")
