"""One filled-in example of every kind of message. The run is read from golden.json, so no default shapes it."""

import json
from pathlib import Path

from pulse_swarm.net.discovery.mesh import Bootstraps
from pulse_swarm.protocol import forks, nat, reports, retention, slices
from pulse_swarm.protocol import requests as r
from pulse_swarm.protocol.addresses import Address
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.identity import Signed
from pulse_swarm.protocol.joincode import JoinCode
from pulse_swarm.protocol.memory import Memory, Rewards
from pulse_swarm.protocol.paxos import Accept, Accepted, Outbid, Prepare, Promise, Votes
from pulse_swarm.protocol.presence import Offer, Presence, SignedOffer, SignedPresence
from pulse_swarm.protocol.rate_scale import RateScale
from pulse_swarm.protocol.records import Admission, Anchor, Entry, Rollback, Slice, Snapshot, TaskChange
from pulse_swarm.protocol.reports import Score
from pulse_swarm.protocol.rollouts import GetRollouts, Rollouts, Sample, SignedRollouts
from pulse_swarm.protocol.sealing import SealVote, Witness
from pulse_swarm.protocol.spec import Reward, Run, SignedSpec, TaskSpec
from pulse_swarm.protocol.voter import Beat
from pulse_swarm.protocol.wire import decode
from tests.protocol import parts
from tests.protocol.parts import digest, ids, key, ref

GOLDEN = json.loads(Path(__file__).with_name("golden.json").read_text())
RUN = Run.open(decode(bytes.fromhex(GOLDEN["SignedSpec"]), SignedSpec))
INVITE = parts.invite(RUN, uses=3)
ADDRESSES = ("/ip4/203.0.113.7/tcp/4001", "/ip6/2001:db8::1/tcp/4001", "/dns4/example.org/tcp/443")
CODE = JoinCode(RUN.id, tuple(Address.parse(text).of(key("A").id) for text in ADDRESSES), INVITE)

_chain = Chain(RUN)
_version = parts.version(1)
_shown = INVITE.pass_for(RUN.id, key("t").id)
_snapshot = Snapshot(round=1, digest=digest("weights"), state=ref("state", 2**33), anchor=ref("anchor"))
_anchor = Anchor(round=1, digest=digest("weights"), payload=ref("anchor"))
_amendment = parts.amendment(
    RUN, voters=ids("ABD"), lr=2e-6, rounds=0, revoke=key("x").id, verifiers=ids("V")
)
_commit = parts.next_commit(
    _chain,
    "tu",
    sealed=_version,
    snapshot=_snapshot,
    admissions=(Admission(peer=key("t").id, ticket=INVITE.ticket),),
    amendment=_amendment,
)
_accept = Accept(round=1, ballot=8, commit=_commit)
_offer = Offer(round=2, payload=ref("work"), full=True)
_presence = Presence(
    sequence=2**50,
    role="trainer",
    state="ready",
    addresses=ADDRESSES,
    shown=_shown,
    round=1,
    digest=digest("weights"),
    holds_up_to=0,
    offer=_offer,
    version=_version,
    restart=2,
    room=3,
    trouble="trouble",
    inherited=1,
    name="name",
    reachable=False,
    rollouts=True,
)
_samples = (Sample(tokens=(5, 0), logprobs=(-0.5, 0.0)),)
_rollouts = Rollouts(request=digest("request"), round=1, digest=digest("weights"), samples=_samples)
_reward = Reward(name="numeric", weight=0.5, pattern="= (.*)", tolerance=0.01)
CERTIFICATE = parts.certify(_chain, _commit)
SEAL = parts.seal(_chain, _version)
PRESENCE = SignedPresence.by(key("t"), RUN.id, _presence)
_bootstraps = Signed[Bootstraps].by(key("owner"), RUN.id, Bootstraps(number=1, peers=ids("AB")))
_endpoint = nat.Endpoint(host="203.0.113.7", port=4001)
_links = nat.LinkState(links=ids("u"), nat="stable", direct_bytes=2, bootstrap_bytes=1)
_meet = nat.Meet(presence=PRESENCE, endpoints=(_endpoint,))
_metrics = reports.RoundMetrics(
    round=1,
    trainers=2,
    reward=0.5,
    sent=0.25,
    milliseconds=(5, 4, 3, 2, 1),
    accuracy=1.0,
    rewards=(("exact", 0.5),),
    **dict.fromkeys(reports.LEARNING_METRICS, 0.25),
)
_score = Score(round=1, digest=digest("weights"), accuracy=0.25)
_excerpt = reports.Excerpt(prompt="2+2?", completion="5", answer="4", reward=0.0, cut_off=True)
_verdict = reports.Verdict(peer=key("t").id, left_out="why", clipped=True, empty=True, agreement=-0.5)
_credit = reports.Credit(
    peer=key("t").id, name="t", steps=8, judged=3, clipped=2, left_out=1, agreement=0.5, marks=("clipped",)
)
_record = reports.CreditRecord(
    credit=_credit, stepped=3, screened=3, compared=2, recent=(reports.Judged(verdict=_verdict, usual=0.25),)
)
_left_out = reports.LeftOut(round=1, peer=key("u").id, reason="wrong base")
_activity = reports.PeerActivity(
    peer=key("t").id,
    silent=True,
    reward=0.5,
    milliseconds=(5, 4, 3, 2, 1),
    score=_score,
    left_out=(_left_out,),
)
_keeping = retention.SignedKeeping.by(
    key("owner"), RUN.id, retention.Keeping(number=1, every=5, pinned=(3,), budget=0)
)
_best = retention.BestScore(peer=key("u").id, score=Score(round=3, digest=digest("weights"), accuracy=0.5))
_kept = retention.KeptVersion(round=3, digest=digest("weights"), reason="pinned", patch=ref("kept"))
_memory = Memory(lr=0.5, spread=3, rewards=Rewards(level=0.5, best=0.75, deviation=0.25), strikes=bytes(18))
_sliced = _version.model_copy(
    update={
        "memory": _memory,
        "holders": ids("tu"),
        "slices": (Slice(holders=(0, 1), since=1),),
        "missed": (0,),
    }
)
_get_parts = slices.GetParts(key=bytes(16), slices=(0, 2), offset=5)

