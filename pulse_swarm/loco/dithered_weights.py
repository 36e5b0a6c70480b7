"""A trainer's side of the dithered exchange: live FP32 weights that follow a sealed BF16 base.

A contribution gives each weight's distance from its base as a whole number of quantization steps, which is nearly
always 0. Each weight starts at a private, random offset within its quantization step (the dither), so the chance
that it rounds to another number is in proportion to its movement. What rounding leaves out stays in the weight.
"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

from pulse_kernels import backend, quantize
from pulse_kernels.gate import Sparse
from pulse_kernels.outer import check_term
from pulse_kernels.pool import map_all, map_ordered, scratch
from pulse_swarm import sync
from pulse_swarm.errors import PulseError
from pulse_swarm.loco import base_changes, layout, storage
from pulse_swarm.loco.dithered_coding import count_limits, encode_counts, top_exponent
from pulse_swarm.loco.error_buffer import ContributionReport, NonFiniteError
from pulse_swarm.loco.header import FRAME, Header
from pulse_swarm.loco.layout import Span
from pulse_swarm.loco.settings import RoundSettings
from pulse_swarm.sync.hashing import block_hash, combine
from pulse_swarm.sync.layout import Block
from pulse_swarm.sync.tensors import TensorSource, synchronize

KIND = "dithered trainer"

# Sparse entries, by the index of their block.
Entries = dict[int, Sparse]


class _Flight(BaseModel):
    """The contribution that is on its way."""

    guess: float  # the share of the last patch that has been added to the weights meanwhile
    counted: bool | None = None


class _Notes(BaseModel):
    round: int
    digest: str
    flight: _Flight | None
    top: int | None = None


class DitheredWeights:
    """`base`, BF16 on the host, and a learner's FP32 `weights` on any device, which are changed in place.

    No method but `prepare` may run during a step of the learner, or beside another. With a `folder`, the
    base lies in a mapped file there.
    """

    def __init__(
        self, base: Mapping[str, Tensor], weights: Mapping[str, Tensor], folder: Path | None = None
    ) -> None:
        _check(base, weights)
        self._weights = dict(weights)
        self._kernels = {name: backend.check(weight.device) for name, weight in weights.items()}
        self._blocks = layout.split(base)
        self.parameters = sum(tensor.numel() for tensor in base.values())
        self.base = layout.zeros(base, torch.bfloat16, torch.device("cpu"), folder)
        for name, tensor in self.base.items():
            tensor.copy_(base[name].detach())
        self.round, self.digest = 0, sync.digest(self.base)
        self._flight: _Flight | None = None
        self._sent: Entries = {}
        self._last_patch: Entries = {}
        self._top: int | None = None  # names the quantization steps that the dither is spread over
        # From which digest to which, and how. It is only read, so trainers in one process can share it.
        self.prepared: tuple[tuple[bytes, bytes], list[base_changes.BlockUpdate]] | None = None

    def at(self, round: int, digest: bytes) -> Mapping[str, Tensor] | None:
        return self.base if (round, digest) == (self.round, self.digest) else None

    def scatter(self, settings: RoundSettings, seed: int | None = None) -> None:
        """Start afresh: put each weight at a random place within half a step of its base.

        Work that was not sent, the contribution in flight and the guess are forgotten.
        """
        top, seeds = top_exponent(settings), np.random.SeedSequence(seed).spawn(len(self._blocks))

        def place(index: int) -> None:
            block = self._blocks[index]
            base = block.words(self.base)
            # A little short of the edges, so that rounding to FP32 takes no weight across one.
            offsets = (np.random.default_rng(seeds[index]).random(len(base), np.float32) - 0.5) * (1 - 2**-13)
            offsets *= quantize.class_steps(top).take(quantize.classes(base, top))
            self._live(block).copy_(torch.from_numpy(offsets + base_changes.as_floats(base)))

        synchronize(self._weights)
        map_all(place, range(len(self._blocks)))
        synchronize(self._weights)
        self._flight, self._sent, self._last_patch, self._top = None, {}, {}, top

    def rescale(self, settings: RoundSettings) -> None:
        """Follow a change of the rate between two rounds, by scaling each weight's offset with its quantization step.

        Offsets that spanned a larger step would be sent as if they were work. Those that filled only the middle of
        the new one would hold back all movement for several rounds.
        """
        old, new = self._top, top_exponent(settings)
        if self._flight is not None:
            return
        self._top = new
        if old in (None, new):
            return
        exponents = np.arange(0, 256 << 7, 1 << 7, dtype=np.uint16)
        before, after = (
            quantize.class_steps(top).take(quantize.classes(exponents, top)) for top in (old or new, new)
        )
        growth = after / before - 1

        def stretch(index: int) -> None:
            block = self._blocks[index]
            base = block.words(self.base)
            offsets = self._live(block).cpu().numpy() - base_changes.as_floats(base)
            self._add_to_block(index, Sparse(None, offsets * growth.take(base >> 7 & 0xFF)), 1.0)

        synchronize(self._weights)
        map_all(stretch, range(len(self._blocks)))
        synchronize(self._weights)

    def contribute(
        self, file: BinaryIO, round: int, steps: int, settings: RoundSettings
    ) -> ContributionReport:
        """Write how many steps each weight has crossed to `file`, and add a guess at the round's patch.

        After an error nothing has changed, and the file is to be thrown away.
        """
        if settings.rules.has_error_buffer:
            raise PulseError(f"the {settings.exchange} exchange is not dithered: use an ErrorBuffer")
        settings.check_steps(steps)
        if self._flight is not None:
            if self._flight.counted is not False:
                raise PulseError("a contribution is still in flight: wait for its round's patch")
            self._add(self._last_patch, -self._flight.guess)
            self._flight, self._sent = None, {}
        self.rescale(settings)
        top, limits = top_exponent(settings), count_limits(settings, steps)

        def code(block: Span) -> tuple[Sparse, int, bytes]:
            positions, counts, finite = self._kernels[block.name].quantize(
                block.of(self.base), self._live(block), top
            )
            if not finite:
                raise NonFiniteError(block.name)
            base = block.words(self.base)
            classes = quantize.classes(base.take(positions), top)
            limit = limits.take(classes)
            allowed = np.minimum(np.maximum(counts, -limit), limit)
            values = allowed.astype(np.float32) * quantize.class_steps(top).take(classes)
            data = encode_counts(base, top, positions, allowed)
            return Sparse(positions, values), int(np.count_nonzero(allowed != counts)), data

        sent, clamped = {}, 0
        synchronize(self._weights)
        file.write(Header(settings.exchange, round, steps, self.digest).pack())
        for index, (entries, cut_short, data) in enumerate(map_ordered(code, self._blocks)):
            file.write(FRAME.pack(len(data)) + data)
            clamped += cut_short
            if data:
                sent[index] = entries
        file.flush()
        self._flight, self._sent = _Flight(guess=settings.outer_momentum), sent
        self._add(self._last_patch, self._flight.guess)
        return ContributionReport(sum(len(each.values) for each in sent.values()), self.parameters, clamped)

    def settle(self, counted: bool) -> None:
        """Note whether the commit lists the contribution in flight. Unless it does, the work is sent again."""
        if self._flight is not None:
            self._flight.counted = counted

    def refund(self, blocks: Iterable[int]) -> None:
        """These blocks were sealed without the contribution in flight, so their work is sent again."""
        for index in blocks:
            self._sent.pop(index, None)

    def prepare(self, patches: Sequence[Path], digest: bytes) -> None:
        """Decode and verify what `apply` will be given. This reads only the base, so the learner may be stepping."""
        way = self.digest, digest
        self.prepared = way, base_changes.from_patches(TensorSource(self.base), way[0], patches, digest)

    def apply(self, patches: Sequence[Path], round: int, digest: bytes) -> None:
        """Move by a chain of patches. Raises PatchError, with nothing changed, unless it leads to `digest`."""
        if self.prepared is None or self.prepared[0] != (self.digest, digest):
            self.prepare(patches, digest)
        assert self.prepared
        changes = self.prepared[1]
        self._merge(changes, round, digest, single=len(patches) <= 1 and round == self.round + 1)

    def replace(self, anchor: Path, round: int, digest: bytes) -> None:
        """Move to a BF16 safetensors file. Raises PatchError, with nothing changed, unless it has `digest`."""
        changes = base_changes.from_anchor(TensorSource(self.base), anchor, digest)
        self._merge(changes, round, digest, single=False)

    def _merge(
        self, changes: Sequence[base_changes.BlockUpdate], round: int, digest: bytes, single: bool
    ) -> None:
        """Move the weights along with the base, which now holds what was sent and what was guessed."""
        flight, patch, self.prepared = self._flight, Entries(), None

        def merge(index: int) -> None:
            if len(changes[index].words):
                base = self._blocks[index].words(self.base)
                moved = changes[index].movement(base)
                changes[index].write(base)
                self._add_to_block(index, moved, 1.0)
                if single:
                    patch[index] = moved
            if flight and index in self._last_patch:
                self._add_to_block(index, self._last_patch[index], -flight.guess)
            if flight and flight.counted and index in self._sent:
                self._add_to_block(index, self._sent[index], 1.0)

        synchronize(self._weights)
        map_all(merge, range(len(self._blocks)))
        synchronize(self._weights)
        # A round in which nothing counts leaves the outer momentum as it was, so the old guess still holds.
        if patch or not single:
            self._last_patch = patch
        self.round, self.digest, self._flight, self._sent = round, digest, None, {}

    def _live(self, block: Span) -> Tensor:
        return self._weights[block.name].detach().view(-1)[block.start : block.stop]

    def _add(self, entries: Entries, share: float) -> None:
        map_all(lambda index: self._add_to_block(index, entries[index], share), entries)
        synchronize(self._weights)

    def _add_to_block(self, index: int, entries: Sparse, share: float) -> None:
        block, (positions, values) = self._blocks[index], entries
        if share != 1:
            values = np.multiply(values, np.float32(share), out=scratch("term", len(values), np.float32))
        self._kernels[block.name].add(self._live(block), Sparse(positions, values))

    def _dense_parts(self) -> dict[str, Tensor]:
        parts = {"base": self.base, "weights": self._weights}
        return {f"{part}/{name}": t.detach() for part, state in parts.items() for name, t in state.items()}

    def save(self, file: BinaryIO) -> None:
        tensors = self._dense_parts()
        for part, entries in ("sent", self._sent), ("patch", self._last_patch):
            for index, (positions, values) in entries.items():
                tensors[f"{part}/{index}/values"] = torch.from_numpy(values)
                if positions is not None:
                    tensors[f"{part}/{index}/positions"] = torch.from_numpy(positions)
        notes = _Notes(round=self.round, digest=self.digest.hex(), flight=self._flight, top=self._top)
        storage.save(tensors, file, KIND, state=notes.model_dump_json())

    def restore(self, path: Path) -> None:
        """Become what `save` wrote, or raise PulseError and stay the same."""
        with storage.opened(path, KIND) as saved:
            try:
                notes = _Notes.model_validate_json(str(saved.notes.get("state")))
            except ValidationError as error:
                raise ValueError("its notes are damaged") from error
            sent, last_patch = self._take(saved, "sent"), self._take(saved, "patch")
            saved.require(self._dense_parts())
            if (digest := self._digest_in(saved)).hex() != notes.digest:
                raise ValueError("its base is damaged")
            saved.read_into(self._dense_parts())
        self.round, self.digest, self._flight = notes.round, digest, notes.flight
        self._sent, self._last_patch, self._top = sent, last_patch, notes.top

    def _take(self, saved: storage.Saved, part: str) -> Entries:
        entries = {}
        for index, block in enumerate(self._blocks):
            if (values := saved.take(f"{part}/{index}/values", torch.float32)) is not None:
                positions = saved.take(f"{part}/{index}/positions", torch.int32)
                entries[index] = Sparse(None if positions is None else positions.numpy(), values.numpy())
                check_term(entries[index], block.stop - block.start)
        return entries

    def _digest_in(self, saved: storage.Saved) -> bytes:
        def hashed(block: Block) -> bytes:
            return block_hash(saved.source.read(block._replace(spec=saved.specs[f"base/{block.spec.name}"])))

        own = TensorSource(self.base).layout
        return combine(own, map_all(hashed, own.blocks))


def _check(base: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> None:
    if problem := layout.mismatch(base, weights):
        raise PulseError(f"the trained weights do not fit the run ({problem}): use the run's model")
    for name, weight in weights.items():
        if base[name].dtype != torch.bfloat16:
            raise PulseError(f"{name!r} is {base[name].dtype}: convert the model's weights to BF16")
        if weight.dtype != torch.float32 or not weight.is_contiguous():
            raise PulseError(f"{name!r} is not contiguous FP32: dithering needs FP32 master weights")
    if tied := TensorSource(weights).tied():
        raise PulseError(f"{tied[0][0]!r} and {tied[0][1]!r} are one tensor: give it under one name")
