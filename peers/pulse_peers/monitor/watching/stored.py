"""A run as its server's folder remembers it, for when no server is up."""

import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

from pulse_peers.monitor.watching import members
from pulse_peers.monitor.watching.kept import kept_status
from pulse_peers.monitor.watching.summary import RunSummary, Status
from pulse_swarm.net.discovery.heartbeat import pause_reason
from pulse_swarm.protocol.reports import GetCredits, GetMetrics
from pulse_swarm.protocol.retention import Kept
from pulse_swarm.protocol.wire import M, Message
from pulse_swarm.storage.history import History
from pulse_swarm.storage.home import KEPT, Home
from pulse_swarm.telemetry.credit import CreditBook
from pulse_swarm.telemetry.reading import Ask
from pulse_swarm.telemetry.rounds import FILE, RoundBook
from pulse_swarm.telemetry.trackers import Track


@contextmanager
def _copies(*paths: Path) -> Iterator[Path]:
    """A look must not lock or change the folder, whose peer may start at any moment."""
    with TemporaryDirectory(prefix="pulse-swarm-") as folder:
        for path in paths:
            with suppress(FileNotFoundError):
                shutil.copyfile(path, Path(folder, path.name))
        yield Path(folder)


@contextmanager
def asking_home(home: Home, history: History) -> Iterator[Ask]:
    """Answers as the home's peer would."""

    async def ask(request: Message, reply: type[M]) -> M:
        if isinstance(request, GetMetrics):
            return cast(M, RoundBook(folder / FILE, history).page(request))
        return cast(M, CreditBook(folder / FILE, history).page(cast(GetCredits, request)))

    with _copies(home.path / FILE) as folder:
        yield ask


async def stored_status(home: Home, run_id: bytes, track: Track | None = None) -> Status | None:
    run = home.run()
    if run is None or run.id != run_id:
        return None
    with (
        _copies(home.log, Path(f"{home.log}-wal")) as folder,
        closing(History(folder / home.log.name, run)) as history,
        asking_home(home, history) as ask,
    ):
        account, chain = RunSummary(history), history.chain
        await account.read_metrics(ask)
        await account.contributors.read(ask)
        account.count()
        if track and chain.ended:
            for round, figures in account.series.news(chain.round):
                track(round, figures)
        account.series.fold(chain.round)
        return account.status(None) | {
            "reached": False,
            "paused": None if chain.ended else pause_reason(chain, {}),
            "waiting": None,
            "voters": [members.voter_row(voter, None, None) for voter in chain.voters],
            "verifiers": [members.verifier_row(verifier, None, None) for verifier in chain.verifiers],
            "peers": [],
            "direct_share": None,
            "left_out": [],
            **kept_status(chain, home.load(KEPT, Kept) or Kept()),
        }
