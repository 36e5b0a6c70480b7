"""When rounds close, and what the commit then holds."""

from dataclasses import dataclass

import pytest

from pulse_swarm.net.limits import MAX_REQUEST_BYTES
from pulse_swarm.protocol import proposal as proposal_module
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.invites import Ticket
from pulse_swarm.protocol.paxos import Accept, Promise
from pulse_swarm.protocol.proposal import Proposal
from pulse_swarm.protocol.records import MAX_ADMISSIONS, MAX_ENTRIES, Admission, Anchor, Commit, Entry
from pulse_swarm.protocol.round_deadline import LIVE_SECONDS, RETRY_ROUNDS
from pulse_swarm.protocol.wire import decode
from tests.protocol.parts import (
    PARAMETERS,
    admitting,
    amendment,
    certify,
    digest,
    ids,
    invite,
    key,
    make_run,
    next_commit,
    ref,
    trainer,
    version,
)

NEVER = float("inf")
SLACK = 5


@dataclass
class Habit:
    """What a trainer does in a round, in seconds from its start."""

    offers: float = NEVER
    upload: float = 0
    size: int = 1000
    full: bool = True
    state: str = "ready"
    excused: float = NEVER  # from then on it claims to be catching up
    wakes: float = 0  # it is silent until then
    behind: int = 0  # rounds


class Table:
    """One voter's agenda, with trainers that check in every second."""

    def __init__(self, names, **settings):
        self.chain = admitting(make_run(**settings), names)
        self.now, self.held = 0, set()
        self.proposal = Proposal(self.chain, self.held.__contains__, 0)
        self.names = {key(name).id: name for name in names}

    def round(self, limit=5000, **habits):
        """How long the round takes, and who is in its commit. A trainer with no habit is silent."""
        round = self.chain.round + 1
        for second in range(limit):
            for name, habit in habits.items():
                if second < habit.wakes:
                    continue
                payload = ref((name, round), habit.size) if second >= habit.offers else None
                state = "catching up" if second >= habit.excused else habit.state
                said = trainer(payload, round, habit.full, state)
                said = said.model_copy(update={"round": round - 1 - habit.behind})
                self.proposal.hear(key(name).id, said, self.now)
                if second >= habit.offers + habit.upload:
                    self.held.add(payload)
            self.proposal.observe(self.now)
            if self.proposal.is_ready(self.now, False):
                commit = self.proposal.commit(None, None, self.now)
                self.chain.extend(commit)
                self.proposal.deadline.next_round(self.chain.contributors, self.now)
                return second, "".join(sorted(self.names[entry.peer] for entry in commit.entries))
            self.now += 1
        return None


def test_a_round_closes_with_its_last_live_trainer():
    assert Table("ab").round(a=Habit(20), b=Habit(24, upload=3)) == (27, "ab")


def test_a_lone_trainer_waits_for_no_one():
    table = Table("ab")
    assert [table.round(a=Habit(seconds)) for seconds in (3, 300, 1)] == [(3, "a"), (300, "a"), (1, "a")]


@pytest.mark.parametrize("slack", [0, SLACK])
@pytest.mark.parametrize("pace", [1, 4, 30])
def test_a_dead_trainer_delays_one_round_at_most(pace, slack):
    table = Table("ab", slack_seconds=slack)
    table.round(a=Habit(pace), b=Habit(pace))
    first, *later = [table.round(a=Habit(pace))[0] for _ in range(5)]
    assert first <= max(pace, LIVE_SECONDS)
    assert later == [pace] * 4


def test_a_clean_leave_delays_no_round():
    table = Table("ab")
    table.round(a=Habit(2), b=Habit(2))
    assert table.round(a=Habit(2), b=Habit(state="leaving")) == (2, "a")
    assert table.round(a=Habit(2)) == (2, "a")


def test_a_trainer_that_is_catching_up_is_not_waited_for():
    assert Table("ab").round(a=Habit(2), b=Habit(state="catching up")) == (2, "a")


def test_a_hung_trainer_costs_two_deadlines_and_can_come_back():
    table = Table("ab")
    assert [table.round(a=Habit(20), b=Habit())[0] for _ in range(4)] == [40, 40, 20, 20]
    assert table.round(a=Habit(20), b=Habit(0, full=False)) == (20, "ab")
    assert table.round(a=Habit(20), b=Habit(25)) == (25, "ab")


def test_a_trainer_that_wakes_from_sleep_holds_up_no_round():
    table = Table("ab")
    table.round(a=Habit(20), b=Habit(20))
    assert [table.round(a=Habit(20)) for _ in range(3)] == [(20, "a")] * 3
    # It still says that it is ready for its old round, and then catches up too late for the open one.
    assert table.round(a=Habit(20), b=Habit(wakes=2, behind=3)) == (20, "a")
    assert table.round(a=Habit(20)) == (20, "a")
    assert table.round(a=Habit(20), b=Habit(35, wakes=15)) == (20, "a")
    assert table.round(a=Habit(20), b=Habit(24)) == (24, "ab")


