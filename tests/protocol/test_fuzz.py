"""Whatever the bytes, a parser returns a sound value or raises a one-line PulseError."""

import base64
from collections import Counter
from random import Random
from typing import get_args

import msgpack
import pytest
from blake3 import blake3

from pulse_swarm.errors import PulseError
from pulse_swarm.protocol import requests
from pulse_swarm.protocol.addresses import Address
from pulse_swarm.protocol.identity import peer_name
from pulse_swarm.protocol.joincode import JoinCode
from pulse_swarm.protocol.spec import Founding, Run, SignedSpec
from pulse_swarm.protocol.voter import VoterMessage
from pulse_swarm.protocol.wire import BadMessage, Message, NewerFormat, decode
from tests.protocol.parts import key
from tests.protocol.samples import ADDRESSES, CODE, INVITE, MESSAGES, RUN

ODD_VALUES = (
    *(None, True, False, 0, 1, -1, 2**62, 2**64 - 1, -(2**63), 0.5, -0.0, 1e308, float("nan"), float("inf")),
    *("", "\0\n", "é" * 500, "trainer", b"", bytes(32), bytes(64), b"\xff" * 33, [], [[]], [None] * 2000),
    *({}, {"": 1}, {b"round": 1}, {1: 2}, msgpack.ExtType(1, b""), msgpack.Timestamp(1)),
)
ODD_TEXT = (
    *"/:.-_=+ \n\0%9zé٣\ud800\ufeff",
    "/p2p/",
    "/tcp/",
    "ip6",
    "99999",
    "1" * 5000,
    "pulse0-",
    "pulse2-",
)


def mangle_bytes(random, data):
    at = random.randrange(len(data))
    patch = random.choice(
        (b"", random.randbytes(1), random.randbytes(4), b"\xdd\xff\xff\xff\xff", b"\x91" * 2000)
    )
    return data[:at] + patch + random.choice((data[at:], data[at + 1 :], data[at + len(patch) :], b""))


def mangle_tree(random, node):
    """Still msgpack, so that the damage gets past the first check."""
    if not isinstance(node, dict | list) or not node or random.random() < 0.1:
        return random.choice(ODD_VALUES)
    node = node.copy()
    at = (
        random.choice(list(node))
        if isinstance(node, dict)
        else -min(len(node), random.choice((1, 1, 1, 2, 3)))
    )
    if random.random() < 0.15:
        del node[at]
    else:
        node[at] = mangle_tree(random, node[at])
    return node


def mangle(random, data):
    if random.random() < 0.4:
        return mangle_bytes(random, data)
    return msgpack.packb(mangle_tree(random, msgpack.unpackb(data)))


def mangle_text(random, text):
    at = random.randrange(len(text))
    return text[:at] + random.choice(("", *ODD_TEXT)) + text[at + random.choice((0, 1, 1, 5, len(text))) :]


def fuzz(count, make, parse, check):
    random, outcomes = Random(0), Counter()
    for _ in range(count):
        sample = make(random)
        try:
            value = parse(sample)
        except PulseError as error:
            assert str(error).isprintable() and len(str(error)) < 1000
            outcomes["refused"] += 1
        else:
            assert check(value)
            outcomes["parsed"] += 1
    assert outcomes["refused"] > count // 2
    return outcomes


def test_every_kind_has_a_sample():
    asked = [kind for kind in Message.__subclasses__() if kind.__module__ == requests.__name__]
    assert {kind.__name__ for kind in (*asked, *get_args(VoterMessage))} <= MESSAGES.keys()


@pytest.mark.parametrize("message", MESSAGES.values(), ids=MESSAGES)
def test_messages(message):
    data, kind = message.encode(), type(message)
    fuzz(
        600,
        lambda random: mangle(random, data),
        lambda sample: decode(sample, kind),
        lambda value: decode(value.encode(), kind) == value,
    )


def test_run_specs():
    def signed(random):
        body = mangle(random, RUN.signed.body)
        return SignedSpec(body=body, signature=key("owner").sign(blake3(body).digest(), Founding()))

    assert fuzz(2000, signed, Run.open, lambda run: run.spec.owner == key("owner").id)["parsed"]


def test_addresses():
    def text(random):
        return mangle_text(
            random, random.choice(ADDRESSES) + random.choice(("", f"/p2p/{peer_name(bytes(32))}"))
        )

    def is_sound(address):
        return Address.parse(str(address)) == address and address.is_loopback in (True, False)

    assert fuzz(4000, text, Address.parse, is_sound)["parsed"]


def test_damaged_join_codes_never_turn_into_other_codes():
    text = CODE.encode()
    assert fuzz(3000, lambda random: mangle_text(random, text), JoinCode.parse, CODE.__eq__)["parsed"]


def test_join_codes_with_a_good_checksum():
    body = base64.urlsafe_b64decode(CODE.encode().removeprefix("pulse1-") + "==")[:-4]

    def text(random):
        data = mangle(random, body)
        return "pulse1-" + base64.urlsafe_b64encode(data + blake3(data).digest(4)).decode()

    assert fuzz(3000, text, JoinCode.parse, lambda code: JoinCode.parse(code.encode()) == code)["parsed"]


def test_a_join_code_survives_mail_and_stays_out_of_messages():
    text = CODE.encode()
    assert JoinCode.parse(f'\ufeff"{text[:70]}\r\n  {text[70:]}"\n') == CODE
    with pytest.raises(PulseError) as caught:
        JoinCode.parse(text[:-3])
    assert text[10:20] not in str(caught.value)
    assert repr(INVITE.secret) not in repr(CODE) + repr(INVITE)


def test_later_formats_say_to_upgrade_and_earlier_ones_do_not_exist():
    with pytest.raises(NewerFormat, match="upgrade"):
        decode(msgpack.packb([2, "Done", {}]), requests.Done)
    with pytest.raises(BadMessage, match="malformed"):
        decode(msgpack.packb([1, "Done", {"later": 1}]), requests.Done)
    with pytest.raises(NewerFormat, match="upgrade"):
        JoinCode.parse(CODE.encode().replace("pulse1-", "pulse2-"))
    with pytest.raises(PulseError, match="damaged"):
        JoinCode.parse(CODE.encode().replace("pulse1-", "pulse0-"))
