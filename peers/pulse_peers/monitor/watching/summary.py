"""What has happened in a run. Rounds and sizes come from its checked log, and the rest from its servers."""

from collections import Counter
from collections.abc import Collection
from typing import Any

from pulse_peers.monitor.planning.costs import crowd_gain
from pulse_peers.monitor.watching.contributors import Contributors
from pulse_peers.monitor.watching.events import MAX_EVENTS, events_of
from pulse_peers.monitor.watching.series import NAMED, Series
from pulse_peers.monitor.watching.text import line, passage
from pulse_swarm.protocol import reports as r
from pulse_swarm.protocol.identity import peer_name
from pulse_swarm.protocol.rate_scale import HUNDRED, RateScale
from pulse_swarm.protocol.records import Version
from pulse_swarm.rl.metrics.advice import no_signal
from pulse_swarm.rl.metrics.learning import Learning
from pulse_swarm.storage.history import History
from pulse_swarm.telemetry.reading import Ask, metric_pages

Status = dict[str, Any]

MAX_REWARD_NAMES = 4 * r.MAX_REWARDS  # in a whole run, whose task may change


def phase_seconds(milliseconds: tuple[int, ...]) -> dict[str, float]:
    return {phase: spent / 1000 for phase, spent in zip(r.PHASES, milliseconds, strict=True)}


class RunSummary:
    def __init__(self, history: History) -> None:
        self._history, self._chain = history, history.chain
        self.series = Series()
        self.contributors = Contributors()
        self._counted = self._patched = 0  # the newest commit and version in the totals
        self._totals = Counter(contributions=0, contribution_bytes=0, patches=0, patch_bytes=0)
        self._reward_names: set[str] = set()
        self._events: list[Status] = []
        self._excerpts: tuple[r.HeardExcerpt, ...] = ()

    def _follow_task(self) -> None:
        starts = (each.start for each in self._chain.task_changes if each.name)
        self.series.start_task(max((start for start in starts if start <= self._chain.round), default=0))

    async def read_metrics(self, ask: Ask) -> None:
        self._follow_task()
        async for rounds in metric_pages(ask, self.series.folded):
            for row in (row for row in rounds if row.round <= self._chain.round):
                seconds = phase_seconds(row.milliseconds) if row.milliseconds else {}
                values = {
                    key: getattr(row, key) for key in ("reward", "sent", "accuracy", *r.LEARNING_METRICS)
                }
                self.series.put(row.round, **values, **seconds, **self._named(row))

    def _named(self, learning: r.RoundMetrics) -> dict[str, float]:
        named = {f"{kind}/{line(name)}": mean for kind in NAMED for name, mean in getattr(learning, kind)}
        if len(self._reward_names) < MAX_REWARD_NAMES:
            self._reward_names.update(named)
        return {key: mean for key, mean in named.items() if key in self._reward_names}

    async def read_excerpts(self, ask: Ask) -> None:
        excerpts = await ask(r.GetExcerpts(), r.Excerpts)
        self._excerpts = excerpts.recent or self._excerpts

    def count(self) -> None:
        """Take in the commits that have come since the last call."""
        for commit in self._history.commits(self._counted):
            self._counted, count = commit.round, len(commit.entries)
            size = sum(entry.payload.size for entry in commit.entries)
            self.contributors.count(commit)
            if commit.amendment:
                self._events = [*self._events, *events_of(commit)][-MAX_EVENTS:]
            self._totals.update(contributions=count, contribution_bytes=size)
            self.series.put(
                commit.round, contributions=count, contribution_bytes=size / count if count else None
            )
            self._count_patch(commit.sealed)
        self._count_patch(self._chain.sealed)
        self._follow_task()

    def _count_patch(self, version: Version | None) -> None:
        if version and version.round > self._patched:
            self._patched = version.round
            self.contributors.count_pieces(version)
            self._totals.update(patches=1, patch_bytes=version.patch.size)
            self.series.put(version.round, patch_bytes=version.patch.size)

    def _crowd(self) -> Status | None:
        """None in a run whose rate is fixed."""
        chain = self._chain
        settings, scale = chain.settings(chain.round + 1), chain.sealed.scale if chain.sealed else RateScale()
        if not settings.max_crowd:
            return None
        return {
            "trainers": scale.crowd / HUNDRED,
            "most": settings.max_crowd,
            "gain": crowd_gain(scale.crowd / HUNDRED),
            "lr": settings.lr * scale.factor,
            "guard": scale.guard / HUNDRED,
            "warning": scale.describe_guard() if scale.guard < HUNDRED else None,
        }

    def _slices(self) -> Status | None:
        """None in a run whose verifiers take the outer step whole."""
        chain, sealed = self._chain, self._chain.sealed
        if not chain.slices:
            return None
        stepped = sealed and self._history.certificate(sealed.round)
        return {
            "count": chain.slices,
            "holders": len(sealed.holders) if sealed else 0,
            "unheld": chain.slices - sum(bool(each.holders) for each in (sealed.slices if sealed else ())),
            "missed": len(sealed.missed) if sealed and stepped and stepped.commit.entries else 0,
        }

    def status(self, present: Collection[bytes] | None) -> Status:
        """The keys of `status --json` that do not depend on who is in the run now."""
        self.count()
        chain, model, rows = self._chain, self._chain.run.spec.model, self.series.rows()
        since, keys = max(self.series.task_start, chain.rolled_back), Learning.__dataclass_fields__
        learned = [Learning(**{key: row[key] for key in keys}) for row in rows if row["round"] >= since]
        return {
            "version": 1,
            "run": chain.run.id.hex(),
            "model": line(model.name),
            "parameters": model.parameters,
            "round": chain.round,
            "sealed_round": chain.sealed_round,
            "digest": (chain.sealed or model).digest.hex(),
            "snapshot_round": chain.anchor and chain.anchor.round,
            "slices": self._slices(),
            "lr": chain.lr(chain.round + 1),
            "inner_steps": chain.run.spec.settings.inner_steps,
            "crowd": self._crowd(),
            "task": line(chain.spec_at(chain.round + 1).settings.task),
            "ended": chain.ended,
            "no_signal": no_signal(learned),
            "totals": {
                **self._totals,
                "diloco_bytes": 4 * model.parameters * self._totals["contributions"],
                "full_weight_bytes": 2 * model.parameters * self._totals["patches"],
            },
            "events": self._events,
            "trends": self.series.trends(),
            "contributors": self.contributors.rows(present),
            "completions": list(map(_completion, reversed(self._excerpts))),
            "rounds": rows,
        }


def _completion(heard: r.HeardExcerpt) -> Status:
    excerpt = heard.excerpt
    return {
        "round": heard.round,
        "id": peer_name(heard.peer),
        "prompt": passage(excerpt.prompt),
        "completion": passage(excerpt.completion),
        "answer": passage(excerpt.answer),
        "reward": excerpt.reward,
        "cut_off": excerpt.cut_off,
    }
