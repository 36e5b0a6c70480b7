"""Telemetry messages: what peers report to the servers, and what a viewer asks the servers for.

These are claims, for people to look at. No round, seal or weight depends on them.
"""

from typing import Annotated, Literal, get_args

from pydantic import Field

from pulse_swarm.protocol.presence import MAX_NAME
from pulse_swarm.protocol.records import MAX_ENTRIES
from pulse_swarm.protocol.requests import MAX_ROSTER
from pulse_swarm.protocol.spec import MAX_SOURCES, SourceName
from pulse_swarm.protocol.wire import Count, Hash, Message, PeerId

MAX_VALUE = 1e9  # of a metric, either way, so that sums of them stay finite
MAX_MILLISECONDS = 2**32 - 1
MAX_REWARDS = 32  # of all the sources of a mix
MAX_REWARD_NAME = 104
MAX_EXCERPT = 1000  # characters of a prompt or a completion
MAX_EXCERPTS = 6
MAX_REASON = 80
MAX_HELD_OUT = 4096  # prompts that trainers score
FULL_MARK = 255
MAX_ROWS = 512  # in one page of rounds or of credits, which has to fit in a reply

Phase = Literal["steps", "coding", "waiting", "fetching", "applying"]
PHASES: tuple[Phase, ...] = get_args(Phase)
Milliseconds = Annotated[
    tuple[Annotated[int, Field(ge=0, le=MAX_MILLISECONDS)], ...],
    Field(min_length=len(PHASES), max_length=len(PHASES)),
]
Share = Annotated[float, Field(ge=0, le=1)]
Value = Annotated[float, Field(ge=-MAX_VALUE, le=MAX_VALUE)]
Passage = Annotated[str, Field(max_length=MAX_EXCERPT)]
Reason = Annotated[str, Field(max_length=MAX_REASON)]
RewardName = Annotated[str, Field(max_length=MAX_REWARD_NAME)]
Accuracies = Annotated[tuple[tuple[SourceName, Share], ...], Field(max_length=MAX_SOURCES)]
Agreement = Annotated[float, Field(ge=-1, le=1)]
Mark = Literal["clipped", "left out", "sends nothing", "disagrees"]
Marks = Annotated[tuple[Mark, ...], Field(max_length=len(get_args(Mark)))]


class RoundMetrics(Message):
    """One trainer's metrics for a round, or a server's summary of the reports of so many `trainers`."""

    round: Count
    trainers: Count = 0
    reward: Value | None = None
    sent: Share | None = None  # of the model's entries, in a contribution
    milliseconds: Milliseconds | None = None  # spent in each of PHASES
    accuracy: Share | None = None  # from scorers, never from a trainer's report
    rewards: Annotated[tuple[tuple[RewardName, Value], ...], Field(max_length=MAX_REWARDS)] = ()
    signal: Share | None = None
    length: Value | None = None
    cut_off: Share | None = None
    entropy: Value | None = None
    kl: Value | None = None
    grad_norm: Value | None = None
    tool_calls: Value | None = None  # in an episode
    sources: Annotated[
        tuple[tuple[SourceName, Value], ...], Field(max_length=MAX_SOURCES)
    ] = ()  # their rewards
    accuracies: Accuracies = ()  # by source, and from scorers


LEARNING_METRICS = ("signal", "length", "cut_off", "entropy", "kl", "grad_norm", "tool_calls")


class Excerpt(Message):
    prompt: Passage
    completion: Passage
    answer: Passage
    reward: Value
    cut_off: bool


class TrainerReport(Message):
    metrics: RoundMetrics
    steps: Count
    excerpts: Annotated[tuple[Excerpt, ...], Field(max_length=2)] = ()


class Score(Message):
    """A version's held-out accuracy, as one peer measured it."""

    round: Count
    digest: Hash
    accuracy: Share
    sources: Accuracies = ()


class HeldOutMarks(Message):
    """How right a version's answers to one trainer's share of the held-out `prompts` are; see `held_out`."""

    round: Count
    digest: Hash
    prompts: Annotated[int, Field(ge=1, le=MAX_HELD_OUT)]
    marks: Annotated[bytes, Field(max_length=MAX_HELD_OUT)]  # each out of FULL_MARK
    sources: Annotated[tuple[SourceName, ...], Field(max_length=MAX_SOURCES)]
    places: Annotated[bytes, Field(max_length=MAX_HELD_OUT)]  # of each prompt's source among those


class Verdict(Message):
    """What screening made of one contribution."""

    peer: PeerId
    left_out: Reason | None = None
    clipped: bool = False
    empty: bool = False  # while at least half of the round's contributions were not
    agreement: Agreement | None = None
    steps: Count = 0  # the local steps that it shows


class VerdictReport(Message):
    round: Count
    verdicts: Annotated[tuple[Verdict, ...], Field(max_length=MAX_ENTRIES)]


Report = TrainerReport | Score | HeldOutMarks | VerdictReport


class Standing(Message):
    """The reply to a report: its sender's credit, and what is wrong with its recent contributions."""

    marks: Marks = ()
    steps: Count = 0
    rank: Count = 0  # by contributions, or 0 before its first
    contributors: Count = 0
    score: Score | None = None  # the run's newest


class GetMetrics(Message):
    after: Annotated[int, Field(ge=-1, lt=2**62)]  # round 0 has the base model's accuracy


class MetricsPage(Message):
    rounds: Annotated[tuple[RoundMetrics, ...], Field(max_length=MAX_ROWS)]
    more: bool


class Credit(Message):
    """What the log does not say about a contributor."""

    peer: PeerId
    name: Annotated[str, Field(max_length=MAX_NAME)] = ""
    steps: Count = 0
    judged: Count = 0  # contributions with a verdict, which the next three fields describe
    clipped: Count = 0
    left_out: Count = 0
    agreement: Agreement | None = None  # the mean
    marks: Marks = ()


class Judged(Message):
    verdict: Verdict
    usual: Agreement = 0.0  # the median agreement in its round


class CreditRecord(Message):
    """A contributor's credit, with what a server needs in order to go on counting and count nothing twice."""

    credit: Credit
    stepped: Count = 0  # the newest round whose steps are counted
    screened: Count = 0  # the newest round whose verdict is counted
    compared: Count = 0  # verdicts in the mean agreement
    recent: tuple[Judged, ...] = ()  # stored, and left out of a page


class GetCredits(Message):
    after: Annotated[bytes, Field(max_length=32)] = b""  # a peer id


class CreditPage(Message):
    records: Annotated[tuple[CreditRecord, ...], Field(max_length=MAX_ROWS)]
    more: bool


class GetExcerpts(Message):
    pass


class HeardExcerpt(Message):
    round: Count
    peer: PeerId
    excerpt: Excerpt


class Excerpts(Message):
    recent: Annotated[tuple[HeardExcerpt, ...], Field(max_length=MAX_EXCERPTS)]


class GetActivity(Message):
    pass


class LeftOut(Message):
    round: Count
    peer: PeerId
    reason: Reason


class PeerActivity(Message):
    """The latest that a peer which is present has reported."""

    peer: PeerId
    silent: bool = False  # its heartbeats have stopped
    reward: Value | None = None
    milliseconds: Milliseconds | None = None
    score: Score | None = None
    left_out: Annotated[tuple[LeftOut, ...], Field(max_length=8)] = ()  # by its screening of others


class Activity(Message):
    peers: Annotated[tuple[PeerActivity, ...], Field(max_length=MAX_ROSTER)]
