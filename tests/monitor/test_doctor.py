"""Each fault that `doctor` looks for, made on purpose. tests/swarm/test_watching.py has the healthy case."""

import platform
import socket
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import pytest_asyncio
import torch

from pulse_kernels import backend
from pulse_peers.monitor.doctor import machine, room
from pulse_peers.monitor.doctor.run_checks import check_verifiers
from pulse_peers.monitor.doctor.running import Doctor, PlannedPeer
from pulse_swarm.net.discovery.reach import ask_to_dial
from pulse_swarm.net.options import Options
from pulse_swarm.net.transport import router
from pulse_swarm.node import memory
from pulse_swarm.protocol.exchanges import DITHERED
from pulse_swarm.protocol.records import Amendment, SignedAmendment
from pulse_swarm.protocol.requests import Amend, Head
from tests.net.swarms import Network, eventually, invented
from tests.protocol.parts import key

in_the_run = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def net(tmp_path_factory):
    network = Network(tmp_path_factory.mktemp("run"))
    await network.start_bootstrap()
    yield network
    await network.close()


async def examine(capsys, code, home, role="bootstrap", port=None, device=None):
    verdicts = await Doctor(PlannedPeer(code, role, home, device, port)).examine()
    return verdicts["FAIL"], " ".join(capsys.readouterr().out.split())


@in_the_run
async def test_faults_on_the_way_to_a_run(net, tmp_path, capsys, monkeypatch):
    (good,) = net.code.addresses
    dead = net.dead_address()
    monkeypatch.setattr(router, "time", SimpleNamespace(time=lambda: time.time() + 3600))
    code = replace(net.code, addresses=(dead.of(key("gone").id), good.of(key("other").id), good))
    failures, text = await examine(capsys, code, tmp_path, port=dead.port)
    assert f"warn bootstrap {dead} does not answer fix: start the bootstrap" in text
    assert "not as the peer that the join code names fix: ask the organiser" in text
    assert "ok bootstrap" in text
    assert "behind the bootstrap's" in text and "warn clock 3" in text and "set-ntp" in text
    assert failures == 1 and f"FAIL inbound the bootstrap cannot reach port {dead.port} at 127.0.0.1" in text
    assert not list(tmp_path.iterdir())


