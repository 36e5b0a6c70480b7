"""Stored messages keep their encoding for good: golden.json may gain entries, and none of its entries may change.

The later tests take the golden bytes apart as docs/design/protocol.md describes them, without the protocol's code.
"""

import base64

import msgpack
import pytest
from blake3 import blake3
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from pulse_swarm.protocol.joincode import JoinCode
from pulse_swarm.protocol.spec import SignedSpec
from pulse_swarm.protocol.wire import decode
from tests.protocol.parts import key
from tests.protocol.samples import ADDRESSES, CODE, GOLDEN, MESSAGES, RUN


def fields(kind):
    version, name, fields = msgpack.unpackb(bytes.fromhex(GOLDEN[kind]))
    assert (version, name) == (1, kind)
    return fields


def hashed(kind, fields):
    return blake3(msgpack.packb([1, kind, fields])).digest()


RUN_ID = blake3(fields("SignedSpec")["body"]).digest()
SPEC = msgpack.unpackb(fields("SignedSpec")["body"])


def verify(signer, signature, kind, fields):
    Ed25519PublicKey.from_public_bytes(signer).verify(
        signature, b"pulse-swarm\0" + RUN_ID + hashed(kind, fields)
    )


@pytest.mark.parametrize("kind", MESSAGES)
def test_a_message_survives_its_encoding(kind):
    assert decode(MESSAGES[kind].encode(), type(MESSAGES[kind])) == MESSAGES[kind]


@pytest.mark.parametrize("kind", sorted(GOLDEN.keys() - {"join code"}))
def test_golden_messages(kind):
    assert MESSAGES[kind].encode().hex() == GOLDEN[kind]
    assert decode(bytes.fromhex(GOLDEN[kind]), type(MESSAGES[kind])) == MESSAGES[kind]


def test_golden_join_code():
    assert CODE.encode() == GOLDEN["join code"]
    assert JoinCode.parse(GOLDEN["join code"]) == CODE


def test_the_spec_spells_out_its_defaults():
    again = msgpack.unpackb(SignedSpec.by(key("owner"), RUN.spec).body)
    assert again.keys() >= SPEC.keys() and again["settings"].items() >= SPEC["settings"].items()
    verify(SPEC["owner"], fields("SignedSpec")["signature"], "Founding", {})
    assert (SPEC["settings"]["inner_steps"], SPEC["settings"]["open"]) == (8, False)


def test_what_voters_sign():
    certificate, seal = fields("Certificate"), fields("Seal")
    commit = certificate["commit"]
    assert commit["parent"] == RUN_ID
    vote = {"voters": SPEC["voters"], "round": 1, "ballot": 8, "commit": hashed("Commit", commit)}
    sealing = {"voters": SPEC["voters"], "version": seal["version"]}
    for record, kind, signed in ((certificate, "Vote", vote), (seal, "Sealing", sealing)):
        assert len(record["signatures"]) == 2
        for voter, signature in record["signatures"]:
            verify(voter, signature, kind, signed)
    verify(SPEC["owner"], commit["amendment"]["signature"], "Amendment", commit["amendment"]["body"])


def test_a_join_code_leads_to_a_pass():
    data = base64.urlsafe_b64decode(GOLDEN["join code"].removeprefix("pulse1-") + "==")
    assert blake3(data[:-4]).digest()[:4] == data[-4:]
    run, addresses, (secret, grant, uses, by_owner) = msgpack.unpackb(data[:-4])
    assert (run, addresses) == (RUN_ID, [[address, SPEC["voters"][0]] for address in ADDRESSES])
    seed = blake3(secret, derive_key_context="pulse-swarm invite").digest()
    key = Ed25519PrivateKey.from_private_bytes(seed).public_key().public_bytes_raw()
    ticket = {"key": key, "grant": grant, "uses": uses}
    verify(SPEC["owner"], by_owner, "Ticket", ticket)

    data = MESSAGES["Signed[Presence]"].encode()
    presence = msgpack.unpackb(data)[2]
    verify(presence["signer"], presence["signature"], "Presence", presence["body"])
    assert presence["body"]["shown"]["ticket"] == ticket
    verify(key, presence["body"]["shown"]["by_invite"], "Bearer", {"peer": presence["signer"]})
    assert secret not in data
