import asyncio
import gc
import signal
import socket
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import pytest_asyncio
from hivemind.dht.protocol import DHTProtocol
from hivemind.p2p.p2p_daemon_bindings.control import ControlClient

from pulse_swarm.errors import PulseError
from pulse_swarm.net.options import Options
from pulse_swarm.net.transport import daemon
from pulse_swarm.net.transport.daemon import Daemon
from pulse_swarm.net.transport.rpc import PeerFailure, Refused
from pulse_swarm.node import joining
from pulse_swarm.protocol.nat import FindReflector, FoundReflector
from pulse_swarm.storage.home import create_key
from tests.net.swarms import ANY_PORT, DIAL_OUT, Network, eventually, fetch, payload, put

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest.fixture(autouse=True, scope="module")
def no_earlier_garbage():
    """Tests here collect garbage, and would be blamed for what that of other modules logs."""
    gc.collect()


def children():
    return {child.pid for child in psutil.Process().children()}


@pytest_asyncio.fixture(loop_scope="module")
async def lone(tmp_path):
    create_key(tmp_path / "key")
    before = children()
    yield (made := Daemon(tmp_path / "key", [ANY_PORT], Options(), server=False))
    await made.stop()
    assert children() <= before


async def test_a_slow_start_is_tried_again(lone, tmp_path, monkeypatch, caplog):
    mark = tmp_path / "tried"
    slow_once = f"import os, time\nif not os.path.exists('{mark}'): open('{mark}', 'w'); time.sleep(600)\n"
    monkeypatch.setattr(daemon, "_LAUNCHER", slow_once + daemon._LAUNCHER)
    monkeypatch.setattr(daemon, "START_SECONDS", 0.5)
    monkeypatch.setattr(daemon, "START_ATTEMPTS", 10)
    starting = asyncio.create_task(lone.start())
    await eventually(lambda: mark.exists() and "slow to start" in caplog.text)
    monkeypatch.setattr(daemon, "START_SECONDS", 60)
    await starting
    assert lone.addresses


async def test_a_binary_that_cannot_run_is_named(lone, tmp_path, monkeypatch):
    (junk := tmp_path / "p2pd").write_bytes(b"\x7fELF for another machine")
    junk.chmod(0o755)
    monkeypatch.setattr(daemon, "_LAUNCHER", f"import os; os.execv('{junk}', ['p2pd'])")
    monkeypatch.setattr(daemon, "START_ATTEMPTS", 1)
    with pytest.raises(PulseError, match=r"does not run .*Exec format error.*reinstall"):
        await lone.start()


async def test_a_port_in_use_is_named(lone, tmp_path, monkeypatch):
    await lone.start()
    monkeypatch.setattr(daemon, "START_ATTEMPTS", 1)
    with pytest.raises(PulseError, match=f"cannot listen on {lone.addresses[0]}.*--listen"):
        await Daemon(tmp_path / "key", lone.addresses, Options(), server=False).start()


async def test_a_start_that_is_cancelled_leaves_no_process(lone, monkeypatch):
    monkeypatch.setattr(daemon, "_LAUNCHER", "import time; time.sleep(600)")
    starting = asyncio.create_task(lone.start())
    await eventually(lambda: lone.p2p and lone.p2p._child)
    starting.cancel()
    await asyncio.wait([starting])
    await lone.stop()
    assert not psutil.pid_exists(lone.p2p._child.pid)


async def test_a_cancellation_as_the_daemon_gets_ready_is_not_lost(lone, monkeypatch):
    read_outputs = daemon.P2P._read_outputs

    async def cancel_when_ready(self, ready):
        ready.add_done_callback(lambda _: starting.cancel())
        await read_outputs(self, ready)

    monkeypatch.setattr(daemon.P2P, "_read_outputs", cancel_when_ready)
    starting = asyncio.create_task(lone.start())
    await asyncio.wait([starting])
    assert starting.cancelled()


async def test_a_stop_leaves_no_failed_task_to_be_logged(lone, monkeypatch, caplog):
    async def reset(*_):
        raise ConnectionResetError

    monkeypatch.setattr(ControlClient, "_read_from_persistent_conn", reset)
    await lone.start()
    await lone.stop()
    lone.p2p = None
    gc.collect()
    assert "never retrieved" not in caplog.text


