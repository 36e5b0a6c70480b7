"""One block of a contribution, to bytes and back.

A block's length tells its form: nothing for no entries, `raw_size` for every entry in turn, and
anything between for the sparse code. A raw entry is FP32, except under `pulse`, where it is a byte: 0, or
`sign << 7 | 0x40 | p` for the value 2**(p - 48). The sparse code, which `dense` never uses, is:

- a byte with the number of rows in the table less one, and the rows, as `gate_values` defines them;
- under `pulse-fp32`, the number of entries in 4 bytes, and then each one's mantissa in 3;
- the positions and signed ranks, as a coded block.
"""

import numpy as np
from numpy.typing import NDArray

from pulse_kernels.blocks import decode_signed, encode_signed
from pulse_kernels.gate import LOWEST_EXPONENT, MANTISSA, POWERS, SIGN, Sparse
from pulse_kernels.gate_values import ROW_BYTES, rank_values, unrank_values
from pulse_swarm.loco.header import BadContribution, raw_size
from pulse_swarm.loco.settings import Exchange

Base = NDArray[np.uint16]

MANTISSA_BYTES = 3
RAW_SENT = 0x40
RAW_NEGATIVE = 0x80
NOTHING = Sparse(np.empty(0, np.int32), np.empty(0, np.float32))


def encode_block(
    base: Base, positions: NDArray[np.int32], values: NDArray[np.float32], exchange: Exchange
) -> bytes:
    if not len(positions):
        return b""
    bits = values.view(np.int32)
    if exchange != "dense":
        coded = _encode_sparse(base, positions, bits, exchange)
        if len(coded) < raw_size(len(base), exchange):
            return coded
    if exchange == "pulse":
        codes = np.zeros(len(base), np.uint8)
        codes[positions] = ((bits >> 24) & RAW_NEGATIVE) | RAW_SENT | ((bits >> 23 & 0xFF) - LOWEST_EXPONENT)
        return codes.tobytes()
    if len(positions) == len(base):
        return values.tobytes()
    every = np.zeros(len(base), np.float32)
    every[positions] = values
    return every.tobytes()


def decode_block(base: Base, data: bytes, exchange: Exchange) -> Sparse:
    """Decode untrusted bytes. Positions come back distinct and in range; values are not yet screened."""
    if not data:
        return NOTHING
    if len(data) == raw_size(len(base), exchange):
        return _decode_raw(data, exchange)
    if exchange == "dense":
        raise BadContribution("malformed: a dense block has the wrong length")
    return _decode_sparse(base, data, exchange)


def _encode_sparse(
    base: Base, positions: NDArray[np.int32], bits: NDArray[np.int32], exchange: Exchange
) -> bytes:
    table, ranks = rank_values(base, positions, bits)
    parts = [bytes([len(table) // ROW_BYTES - 1]), table]
    if exchange == "pulse-fp32":
        mantissas = (bits & MANTISSA).view(np.uint8).reshape(-1, 4)[:, :MANTISSA_BYTES]
        parts += [len(bits).to_bytes(4, "little"), mantissas.tobytes()]
    return b"".join([*parts, encode_signed(base, positions, ranks)])


def _decode_sparse(base: Base, data: bytes, exchange: Exchange) -> Sparse:
    start = table_end = 1 + (data[0] + 1) * ROW_BYTES
    count = 0
    if exchange == "pulse-fp32":
        count = int.from_bytes(data[table_end : table_end + 4], "little")
        start += 4 + MANTISSA_BYTES * count
    if start >= len(data):
        raise BadContribution("malformed: a block is cut short")
    try:
        positions, ranks = decode_signed(base, data[start:])
    except ValueError as error:
        raise BadContribution("malformed: a block does not decode") from error
    bits = unrank_values(base, positions, ranks, data[1:table_end])
    if bits is None:
        raise BadContribution("malformed: a value is not in its block's table")
    if exchange == "pulse-fp32":
        if count != len(bits):
            raise BadContribution("malformed: a block miscounts its values")
        mantissas = np.frombuffer(data, np.uint8, MANTISSA_BYTES * count, table_end + 4)
        mantissas = mantissas.reshape(-1, MANTISSA_BYTES)
        if (mantissas[:, -1] & 0x80).any():
            raise BadContribution("malformed: a mantissa is too long")
        bits.view(np.uint8).reshape(-1, 4)[:, :MANTISSA_BYTES] |= mantissas
    return Sparse(positions, bits.view(np.float32))


def _decode_raw(data: bytes, exchange: Exchange) -> Sparse:
    if exchange != "pulse":
        return Sparse(None, np.frombuffer(data, np.float32).copy())
    every = np.frombuffer(data, np.uint8)
    positions = np.flatnonzero(every).astype(np.int32)
    codes = every[positions].astype(np.int32)
    if not (codes & RAW_SENT).all():
        raise BadContribution("malformed: a raw block holds an unknown code")
    bits = ((codes << 24) & SIGN) | (((codes & (POWERS - 1)) + LOWEST_EXPONENT) << 23)
    return Sparse(positions, bits.view(np.float32))
