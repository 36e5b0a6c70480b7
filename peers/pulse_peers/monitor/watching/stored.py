"""The status of a run from the folder of one of its servers, for when no server is up."""

from contextlib import closing
from typing import cast

from pulse_peers.monitor.watching import members
from pulse_peers.monitor.watching.kept import kept_status
from pulse_peers.monitor.watching.summary import RunSummary, Status
from pulse_swarm.net.discovery.heartbeat import pause_reason
from pulse_swarm.protocol.reports import Excerpts, GetCredits, GetExcerpts, GetMetrics
from pulse_swarm.protocol.retention import Kept
from pulse_swarm.protocol.wire import M, Message
from pulse_swarm.storage.history import History
from pulse_swarm.storage.home import KEPT, Home
from pulse_swarm.storage.readonly import borrowed
from pulse_swarm.telemetry.credit import CreditBook
from pulse_swarm.telemetry.reading import Ask
from pulse_swarm.telemetry.rounds import FILE, RoundBook, excerpts_table
from pulse_swarm.telemetry.trackers import Track


def asking_home(copy: Home, history: History) -> Ask:
    """Answers requests for metrics, credits and completions from a `borrowed` home, as its peer would."""

    async def ask(request: Message, reply: type[M]) -> M:
        if isinstance(request, GetMetrics):
            return cast(M, RoundBook(copy.path / FILE, history).page(request))
        if isinstance(request, GetExcerpts):
            return cast(M, excerpts_table(copy.path / FILE).get(0) or Excerpts(recent=()))
        return cast(M, CreditBook(copy.path / FILE, history).page(cast(GetCredits, request)))

    return ask


async def stored_status(home: Home, run_id: bytes, track: Track | None = None) -> Status | None:
    run = home.run()
    if run is None or run.id != run_id:
        return None
    # On a copy, since the folder's own peer may start at any moment.
    with borrowed(home) as copy, closing(History(copy.log, run)) as history:
        summary, chain, ask = RunSummary(history), history.chain, asking_home(copy, history)
        await summary.read_metrics(ask)
        await summary.contributors.read(ask)
        await summary.read_excerpts(ask)
        summary.count()
        if track and chain.ended:
            for round, metrics in summary.series.news(chain.round):
                track(round, metrics)
        summary.series.fold(chain.round)
        return summary.status(None) | {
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
