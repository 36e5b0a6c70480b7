"""The state of a run that follows from its spec and its certificates, the same on every peer."""

from collections import Counter
from dataclasses import dataclass

from pulse_swarm.protocol.identity import is_signed
from pulse_swarm.protocol.invites import Grant, Pass, Ticket
from pulse_swarm.protocol.records import (
    Amendment,
    Anchor,
    Certificate,
    Commit,
    Rollback,
    RuleChange,
    Seal,
    Sealing,
    Signatures,
    SignedAmendment,
    Snapshot,
    TaskChange,
    Version,
    Vote,
)
from pulse_swarm.protocol.spec import CODEC, Ref, Run, RunSpec, Settings
from pulse_swarm.protocol.wire import BadMessage, Message

# Bytes a parameter. An anchor falls due when the patches since the last are as large as the BF16 weights.
ANCHOR_AFTER = 2
# Servers keep this much of the latest contributions, from which a peer can rebuild the outer state.
REPLAY_WINDOW = 8


@dataclass(frozen=True)
class FreshStart:
    """Where the outer state last started from sealed weights, with no momentum. By default, the run's founding."""

    round: int = 0  # of the commit that says so
    weights: int = 0  # the sealed round that it starts from
    after: int = 0  # the outer step is taken for every round after this one
    scattered: bool = False  # whether each weight starts at a random place in its BF16 cell, or at the centre