MESSAGES = {
    type(message).__name__: message
    for message in (
        RUN.signed,
        INVITE,
        CERTIFICATE,
        SEAL,
        PRESENCE,
        SignedOffer.by(key("t"), RUN.id, _offer),
        Votes(round=1, promised=17, accepted=_accept, witnessed=_version, sealed=_version),
        Prepare(round=1, ballot=8),
        Promise(round=1, ballot=17, accepted=_accept, sealed=_version),
        _accept,
        Accepted(round=1, ballot=8, signature=CERTIFICATE.signatures[0][1]),
        Outbid(round=1, ballot=17),
        Beat(round=1, life=2**60, echo=7, able=True, anchor=_anchor.hash()),
        Witness(version=_version),
        SealVote(version=_version, signature=SEAL.signatures[0][1]),
        r.Done(),
        r.Refusal(code="busy", text="too many requests"),
        r.Hello(protocol=r.PROTOCOL_NUMBER, run=RUN.id, shown=_shown, need="trainer", spec=True),
        r.Welcome(clock=1.5e9, spec=RUN.signed),
        r.Heartbeat(presence=PRESENCE, life=2**61),
        r.Head(round=1, sealed=1, due=-0.5, paused="paused", trouble="trouble", candidates=ids("ABD")),
        r.GetLog(after=0),
        r.LogPage(certificates=(CERTIFICATE,), seal=SEAL, more=False),
        r.GetRoster(),
        r.Roster(peers=(PRESENCE,)),
        r.DialBack(port=4001),
        r.Dialled(host="203.0.113.7", reached=True),
        r.Amend(amendment=_amendment),
        r.Have(payload=ref("work"), wanted=b"\x05", hashes=True, insist=True, assign=2),
        r.Holding(chunks=b"\x01", hashes=digest("chunk"), assigned=b"\x01"),
        r.GetChunk(payload=ref("work"), index=2, insist=True),
        r.Chunk(data=b"bytes"),
        _bootstraps,
        nat.FindReflector(family="ip6"),
        nat.FoundReflector(peer=key("u").id, second_port=50000),
        nat.Locate(family="ip4"),
        nat.Located(endpoint=_endpoint),
        nat.ComparePorts(),
        nat.Compared(same=True),
        nat.ReportLinks(state=_links, seeking=True, lans=(nat.Lan(endpoint=_endpoint, prefix=24),)),
        _meet,
        nat.Advice(meet=_meet, lost=True),
        nat.GetLinks(),
        nat.LinkTable(peers=((key("t").id, _links),)),
        reports.TrainerReport(metrics=_metrics, steps=8, excerpts=(_excerpt,)),
        reports.GetMetrics(after=-1),
        reports.MetricsPage(rounds=(_metrics,), more=False),
        _metrics,
        _score,
        _record,
        reports.GetExcerpts(),
        reports.Excerpts(recent=(reports.HeardExcerpt(round=1, peer=key("t").id, excerpt=_excerpt),)),
        reports.VerdictReport(round=1, verdicts=(_verdict,)),
        reports.Standing(marks=("clipped", "left out", "sends nothing", "disagrees")),
        reports.GetCredits(after=key("t").id),
        reports.CreditPage(records=(_record,), more=True),
        reports.GetActivity(),
        reports.Activity(peers=(_activity,)),
        GetRollouts(source=key("u").id, prompt=(1, 70000), nonce=2**61, size=8, tokens=64),
        SignedRollouts.by(key("u"), RUN.id, _rollouts),
        TaskSpec(examples=ref("task"), rewards=(_reward,), max_new_tokens=64),
        Rollback(round=3, digest=digest("weights"), patch=ref("kept")),
        TaskChange(
            start=9,
            name="harder",
            task=TaskSpec(examples=ref("task"), rewards=(_reward,), max_new_tokens=64),
            prompts_per_step=2,
            group_size=3,
        ),
        retention.SwapKept(rules=_keeping),
        retention.Kept(signed=_keeping, scores=(_best,), versions=(_kept,)),
        _sliced,
        _anchor,
        Entry(peer=key("t").id, payload=ref("work"), reward=0.5, parts=digest("parts")),
        slices.Deliver(offer=SignedOffer.by(key("t"), RUN.id, _offer)),
        _get_parts,
        slices.Relay(to=key("u").id, request=_get_parts),
        slices.Receipts(round=2, start=1, keys=(bytes(16),)),
        slices.Noted(receipts=2),
        slices.Pieces(round=1, pieces=((0, ref("piece")), (1, None))),
        slices.Piece(
            blocks=(b"", b"x"),
            scale=RateScale(crowd=200),
            memory=_memory,
            work=(4, 0),
            agreement=(7, None),
            left_out=((1, "why"),),
            clipped=((0, 0.5),),
            silent=(0,),
        ),
        forks.TellFork(certificate=CERTIFICATE),
        forks.Ruling(on="given up"),
        forks.ForkRecord(other=9, excused=4, recovering=True, given_up=True),
    )
}
