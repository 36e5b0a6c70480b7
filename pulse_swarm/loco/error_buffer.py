"""A trainer's private error buffer, from which its contributions are drawn."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import torch
from blake3 import blake3
from torch import Tensor

from pulse_kernels.gate import GateRule, Selection, Sparse
from pulse_kernels.pool import map_ordered
from pulse_swarm.errors import PulseError
from pulse_swarm.loco import layout, storage
from pulse_swarm.loco.coding import encode_block
from pulse_swarm.loco.header import FRAME, BadContribution, Header
from pulse_swarm.loco.layout import Span
from pulse_swarm.loco.payload import Payload
from pulse_swarm.loco.replica import Replica
from pulse_swarm.loco.screening import gate_bound, value_limits
from pulse_swarm.loco.settings import RoundSettings

# Stands for a contribution's fingerprint until its last byte is written.
UNFINISHED = b""


class NonFiniteError(PulseError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"training left NaN or infinity in {name!r}, so its steps are dropped: "
            "lower the learning rate if this repeats"
        )


@dataclass(frozen=True)
class ContributionReport:
    """Counts of entries."""

    sent: int
    total: int
    clamped: int


class ErrorBuffer:
    """What this trainer has learned and not yet sent, as FP32 tensors `error` on the replica's device."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self.error = layout.zeros(replica.theta, torch.float32, replica.device, replica.folder)

    def absorb(self, local: Mapping[str, Tensor]) -> None:
        """Add theta - local, where `local` was trained from the replica's current theta."""
        replica, weights = self._replica, self._checked(local)

        def check(block: Span) -> None:
            if not replica.kernels.finite(self._block_of(weights, block)):
                raise NonFiniteError(block.name)

        def add(block: Span) -> None:
            state = block.of(replica.theta), block.of(self.error), self._block_of(weights, block)
            replica.kernels.absorb(*state)

        list(map_ordered(check, replica.blocks))
        list(map_ordered(add, replica.blocks))

    def contribute(
        self,
        file: BinaryIO,
        round: int,
        steps: int,
        settings: RoundSettings,
        local: Mapping[str, Tensor] | None = None,
    ) -> ContributionReport:
        """Write what passes the gate to `file`, and take it out of the buffer.

        Passing `local` gives the same bits as `absorb(local)` first, in fewer passes over memory. The
        buffer changes only once the file is written and flushed: after an error it is as it was, without
        `local`, and the file is to be thrown away.
        """
        if not settings.rules.has_error_buffer:
            raise PulseError("the dithered exchange has no error buffer: use DitheredWeights")
        settings.check_steps(steps)
        replica, weights = self._replica, None if local is None else self._checked(local)
        exchange = settings.exchange
        bound = gate_bound(settings.step_bound)
        rule = GateRule(settings.gate_gain, bound, gated=exchange != "dense", rounded=exchange == "pulse")

        def operands(block: Span) -> tuple[Tensor, Tensor, Tensor | None, GateRule]:
            trained = None if weights is None else self._block_of(weights, block)
            return block.of(replica.theta), block.of(self.error), trained, rule

        def code(block: Span) -> tuple[Selection, bytes]:
            chosen = replica.kernels.select(*operands(block))
            if not chosen.finite:
                raise NonFiniteError(block.name)
            return chosen, encode_block(
                block.words(replica.visible), chosen.positions, chosen.values, exchange
            )

        hasher = blake3()

        def write(data: bytes) -> None:
            file.write(data)
            hasher.update(data)

        sent = clamped = 0
        replica.decoded.clear()
        write(Header(exchange, round, steps, replica.digest).pack())
        for index, (chosen, data) in enumerate(map_ordered(code, replica.blocks)):
            write(FRAME.pack(len(data)))
            write(data)
            sent += len(chosen.positions)
            clamped += chosen.clamped
            if rule.gated:
                replica.decoded.offer(UNFINISHED, index, Sparse(chosen.positions, chosen.values))
        file.flush()
        replica.decoded.rename(UNFINISHED, hasher.digest())
        list(map_ordered(lambda block: replica.kernels.settle(*operands(block)), replica.blocks))
        return ContributionReport(sent, replica.parameters, clamped)

    def refund(self, path: Path) -> None:
        """Put back a contribution that its round's commit left out, before the replica steps."""
        replica = self._replica

        def add(index: int) -> None:
            replica.kernels.add(replica.blocks[index].of(self.error), payload.entries(index))

        try:
            with open(path, "rb", buffering=0) as file:
                payload = Payload(file, replica.blocks, replica.visible, replica.decoded)
                if payload.header.base != replica.digest:
                    raise BadContribution("the replica has left its base")
                payload.check(value_limits(None))
                list(map_ordered(add, range(len(replica.blocks))))
        except (BadContribution, OSError) as error:
            raise PulseError(f"{path} cannot be refunded ({error}): go on without it") from error
        finally:
            replica.decoded.clear()

    def save(self, file: BinaryIO) -> None:
        storage.save(self.error, file, "error buffer")

    def restore(self, path: Path) -> None:
        """Become the buffer saved at `path`, or raise PulseError and stay the same."""
        storage.restore(self.error, path, "error buffer")

    def zero(self) -> None:
        for tensor in self.error.values():
            tensor.zero_()

    def _checked(self, local: Mapping[str, Tensor]) -> dict[str, Tensor]:
        problem = layout.mismatch(self.error, local)
        if problem is not None:
            raise PulseError(f"the trained weights do not fit the run ({problem}): use the run's model")
        return {name: tensor.detach() for name, tensor in local.items()}

    def _block_of(self, weights: Mapping[str, Tensor], block: Span) -> Tensor:
        entries = weights[block.name].reshape(-1)[block.start : block.stop]
        return entries.to(self._replica.device, torch.float32).contiguous()
