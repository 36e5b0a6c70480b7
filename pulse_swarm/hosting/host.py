"""The bootstrap's side: scoring other peers' completions, within limits for each peer."""

import asyncio
import json
import logging
import math
from collections import defaultdict

from pydantic import BaseModel

from pulse_swarm.concurrency import Notice, in_daemon_thread
from pulse_swarm.errors import PulseError
from pulse_swarm.hosting.private import PrivateFolder, PrivateTask
from pulse_swarm.net.interfaces import Messaging
from pulse_swarm.net.limits import Bucket
from pulse_swarm.protocol.hosted_rewards import (
    MAX_BATCHES_PER_PEER,
    Attempt,
    GetHeldOutScores,
    GetScores,
    HostedScores,
    SignedScores,
)
from pulse_swarm.protocol.requests import Refusal
from pulse_swarm.tasks.rewards.judge import JUDGE
from pulse_swarm.tasks.task import Completion, Episode

log = logging.getLogger(__name__)

HOLD_SECONDS = 20.0  # before a caller is told to ask again, by which it knows that we are alive
KEEP_SECONDS = 60.0  # of an answer that its caller has not fetched
JUDGE_BATCHES = 16  # at one time. Other rewards get one batch at a time, as in TRL.
# What went wrong may quote a key or an answer, so only the organiser's log has it.
_FAILED = Refusal(code="missing", text="the reward fails on the organiser's peer, whose log says why")

Answer = SignedScores | Refusal


class _Episode(BaseModel):
    messages: list[dict[str, object]]
    transcript: str
    observation: str
    unfinished: bool


class RewardHost:
    """A batch goes on when its caller's stream breaks, and a caller who asks again gets that batch's result."""

    def __init__(self, swarm: Messaging) -> None:
        self._swarm, self._folder = swarm, PrivateFolder(swarm.home.path)
        self._tasks: dict[bytes, PrivateTask] = {}
        self._opening = asyncio.Lock()
        self._jobs: defaultdict[bytes, dict[bytes, asyncio.Task[Answer]]] = defaultdict(dict)
        self._buckets: dict[bytes, Bucket] = {}
        self._turns: dict[tuple[bytes, int, int], asyncio.Semaphore] = {}
        self._failing = Notice("the hosted rewards work again")
        swarm.router.route(GetScores, self._answer, need="trainer")
        swarm.router.route(GetHeldOutScores, self._answer, need="inference")

    async def open_present_task(self) -> None:
        """Call it at the start, so that a missing package shows before any trainer asks."""
        chain = self._swarm.chain
        spec = chain.spec_at(chain.round + 1).task
        if (
            spec
            and spec.hosting
            and self._folder.holds(spec.hosting.task)
            and await self._open(spec.hosting.task)
        ):
            names = {reward.name for part in spec.parts for reward in part.rewards if reward.hosted}
            log.info("hosting the rewards %s from %s", ", ".join(sorted(names)), self._folder.path)

    async def _open(self, name: bytes) -> PrivateTask | None:
        async with self._opening:
            if name not in self._tasks:
                try:
                    self._tasks[name] = await asyncio.wrap_future(in_daemon_thread(self._folder.open, name))
                except PulseError as error:
                    self._failing.set(f"trainers are waiting for a hosted reward: {error}")
        return self._tasks.get(name)

    async def _answer(self, peer: bytes, request: GetScores) -> Answer:
        if not self._folder.holds(request.task):
            return Refusal(code="missing", text="no bootstrap that is online has the run's hosted folder")
        jobs, name = self._jobs[peer], request.hash()
        if name not in jobs:
            if sum(not job.done() for job in jobs.values()) >= MAX_BATCHES_PER_PEER:
                return Refusal(code="busy", text="too many batches are under way")
            jobs[name] = asyncio.create_task(self._score(peer, request))
            later = asyncio.get_running_loop().call_later
            jobs[name].add_done_callback(lambda job: later(KEEP_SECONDS, _forget, jobs, name, job))
        job = jobs[name]
        await asyncio.wait([job], timeout=HOLD_SECONDS)
        if not job.done():
            return Refusal(code="busy", text="the batch is not scored yet")
        _forget(jobs, name, job)
        return job.result()

    async def _score(self, peer: bytes, request: GetScores) -> Answer:
        if (task := await self._open(request.task)) is None:
            return _FAILED
        if not task.hosts(request.source, request.reward):
            return Refusal(code="denied", text="that reward is not hosted")
        source, rows = task.settings.sources[request.source], [attempt.row for attempt in request.attempts]
        if max(rows) >= source.held_out + (0 if isinstance(request, GetHeldOutScores) else source.training):
            return Refusal(code="denied", text="there is no such row")
        try:
            completions = list(map(_completion, request.attempts))
        except (ValueError, RecursionError):
            return Refusal(code="denied", text="an episode is malformed")
        bucket = self._buckets.setdefault(peer, Bucket(task.settings.per_minute / 60, burst=60))
        bucket.spend(len(rows))
        await asyncio.sleep(bucket.backlog())
        at_once = JUDGE_BATCHES if source.rewards[request.reward].name == JUDGE else 1
        which = request.source, request.reward
        try:
            async with self._turns.setdefault((request.task, *which), asyncio.Semaphore(at_once)):
                scores = await asyncio.wrap_future(in_daemon_thread(task.score, *which, rows, completions))
            key = self._folder.key()
        except (PulseError, OSError) as error:
            self._failing.set(f"trainers are waiting for a hosted reward: {error}")
            return _FAILED
        self._failing.set(None)
        finite = tuple(float(s) if s is not None and math.isfinite(s) else None for s in scores)
        return SignedScores.by(key, self._swarm.run.id, HostedScores(request=request.hash(), scores=finite))


def _forget(jobs: dict[bytes, asyncio.Task[Answer]], name: bytes, job: asyncio.Task[Answer]) -> None:
    if jobs.get(name) is job:
        del jobs[name]


def _completion(attempt: Attempt) -> Completion:
    episode = None
    if attempt.episode:
        episode = Episode(**dict(_Episode.model_validate(json.loads(attempt.episode))))
    return Completion(attempt.text, attempt.tokens, attempt.thought, episode)