async def test_a_swarm_leaves_no_task_descriptor_process_or_socket_file(tmp_path, monkeypatch):
    async def find_late(*arguments):
        if any(task.get_coro().__name__ == "find_nearest_nodes" for task in asyncio.all_tasks()):  # a store's
            searching.set()
            await closed.wait()
        return await find(*arguments)

    searching, closed, find = asyncio.Event(), asyncio.Event(), DHTProtocol.call_find
    monkeypatch.setattr(DHTProtocol, "call_find", find_late)
    gc.collect()
    process = psutil.Process()
    tasks, descriptors, processes = asyncio.all_tasks(), process.num_fds(), children()
    net = Network(tmp_path)
    await net.start_bootstrap()
    trainer, peer = await asyncio.gather(net.add("trainer"), net.add(options=Options(listen=(ANY_PORT,))))

    async def hang(*_):
        asked.set()
        await asyncio.Event().wait()

    asked = asyncio.Event()
    donor = await net.donor(peer)
    donor.on_chunk = hang
    peer.transfer.want("test", {put(donor, payload(8)): frozenset([donor.identity.id])})
    await net.close_round(trainer)
    await fetch(peer, put(net.bootstrap, payload(8, seed=1)))
    await asyncio.gather(asked.wait(), searching.wait())
    handles = [swarm.daemon.p2p for swarm in (net.bootstrap, trainer, peer, donor)]
    files = [
        Path(end["unix"]) for p2p in handles for end in (p2p._daemon_listen_maddr, p2p._client_listen_maddr)
    ]
    assert all(path.exists() for path in files)
    await net.close()
    closed.set()
    assert children() <= processes
    assert not any(path.exists() for path in files)
    with suppress(TimeoutError):
        await eventually(lambda: asyncio.all_tasks() == tasks and process.num_fds() <= descriptors, 20)
    assert asyncio.all_tasks() == tasks
    assert process.num_fds() <= descriptors, (process.open_files(), process.net_connections("all"))


# Last, so that the module's run is not under way while leaks are counted.
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
async def test_a_peer_outlives_its_daemon(net, monkeypatch, fault):
    monkeypatch.setattr(daemon, "CHECK_SECONDS", 0.1)
    peer = await net.add("trainer", DIAL_OUT)
    await net.close_round(peer)
    first = peer.daemon.p2p
    with monkeypatch.context() as patch:
        patch.setattr(daemon, "ANSWER_SECONDS", 0.3)
        first._child.send_signal(fault)
        await eventually(lambda: peer.daemon.p2p is not first)
    await net.close_round(peer)  # it checks in, serves its offer and hears the commit
    assert not psutil.pid_exists(first._child.pid)


async def test_a_loopback_run_has_no_udp_socket_and_no_second_daemon(net):
    before = children()
    peer = await net.add()
    with pytest.raises(Refused, match="introduces no one"):
        await peer.client.call(net.bootstrap.identity.id, FindReflector(family="ip4"), FoundReflector)
    assert children() - before == {peer.daemon.p2p._child.pid}
    assert not [pid for pid in children() if psutil.Process(pid).net_connections("udp")]


async def test_no_daemon_is_a_circuit_relay(net):
    peer, bootstrap = await net.add(None), net.bootstrap.identity.id
    await eventually(lambda: bootstrap in peer.mesh.connected)
    (await peer.daemon.open_stream(bootstrap, "/ipfs/ping/1.0.0"))[1].close()
    with pytest.raises(PeerFailure, match="not supported"):
        await peer.daemon.open_stream(bootstrap, "/libp2p/circuit/relay/0.2.0/hop")


async def test_a_port_that_is_taken_while_the_daemon_starts_is_drawn_again(net, monkeypatch):
    taken, start = [], Daemon.start
    with socket.socket() as rival:

        async def take_the_first(self):
            if not taken:
                taken.append(self.listen[0].port)
                rival.bind(("127.0.0.2", *taken))
                rival.listen()
            await start(self)

        monkeypatch.setattr(daemon, "START_ATTEMPTS", 1)
        monkeypatch.setattr(Daemon, "start", take_the_first)
        peer = await net.add(options=Options(listen=(replace(ANY_PORT, host="127.0.0.2"),)))
    assert taken[0] != peer.daemon.addresses[0].port == peer.home.load("port", joining.Listening).port


async def test_a_stop_that_is_cancelled_still_ends_every_task(net):
    peer = await net.add()
    stopping = asyncio.create_task(peer.stop())
    await asyncio.sleep(0)
    stopping.cancel()
    await asyncio.wait([stopping])
    assert stopping.cancelled() and all(task.done() for task in peer._tasks)
