"""Keys, runs and records for tests, all with real signatures."""

from functools import cache
from hashlib import sha256

from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.identity import Identity
from pulse_swarm.protocol.invites import Invite, Ticket
from pulse_swarm.protocol.presence import Offer, Presence
from pulse_swarm.protocol.records import (
    Admission,
    Amendment,
    Certificate,
    Commit,
    Entry,
    Seal,
    SignedAmendment,
    Version,
)
from pulse_swarm.protocol.spec import CODEC, Model, Ref, Run, RunSpec, Settings, SignedSpec

PARAMETERS = 100_000_000


def digest(name):
    return sha256(str(name).encode()).digest()


@cache
def key(name):
    return Identity(digest(name))


def ids(names):
    return tuple(key(name).id for name in names)


def ref(name, size=1000):
    return Ref(id=digest(name), size=size)


def make_run(voters="ABC", verifiers="", codec=CODEC, **settings):
    model = Model(name="m", revision=None, files=(), digest=digest("m"), parameters=PARAMETERS, tensors=1)
    spec = RunSpec(
        codec=codec,
        owner=key("owner").id,
        model=model,
        settings=Settings(**{"gate_gain": 1.0} | settings),
        voters=ids(voters),
        verifiers=ids(verifiers),
        max_contribution=PARAMETERS,
    )
    return Run.open(SignedSpec.by(key("owner"), spec))


def invite(run, grant="trainer", uses=0, name="invite"):
    return Invite.issue(key("owner"), run.id, digest(name)[:16], grant, uses)


def amendment(run, number=1, by="owner", **changes):
    return SignedAmendment.by(key(by), run.id, Amendment(number=number, **changes))


def version(round, base=0, name="weights"):
    return Version(round=round, digest=digest(name), state=digest(name), base=base, patch=ref((name, round)))


def next_commit(chain, trainers="", size=1000, **fields):
    entries = tuple(Entry(peer=key(name).id, payload=ref((name, chain.round + 1), size)) for name in trainers)
    return Commit(round=chain.round + 1, parent=chain.head, entries=entries, **fields)


def signatures(run, message, signers):
    return tuple((key(name).id, key(name).sign(run.id, message)) for name in signers)


def certify(chain, commit, signers="AB", ballot=8):
    signed = signatures(chain.run, chain.vote(ballot, commit), signers)
    return Certificate(commit=commit, ballot=ballot, signatures=signed)


def seal(chain, version, signers="AB"):
    return Seal(version=version, signatures=signatures(chain.run, chain.sealing(version), signers))


def admitting(run, trainers):
    """A chain whose first commit admits the trainers and has no contributions."""
    chain = Chain(run)
    ticket = Ticket(key=digest("ticket"), grant="trainer", uses=0)
    chain.extend(
        next_commit(chain, admissions=tuple(Admission(peer=id, ticket=ticket) for id in ids(trainers)))
    )
    return chain


def trainer(payload=None, round=None, full=True, state="ready", **fields):
    offer = Offer(round=round, payload=payload, full=full) if payload else None
    return Presence(sequence=0, role="trainer", state=state, offer=offer, **fields)
