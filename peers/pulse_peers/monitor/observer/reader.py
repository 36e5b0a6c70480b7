"""Checks each record against the history so far, and writes a line for those that hold."""

from collections.abc import Callable

from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.records import Certificate, Seal, Version
from pulse_swarm.protocol.spec import Run


class RecordChecker:
    def __init__(self, run: Run, say: Callable[[str], None]) -> None:
        self.chain = Chain(run)
        self._say = say

    def is_behind(self, record: Certificate | Seal) -> bool:
        """Whether the record claims a round that others have to come before."""
        if isinstance(record, Seal):
            return record.version.round > self.chain.round
        return record.commit.round > self.chain.round + 1

    def take(self, record: Certificate | Seal, source: str) -> None:
        """Passes over all but the next record. Raises BadMessage if that one is forged."""
        chain = self.chain
        if isinstance(record, Seal):
            if record.version.round == chain.round and not chain.seal:
                chain.check_seal(record)
                chain.seal = record
                self._sealed(record.version, source)
        elif (commit := record.commit).round == chain.round + 1:
            chain.check(record)
            if commit.sealed and not chain.seal:
                self._sealed(commit.sealed, source)
            chain.extend(commit)
            size = sum(entry.payload.size for entry in commit.entries)
            self._say(
                f"round {commit.round} committed: {len(commit.entries)} contributions of {size / 1e6:.2f} MB "
                f"in all, commit {chain.head.hex()[:8]} (from {source})"
            )

    def _sealed(self, version: Version, source: str) -> None:
        self._say(
            f"round {version.round} sealed: patch of {version.patch.size / 1e6:.2f} MB, "
            f"digest {version.digest.hex()[:8]} (from {source})"
        )
