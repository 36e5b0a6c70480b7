"""Nothing forged enters the chain, and what does enter has its stated effect."""

import pytest

from pulse_swarm.protocol.chain import Chain, FreshStart
from pulse_swarm.protocol.identity import Signed
from pulse_swarm.protocol.invites import Invite
from pulse_swarm.protocol.records import Admission, Anchor, Seal, Version
from pulse_swarm.protocol.spec import CODEC, Run, SignedSpec
from pulse_swarm.protocol.wire import BadMessage, NewerFormat, pack
from tests.protocol.parts import (
    PARAMETERS,
    amendment,
    certify,
    digest,
    ids,
    invite,
    key,
    make_run,
    next_commit,
    ref,
    seal,
    signatures,
    version,
)

PEER = key("t").id


@pytest.fixture
def chain():
    chain = Chain(make_run())
    chain.extend(next_commit(chain, "t"))
    return chain


def changed(message, **fields):
    return message.model_copy(update=fields)


def in_another_run(chain, commit):
    signed = signatures(make_run(lr=0.5), chain.vote(8, commit), "AB")
    return changed(certify(chain, commit), signatures=signed)


def for_other_voters(chain, commit):
    signed = signatures(chain.run, changed(chain.vote(8, commit), voters=ids("ABD")), "AB")
    return changed(certify(chain, commit), signatures=signed)


def across_ballots(chain, commit):
    first, second = certify(chain, commit, "A", 8), certify(chain, commit, "B", 16)
    return changed(first, signatures=first.signatures + second.signatures)


FORGERIES = {
    "unsigned": lambda chain, commit: certify(chain, commit, ""),
    "a minority": lambda chain, commit: certify(chain, commit, "A"),
    "one voter twice": lambda chain, commit: certify(chain, commit, "AA"),
    "outsiders": lambda chain, commit: certify(chain, commit, ["A", "t", "owner"]),
    "another commit": lambda chain, commit: changed(certify(chain, commit), commit=next_commit(chain, "x")),
    "another ballot": lambda chain, commit: changed(certify(chain, commit), ballot=16),
    "another parent": lambda chain, commit: certify(chain, changed(commit, parent=digest("fork"))),
    "a later round": lambda chain, commit: certify(chain, changed(commit, round=3)),
    "another run": in_another_run,
    "other voters": for_other_voters,
    "two ballots": across_ballots,
}


@pytest.mark.parametrize("forge", FORGERIES.values(), ids=FORGERIES)
def test_a_forged_certificate_is_refused(chain, forge):
    commit = next_commit(chain, "t")
    chain.check(certify(chain, commit))
    with pytest.raises(BadMessage):
        chain.check(forge(chain, commit))


def test_a_forged_seal_is_refused(chain):
    real = seal(chain, version(1))
    chain.check_seal(real)
    attestations = tuple(
        (key(n).id, Signed[Version].by(key(n), chain.run.id, version(1)).signature) for n in "AB"
    )
    for forged in (
        seal(chain, version(1), "A"),
        seal(chain, version(1), "AA"),
        seal(chain, version(1), "tu"),
        seal(chain, version(2)),
        changed(real, version=version(1, name="other")),
        changed(real, version=changed(version(1), patch=ref("other"))),
        Seal(version=version(1), signatures=attestations),
    ):
        with pytest.raises(BadMessage):
            chain.check_seal(forged)


def test_not_even_the_voters_can_pass_a_forged_amendment(chain):
    run = chain.run
    real = amendment(run, lr=0.1)
    chain.check(certify(chain, next_commit(chain, amendment=real)))
    for forged in (
        amendment(run, by="A", lr=0.1),
        changed(amendment(run, by="A", lr=0.1), signer=key("owner").id),
        changed(real, body=changed(real.body, lr=0.2)),
        amendment(run, number=2, lr=0.1),
        amendment(make_run(lr=0.5), lr=0.1),
    ):
        with pytest.raises(BadMessage):
            chain.check(certify(chain, next_commit(chain, amendment=forged)))
    chain.extend(next_commit(chain, amendment=real))
    assert not chain.is_next(real)


def test_no_amendment_leaves_a_revoked_voter(chain):
    run, voter = chain.run, key("C").id
    assert not chain.is_next(amendment(run, revoke=voter))
    replacing = amendment(run, revoke=voter, voters=ids("ABD"))
    assert chain.is_next(replacing)
    chain.extend(next_commit(chain, amendment=replacing))
    assert not chain.is_next(amendment(run, number=2, voters=ids("ABC")))


def test_an_amendment_holds_from_the_next_round(chain):
    chain.extend(next_commit(chain, amendment=amendment(chain.run, voters=ids("D"), lr=0.25, rounds=3)))
    assert (chain.lr(2), chain.lr(3), chain.ended) == (1e-6, 0.25, False)
    commit = next_commit(chain, "t")
    with pytest.raises(BadMessage):
        chain.check(certify(chain, commit, "ABC"))
    chain.check(certify(chain, commit, "D"))
    chain.extend(commit)
    assert chain.ended


def test_attesters_outlast_an_empty_commit_but_not_revocation(chain):
    chain.extend(next_commit(chain, "tu"))
    chain.extend(next_commit(chain, amendment=amendment(chain.run, rounds=1)))
    assert chain.attesters == {*ids("tu")}
    chain.extend(next_commit(chain, "tu", amendment=amendment(chain.run, number=2, revoke=PEER)))
    assert chain.attesters == {*ids("u")}