class Chain:
    """Follows the log one commit at a time, and checks that each certificate and seal is genuine."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.round = 0
        self.head = run.id
        self.contributed = False
        self.contributors: frozenset[bytes] = frozenset()
        self.voters = run.spec.voters
        self.verifiers = run.spec.verifiers
        self.voters_since = 0  # the round whose commit named the present voters
        self.former_voters: tuple[bytes, ...] = ()
        self.bootstraps: tuple[bytes, ...] | None = None  # None until the owner names any
        self.attesters: frozenset[bytes] = frozenset()  # whose word seals the newest round
        self.base: Version | None = None  # the newest sealed version before this round; None is the model
        self.seal: Seal | None = None  # of this round
        self.slices = run.spec.slices  # of the outer step, or 0 if verifiers take it whole
        self.anchor: Anchor | None = None
        self.anchor_due: Version | None = None  # the version that voters are to make the next anchor of
        self.fresh = FreshStart(scattered=run.spec.starts_scattered)
        # A log of an earlier codec is taken over from its snapshot, if it has one, and the contributions since.
        self.taking_over = run.spec.codec < CODEC
        self.snapshot: Snapshot | None = None
        self.amendments = 0
        self.amended = 0  # the round of the newest commit that carries one
        self.rolled_back = 0  # the round of the newest commit that carries a rollback
        self.task_changes: list[TaskChange] = []  # in the order in which they take effect
        self.last_round = run.spec.settings.rounds
        # Not part of the history: the owner's word that an ended run goes on, until a commit carries it.
        self.reopening: SignedAmendment | None = None
        self.members: dict[bytes, Grant] = {}
        self.uses: Counter[bytes] = Counter()
        self.revoked: set[bytes] = set()
        self._rates = [(1, run.spec.settings.lr)]
        self._rules: list[tuple[int, RuleChange]] = []  # each with the round from which it holds
        self._patched = 0  # bytes of patches since an anchor last fell due
        self._stepped = 0  # bytes of contributions since the fresh start

    @property
    def majority(self) -> int:
        return len(self.voters) // 2 + 1

    @property
    def handing_over(self) -> bool:
        """Whether the voters are new, and have yet to commit a round."""
        return 0 < self.voters_since == self.round

    @property
    def anchor_round(self) -> int:
        return self.anchor.round if self.anchor else 0

    @property
    def is_replayable(self) -> bool:
        """Whether servers still keep every contribution since the fresh start."""
        return self._stepped <= REPLAY_WINDOW * self.run.spec.model.parameters

    @property
    def ended(self) -> bool:
        return 0 < self.last_round <= self.round and not self.reopening

    @property
    def sealed(self) -> Version | None:
        return self.seal.version if self.seal else self.base

    @property
    def sealed_round(self) -> int:
        return self.sealed.round if self.sealed else 0

    @property
    def awaits_seal(self) -> bool:
        """Whether trainers cannot contribute yet, because they need the newest round's sealed weights."""
        return self.run.spec.exchange.needs_verifiers and self.sealed_round < self.round

    def lr(self, round: int) -> float:
        return next(rate for start, rate in reversed(self._rates) if start <= round)

    def settings(self, round: int) -> Settings:
        """The run's settings with the rate and the rule that the owner has set for a round. See also `spec_at`."""
        changes: dict[str, object] = {"lr": self.lr(round)}
        for start, rule in self._rules:
            changes |= rule.model_dump(exclude_none=True) if start <= round else {}
        return self.run.spec.settings.model_copy(update=changes)

    def spec_at(self, round: int) -> RunSpec:
        """The run's spec with the task and the batch that the owner has set for a round."""
        spec = self.run.spec
        for change in self.task_changes:
            if change.start <= round:
                batch = change.model_dump(include={"prompts_per_step", "group_size"}, exclude_none=True)
                name, task = (change.name, change.task) if change.name else (spec.settings.task, spec.task)
                task = task and task.with_weights(dict(change.weights))
                settings = spec.settings.model_copy(update=batch | {"task": name})
                spec = spec.model_copy(update={"settings": settings, "task": task})
        return spec

    @property
    def files(self) -> list[Ref]:
        """The model's files and every task's, which are never pruned."""
        return self.run.spec.files + [change.task.examples for change in self.task_changes if change.task]

    def vote(self, ballot: int, commit: Commit) -> Vote:
        return Vote(voters=self.voters, round=commit.round, ballot=ballot, commit=commit.hash())

    def sealing(self, version: Version) -> Sealing:
        return Sealing(voters=self.voters, version=version)

    def check(self, certificate: Certificate) -> None:
        """Raise BadMessage unless the certificate decides the next round."""
        commit = certificate.commit
        if commit.round != self.round + 1 or commit.parent != self.head:
            raise BadMessage(f"commit {commit.round} does not follow round {self.round} of this history")
        self._check_majority(self.vote(certificate.ballot, commit), certificate.signatures)
        if commit.amendment and not self.is_next(commit.amendment):
            raise BadMessage("the amendment is out of order, revokes too much or is not the owner's")
        if commit.amendment and self.discards_round(commit.amendment.body) and commit.entries:
            raise BadMessage(
                f"commit {commit.round} rolls back or moves the outer step, and so can have no contributions"
            )

    def discards_round(self, amendment: Amendment) -> bool:
        """Whether the commit that carries it has no contributions."""
        return bool(amendment.rollback or amendment.slices or (amendment.verifiers and self.slices))

    def check_seal(self, seal: Seal) -> None:
        if seal.version.round != self.round:
            raise BadMessage(f"the seal is for round {seal.version.round}, not {self.round}")
        self._check_majority(self.sealing(seal.version), seal.signatures)

    def _check_majority(self, message: Message, signatures: Signatures) -> None:
        if not self.has_majority(message, signatures):
            raise BadMessage("not signed by a majority of the voters")

    def has_majority(self, message: Message, signatures: Signatures) -> bool:
        signers = {
            voter
            for voter, signature in signatures
            if voter in self.voters and is_signed(voter, self.run.id, message, signature)
        }
        return len(signers) >= self.majority

    def is_next(self, amendment: SignedAmendment) -> bool:
        """No amendment may leave a revoked peer among the voters, since no one would listen to it, or
        revoke every verifier."""
        body = amendment.body
        revoked, verifiers = {*self.revoked, body.revoke}, body.verifiers or self.verifiers
        return (
            body.number == self.amendments + 1
            and revoked.isdisjoint(body.voters or self.voters)
            and not (verifiers and revoked.issuperset(verifiers))
            and not (body.slices and (body.verifiers or not self.run.spec.can_be_sliced))
            and amendment.signer == self.run.spec.owner
            and amendment.holds(self.run.id)
        )

    def reopens(self, amendment: SignedAmendment) -> bool:
        """Whether it only moves the end of an ended run, and further than any other that waits for a commit.

        Trainers go on as soon as they hear of it, so the commit that carries it has their contributions too.
        """
        body, waiting = amendment.body, self.reopening.body.rounds if self.reopening else self.round
        return (
            0 < self.last_round <= self.round
            and body.rounds is not None
            and body == Amendment(number=body.number, rounds=body.rounds)
            and bool(waiting and not 0 < body.rounds <= waiting)
            and self.is_next(amendment)
        )

    def extend(self, commit: Commit) -> None:
        """Advance by a commit whose certificate has been checked."""
        if commit.snapshot:
            self._inherit(commit.snapshot)
        if commit.anchor:
            self.anchor, self.anchor_due, self.taking_over = commit.anchor, None, False
        if commit.sealed:
            self.base = commit.sealed
        if commit.sealed and commit.sealed.round != self.rolled_back:  # that one is an anchor already
            self._patched += commit.sealed.patch.size
            if not self.anchor_due and self._patched >= ANCHOR_AFTER * self.run.spec.model.parameters:
                self.anchor_due, self._patched = commit.sealed, 0
        self.round, self.head, self.seal = commit.round, commit.hash(), None
        if commit.restart:
            # If the last fresh start led to no seal, the rounds since the seal may be what cannot be stepped.
            self._restart(discard=self.sealed_round < self.fresh.round)
        self._stepped += sum(entry.payload.size for entry in commit.entries)
        self.contributed |= bool(commit.entries)
        self.contributors = frozenset(entry.peer for entry in commit.entries)
        for admission in commit.admissions:
            self.members[admission.peer] = admission.ticket.grant
            self.uses[admission.ticket.key] += 1
        if commit.amendment:
            self._amend(commit.amendment.body)
        # A commit with no contributions keeps the attesters, or the weights before it might never be sealed.
        attesters = frozenset(self.verifiers) or self.contributors or self.attesters
        self.attesters = frozenset() if self.slices else attesters - self.revoked

    def _inherit(self, snapshot: Snapshot) -> None:
        whole = not self.run.spec.exchange.needs_verifiers
        self.anchor = Anchor(
            round=snapshot.round, digest=snapshot.digest, payload=snapshot.anchor, whole=whole
        )
        self.snapshot, self.anchor_due, self._patched = snapshot, None, 0

    def _restart(self, discard: bool) -> None:
        after = self.round - 1 if discard else self.sealed_round
        self._start(FreshStart(self.round, self.sealed_round, after, scattered=True))
        self.taking_over = False

    def _start(self, fresh: FreshStart) -> None:
        self.fresh, self.snapshot, self._stepped = fresh, None, 0

    def _amend(self, amendment: Amendment) -> None:
        self.amendments, self.amended, self.reopening = amendment.number, self.round, None
        if amendment.voters:
            self.members |= dict.fromkeys(self.voters, "trainer")  # outgoing voters stay in the run
            self.former_voters, self.voters, self.voters_since = self.voters, amendment.voters, self.round
        if amendment.bootstraps is not None:
            self.bootstraps = amendment.bootstraps
        if amendment.verifiers:
            if self.slices:
                self._restart(discard=True)
            self.verifiers, self.slices = amendment.verifiers, 0
        if amendment.slices:
            self.verifiers, self.slices = (), amendment.slices
            self._restart(discard=True)
        if amendment.lr is not None:
            self._rates.append((self.round + 1, amendment.lr))
        if amendment.rule and self.run.spec.exchange.can_follow_crowd:
            self._rules.append((self.round + 1, amendment.rule))
        if amendment.rounds is not None:
            self.last_round = amendment.rounds
        if amendment.revoke:
            self.revoked.add(amendment.revoke)
        if change := amendment.task_change:
            change = change.model_copy(update={"start": max(change.start, self.round + 1)})
            self.task_changes = sorted([*self.task_changes, change], key=lambda change: change.start)
        if amendment.rollback:
            self._roll_back(amendment.rollback)

    def _roll_back(self, rollback: Rollback) -> None:
        """The round needs no attester and nothing from before it, so this mends a wrong seal too.

        The certificate stands for the seal. The patch is the version's, from the base model, and so also an
        anchor. The outer state starts again from these weights.
        """
        digest, patch = rollback.digest, rollback.patch
        version = Version(round=self.round, digest=digest, state=digest, base=0, patch=patch)
        self.rolled_back, self.seal = self.round, Seal(version=version, signatures=())
        self.anchor = Anchor(round=self.round, digest=digest, payload=patch)
        self.anchor_due, self._patched = None, 0
        self._start(FreshStart(self.round, self.round, self.round, self.run.spec.starts_scattered))

    def has_room(self, ticket: Ticket, claimed: int = 0) -> bool:
        return not ticket.uses or self.uses[ticket.key] + claimed < ticket.uses

    def is_member(self, peer: bytes, need: Grant) -> bool:
        """Whether the log alone gives this peer the right."""
        if peer in self.revoked:
            return False
        if self.members.get(peer) in ("trainer", need):
            return True
        return self.run.spec.settings.open or peer in self.voters or peer in self.verifiers

    def refusal(self, peer: bytes, shown: Pass | None, need: Grant | None) -> str | None:
        """Why the peer may not take part, if so. `need` None is only looking, which spends no use."""
        if self.is_member(peer, need or "inference"):
            return None
        if peer in self.revoked:
            return "the organiser has removed this peer from the run"
        if shown is None or not shown.is_valid(self.run, peer):
            return "this run is by invitation, and the join code holds no valid invite"
        if shown.ticket.key in self.revoked:
            return "the organiser has revoked this join code"
        if need and shown.ticket.grant not in ("trainer", need):
            return "this join code is for inference peers only"
        if need and not self.has_room(shown.ticket):
            return "this join code is used up"
        return None
