"""The judge. It sees every disk and message, keeps its own books, and calls none of the protocol's logic."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from pulse_swarm.protocol.paxos import Accept, Accepted, Promise, Votes
from pulse_swarm.protocol.records import Certificate, Commit, Version
from pulse_swarm.protocol.spec import Ref, Run, RunSpec

FOR_EVER = 2**62  # the round of a payload that no anchor replaces


class Violation(Exception):
    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(f"{kind}: {detail}")
        self.kind = kind


def _require(condition: object, kind: str, detail: str) -> None:
    if not condition:
        raise Violation(kind, detail)


class Oracle:
    def __init__(self, run: Run, stores: dict[bytes, set[bytes]]) -> None:
        self._stores, self._spec = stores, run.spec
        self.log: list[Certificate] = []
        self.voters = [run.spec.voters]  # voters[r] decide round r + 1, and seal round r
        self.sealed: dict[int, Version] = {}
        self._group_sizes = {0: run.spec.settings.group_size}  # by the round from which each holds
        self._last_round = run.spec.settings.rounds
        self._trainers: set[bytes] = set()
        self._uses: Counter[bytes] = Counter()
        self._revoked: set[bytes] = set()
        self._chosen: dict[int, Commit] = {}
        self._proposals: dict[tuple[int, int], Commit] = {}
        self._acceptors: defaultdict[tuple[int, int], set[bytes]] = defaultdict(set)
        self._signers: dict[int, tuple[Version, set[bytes]]] = {}
        self._promised: dict[tuple[bytes, int], int] = {}
        self._voted: dict[tuple[bytes, int], int] = {}
        # What rebuilds the run: by payload id, its round and the voters of whom most must hold it.
        self._needed: dict[bytes, tuple[int, tuple[bytes, ...]]] = {}
        self._unsealed: set[bytes] = set()  # those of them that are contributions
        self.claims: defaultdict[tuple[int, int], defaultdict[bytes, set[Ref | None]]] = defaultdict(
            lambda: defaultdict(set)
        )  # all that each holder has told any voter, by round and slice
        self._pieces: dict[Version, dict[int, Ref]] = {}

    def assembled(self, version: Version, pieces: dict[int, Ref]) -> None:
        self._pieces[version] = pieces

    def _check_pieces(self, version: Version) -> None:
        """A sealed piece needs the word of every holder, of whom there are two at most."""
        pieces, round = self._pieces.get(version, {}), version.round
        _require(
            {*range(len(version.slices))} - {*pieces} == {*version.missed},
            "piece",
            f"round {round} miscounts",
        )
        for index, piece in pieces.items():
            table = self.sealed.get(round - 1)
            _require(table and table.slices, "piece", f"round {round} has a piece and no holders")
            assert table
            holders = [table.holders[place] for place in table.slices[index].holders]
            said = [piece in self.claims[round, index][holder] for holder in holders]
            _require(
                said and all(said), "piece", f"slice {index} of round {round} is sealed on one holder's word"
            )
        for index in version.missed if self.log[round - 1].commit.entries else ():
            _require(
                version.slices[index].since == round,
                "piece",
                f"slice {index} keeps a state that was not sealed",
            )

    def stored(self, voter: bytes, votes: Votes) -> None:
        """A value is decided once a majority has stored it, whether or not anyone ever learns that."""
        voters = self.voters[votes.round - 1]
        if len(voters) == 1:
            return  # a lone voter's decision is its log
        if votes.accepted:
            self._proposed(votes.accepted)
            acceptors = self._acceptors[votes.round, votes.accepted.ballot]
            if voter not in acceptors:
                acceptors.add(voter)
                if len(acceptors) == len(voters) // 2 + 1:
                    self._choose(votes.accepted.commit)
        if votes.sealed:
            first, signers = self._signers.setdefault(votes.round, (votes.sealed, set()))
            _require(first == votes.sealed, "seal fork", f"voters sign two versions of round {first.round}")
            signers.add(voter)
            if 2 * len(signers) > len(voters):
                self.seal(votes.sealed)

    def sent(self, voter: bytes, message: object) -> None:
        if isinstance(message, Accept):
            self._proposed(message)
        elif isinstance(message, Promise | Accepted):
            key, where = (voter, message.round), f"round {message.round}, ballot {message.ballot}"
            _require(message.ballot >= self._promised.get(key, 0), "broken promise", where)
            self._promised[key] = message.ballot
            if isinstance(message, Accepted):
                self._voted[key] = message.ballot
            else:
                reported = message.accepted.ballot if message.accepted else 0
                _require(reported >= self._voted.get(key, 0), "forgotten vote", where)

    def _proposed(self, request: Accept) -> None:
        first = self._proposals.setdefault((request.round, request.ballot), request.commit)
        _require(
            first is request.commit or first == request.commit, "reused ballot", f"round {request.round}"
        )

    def _choose(self, commit: Commit) -> None:
        first = self._chosen.setdefault(commit.round, commit)
        _require(first is commit or first == commit, "fork", f"two commits for round {commit.round}")

    def logged(self, certificate: Certificate) -> None:
        commit = certificate.commit
        if commit.round <= len(self.log):
            return self._choose(commit)
        voters = self.voters[-1]
        _require(len(voters) == 1 or commit.round in self._chosen, "unbacked", f"round {commit.round}")
        self._choose(commit)
        self.log.append(certificate)
        self._follow_seals(commit)
        self._follow_members(commit)
        self._follow_payloads(commit, voters)
        self._follow_owner(commit, voters)

    def seal(self, version: Version) -> None:
        round = version.round
        if round in self.sealed:
            return _require(self.sealed[round] == version, "seal fork", f"two versions of round {round}")
        _require(round == len(self.log), "seal fork", f"commit {round + 1} passes over a seal")
        _require(version.base == max(self.sealed, default=0), "seal fork", f"round {round} has a wrong base")
        self.sealed[round] = version
        self._check_pieces(version)
        self._need(version.patch.id, round, self.voters[round])
        self._release_contributions()

    def _release_contributions(self) -> None:
        self._needed = {id: need for id, need in self._needed.items() if id not in self._unsealed}
        self._unsealed = set()

    def _follow_seals(self, commit: Commit) -> None:
        round = commit.round - 1
        if round in self.sealed:
            _require(commit.sealed == self.sealed[round], "seal fork", f"commit {commit.round} drops a seal")
        elif commit.sealed:
            line = (commit.sealed.round, commit.sealed.base) == (round, max(self.sealed, default=0))
            _require(line, "seal fork", f"round {round} has a wrong base")
            self.sealed[round] = commit.sealed
            self._check_pieces(commit.sealed)
        blind = self._spec.exchange.needs_verifiers and commit.entries and round and round not in self.sealed
        _require(not blind, "blind contribution", f"round {commit.round} follows one that is not sealed")

    def _follow_owner(self, commit: Commit, voters: tuple[bytes, ...]) -> None:
        change = commit.amendment.body if commit.amendment else None
        if change and (back := change.rollback):
            _require(not commit.entries, "rollback", f"round {commit.round} credits work that it discards")
            self.sealed[commit.round] = Version(
                round=commit.round, digest=back.digest, state=back.digest, base=0, patch=back.patch
            )
            self._need(back.patch.id, commit.round, voters)
        if change and (new := change.task_change) and new.task and new.group_size:
            self._group_sizes[max(new.start, commit.round + 1)] = new.group_size
            self._need(new.task.examples.id, FOR_EVER, voters)

    def check_task(self, round: int, spec: RunSpec) -> None:
        start = max(start for start in self._group_sizes if start <= round)
        right = spec.settings.group_size == self._group_sizes[start] and bool(spec.task) == bool(start)
        _require(right, "wrong task", f"in round {round}")

    def _follow_members(self, commit: Commit) -> None:
        for admission in commit.admissions:
            ticket = admission.ticket
            self._uses[ticket.key] += 1
            _require(not 0 < ticket.uses < self._uses[ticket.key], "admission", "an invite is overspent")
            self._trainers.add(admission.peer)
        peers = [entry.peer for entry in commit.entries]
        _require(len(set(peers)) == len(peers), "admission", "two entries of one peer")
        _require(self._trainers - self._revoked >= set(peers), "admission", "an outsider's entry")
        _require(not (peers and 0 < self._last_round < commit.round), "admission", "an entry after the end")
        change = commit.amendment.body if commit.amendment else None
        self.voters.append((change and change.voters) or self.voters[-1])
        if change and change.revoke:
            self._revoked.add(change.revoke)
        if change and change.rounds is not None:
            self._last_round = change.rounds

    def _follow_payloads(self, commit: Commit, voters: tuple[bytes, ...]) -> None:
        if anchor := commit.anchor:
            sealed = self.sealed.get(anchor.round)
            _require(sealed and sealed.digest == anchor.digest, "lost commit", "an unsealed anchor")
            self._needed = {id: need for id, need in self._needed.items() if need[0] > anchor.round}
            self._need(anchor.payload.id, anchor.round, voters)
        if commit.sealed or commit.restart or (commit.amendment and commit.amendment.body.slices):
            self._release_contributions()
        if commit.amendment and commit.amendment.body.rollback:
            self._needed = {id: need for id, need in self._needed.items() if need[0] == FOR_EVER}
        for id, (round, keepers) in list(self._needed.items()):
            if keepers != voters:  # new voters answer for the whole history from their first commit on
                self._need(id, round, voters)
        for entry in (entry for entry in commit.entries if not entry.parts):
            self._unsealed.add(entry.payload.id)
            self._need(entry.payload.id, commit.round, voters)
        if commit.sealed and not (commit.amendment and commit.amendment.body.rollback):
            self._need(commit.sealed.patch.id, commit.sealed.round, voters)

    def _need(self, id: bytes, round: int, keepers: tuple[bytes, ...]) -> None:
        self._needed[id] = (round, keepers)
        self.check_kept([id])

    def check_kept(self, ids: Iterable[bytes]) -> None:
        for id in ids:
            if id in self._needed:
                round, keepers = self._needed[id]
                holders = sum(id in self._stores[voter] for voter in keepers)
                _require(2 * holders > len(keepers), "lost commit", f"a minority holds part of round {round}")