def test_a_swarm_that_slows_as_a_whole_loses_no_one():
    table = Table("abc")
    table.round(a=Habit(2), b=Habit(2), c=Habit(2))
    assert table.round(a=Habit(100), b=Habit(110), c=Habit(120)) == (120, "abc")


def test_one_liar_of_three_cannot_shut_out_the_others():
    table = Table("abx")
    for _ in range(4):
        assert table.round(a=Habit(60), b=Habit(70), x=Habit(0)) == (70, "abx")


def test_the_deadline_does_not_move_up_as_trainers_meet_it():
    habits = {
        "a": Habit(10),
        "b": Habit(20),
        "c": Habit(40),
        "d": Habit(60, full=False),
        "e": Habit(64, full=False),
    }
    assert Table("abcde").round(**habits) == (64, "abcde")


def test_a_claimed_size_buys_little_time():
    seconds, who = Table("abx").round(a=Habit(20), b=Habit(20), x=Habit(20, upload=NEVER, size=PARAMETERS))
    assert (seconds, who) == (35 + SLACK + 50, "ab")  # 50 s for a sixteenth of the largest size, not 800


@pytest.mark.parametrize(("pace", "outcome"), [(101_000, (317, "ab")), (10_000, (35 + SLACK + 240, "a"))])
def test_an_upload_that_keeps_arriving_is_waited_for_unless_it_trickles(pace, outcome):
    table, size = Table("ab"), 29_997_000
    table.proposal.deadline.arrived = lambda _: pace * max(0, table.now - 20)
    assert table.round(a=Habit(20, size=size), b=Habit(20, upload=size / pace, size=size)) == outcome


def test_a_large_honest_upload_is_waited_for():
    habits = {"a": Habit(20, size=PARAMETERS), "b": Habit(20, upload=700, size=PARAMETERS)}
    assert Table("ab").round(**habits) == (720, "ab")


def test_an_excuse_at_the_last_moment_still_counts_as_a_miss():
    table = Table("ax")
    assert [table.round(a=Habit(20), x=Habit(excused=39))[0] for _ in range(3)] == [39, 39, 20]


def test_a_slow_uplink_that_fell_behind_gets_another_chance():
    table = Table("ab")
    for _ in range(2):
        table.round(a=Habit(5), b=Habit())
    slow = Habit(0, upload=20, size=3_000_000, full=False)
    rounds = [table.round(a=Habit(5), b=slow)[1] for _ in range(RETRY_ROUNDS)]
    assert (rounds[0], rounds[-2:]) == ("a", ["ab", "ab"])


def test_the_cap_and_the_floor():
    assert Table("ab", max_round_seconds=30).round(a=Habit(1, full=False), b=Habit()) == (30 + SLACK, "a")
    assert Table("ab", min_round_seconds=30).round(a=Habit(1), b=Habit(32, full=False)) == (32, "ab")


def test_time_with_no_trainers_does_not_count():
    table = Table("ab", max_round_seconds=100)
    assert table.round(limit=200) is None
    assert table.round(a=Habit(20), b=Habit(30)) == (30, "ab")


def test_only_the_first_round_waits_for_start_trainers():
    table = Table("ab", start_trainers=2, max_round_seconds=10)
    assert table.round(limit=100, a=Habit(1)) is None
    assert table.round(a=Habit(0), b=Habit(3)) == (3, "ab")
    assert table.round(a=Habit(1), b=Habit(state="leaving")) == (1, "a")


def test_an_amendment_neither_waits_for_start_trainers_nor_starts_the_run():
    table = Table("ab", start_trainers=2)
    table.proposal.propose(amendment(table.chain.run, lr=0.5))
    assert table.round(limit=100, a=Habit(1)) == (SLACK + 1, "")
    assert table.chain.lr(3) == 0.5
    assert table.round(limit=100, a=Habit(1)) is None


def test_after_the_end_only_amendments_commit():
    table = Table("a", rounds=2)
    table.round(a=Habit(1))
    assert table.round(limit=100, a=Habit(1)) is None
    table.proposal.propose(amendment(table.chain.run, rounds=0))
    assert table.round(a=Habit(1)) == (0, "")
    assert table.round(a=Habit(1)) == (1, "a")


def test_a_restarted_voter_waits_to_hear_the_last_contributors():
    table = Table("ab")
    table.round(a=Habit(20), b=Habit(20))
    table.proposal = Proposal(table.chain, table.held.__contains__, table.now)
    assert table.round(limit=3, a=Habit(0)) is None
    assert table.round(a=Habit(0), b=Habit(0)) == (0, "ab")


def test_an_oversized_offer_is_not_fetched():
    table = Table("ax")
    table.round(limit=1, a=Habit(0, upload=NEVER), x=Habit(0, size=PARAMETERS + 1))
    assert [peers for _, peers in table.proposal.wanted()] == [{*ids("a")}]


def newcomers(run, names, code):
    agenda = Proposal(Chain(run), lambda _: True, 0)
    for name in names:
        peer = digest(name)
        agenda.hear(peer, trainer(ref(name), 1, shown=code.pass_for(run.id, peer)), 0)
    agenda.observe(0)
    return agenda


