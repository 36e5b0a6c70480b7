"""Runs the checks in the order in which a peer would meet them, and shows each as it ends."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from pulse_peers.monitor.doctor import machine, room, run_checks
from pulse_peers.monitor.doctor.findings import Finding
from pulse_peers.terminal import plain_console
from pulse_swarm.errors import PulseError
from pulse_swarm.net.options import Options
from pulse_swarm.net.transport.interfaces import for_udp, spare_udp_port
from pulse_swarm.net.transport.rpc import Client
from pulse_swarm.node.flags import split_devices
from pulse_swarm.node.process import compute
from pulse_swarm.protocol.invites import Grant
from pulse_swarm.protocol.joincode import JoinCode
from pulse_swarm.protocol.requests import PROTOCOL_NUMBER, Hello
from pulse_swarm.protocol.spec import Run
from pulse_swarm.storage.home import Home, HomeInUse


@dataclass(frozen=True)
class PlannedPeer:
    """The peer that is to be started."""

    code: JoinCode | None
    role: str
    home: Path | None
    device: str | None
    port: int | None


class Doctor:
    def __init__(self, peer: PlannedPeer) -> None:
        self._peer, self._console = peer, plain_console()
        self._devices: Sequence[str | None] = [peer.device]
        if peer.device and peer.role == "trainer":
            self._devices = split_devices(peer.device)
        self._running = False
        self._verifying = False  # the run has named it as a verifier, which it does beside its own role
        self.verdicts: Counter[str] = Counter()

    def _show(self, *findings: Finding) -> None:
        for finding in findings:
            self.verdicts[finding.verdict] += 1
            self._console.print(finding.render())

    async def examine(self) -> Counter[str]:
        peer = self._peer
        self._show(machine.check_versions())
        run = await self._check_network()
        working = peer.role != "bootstrap" and all([await self._check_device(n) for n in self._devices])
        if run and run.spec.model.revision and (peer.role != "bootstrap" or self._verifying):
            self._show(
                await compute(run_checks.check_model_access, run.spec.model.name, run.spec.model.revision)
            )
        if run and peer.home:
            self._check_room(run, peer.home, working)
        else:
            reason = "they need an answer from the run" if peer.code else "give JOIN for these"
            self._show(Finding("skip", "the rest", f"clock, inbound, memory and disk: {reason}"))
        return self.verdicts

    async def _check_device(self, name: str | None) -> bool:
        finding, device = await compute(machine.check_gpu, name, self._peer.role == "trainer")
        self._show(finding)
        if device is None or finding.verdict == "FAIL":
            return False
        self._show(await compute(machine.check_kernels, device))
        return True

    def _check_room(self, run: Run, home: Path, has_device: bool) -> None:
        role, parameters, peers = self._peer.role, run.spec.model.parameters, len(self._devices)
        exchange, mapped = run.spec.exchange, 0
        holds_model = self._verifying if role == "bootstrap" else has_device
        for index, device in enumerate(self._devices if holds_model else ()):
            verifying = self._verifying and not index
            finding, own = room.check_memory(role, parameters, device, home, exchange, verifying, peers)
            mapped += 0 if self._running else own  # a running peer's are already off what is free
            held = self._running and finding.verdict == "FAIL"
            self._show(replace(finding, verdict="warn", remedy="your peer holds some") if held else finding)
        self._show(room.check_disk(role, peers * parameters, home, mapped, exchange, self._verifying))

    def _take_home(self, stack: AsyncExitStack) -> Home:
        """The peer's own home if it is free, since a used invite admits only that identity. Else a temporary one."""
        code, path = self._peer.code, self._peer.home
        if code and path:
            try:
                if (home := Home(path)).exists():
                    stack.enter_context(home.locked())
                    home.run(code.run)
                    home.identity()
                    return home
            except HomeInUse:
                self._running = True
                self._show(
                    Finding("ok", "home", f"a peer is running in {path}; a second one needs its own --home")
                )
            except (PulseError, OSError) as error:
                self._show(Finding("FAIL", "home", str(error), "put that right, or name another --home"))
        home = Home(Path(stack.enter_context(TemporaryDirectory(prefix="pulse-swarm-"))))
        stack.enter_context(home.locked())
        return home

    async def _check_network(self) -> Run | None:
        code, role = self._peer.code, self._peer.role
        async with AsyncExitStack() as stack:
            home = self._take_home(stack)
            try:
                from pulse_swarm.net.transport.daemon import Daemon

                udp = for_udp([spare_udp_port()]) if code and not code.is_loopback else []
                daemon = Daemon(home.key, [], Options(), server=False, udp=udp)
                stack.push_async_callback(daemon.stop)
                await daemon.start()
            except Exception as error:  # a broken install can raise anything
                remedy = "pip install --force-reinstall --no-deps hivemind==1.1.12, on Linux or macOS"
                self._show(Finding("FAIL", "daemon", machine.first_line(error), remedy))
                return None
            self._show(Finding("ok", "daemon", "Hivemind's libp2p daemon starts"))
            if code is None:
                return None
            from pulse_peers.monitor.doctor import network

            need: Grant | None = None if self._running else "trainer" if role == "trainer" else "inference"
            shown = code.invite.pass_for(code.run, home.identity().id) if code.invite else None
            client = Client(
                daemon.open_stream, Hello(protocol=PROTOCOL_NUMBER, run=code.run, shown=shown, need=need)
            )
            stack.callback(client.close)
            visits = await asyncio.gather(
                *(network.visit(address, code, daemon, client) for address in code.addresses)
            )
            good = next((visit for visit in visits if visit.run), None)
            for visit in visits:  # one bootstrap is enough
                self._show(
                    replace(visit.finding, verdict="warn") if good and not visit.run else visit.finding
                )
            if not (good and (run := good.run) and (server := good.address.peer)):
                return None
            self._show(await run_checks.check_run(run, server, client), network.check_clock(good))
            if role == "trainer" and run.spec.task:
                self._show(await run_checks.check_rewards(run.spec.task, server, client))
            own = (Home(self._peer.home) if self._running and self._peer.home else home).identity().id
            if run.spec.verifiers or run.spec.slices:
                finding, named = await run_checks.check_verifiers(run, server, client, own)
                self._verifying = named and run.spec.exchange.verifies_beside(role)
                self._show(finding)
            must_be_reachable = role == "bootstrap" or own in run.spec.voters
            self._show(await network.check_inbound(good, client, self._peer.port, must_be_reachable))
            if daemon.udp:
                self._show(await network.check_nat(good, code, daemon, client))
            return run