@in_the_run
async def test_a_code_for_another_role(net, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(machine, "check_kernels", lambda _: machine.Finding("ok", "kernels", ""))
    failures, text = await examine(capsys, net.invite("inference", 0), tmp_path, "trainer")
    assert failures == 1 and "for inference peers only fix: ask the organiser" in text


@in_the_run
async def test_each_device_is_checked_with_its_share_of_the_host(net, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(machine, "check_kernels", lambda _: machine.Finding("ok", "kernels", ""))
    monkeypatch.setattr(memory, "free_host_memory", lambda: 8 * 10**9)
    failures, text = await examine(capsys, net.code, tmp_path, "trainer", device="cpu,cpu")
    assert not failures and text.count("fits the 4.0 GB that is free for each peer") == 2
    failures, text = await examine(capsys, net.code, tmp_path, "trainer", device="cpu,cuda:99")
    assert failures == 1 and "There is no device cuda:99" in text


@in_the_run
async def test_the_verifiers_are_those_that_the_log_names_now(net):
    trainer, verifier = await net.add("trainer"), key("verifier")

    async def verdict():
        finding, named = await check_verifiers(
            net.run, net.bootstrap.identity.id, trainer.client, verifier.id
        )
        return finding.verdict, finding.remedy, named

    signed = SignedAmendment.by(net.owner, net.run.id, Amendment(number=1, verifiers=(verifier.id,)))
    await trainer.client.call(net.bootstrap.identity.id, Amend(amendment=signed), Head)
    await eventually(lambda: net.bootstrap.chain.verifiers)
    assert await verdict() == ("warn", "start this peer", True)
    net.bootstrap.roster.add(invented(net, verifier, role="verifier"))
    assert await verdict() == ("ok", "", True)


@in_the_run
async def test_a_daemon_that_does_not_run(capsys, monkeypatch):
    monkeypatch.setattr("pulse_swarm.net.transport.daemon._LAUNCHER", "raise SystemExit('bad binary')")
    monkeypatch.setattr("pulse_swarm.net.transport.daemon.START_ATTEMPTS", 1)
    failures, text = await examine(capsys, None, None)
    assert failures == 1 and "FAIL daemon" in text and "reinstall" in text


@in_the_run
async def test_a_bootstrap_dials_the_port_that_a_peer_lists(net):
    peer = await net.add(options=Options(announce=(net.dead_address(),)))
    await eventually(lambda: peer.presence.current.reachable is not None)
    assert peer.presence.current.reachable is False
    with socket.create_server(("127.0.0.1", 0)) as listening:
        dialled = await ask_to_dial(peer.client, net.bootstrap.identity.id, listening.getsockname()[1])
        listening.accept()[0].close()
    assert (dialled.host, dialled.reached) == ("127.0.0.1", True)


def test_memory_is_judged_as_train_and_serve_judge_it(tmp_path, monkeypatch):
    def verdict(role, gigabytes, parameters=135_000_000, device="cpu"):
        monkeypatch.setattr(memory.Room, "here", lambda *_: memory.Room(gigabytes * 10**9, None, 10**11))
        return room.check_memory(role, parameters, device, tmp_path / "not" / "made")

    monkeypatch.setattr(platform, "release", lambda: "5.15.167.4-microsoft-standard-WSL2")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    finding, _ = verdict("trainer", 3)
    assert finding.verdict == "FAIL" and "3.6 GB of memory" in finding.text and ".wslconfig" in finding.remedy
    finding, mapped = verdict("trainer", 4)
    assert (finding.verdict, mapped) == ("ok", 16 * 135_000_000) and "outer state: disk" in finding.text
    assert verdict("trainer", 6)[1] == 0 and verdict("inference", 3)[0].verdict == "ok"
    assert "--device cpu" in verdict("inference", 64, 10**9, None)[0].remedy


def test_a_dithered_run_is_judged_with_its_verifying(tmp_path, monkeypatch):
    def verdicts(role, host, disk, verifying=False):
        monkeypatch.setattr(memory.Room, "here", lambda *_: memory.Room(host * 10**9, None, disk * 10**9))
        monkeypatch.setattr(room.shutil, "disk_usage", lambda _: SimpleNamespace(free=disk * 10**9))
        finding, mapped = room.check_memory(role, 10**9, "cpu", tmp_path, DITHERED, verifying)
        return finding.verdict, room.check_disk(role, 10**9, tmp_path, mapped, DITHERED, verifying).verdict

    assert verdicts("trainer", 20, 26) == ("ok", "ok")  # a gated trainer needs 62 GB of disk
    assert verdicts("trainer", 20, 26, verifying=True) == ("FAIL", "FAIL")
    assert verdicts("trainer", 24, 70, verifying=True) == ("ok", "ok")
    assert [verdicts("bootstrap", 3, disk, verifying=True)[1] for disk in (35, 37)] == ["FAIL", "ok"]
    assert verdicts("verifier", 3, 45) == ("ok", "warn")
    assert verdicts("verifier", 16, 45) == ("ok", "ok")  # its state is in memory
    assert verdicts("bootstrap", 1, 60, verifying=True)[0] == verdicts("verifier", 1, 60)[0] == "FAIL"


@pytest.mark.parametrize(("free", "verdict"), [(10e9, "FAIL"), (30e9, "warn"), (100e9, "ok")])
def test_too_little_disk(tmp_path, monkeypatch, free, verdict):
    monkeypatch.setattr(room.shutil, "disk_usage", lambda _: SimpleNamespace(free=int(free)))
    finding = room.check_disk("trainer", 10**9, tmp_path / "not" / "made")
    assert finding.verdict == verdict and bool(finding.remedy) == (verdict != "ok")


def test_a_version_out_of_range(monkeypatch):
    real = machine.metadata.version
    monkeypatch.setattr(
        machine.metadata, "version", lambda name: "1.1.9" if name == "hivemind" else real(name)
    )
    finding = machine.check_versions()
    assert (finding.verdict, finding.remedy) == ("FAIL", "pip install 'hivemind==1.1.12'")


def test_a_gpu_that_torch_does_not_see(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(machine.shutil, "which", lambda name: name == "nvidia-smi")
    assert [machine.check_gpu(name)[0].verdict for name in (None, "cpu", "cuda:99")] == ["warn", "ok", "FAIL"]


def test_kernels_that_fail_their_check(monkeypatch):
    monkeypatch.setattr(backend, "preferred", lambda _: "broken")
    assert machine.check_kernels(torch.device("cpu")).verdict == "warn"
