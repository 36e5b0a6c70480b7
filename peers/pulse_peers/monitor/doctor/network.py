"""Checks of the way to a run: each bootstrap, the invite, the clock, whether others can dial us, and the NAT."""

import asyncio
import errno
import socket
import time
from contextlib import ExitStack
from dataclasses import dataclass

import psutil

from pulse_peers.monitor.doctor.findings import Finding
from pulse_swarm.errors import PulseError
from pulse_swarm.net.discovery.clock import MAX_SKEW_SECONDS
from pulse_swarm.net.discovery.reach import ask_to_dial
from pulse_swarm.net.nat.locating import locate
from pulse_swarm.net.transport.daemon import DIAL_SECONDS, Daemon
from pulse_swarm.net.transport.rpc import Client, PeerFailure, ProtocolMismatch, Refused, printable
from pulse_swarm.protocol.addresses import Address
from pulse_swarm.protocol.joincode import JoinCode
from pulse_swarm.protocol.requests import Welcome
from pulse_swarm.protocol.spec import Run

NEW_CODE = "ask the organiser for a new join code"


@dataclass(frozen=True)
class Visit:
    """What came of contacting the bootstrap at one of the join code's addresses."""

    address: Address
    finding: Finding
    run: Run | None = None
    offset: float = 0.0  # of its clock ahead of ours
    round_trip: float = 0.0


async def _port_trouble(address: Address) -> tuple[str, str] | None:
    """Why no TCP connection can be made, and the remedy."""
    family = {"4": socket.AF_INET, "6": socket.AF_INET6}.get(address.family[-1], socket.AF_UNSPEC)
    try:
        async with asyncio.timeout(DIAL_SECONDS):
            _, writer = await asyncio.open_connection(address.host, address.port, family=family)
    except (socket.gaierror, UnicodeError):
        return "has a name that does not resolve", "check your DNS, and the organiser's --announce"
    except OSError as error:
        if address.is_loopback:
            return "does not answer", "start the bootstrap; this join code works only on its machine"
        if isinstance(error, ConnectionRefusedError):
            return "refuses connections", "ask the organiser whether the bootstrap is running on that port"
        if isinstance(error, TimeoutError):
            return "does not answer", f"TCP port {address.port} must be open there, and let out here"
        return "cannot be routed to", "check your connection; a private or IPv6 address may not work here"
    writer.close()
    return None


async def visit(address: Address, code: JoinCode, daemon: Daemon, client: Client) -> Visit:
    def failed(text: str, remedy: str) -> Visit:
        return Visit(address, Finding("FAIL", "bootstrap", f"{address.of(None)} {text}", remedy))

    assert address.peer
    if trouble := await _port_trouble(address):
        return failed(*trouble)
    try:
        await daemon.connect(address.peer, [address])
    except PeerFailure:
        return failed("takes connections, but not as the peer that the join code names", NEW_CODE)
    try:
        spec = (await client.call(address.peer, client.hello.model_copy(update={"spec": True}), Welcome)).spec
        before = time.time()
        clock = (await client.call(address.peer, client.hello, Welcome)).clock
        after = time.time()
        if spec is None:
            raise PeerFailure("it sent no run spec")
        run = Run.open(spec, code.run)
    except ProtocolMismatch as error:
        return failed(f"speaks another protocol: {error}", "use the same release as the organiser")
    except Refused as refusal:
        return failed(
            f"refuses us: {refusal}", NEW_CODE if refusal.code == "denied" else "try again in a minute"
        )
    except PulseError as error:
        return failed(f"cannot be understood: {printable(str(error))}", NEW_CODE)
    text = f"{address.of(None)} admits us, and answers in {1000 * (after - before):.0f} ms"
    return Visit(address, Finding("ok", "bootstrap", text), run, clock - (before + after) / 2, after - before)


def check_clock(visit: Visit) -> Finding:
    if abs(visit.offset) <= MAX_SKEW_SECONDS + visit.round_trip:
        return Finding("ok", "clock", f"{abs(visit.offset):.1f} s from the bootstrap's")
    side = "behind" if visit.offset > 0 else "ahead of"
    text = f"{abs(visit.offset):.0f} s {side} the bootstrap's; the run works regardless"
    return Finding("warn", "clock", text, "turn on NTP here or there: timedatectl set-ntp true")


async def check_inbound(visit: Visit, client: Client, port: int | None, needed: bool) -> Finding:
    """Listens on the port for a moment, unless a peer already does."""
    assert visit.address.peer
    family = socket.AF_INET6 if visit.address.family.endswith("6") else socket.AF_INET
    host = ("::1" if family == socket.AF_INET6 else "127.0.0.1") if visit.address.is_loopback else ""
    tried, suggested = port or 0, port or 4001
    with ExitStack() as stack:
        try:
            listening = stack.enter_context(socket.create_server((host, tried), family=family))
            tried = listening.getsockname()[1]
        except OSError as error:
            if error.errno != errno.EADDRINUSE or port is None:
                text = f"cannot listen on port {tried}: {error.strerror}"
                return Finding("FAIL", "inbound", text, "name a --port above 1023")
        try:
            dialled = await ask_to_dial(client, visit.address.peer, tried)
        except PeerFailure as error:
            return Finding("skip", "inbound", f"the bootstrap did not try: {error}")
    seen = printable(dialled.host)
    kind, anywhere = ("ip6", "::") if ":" in seen else ("ip4", "0.0.0.0")
    flags = f"--listen /{kind}/{anywhere}/tcp/{suggested} --announce /{kind}/{seen}/tcp/{suggested}"
    if dialled.reached:
        own = {entry.address for entries in psutil.net_if_addrs().values() for entry in entries}
        hint = "" if seen in own else f"; so that others know, give the peer {flags}"
        return Finding("ok", "inbound", f"the bootstrap reaches port {tried} at {seen}{hint}")
    remedy = f"forward TCP port {suggested} to this machine, check it with --port, and give the peer {flags}"
    if needed:
        return Finding("FAIL", "inbound", f"the bootstrap cannot reach port {tried} at {seen}", remedy)
    text = f"others cannot dial {f'port {port} at ' if port else ''}{seen} over TCP"
    return Finding("warn", "inbound", text, f"none is needed; to take load off the bootstrap, {remedy}")


async def check_nat(visit: Visit, code: JoinCode, daemon: Daemon, client: Client) -> Finding:
    server = visit.address.peer
    assert server
    try:
        location = await locate(
            daemon, client, server, [entry for entry in code.addresses if entry.peer == server]
        )
    except PeerFailure as error:
        return Finding("skip", "NAT", f"no direct links: {error}")
    if location.allows_links:
        return Finding("ok", "NAT", location.describe())
    remedy = "IPv6 or an open TCP port would take load off the bootstrap"
    if location.nat == "blocked":
        remedy = f"the organiser can open UDP port {visit.address.port}, and your network must let it out"
    return Finding("warn", "NAT", location.describe(), f"none is needed; {remedy}")
