"""A cache of what `status` has worked out from a run's log, so that the next one reads only the new rounds."""

from collections import Counter
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Self

import msgpack
import platformdirs
from blake3 import blake3
from pydantic import BaseModel, ConfigDict

from pulse_peers.monitor.watching.contributors import Contributors
from pulse_peers.monitor.watching.series import Series
from pulse_peers.monitor.watching.summary import RunSummary
from pulse_swarm.disk import write_atomically
from pulse_swarm.node.swarm import Swarm
from pulse_swarm.protocol.chain import FreshStart
from pulse_swarm.protocol.invites import Grant
from pulse_swarm.protocol.records import Anchor, RuleChange, Seal, Snapshot, TaskChange, Version
from pulse_swarm.protocol.requests import MAX_PAGE, GetLog, LogPage
from pulse_swarm.storage.history import History
from pulse_swarm.storage.home import PRIVATE

KEPT_VERSIONS = 256  # against which the digests of peers that lag are checked
HASH = 32


class _Attributes(BaseModel):
    """A field for each attribute of an object, less any leading underscore. If the object gains one that is
    not listed, no bookmark is written or read, and `status` reads the whole log."""

    model_config = ConfigDict(extra="forbid")

    @classmethod
    def of(cls, live: object, *left_out: str) -> Self:
        kept = {name.lstrip("_"): value for name, value in vars(live).items() if name not in left_out}
        return cls.model_validate(kept)

    def put_into(self, live: object) -> None:
        for name in list(vars(live)):
            if name.lstrip("_") in vars(self):
                setattr(live, name, vars(self)[name.lstrip("_")])


class _Chain(_Attributes):
    round: int
    head: bytes
    contributed: bool
    contributors: frozenset[bytes]
    voters: tuple[bytes, ...]
    verifiers: tuple[bytes, ...]
    voters_since: int
    former_voters: tuple[bytes, ...]
    bootstraps: tuple[bytes, ...] | None
    attesters: frozenset[bytes]
    base: Version | None
    seal: Seal | None
    slices: int
    anchor: Anchor | None
    anchor_due: Version | None
    fresh: FreshStart
    taking_over: bool
    snapshot: Snapshot | None
    amendments: int
    amended: int
    rolled_back: int
    task_changes: list[TaskChange]
    last_round: int
    members: dict[bytes, Grant]
    uses: Counter[bytes]
    revoked: set[bytes]
    rates: list[tuple[int, float]]
    rules: list[tuple[int, RuleChange]]
    patched: int
    stepped: int


class _Summary(_Attributes):
    counted: int
    patched: int
    totals: Counter[str]
    reward_names: set[str]
    events: list[dict[str, int | str]]
    series: Series
    contributors: Contributors


class Bookmark(BaseModel):
    model_config = ConfigDict(extra="forbid")

    chain: _Chain
    versions: tuple[Version, ...]
    summary: _Summary

    @classmethod
    def of(cls, history: History, summary: RunSummary) -> Self:
        summary.count()
        return cls(
            chain=_Chain.of(history.chain, "run", "reopening"),
            versions=tuple(islice(history.versions_back(history.chain.sealed_round), KEPT_VERSIONS)),
            summary=_Summary.of(summary, "_history", "_chain", "_excerpts"),
        )

    def put_into(self, history: History, summary: RunSummary) -> None:
        self.chain.put_into(history.chain)
        history.skip(self.versions)
        self.summary.put_into(summary)

    def encode(self) -> bytes:
        data: bytes = msgpack.packb(self.model_dump(), default=list)
        return data + blake3(data).digest()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """Raises ValueError if the bytes are damaged, or have other fields."""
        if blake3(data[:-HASH]).digest() != data[-HASH:]:
            raise ValueError("a damaged bookmark")
        return cls.model_validate(msgpack.unpackb(data[:-HASH], use_list=False, strict_map_key=False))


def _path(swarm: Swarm) -> Path:
    return platformdirs.user_cache_path("pulse-swarm") / "bookmarks" / swarm.run.id.hex()[:12]


async def _is_in_the_log(swarm: Swarm, bookmark: Bookmark) -> bool:
    """False if the run has since been recovered with another history, which makes the bookmark wrong."""
    mesh = swarm.mesh
    await mesh.changed.until(mesh.connected_servers, 5)
    for server in mesh.connected_servers():
        page = await swarm.client.attempt(server, GetLog(after=bookmark.chain.round - 1), LogPage)
        if page and page.certificates:
            return page.certificates[0].commit.hash() == bookmark.chain.head
    return False


async def synced_summary(swarm: Swarm) -> RunSummary:
    """For a swarm that has just joined from a throwaway home."""
    history, summary = swarm.history, RunSummary(swarm.history)
    history.hurry()
    with suppress(OSError, ValueError):
        Bookmark.of(history, summary)  # which fails if one would leave something out
        bookmark = Bookmark.decode(_path(swarm).read_bytes())
        if await _is_in_the_log(swarm, bookmark):
            bookmark.put_into(history, summary)
    await swarm.require_sync()
    return summary


def save(swarm: Swarm, summary: RunSummary) -> None:
    if swarm.chain.round > MAX_PAGE:  # a shorter log comes in one reply
        with suppress(OSError, ValueError):
            _path(swarm).parent.mkdir(parents=True, exist_ok=True)
            write_atomically(_path(swarm), Bookmark.of(swarm.history, summary).encode(), PRIVATE)