def test_revoking_the_verifiers_does_not_let_strangers_seal():
    chain = Chain(make_run(verifiers="V", open=True))
    chain.extend(next_commit(chain, "t", amendment=amendment(chain.run, revoke=key("V").id)))
    chain.extend(next_commit(chain, "t"))
    assert not chain.attesters


def test_an_anchor_falls_due_when_the_patches_outgrow_the_weights(chain):
    def sealed(round):
        return changed(version(round, round - 1), patch=ref(round, PARAMETERS))

    chain.extend(next_commit(chain, "t", size=9 * PARAMETERS, sealed=sealed(1)))
    assert chain.anchor_due is None
    for round in 2, 3, 4:  # it stays due, however long it takes
        chain.extend(next_commit(chain, "t", sealed=sealed(round)))
        assert chain.anchor_due == sealed(2)
    chain.extend(
        next_commit(chain, anchor=(anchor := Anchor(round=2, digest=digest("weights"), payload=ref(2))))
    )
    assert (chain.anchor_due, chain.anchor) == (None, anchor)


def test_a_forged_pass_is_refused(chain):
    run = chain.run
    real = invite(run, "inference", uses=1).pass_for(run.id, PEER)
    assert chain.refusal(PEER, real, "inference") is None
    assert "inference peers only" in chain.refusal(PEER, real, "trainer")
    other_run = make_run(lr=0.5)
    for forged in (
        None,
        invite(run).pass_for(run.id, key("overheard").id),
        invite(other_run).pass_for(other_run.id, PEER),
        Invite.issue(key("t"), run.id, bytes(16), "trainer", 0).pass_for(run.id, PEER),
        changed(invite(run), secret=bytes(16)).pass_for(run.id, PEER),
        changed(real, ticket=changed(real.ticket, grant="trainer")),
        changed(real, ticket=changed(real.ticket, uses=0)),
    ):
        assert "no valid invite" in chain.refusal(PEER, forged, "inference")


def test_uses_and_revocations(chain):
    run, other = chain.run, key("u").id
    once = invite(run, uses=1)
    chain.extend(next_commit(chain, admissions=(Admission(peer=PEER, ticket=once.ticket),)))
    assert "used up" in chain.refusal(other, once.pass_for(run.id, other), "trainer")
    assert chain.refusal(other, once.pass_for(run.id, other), None) is None
    chain.extend(next_commit(chain, amendment=amendment(run, revoke=once.ticket.key)))
    assert "revoked" in chain.refusal(other, once.pass_for(run.id, other), None)
    assert chain.refusal(PEER, None, "trainer") is None
    chain.extend(next_commit(chain, amendment=amendment(run, number=2, revoke=PEER)))
    assert "removed" in chain.refusal(PEER, invite(run, name="new").pass_for(run.id, PEER), None)


def test_a_spec_opens_only_as_signed_and_named():
    run = make_run()
    with pytest.raises(BadMessage, match="join code names"):
        Run.open(make_run(lr=0.5).signed, run.id)
    with pytest.raises(BadMessage, match="not signed by its owner"):
        Run.open(SignedSpec.by(key("A"), run.spec))
    with pytest.raises(NewerFormat, match="upgrade"):
        Run.open(SignedSpec.by(key("owner"), changed(run.spec, codec=CODEC + 1)))
    with pytest.raises(NewerFormat, match="upgrade"):
        Run.open(changed(run.signed, body=pack(run.spec.model_dump() | {"later": 1, "codec": CODEC + 1})))


def test_verifiers_can_be_replaced_but_not_all_revoked():
    chain = Chain(make_run(verifiers="V"))
    assert not chain.is_next(amendment(chain.run, revoke=key("V").id))
    replacing = amendment(chain.run, revoke=key("V").id, verifiers=ids("W"))
    assert chain.is_next(replacing)
    chain.extend(next_commit(chain, "t", amendment=replacing))
    assert chain.attesters == {*ids("W")} and chain.is_member(key("W").id, "inference")


def test_a_fresh_start_keeps_the_unsealed_rounds_unless_the_last_led_nowhere():
    chain = Chain(make_run(verifiers="V", exchange="dither"))
    chain.extend(next_commit(chain, "t"))
    chain.extend(next_commit(chain, "t", size=9 * PARAMETERS, sealed=version(1)))
    assert not chain.is_replayable
    chain.extend(next_commit(chain, restart=True))
    assert chain.fresh == FreshStart(round=3, weights=1, after=1, scattered=True) and chain.is_replayable
    chain.extend(next_commit(chain, restart=True))
    assert chain.fresh == FreshStart(round=4, weights=1, after=3, scattered=True)


def test_only_a_dithered_run_by_invitation_can_be_sliced():
    for settings in {"exchange": "pulse"}, {"exchange": "dither", "open": True}:
        chain = Chain(make_run(verifiers="V", **settings))
        assert not chain.is_next(amendment(chain.run, slices=2))
    chain = Chain(make_run(verifiers="V", exchange="dither"))
    with pytest.raises(BadMessage, match="no contributions"):
        chain.check(certify(chain, next_commit(chain, "t", amendment=amendment(chain.run, slices=2))))
    chain.extend(next_commit(chain, amendment=amendment(chain.run, slices=2)))
    assert (chain.slices, chain.verifiers, chain.attesters) == (2, (), set())
    chain.extend(next_commit(chain, amendment=amendment(chain.run, 2, verifiers=ids("W"))))
    assert (chain.slices, chain.attesters, chain.fresh.round) == (0, {*ids("W")}, 2)
