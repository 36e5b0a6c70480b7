"""What peers tell hubs about their work, and what a viewer asks for. Nothing in the protocol rests on it."""

from typing import Annotated, Literal

from pydantic import Field

from pulse_swarm.protocol.presence import MAX_NAME, Share
from pulse_swarm.protocol.records import MAX_ENTRIES
from pulse_swarm.protocol.requests import MAX_REWARD, MAX_ROSTER
from pulse_swarm.protocol.wire import Count, Extension, Message, PeerId

MAX_REWARDS = 8
MAX_REWARD_NAME = 104
MAX_LEARNING_PAGE = 512
MAX_EXCERPT = 1000  # characters of a prompt or a completion
MAX_EXCERPTS = 6
MAX_REASON = 80
MAX_CREDITS = 2048

Figure = Annotated[float, Field(ge=-MAX_REWARD, le=MAX_REWARD)]
Passage = Annotated[str, Field(max_length=MAX_EXCERPT)]
RewardName = Annotated[str, Field(max_length=MAX_REWARD_NAME)]
Agreement = Annotated[float, Field(ge=-1, le=1)]
Mark = Literal["clipped", "left out", "sends nothing", "disagrees"]
Marks = Annotated[tuple[Mark, ...], Field(max_length=4)]


class RoundLearning(Message):
    """One trainer's figures for a round, or a hub's summary of those of `trainers`."""

    round: Count
    trainers: Count = 0
    rewards: Annotated[tuple[tuple[RewardName, Figure], ...], Field(max_length=MAX_REWARDS)] = ()
    signal: Share | None = None
    length: Figure | None = None
    cut_off: Share | None = None
    entropy: Figure | None = None
    kl: Figure | None = None
    grad_norm: Figure | None = None


LEARNING_FIGURES = ("signal", "length", "cut_off", "entropy", "kl", "grad_norm")


class Excerpt(Message):
    prompt: Passage
    completion: Passage
    answer: Passage
    reward: Figure
    cut_off: bool


class TellLearning(Extension):
    learning: RoundLearning
    steps: Count
    excerpts: Annotated[tuple[Excerpt, ...], Field(max_length=2)] = ()


class GetLearning(Extension):
    after: Count


class LearningPage(Message):
    rounds: Annotated[tuple[RoundLearning, ...], Field(max_length=MAX_LEARNING_PAGE)]
    more: bool


class GetExcerpts(Extension):
    pass


class HeardExcerpt(Message):
    round: Count
    peer: PeerId
    excerpt: Excerpt


class Excerpts(Message):
    recent: Annotated[tuple[HeardExcerpt, ...], Field(max_length=MAX_EXCERPTS)]


class Verdict(Message):
    """What screening made of one contribution."""

    peer: PeerId
    left_out: Annotated[str, Field(max_length=MAX_REASON)] | None = None  # the reason
    clipped: bool = False
    empty: bool = False  # while at least half of the round's contributions were not
    agreement: Agreement | None = None


class TellVerdicts(Extension):
    round: Count
    verdicts: Annotated[tuple[Verdict, ...], Field(max_length=MAX_ENTRIES)]


class Standing(Message):
    """The reply to a report: what is wrong with its sender's recent contributions."""

    marks: Marks = ()


class Credit(Message):
    """What the log does not say about a contributor."""

    peer: PeerId
    name: Annotated[str, Field(max_length=MAX_NAME)] = ""
    steps: Count = 0
    judged: Count = 0  # contributions with a verdict, which the next three figures are of
    clipped: Count = 0
    left_out: Count = 0
    agreement: Agreement | None = None  # the mean
    marks: Marks = ()


class GetCredits(Extension):
    after: Annotated[bytes, Field(max_length=32)] = b""  # a peer id


class CreditPage(Message):
    credits: Annotated[tuple[Credit, ...], Field(max_length=MAX_CREDITS)]
    more: bool


class GetSilent(Extension):
    """Which peers in your roster have stopped checking in?"""


class Silent(Message):
    peers: Annotated[tuple[PeerId, ...], Field(max_length=MAX_ROSTER)]
