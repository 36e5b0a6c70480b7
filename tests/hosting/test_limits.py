"""A host and its clients in one process, whose messages are encoded and decoded but cross no network."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from pulse_swarm.hosting import client, host
from pulse_swarm.hosting.private import PrivateFolder, PrivateSettings, PrivateTask, public_examples
from pulse_swarm.net.limits import MAX_REQUEST_BYTES
from pulse_swarm.net.transport.rpc import Refused
from pulse_swarm.node.process import compute
from pulse_swarm.protocol.hosted_rewards import Attempt, GetScores, HostedScores
from pulse_swarm.protocol.requests import Refusal
from pulse_swarm.protocol.spec import Ref, Reward, TaskSource, TaskSpec
from pulse_swarm.protocol.wire import decode
from pulse_swarm.tasks.data import task_file
from pulse_swarm.tasks.task import Completion, Episode, Example, RewardFailed

SOURCE = TaskSource(held_out=1, training=1, rewards=(Reward(name="numeric", hosted=True),))
ROWS = task_file.Examples(*([task_file.encode(Example([{"role": "user", "content": "?"}], a))] for a in "12"))
EXAMPLE = task_file.decode(public_examples(ROWS, with_answers=False).training[0])


class Wire:
    """Stands in for the swarm at both ends."""

    def __init__(self, folder, per_minute=10**6):
        settings = PrivateSettings(sources=(SOURCE,), judges=(None,), per_minute=per_minute)
        hosting = PrivateFolder(folder).save(ROWS, settings)
        examples = Ref(id=bytes(32), size=1)
        self.spec = TaskSpec(
            examples=examples, rewards=(), max_new_tokens=1, sources=(SOURCE,), hosting=hosting
        )
        self.home, self.run = SimpleNamespace(path=folder), SimpleNamespace(id=bytes(32))
        self.router = self.client = self.mesh = self
        self.handlers, self.requests = {}, []
        host.RewardHost(self)

    def route(self, kind, handler, need):
        self.handlers[kind] = handler

    def connected_servers(self):
        return [b"host"]

    async def call(self, _, request, kind, seconds):
        assert len(request.encode()) <= MAX_REQUEST_BYTES
        self.requests.append(request)
        reply = await self.handlers[type(request)](b"trainer", decode(request.encode(), type(request)))
        if isinstance(reply, Refusal):
            raise Refused(reply)
        return decode(reply.encode(), kind)

    async def ask(self, peer, *texts):
        attempts = tuple(Attempt(row=1, text=text) for text in texts)
        request = GetScores(task=self.spec.hosting.task, source=0, reward=0, attempts=attempts)
        reply = await self.handlers[GetScores](peer, request)
        return reply.text if isinstance(reply, Refusal) else reply.body.scores

    async def score(self, completions):
        asker = client.HostClient(self, self.spec)
        return await asyncio.to_thread(asker.score, 0, 0, [EXAMPLE] * len(completions), completions)


@pytest.fixture
def slow(monkeypatch):
    """A reward that notes what it is given, and answers once `done` is set."""
    state = SimpleNamespace(done=threading.Event(), seen=[])

    def score(self, source, reward, rows, completions):
        state.seen += completions
        state.done.wait()
        return [float(len(completion.text)) for completion in completions]

    monkeypatch.setattr(PrivateTask, "score", score)
    monkeypatch.setattr(host, "HOLD_SECONDS", 0.05)
    monkeypatch.setattr(client, "BUSY_SECONDS", 0.01)
    yield state
    state.done.set()


async def test_completions_are_batched_and_each_is_sent_once(tmp_path):
    wire = Wire(tmp_path)
    texts = [str(n % 70) for n in range(140)] + ["é" * 300_000 + " The answer is 2."]
    assert await wire.score(list(map(Completion, texts))) == [float(t[-2:] in ("2", "2.")) for t in texts]
    assert [len(request.attempts) for request in wire.requests] == [32, 32, 6, 1]


async def test_a_slow_reward_is_waited_for_and_not_run_again(tmp_path, slow):
    wire, episode = Wire(tmp_path), Episode([{"role": "tool", "content": "2"}], "[python] 2", "Go.", True)
    completion = Completion("two", (4, 5), "<think></think>", episode)
    scoring = asyncio.create_task(wire.score([completion]))
    while len(wire.requests) < 3:
        await asyncio.sleep(0.01)
    slow.done.set()
    assert await scoring == [3.0] and slow.seen == [completion]


async def test_one_peer_cannot_fill_the_host(tmp_path, slow):
    wire = Wire(tmp_path)
    replies = [await wire.ask(b"greedy", str(n)) for n in range(5)] + [await wire.ask(b"other", "1")]
    assert ["too many" in reply for reply in replies] == [False] * 4 + [True, False]


async def test_a_peer_past_its_rate_waits_and_others_do_not(tmp_path, slow):
    slow.done.set()
    wire = Wire(tmp_path, per_minute=3)
    while isinstance(await wire.ask(b"greedy", "1", "2"), str):
        pass
    assert await wire.ask(b"greedy", "3", "4") == "the batch is not scored yet"
    while isinstance(await wire.ask(b"other", "5"), str):
        pass
    assert [completion.text for completion in slow.seen] == ["1", "2", "5"]


async def test_scores_count_only_with_the_organisers_key_and_for_their_own_request(tmp_path, monkeypatch):
    wire = Wire(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(
            host, "HostedScores", lambda request, scores: HostedScores(request=bytes(32), scores=scores)
        )
        with pytest.raises(RewardFailed, match="not the organiser's"):
            await wire.score([Completion("2")])
    assert await wire.score([Completion("2")]) == [1.0]
    wire.spec = wire.spec.model_copy(
        update={"hosting": wire.spec.hosting.model_copy(update={"key": bytes(32)})}
    )
    with pytest.raises(RewardFailed, match="not the organiser's"):
        await wire.score([Completion("2")])


async def test_a_peer_that_is_told_to_stop_does_not_wait_for_the_reward(tmp_path, slow):
    wire = Wire(tmp_path)

    async def train():
        await compute(client.HostClient(wire, wire.spec).score, 0, 0, [EXAMPLE], [Completion("2")])

    training = asyncio.create_task(train())
    while not slow.seen:
        await asyncio.sleep(0.01)
    training.cancel()
    await asyncio.wait([training], timeout=30)
    assert training.cancelled()
