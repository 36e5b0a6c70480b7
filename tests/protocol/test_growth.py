"""Later fields: what is written for them, and that a run of codec 1 never carries one."""

from typing import Annotated, Literal

import msgpack
import pytest

from pulse_swarm.net.discovery.roster import Members
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.presence import Presence, SignedPresence
from pulse_swarm.protocol.records import Amendment, Commit, SignedAmendment
from pulse_swarm.protocol.spec import CODEC, Run, SignedSpec
from pulse_swarm.protocol.wire import BadMessage, Message, NewerFormat, Since, pack
from tests.protocol.parts import certify, key, make_run


class Part(Message):
    size: int = 1
    colour: Annotated[str, Since(3)] = "grey"


class Whole(Message):
    parts: tuple[Part, ...] = ()
    way: Annotated[Literal["old", "other", "new"], Since(2, when=lambda way: way == "new")] = "old"
    cost: Annotated[int | None, Since(2)] = None


def later(kind):
    """The kind as a later release would declare it."""

    class Later(kind):
        extra: Annotated[int, Since(2)] = 0

    Later.__name__ = kind.__name__
    return Later


def test_a_message_needs_the_newest_codec_among_the_fields_in_use():
    assert Whole(parts=(Part(size=2),), way="other").needs() == 1
    assert Whole(way="new").needs() == Whole(cost=0).needs() == 2
    assert Whole(parts=(Part(), Part(colour="red")), cost=5).needs() == 3


def test_newer_fields_go_back_to_their_defaults():
    whole = Whole(parts=(Part(size=2, colour="red"),), way="new", cost=5)
    assert whole.for_codec(3) is whole
    assert msgpack.unpackb(whole.for_codec(2).encode())[2] == {
        "parts": [{"size": 2}],
        "way": "new",
        "cost": 5,
    }
    assert msgpack.unpackb(whole.for_codec(1).encode())[2] == {"parts": [{"size": 2}]}


def test_only_the_first_codecs_defaults_are_spelled_out():
    assert Whole(parts=(Part(),)).spelled_out() == {"parts": ({"size": 1},), "way": "old"}
    assert Whole(parts=(Part(colour="red"),), cost=0).spelled_out() == {
        "parts": ({"size": 1, "colour": "red"},),
        "way": "old",
        "cost": 0,
    }


def test_a_spec_gets_the_lowest_codec_that_it_needs():
    spec = make_run(codec=1).spec
    grown = later(type(spec.settings))
    unused = spec.model_copy(update={"settings": grown(**dict(spec.settings))}).with_codec_needed()
    assert SignedSpec.by(key("owner"), unused) == make_run(codec=1).signed
    used = spec.model_copy(update={"settings": grown(extra=1)}).with_codec_needed()
    body = msgpack.unpackb(SignedSpec.by(key("owner"), used).body)
    assert (body["codec"], body["settings"]["extra"]) == (2, 1)


def test_a_later_codec_is_named_whatever_else_its_spec_holds():
    signed = SignedSpec(body=pack({"codec": CODEC + 1, "model": "of another type"}), signature=bytes(64))
    with pytest.raises(NewerFormat, match=f"codec {CODEC + 1} .* upgrade"):
        Run.open(signed)


@pytest.mark.parametrize("codec", [1, 2])
def test_a_later_field_enters_the_log_or_a_roster_only_if_the_codec_has_it(codec):
    chain = Chain(make_run(codec=codec))
    run, allowed = chain.run, codec == 2
    amendment = SignedAmendment.by(key("owner"), run.id, later(Amendment)(number=1, extra=1))
    assert chain.is_next(amendment) == allowed
    presence = SignedPresence.by(key("A"), run.id, later(Presence)(sequence=1, role="bootstrap", extra=1))
    assert Members(chain).add(presence) == allowed
    certificate = certify(chain, later(Commit)(round=1, parent=run.id, extra=1))
    if allowed:
        chain.check(certificate)
    else:
        with pytest.raises(BadMessage, match="codec lacks"):
            chain.check(certificate)
