import errno

import pytest
from blake3 import blake3

from pulse_swarm.net.limits import MAX_REPLY_BYTES, MAX_REQUEST_BYTES
from pulse_swarm.protocol.requests import Have, Holding
from pulse_swarm.protocol.spec import Ref
from pulse_swarm.storage.payloads import Store, chunk_count, chunk_size
from tests.net.swarms import CHUNK, payload


def add(store, data):
    return store.add(lambda file: file.write(data))[0]


def on_disk(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


@pytest.mark.parametrize("size", [0, 1, CHUNK - 1, CHUNK, CHUNK + 1, 3 * CHUNK])
def test_the_id_is_as_documented(tmp_path, size):
    data = payload(3)[:size]
    hasher = blake3(derive_key_context="pulse-swarm payload 1")
    hasher.update(size.to_bytes(8, "big"))
    for start in range(0, size, 131072):
        hasher.update(blake3(data[start : start + 131072]).digest())
    assert add(Store(tmp_path), data) == Ref(id=hasher.digest(), size=size)
    assert (tmp_path / hasher.hexdigest()).read_bytes() == data


@pytest.mark.parametrize(
    ("size", "chunk"), [(2**32, 2**17), (2**32 + 1, 2**18), (8 * 7 * 10**9, 2**21), (8 * 70 * 10**9, 2**25)]
)
def test_the_hash_list_and_bitmap_of_a_large_snapshot_fit_the_limits(size, chunk):
    assert chunk_size(size) == chunk
    count = chunk_count(size)
    assert (count - 1) * chunk < size <= count * chunk
    everything = b"\xff" * -(-count // 8)
    assert len(Have(payload=Ref(id=bytes(32), size=size), wanted=everything).encode()) < MAX_REQUEST_BYTES
    assert len(Holding(chunks=everything, hashes=bytes(32 * count)).encode()) < MAX_REPLY_BYTES


def test_a_write_past_the_limit_fails_in_the_writer_and_leaves_nothing(tmp_path):
    store = Store(tmp_path, limit=1000)
    kept = add(store, bytes(600))
    written = []

    def write(file):
        for _ in range(10):
            written.append(file.write(bytes(100)))

    with pytest.raises(OSError, match="--max-disk") as failure:
        store.add(write)
    assert failure.value.errno == errno.ENOSPC
    assert sum(written) == 400
    assert store.used == on_disk(tmp_path) == 600
    assert store.holds(kept) and store.holds(add(store, bytes(400)))


def test_partial_and_moved_files_count_against_the_limit(tmp_path):
    store = Store(tmp_path / "store", limit=1000)
    store.partial(Ref(id=bytes(32), size=700))
    (tmp_path / "file").write_bytes(bytes(301))
    with pytest.raises(OSError, match="--max-disk"):
        store.take(tmp_path / "file")
    with pytest.raises(OSError, match="--max-disk"):
        Store(tmp_path / "store", limit=1000).partial(Ref(id=b"x" * 32, size=301))
    assert store.used == on_disk(tmp_path / "store") == 700


def test_a_sweep_spares_what_is_named_or_new(tmp_path):
    store = Store(tmp_path)
    named, other = add(store, b"named"), add(store, b"other")
    store.partial(Ref(id=bytes(32), size=10))
    store.partial(Ref(id=named.id, size=30))  # a false offer
    store.sweep([named], idle_seconds=3600)
    assert store.used == on_disk(tmp_path) == 50
    store.sweep([named], idle_seconds=0)
    assert [path.name for path in tmp_path.iterdir()] == [named.id.hex()]
    assert store.used == 5 and not store.holds(other)
