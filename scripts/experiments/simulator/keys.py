"""Keys and a run for simulated peers, with a keyed hash that can stand in for Ed25519."""

from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import blake2b
from typing import Any
from unittest import mock

from pulse_swarm.protocol import identity
from pulse_swarm.protocol.identity import Identity
from pulse_swarm.protocol.invites import Bearer, Pass, Ticket
from pulse_swarm.protocol.spec import CODEC, Model, Run, RunSpec, Settings, SignedSpec


def name(*parts: object) -> bytes:
    return blake2b(repr(parts).encode(), digest_size=32).digest()


class _HashKey:
    def __init__(self, public: bytes) -> None:
        self._public = public

    def sign(self, data: bytes) -> bytes:
        return blake2b(data, key=self._public).digest()


class CheapIdentity(Identity):
    """Its signatures bind the same bytes as real ones and are as long. Anyone could forge them."""

    def __init__(self, seed: bytes) -> None:
        self.id = seed
        self._key = _HashKey(seed)  # type: ignore[assignment]


def _verify_cheaply(signer: bytes, data: bytes, signature: bytes) -> bool:
    return _HashKey(signer).sign(data) == signature


@contextmanager
def signing(real: bool) -> Iterator[type[Identity]]:
    if real:
        yield Identity
    else:
        with mock.patch.object(identity, "_verify", _verify_cheaply):
            yield CheapIdentity


def found_run(
    owner: Identity,
    voters: tuple[bytes, ...],
    parameters: int,
    verifiers: tuple[bytes, ...] = (),
    slices: int = 0,
    **settings: Any,
) -> Run:
    model = Model(
        name="model", revision=None, files=(), digest=name("model"), parameters=parameters, tensors=1
    )
    spec = RunSpec(
        codec=CODEC,
        owner=owner.id,
        model=model,
        settings=Settings(**settings),
        voters=voters,
        verifiers=verifiers,
        max_contribution=4 * parameters,
        slices=slices,
    )
    return Run.open(SignedSpec.by(owner, spec))


def issue_pass(run: Run, owner: Identity, invite: Identity, uses: int, peer: bytes) -> Pass:
    ticket = Ticket(key=invite.id, grant="trainer", uses=uses)
    return Pass(
        ticket=ticket, by_owner=owner.sign(run.id, ticket), by_invite=invite.sign(run.id, Bearer(peer=peer))
    )
