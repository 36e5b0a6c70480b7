"""The parts of recent contributions on a peer's disk: serving them, and fetching them from others.

A manifest lists the hash and size of each part, and an offer names the manifest's hash. Nothing here outlives the
process, since a part that is lost costs only its slice's round.
"""

import shutil
import struct
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from blake3 import blake3

from pulse_swarm.loco.header import HEADER
from pulse_swarm.loco.slices import Slicing
from pulse_swarm.net.interfaces import ServerAccess
from pulse_swarm.net.relaying import Relaying
from pulse_swarm.net.transport.rpc import PeerFailure
from pulse_swarm.protocol.records import Entry
from pulse_swarm.protocol.requests import Chunk, Refusal
from pulse_swarm.protocol.slices import GetParts, delivery_key

STRETCH = 256 * 1024  # bytes in one reply
KEPT_ROUNDS = 2  # behind the newest commit, for auditors
_LINE = struct.Struct("<32sQ")


def key_of(entry: Entry) -> bytes:
    return delivery_key(entry.peer, entry.parts or b"")


class Parts:
    def __init__(self, swarm: ServerAccess) -> None:
        self._swarm, self.relaying = swarm, Relaying(swarm)
        self._folder = swarm.home.path / "parts"
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir()
        self._manifests: dict[bytes, tuple[int, bytes]] = {}  # each with its round
        self._held: dict[bytes, set[int]] = {}
        self.progressed_at = 0.0
        swarm.router.route(GetParts, self._answer, need="inference")

    def path(self, key: bytes, index: int) -> Path:
        return self._folder / f"{key.hex()}.{index}"

    def lacking(self, key: bytes, slices: Iterable[int]) -> list[int]:
        return [index for index in slices if index not in self._held.get(key, ())]

    def cut(self, contribution: Path, round: int, slicing: Slicing) -> bytes:
        """Store the parts of our own contribution, and return its manifest's hash. This blocks."""
        parts = list(slicing.parts(contribution))
        manifest = b"".join(_LINE.pack(blake3(part).digest(), len(part)) for part in parts)
        key = delivery_key(self._swarm.identity.id, name := blake3(manifest).digest())
        self._manifests[key] = round, manifest
        for index in self.lacking(key, range(len(parts))):
            self.path(key, index).write_bytes(parts[index])
        self._held[key] = set(range(len(parts)))
        return name

    def prune(self) -> None:
        for key, (round, manifest) in list(self._manifests.items()):
            if round < self._swarm.chain.round - KEPT_ROUNDS:
                del self._manifests[key]
                self._held.pop(key, None)
                for index in range(len(manifest) // _LINE.size):
                    self.path(key, index).unlink(missing_ok=True)

    async def _answer(self, _: bytes, request: GetParts) -> Chunk | Refusal:
        key, transfer = request.key, self._swarm.transfer
        if key not in self._manifests or self.lacking(key, request.slices):
            return Refusal(code="missing")
        if transfer.is_capped():
            return Refusal(code="busy", text="the uplink is at its cap")
        manifest = self._manifests[key][1]
        data, offset = manifest[request.offset :], max(0, request.offset - len(manifest))
        with suppress(OSError):
            for index in request.slices:
                size = _LINE.unpack_from(manifest, index * _LINE.size)[1]
                if offset < size and len(data) < STRETCH:
                    with self.path(key, index).open("rb") as file:
                        file.seek(offset)
                        data += file.read(STRETCH - len(data))
                offset = max(0, offset - size)
        await transfer.send(len(data))
        return Chunk(data=data)

    async def fetch(
        self, source: bytes, entry: Entry, round: int, slices: Sequence[int], slicing: Slicing
    ) -> None:
        """Raises PeerFailure or OSError. The parts that have arrived whole are kept."""
        key, offset, buffer = key_of(entry), 0, bytearray()

        async def take(size: int) -> bytes:
            nonlocal offset
            while len(buffer) < size:
                reply = await self.relaying.call(
                    source, GetParts(key=key, slices=tuple(slices), offset=offset)
                )
                if not isinstance(reply, Chunk) or len(reply.data) < min(STRETCH, size - len(buffer)):
                    raise PeerFailure("it sends too little")
                buffer.extend(reply.data)
                offset, self.progressed_at = offset + len(reply.data), time.monotonic()
            taken = bytes(buffer[:size])
            del buffer[:size]
            return taken

        manifest = await take(_LINE.size * slicing.count)
        lines = list(_LINE.iter_unpack(manifest))
        if (
            blake3(manifest).digest() != entry.parts
            or any(size > slicing.largest_part(index) for index, (_, size) in enumerate(lines))
            or sum(size - HEADER.size for _, size in lines) + HEADER.size != entry.payload.size
        ):
            raise PeerFailure("its manifest is not the one that was offered")
        self._manifests[key] = round, manifest
        for index in slices:
            if blake3(part := await take(lines[index][1])).digest() != lines[index][0]:
                raise PeerFailure("it sends wrong bytes")
            if self.lacking(key, [index]):  # or a step may be reading it
                self.path(key, index).write_bytes(part)
                self._held.setdefault(key, set()).add(index)
