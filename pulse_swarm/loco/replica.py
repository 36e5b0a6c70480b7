"""The outer optimizer's state, which is the same on every verifier, and the outer step that moves it."""

import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from blake3 import blake3
from torch import Tensor

from pulse_kernels import backend
from pulse_kernels.gate import Sparse
from pulse_kernels.outer import OuterRule
from pulse_kernels.pool import map_all, map_ordered
from pulse_kernels.ranks import Words
from pulse_swarm.errors import PulseError
from pulse_swarm.loco import crowd, fixed_rate, layout, storage
from pulse_swarm.loco.agreement import PARTS
from pulse_swarm.loco.dithered_sum import FULL, DitheredSum
from pulse_swarm.loco.payload import DecodedBlocks, Payload, reading
from pulse_swarm.loco.report import StepReport
from pulse_swarm.loco.screening import screen
from pulse_swarm.loco.settings import RoundSettings
from pulse_swarm.loco.strikes import Strikes
from pulse_swarm.loco.value_sum import ValueSum
from pulse_swarm.protocol.memory import Memory
from pulse_swarm.protocol.rate_scale import RateScale
from pulse_swarm.protocol.wire import BadMessage, decode
from pulse_swarm.sync import digest

HOST = torch.device("cpu")


class Replica:
    """FP32 weights `theta` and outer `momentum` on a device, with `visible` = bf16(theta) on the host.

    The three dicts keep their tensors for life, and only this class may write to them. One thread at a
    time may use a replica and its error buffer. With a `folder`, whatever they keep on the host lies in
    mapped files there.
    """

    def __init__(
        self, weights: Mapping[str, Tensor], device: torch.device | str = "cpu", folder: Path | None = None
    ) -> None:
        self.device, self.folder = torch.device(device), folder
        self.kernels = backend.check(self.device)
        self.blocks = layout.split(weights)
        self.parameters = sum(tensor.numel() for tensor in weights.values())
        self.visible = layout.zeros(weights, torch.bfloat16, HOST, folder)
        self.theta = layout.zeros(weights, torch.float32, self.device, folder)
        self.momentum = layout.zeros(weights, torch.float32, self.device, folder)
        # A byte a parameter holds two contributions that each send 6% of the entries.
        self.decoded = DecodedBlocks(self.parameters)
        self._counts: dict[str, Tensor] | None = None
        self._digest: bytes | None = None
        self.reset(weights)

    def reset(self, weights: Mapping[str, Tensor]) -> None:
        """Start again from BF16 `weights` with no momentum, or raise PulseError and stay the same."""
        if problem := layout.mismatch(self.theta, weights):
            raise PulseError(f"the weights do not fit the run ({problem}): use the run's model")
        for name, tensor in weights.items():
            if tensor.dtype != torch.bfloat16:
                raise PulseError(f"{name!r} is {tensor.dtype}: convert the model's weights to BF16")
            if tensor.numel() and not all(extreme.isfinite() for extreme in torch.aminmax(tensor.detach())):
                raise PulseError(f"{name!r} holds NaN or infinity: start from another checkpoint")
        self._digest, self._strikes, self._crowd = None, Strikes(), crowd.CrowdState()
        self.decoded.clear()
        for name, tensor in weights.items():
            self.theta[name].copy_(self.visible[name].copy_(tensor.detach()).to(self.device))
            self.momentum[name].zero_()

    def scatter(self, seed: bytes, numbers: Iterable[int] | None = None) -> None:
        """After `reset`, put each weight at a place in its BF16 cell that follows from a public `seed`.

        From the centres, no weight would visibly change until it had moved by half a cell. A replica that holds
        only some blocks of a model gives their `numbers`.
        """

        def place(item: tuple[int, layout.Span]) -> None:
            number, block = item
            words = block.words(self.visible)
            noise = blake3(seed + number.to_bytes(8), derive_key_context="pulse-swarm fresh start 1")
            # Short of the cell's edges. Zero and the denormals stay as they are.
            offsets = np.maximum(np.frombuffer(noise.digest(2 * len(words)), "<i2"), -0x7FFF).astype(np.int32)
            bits = (words.astype(np.int32) << 16) + offsets * (words & 0x7F80 > 0x80)
            block.of(self.theta).copy_(torch.from_numpy(bits.view(np.float32)))

        map_all(place, zip(range(len(self.blocks)) if numbers is None else numbers, self.blocks, strict=True))

    @property
    def memory(self) -> Memory:
        known = self._crowd
        return Memory(lr=known.lr, spread=known.spread, rewards=known.rewards, strikes=self._strikes.pack())

    def remember(self, scale: RateScale, memory: Memory) -> None:
        """Take on what a sealed version records of screening and of the crowd."""
        self._crowd = crowd.CrowdState(
            scale=scale, lr=memory.lr, spread=memory.spread, rewards=memory.rewards
        )
        self._strikes = Strikes(memory.strikes)

    def copy_of_visible(self) -> dict[str, Tensor]:
        copy = layout.zeros(self.visible, torch.bfloat16, HOST, self.folder)
        return {name: tensor.copy_(self.visible[name]) for name, tensor in copy.items()}

    @property
    def digest(self) -> bytes:
        """The digest of the visible weights."""
        if self._digest is None:
            self._digest = digest(self.visible)
        return self._digest

    @property
    def rate_scale(self) -> RateScale:
        """That of the next round."""
        return self._crowd.scale

    @property
    def _packed_crowd(self) -> bytes:
        """Nothing in a run whose rate has always been fixed."""
        return b"" if self._crowd == crowd.CrowdState() else self._crowd.encode()

    def assume_digest(self, known: bytes) -> None:
        """Take the visible weights' digest from a caller that has just hashed them, as a diff does."""
        self._digest = known

    def state_digest(self) -> bytes:
        """32 bytes that tell whether two honest verifiers hold the same weights, momentum and verdicts.

        It is built on checksums, so it cannot vouch for a state that someone else supplies.
        """
        hasher = blake3(derive_key_context="pulse-swarm state digest 1")
        for name, tensor in self.theta.items():
            label = name.encode()
            hasher.update(struct.pack(f"<QQ{tensor.ndim}Q", len(label), tensor.ndim, *tensor.shape) + label)

        def checksum(block: layout.Span) -> int:
            return self.kernels.checksum(block.of(self.theta), block.of(self.momentum))

        hasher.update(struct.pack(f"<{len(self.blocks)}Q", *map_ordered(checksum, self.blocks)))
        hasher.update(self._strikes.pack() + self._packed_crowd)
        return hasher.digest()

    def step(
        self,
        contributions: Sequence[tuple[bytes, Path]],
        round: int,
        settings: RoundSettings,
        rewards: Mapping[bytes, float] | None = None,
    ) -> StepReport:
        """Screen a commit's contributions, given as (peer id, file), and step on those that pass.

        Nothing moves until every one has been checked in full. With none left, nothing moves at all.
        After UnreadableContribution, nothing has moved and the step can be tried again.
        Of two that are alike, the first counts. `rewards` are those that trainers report, for the guard.
        """
        if settings.max_crowd:
            return self._step_with_crowd(contributions, round, settings, rewards or {})
        if settings.rules.has_error_buffer:
            return self._step_on_values(contributions, round, settings)
        return self._step_at_fixed_rate(contributions, round, settings)

    def _sum(self, settings: RoundSettings, before: Callable[[layout.Span], Words] | None) -> DitheredSum:
        if self._counts is None:
            self._counts = layout.zeros(self.visible, torch.int16, HOST, self.folder)
        return DitheredSum(self.blocks, self.visible, self._counts, settings, before)

    def _step_at_fixed_rate(
        self, contributions: Sequence[tuple[bytes, Path]], round: int, settings: RoundSettings
    ) -> StepReport:
        total = self._sum(settings, None)
        invalid = total.read(sorted(contributions), round, self.digest, self._strikes.barred)
        report, weight = fixed_rate.weigh(total, invalid, self._strikes)
        if report.counted:
            rule = OuterRule(weight / FULL, settings.outer_momentum, settings.outer_lr)
            self._move(lambda index: [Sparse(None, total.block(index))], rule)
        return report

    def _step_with_crowd(
        self,
        contributions: Sequence[tuple[bytes, Path]],
        round: int,
        settings: RoundSettings,
        rewards: Mapping[bytes, float],
    ) -> StepReport:
        """Here `momentum` is the last update, so the weights before the last patch need no memory of their own."""

        def before(block: layout.Span) -> Words:
            theta = block.of(self.theta) + block.of(self.momentum) * settings.outer_lr
            return theta.to(torch.bfloat16).cpu().view(torch.uint16).numpy()

        total = self._sum(settings.at(self.rate_scale), before)
        invalid = total.read(contributions, round, self.digest, self._strikes.suspects)
        report, self._crowd, factor, kept = crowd.weigh(
            total, invalid, rewards, settings.lr, self._crowd, self._strikes
        )

        def terms(index: int) -> Iterator[Sparse]:
            values = total.block(index)
            yield Sparse(None, np.multiply(values, np.float32(factor / FULL), out=values))
            last = self.blocks[index].of(self.momentum).cpu().numpy()
            yield Sparse(None, np.multiply(last, np.float32(kept), out=values))

        if report.counted:
            self._move(terms, OuterRule(1.0, 0.0, settings.outer_lr))
        return report

    def _step_on_values(
        self, contributions: Sequence[tuple[bytes, Path]], round: int, settings: RoundSettings
    ) -> StepReport:
        with ExitStack() as cleanup:
            cleanup.callback(self.decoded.clear)

            def open_payload(path: Path) -> Payload:
                with reading(path):
                    file = cleanup.enter_context(open(path, "rb", buffering=0))
                return Payload(file, self.blocks, self.visible, self.decoded)

            survivors, left_out = screen(
                contributions, open_payload, round, self.digest, self.parameters, settings
            )
            total = ValueSum(self.blocks, survivors, sparse=settings.exchange != "dense")
            if steps := [survivor.payload.header.steps for survivor in survivors]:
                self._move(
                    total.terms,
                    OuterRule(max(steps) / sum(steps), settings.outer_momentum, settings.outer_lr),
                )
        return StepReport(
            tuple(survivor.peer for survivor in survivors),
            left_out,
            {survivor.peer: survivor.scale for survivor in survivors if survivor.scale != 1},
            tuple(survivor.peer for survivor in survivors if not survivor.norm),
            {peer: parts / PARTS for peer, parts in total.agreement().items()},
            {each.peer: each.payload.header.steps if each.norm else 0 for each in survivors},
        )

    def _move(self, terms: Callable[[int], Iterable[Sparse]], rule: OuterRule) -> None:
        def move(index: int) -> None:
            block = self.blocks[index]
            # Kernels take every term before they touch `visible`, which the terms are coded against.
            state = block.of(self.theta), block.of(self.momentum), block.of(self.visible)
            self.kernels.step(*state, terms(index), rule)

        self._digest = None
        try:
            list(map_ordered(move, range(len(self.blocks))))
        except (OSError, PulseError) as error:
            raise PulseError(f"a contribution's file failed in mid-step ({error}): check the disk") from error

    def _tensors(self) -> dict[str, Tensor]:
        parts = {"momentum": self.momentum, "theta": self.theta}
        return {f"{part}/{name}": tensor for part, state in parts.items() for name, tensor in state.items()}

    def save(self, file: BinaryIO) -> None:
        """Equal states give equal bytes."""
        notes = {"strikes": self._strikes.pack(), "crowd": self._packed_crowd}
        storage.save(
            self._tensors(), file, "snapshot", **{key: data.hex() for key, data in notes.items() if data}
        )

    def restore(self, path: Path) -> None:
        """Become what `save` wrote, or raise PulseError and stay the same."""
        with storage.opened(path, "snapshot") as saved:
            strikes = Strikes(bytes.fromhex(str(saved.notes.get("strikes", ""))))
            packed = bytes.fromhex(str(saved.notes.get("crowd", "")))
            try:
                remembered = decode(packed, crowd.CrowdState) if packed else crowd.CrowdState()
            except BadMessage as error:
                raise ValueError("its record of the crowd is damaged") from error
            saved.require(self._tensors())
            saved.read_into(self._tensors())
        self._digest, self._strikes, self._crowd = None, strikes, remembered
        self.decoded.clear()
        for block in self.blocks:
            block.of(self.visible).copy_(block.of(self.theta).to(torch.bfloat16))
