from types import SimpleNamespace

import pytest

from pulse_swarm.net.rollouts import ask
from pulse_swarm.net.transport.rpc import PeerFailure
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.rollouts import GetRollouts, Rollouts, Sample, SignedRollouts
from pulse_swarm.trainer import remote_groups
from pulse_swarm.trainer.remote_groups import RemoteGroups
from pulse_swarm.trainer.rollout_pool import Delivery, Order, Shape
from tests.protocol.parts import digest, key, make_run

SHAPE = Shape(size=2, max_new_tokens=3, vocabulary=10, end_tokens=frozenset([0]))


def answer(*samples, request=bytes(32)):
    return Rollouts(request=request, round=1, digest=digest("weights"), samples=samples)


def sample(*tokens):
    return Sample(tokens=tokens, logprobs=(-1.0,) * len(tokens))


def test_a_group_has_the_shape_that_sampling_gives():
    assert SHAPE.fault(answer(sample(1, 2, 9), sample(0))) is None
    assert SHAPE.fault(answer(sample(0)))
    short_of_logprobs = Sample(tokens=(1, 0), logprobs=(-1.0,))
    for bad in (sample(1, 2), sample(1, 2, 3, 0), sample(0, 1, 2), sample(10, 0), short_of_logprobs):
        assert SHAPE.fault(answer(sample(0), bad))


async def test_a_group_from_before_the_last_patch_is_used_and_is_no_way_around_the_checks(monkeypatch):
    chain, draws = SimpleNamespace(rolled_back=0), iter([1, 0, 1])
    monkeypatch.setattr(remote_groups.secrets, "randbelow", lambda _: next(draws))
    monkeypatch.setattr(RemoteGroups, "_order_for", lambda *_: Order(iter(()), SHAPE, 1))
    monkeypatch.setattr(RemoteGroups, "_gap", lambda self, weights, gap: gap)
    weights = {"w": None}
    exchange = SimpleNamespace(
        round=5, weights=weights, version_weights=lambda n, _: weights if n == 5 else None
    )
    swarm = SimpleNamespace(chain=chain, spawn=lambda work: work.close())
    groups = RemoteGroups(swarm, exchange, None, SimpleNamespace(spec=None, task=None), 0, remote_only=False)

    async def is_used(round, gap):
        groups._pool._ready.append(Delivery(key("source").id, round, b"", SimpleNamespace(rollouts=gap)))
        return bool(await groups.collect(lambda: False))

    assert not await is_used(4, 0.0) and await is_used(5, 0.0)  # only an exact check is the first
    assert await is_used(4, 0.0) and not await is_used(3, 0.0) and not await is_used(6, 0.0)
    assert not await is_used(4, 0.3)  # drawn
    assert not await is_used(4, 0.3) and await is_used(4, 0.1)  # checked with no draw, and not banned
    chain.rolled_back = 5
    assert not await is_used(4, 0.0) and await is_used(5, 0.0)


async def test_a_bootstrap_can_neither_forge_nor_repeat_an_answer():
    run, source, bootstrap = make_run(), key("source"), key("bootstrap")
    request, earlier = (
        GetRollouts(source=source.id, prompt=(1,), nonce=nonce, size=2, tokens=1) for nonce in (1, 2)
    )
    honest = SignedRollouts.by(source, run.id, answer(sample(0), request=request.hash()))

    def swarm_that_gets(reply):
        async def call(peer, *_):
            assert peer == bootstrap.id
            return reply

        mesh = SimpleNamespace(connected={bootstrap.id}, is_bootstrap=bootstrap.id.__eq__)
        return SimpleNamespace(run=run, chain=Chain(run), mesh=mesh, client=SimpleNamespace(call=call))

    assert await ask(swarm_that_gets(honest), request) == honest.body
    for reply in (
        SignedRollouts.by(bootstrap, run.id, honest.body),
        SignedRollouts.by(source, run.id, answer(sample(0), request=earlier.hash())),
        honest.model_copy(update={"body": answer(sample(1, 0), request=request.hash())}),
    ):
        with pytest.raises(PeerFailure):
            await ask(swarm_that_gets(reply), request)
