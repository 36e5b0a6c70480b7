"""Changes made inside one peer's process before it starts, to have it misbehave."""

import errno
import os
import random
import time
from dataclasses import replace

import torch

from pulse_peers.inference.engine import Engine
from pulse_swarm import sync
from pulse_swarm.loco.error_buffer import ErrorBuffer
from pulse_swarm.loco.header import FRAME, Header, raw_size
from pulse_swarm.loco.replica import Replica
from pulse_swarm.loco.slices import SliceState
from pulse_swarm.net.discovery.mesh import Mesh
from pulse_swarm.protocol import slice_book
from pulse_swarm.protocol.records import Certificate, Commit, Seal, Version
from pulse_swarm.protocol.requests import Done
from pulse_swarm.protocol.spec import topic
from pulse_swarm.retention import pruning
from pulse_swarm.rl.grpo import GrpoLearner
from pulse_swarm.storage.payloads import Store
from pulse_swarm.trainer.trainer import Trainer

SLOW_STEP_SECONDS = 2


def wrap(owner, name):
    """Replace a method by a function that takes the original first."""

    def install(replacement):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: replacement(original, *args, **kwargs))

    return install


def prune_at_once():
    pruning.IDLE_SECONDS = 1.0


def fail_to_store_once():
    pending = [True]

    @wrap(Store, "add")
    def _(add, self, write):
        if pending:
            pending.clear()
            raise OSError(errno.ENOSPC, "the disk is full")
        return add(self, write)


def step_slowly():
    @wrap(GrpoLearner, "step")
    def _(step, *arguments):
        time.sleep(SLOW_STEP_SECONDS)
        return step(*arguments)


def drift(backwards_while=None):
    """Each step also moves every weight up, or down while a file exists."""

    @wrap(GrpoLearner, "step")
    def _(step, self, *arguments):
        stats, backwards = step(self, *arguments), backwards_while and backwards_while.exists()
        for weight in self.weights.values():
            weight += -self._lr if backwards else self._lr
        return stats


def flip_a_bit_in_round_three():
    pending = [True]

    @wrap(Replica, "step")
    def _(step, self, contributions, round, *arguments):
        if round >= 3 and pending:
            pending.clear()
            momentum = next(iter(self.momentum.values())).view(-1)
            momentum.view(torch.int32)[momentum.abs().argmax()] ^= 1 << 20  # on a zero it would be flushed
        return step(self, contributions, round, *arguments)


def damage_served_weights_once():
    pending = [True]

    @wrap(Engine, "apply")
    def _(apply, self, *args):
        if pending:
            pending.clear()
            next(iter(self._parameters.values())).neg_()
        return apply(self, *args)


def send_garbage():
    """By turns NaN, values a thousand times too large, and random bytes."""

    @wrap(ErrorBuffer, "contribute")
    def _(contribute, self, file, round, steps, settings, local=None):
        theta = self._replica.theta
        if round % 3 == 0:
            wild = {name: theta[name] + 1000 * ((local or theta)[name] - theta[name]) for name in theta}
            return contribute(self, file, round, steps, replace(settings, step_bound=None), wild)
        report = contribute(self, file, round, steps, settings, local)
        file.seek(0)
        file.truncate()
        file.write(Header(settings.exchange, round, steps, self._replica.digest).pack())
        if round % 3 == 1:
            file.write(random.Random(round).randbytes(5000))
            return report
        for block in self._replica.blocks:
            size = raw_size(block.stop - block.start, settings.exchange)
            file.write(FRAME.pack(size) + b"\xff" * size)
        return report


def forge_records():
    """Each round, spread a commit, and a seal for a patch of our own making, signed in the voters' names."""

    @wrap(Trainer, "_agree")
    async def _(exchange, self, offer):
        swarm, shared = self._averager._swarm, self.exchange.state
        chain, sign = swarm.chain, swarm.identity.sign
        patch = sync.diff(shared.sealed, {name: -tensor for name, tensor in shared.sealed.items()})
        ref, _ = swarm.store.add(lambda file: file.write(patch.data))
        version = Version(
            round=chain.round, digest=patch.result, state=os.urandom(32), base=shared.sealed_round, patch=ref
        )
        commit = Commit(round=chain.round + 1, parent=chain.head, sealed=version)
        signers = (*chain.voters, swarm.identity.id)
        vote, sealing = sign(swarm.run.id, chain.vote(9, commit)), sign(swarm.run.id, chain.sealing(version))
        for record in (
            Seal(version=version, signatures=tuple((signer, sealing) for signer in signers)),
            Certificate(commit=commit, ballot=9, signatures=tuple((signer, vote) for signer in signers)),
        ):
            await swarm.daemon.publish(topic(swarm.run.id, "log"), record.encode())
            for peer in list(swarm.mesh.connected):
                await swarm.client.attempt(peer, record, Done)
        swarm.presence.update(version=version)
        print("forged", patch.result.hex(), flush=True)
        return await exchange(self, offer)


def bend_pieces_while(flag):
    """A holder whose outer step goes a little further than it should."""

    @wrap(SliceState, "step")
    def _(step, self, parts, round, base, settings, *arguments):
        bent = replace(settings, outer_lr=1.5 * settings.outer_lr) if flag.exists() else settings
        return step(self, parts, round, base, bent, *arguments)


def hide():
    """As behind a NAT with random ports: no one can dial this peer, and it says so."""
    Mesh.own_addresses = lambda _: []


def audit_at_once():
    slice_book.RESTART_ROUNDS = 2