def test_one_commit_spends_no_more_uses_than_a_code_has():
    run = make_run()
    commit = newcomers(run, "abc", invite(run, uses=2)).commit(None, None, 0)
    assert len(commit.admissions) == 2
    assert {entry.peer for entry in commit.entries} == {admission.peer for admission in commit.admissions}


def test_a_newcomer_that_offers_and_dies_is_still_admitted_and_counted():
    run = make_run()
    agenda = newcomers(run, "a", invite(run))
    agenda.observe(1000)
    assert [entry.peer for entry in agenda.commit(None, None, 1000).entries] == [digest("a")]


def test_a_full_commit_takes_the_earliest(monkeypatch):
    monkeypatch.setattr(proposal_module, "MAX_ENTRIES", 2)
    run, names = make_run(), sorted("abcd", key=digest, reverse=True)
    commit = newcomers(run, names, invite(run)).commit(None, None, 0)
    assert [entry.peer for entry in commit.entries] == [digest(names[0]), digest(names[1])]


def test_a_crowd_in_an_open_run_is_bounded_and_keeps_out_no_verifier(monkeypatch):
    monkeypatch.setattr(proposal_module, "MAX_PEERS", 3)
    chain = Chain(make_run(verifiers="V", open=True))
    chain.extend(next_commit(chain))
    agenda = Proposal(chain, lambda _: True, 0)
    for index in range(10):
        agenda.hear(digest(index), trainer(ref(index), 2), 0)
    agenda.hear(key("V").id, trainer(version=version(1)), 0)
    agenda.observe(0)
    assert (len(agenda.commit(None, None, 0).entries), agenda.version) == (3, version(1))


def test_a_version_needs_more_than_half_of_the_contributors():
    chain = Chain(make_run())
    chain.extend(next_commit(chain, "abcd"))
    agenda = Proposal(chain, lambda _: True, 0)
    claims = {"a": version(1), "b": version(1), "x": version(1), "d": version(1, name="other")}
    for name, claim in claims.items():
        agenda.hear(key(name).id, trainer(version=claim), 0)
    agenda.observe(0)
    agenda.hear(key("d").id, trainer(version=version(1)), 0)  # only its first word counts
    agenda.observe(0)
    assert agenda.version is None
    agenda.hear(key("c").id, trainer(version=version(1)), 0)
    agenda.observe(0)
    assert agenda.version == version(1)


def test_new_voters_are_seated_only_when_most_hold_the_history():
    table = Table("a")
    table.proposal.propose(amendment(table.chain.run, voters=ids("DEF")))
    table.proposal.hear(key("D").id, trainer(state="starting", holds_up_to=1), 0)
    table.proposal.hear(key("E").id, trainer(state="starting"), 0)
    table.round(a=Habit(1))
    assert table.chain.voters == ids("ABC")
    table.proposal.hear(key("E").id, trainer(state="starting", holds_up_to=2), 1)
    table.round(a=Habit(1))
    assert table.chain.voters == ids("DEF")


def test_the_largest_commit_fits_a_request():
    big, chain = 2**62 - 1, Chain(make_run("ABCDE"))
    payload = ref("payload", big)
    sealed = version(big, big).model_copy(update={"patch": payload})
    commit = Commit(
        round=big,
        parent=chain.head,
        entries=(Entry(peer=digest(0), payload=payload),) * MAX_ENTRIES,
        sealed=sealed,
        anchor=Anchor(round=big, digest=digest(0), payload=payload),
        admissions=(Admission(peer=digest(0), ticket=Ticket(key=digest(0), grant="inference", uses=big)),)
        * MAX_ADMISSIONS,
        amendment=amendment(chain.run, big, voters=ids("ABCDE"), lr=0.1, rounds=big, revoke=digest(0)),
    )
    promise = Promise(
        round=big, ballot=big, accepted=Accept(round=big, ballot=big, commit=commit), sealed=sealed
    )
    for message in (promise, certify(chain, commit, "ABCDE", big)):
        assert len(message.encode()) < MAX_REQUEST_BYTES
        assert decode(message.encode(), type(message)) == message


@pytest.mark.parametrize("habit", [Habit(), Habit(1, upload=NEVER)])
def test_a_trainer_that_delivers_nothing_cannot_hold_up_an_amendment(habit):
    table = Table("x", max_round_seconds=100)
    table.proposal.propose(amendment(table.chain.run, lr=0.5))
    seconds, counted = table.round(x=habit)
    assert seconds <= 100 + SLACK + 1 and not counted and table.chain.amendments == 1
    table = Table("x")
    table.proposal.propose(amendment(table.chain.run, revoke=key("x").id))
    assert table.round(x=habit) == (SLACK + 1, "")


def test_an_amendment_waits_for_a_working_trainer_but_not_for_a_resting_publisher():
    for exchange, expected in (("pulse", (50, "a")), ("publish", (SLACK + 1, ""))):
        table = Table("a", exchange=exchange)
        table.proposal.propose(amendment(table.chain.run, lr=0.5))
        assert table.round(a=Habit(50)) == expected
