"""From a join code to a running Swarm, and back out with nothing left behind."""

import asyncio
import errno
import random
import resource
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial

from pulse_swarm.concurrency import cancel_all, retry
from pulse_swarm.errors import PulseError
from pulse_swarm.net.options import Options
from pulse_swarm.net.transport.daemon import Daemon
from pulse_swarm.net.transport.interfaces import for_udp
from pulse_swarm.net.transport.rpc import Client, PeerFailure, ProtocolMismatch, Refused
from pulse_swarm.node.swarm import Swarm
from pulse_swarm.protocol.addresses import Address
from pulse_swarm.protocol.forks import ForkRecord
from pulse_swarm.protocol.invites import Grant
from pulse_swarm.protocol.joincode import JoinCode
from pulse_swarm.protocol.presence import Role
from pulse_swarm.protocol.requests import PROTOCOL_NUMBER, Hello, Welcome
from pulse_swarm.protocol.spec import Run
from pulse_swarm.protocol.wire import Count, Message
from pulse_swarm.storage.history import History
from pulse_swarm.storage.home import FORK, Home

CONTACT_SECONDS = 15.0
PORTS = range(20000, 32000)  # below the ports that outgoing connections take


class Unreachable(PulseError):
    """No bootstrap answered a first join. One may later."""


class Listening(Message):
    port: Count


def _is_taken(address: Address) -> bool:
    """Any other reason not to listen there is for the daemon to report."""
    try:
        with socket.socket(socket.AF_INET6 if address.family == "ip6" else socket.AF_INET) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((address.host, address.port))
    except OSError as error:
        return error.errno == errno.EADDRINUSE
    return False


async def _start_daemon(
    stack: AsyncExitStack, home: Home, code: JoinCode, role: Role | None, options: Options
) -> Daemon:
    """Port 0 means the home's own port, which it keeps, so that join codes and remembered peers stay good."""
    chosen = options.listen if role else ()
    if chosen is None:
        chosen = (Address("ip4", "127.0.0.1" if code.is_loopback else "0.0.0.0", 0),)

    def is_free(port: int) -> bool:
        return not any(_is_taken(replace(address, port=port)) for address in chosen if not address.port)

    async def start(port: int) -> Daemon:
        listen = [replace(address, port=address.port or port) for address in chosen]
        # A bootstrap's UDP port is its reflector's. A daemon that gets either port starts without a word.
        links = options.direct_links and role != "bootstrap" and not any(map(_is_taken, listen))
        udp = for_udp(listen) if links and not code.is_loopback else []
        daemon = Daemon(home.key, listen, options, role == "bootstrap" or bool(options.listen), udp)
        stack.push_async_callback(daemon.stop)
        await daemon.start()
        return daemon

    if all(address.port for address in chosen):
        return await start(0)
    kept = home.load("port", Listening)
    if kept and role == "bootstrap":
        return await start(kept.port)
    for port in filter(is_free, ([kept.port] if kept else []) + random.SystemRandom().sample(PORTS, 200)):
        if not kept or port != kept.port:
            home.save("port", kept := Listening(port=port))
        try:
            return await start(port)
        except PulseError:
            if is_free(port):  # else another program took it while the daemon was starting
                raise
    raise PulseError(f"found no free port from {PORTS[0]} to {PORTS[-1]}; name one with --listen")


async def _first_contact(code: JoinCode, daemon: Daemon, client: Client) -> Run:
    """Get the run spec from whichever address answers first."""

    async def greet(address: Address) -> Run:
        assert address.peer
        try:
            await daemon.connect(address.peer, [address])
            welcome = await client.call(address.peer, client.hello.model_copy(update={"spec": True}), Welcome)
        except ProtocolMismatch as error:
            raise PulseError(f"the bootstrap refuses us: {error}") from None
        except Refused as error:
            if error.code == "denied":
                raise PulseError(f"{error}; ask the organiser for a new join code") from None
            raise
        if welcome.spec is None:
            raise PeerFailure("it sent no run spec")
        return Run.open(welcome.spec, code.run)

    tasks = [asyncio.create_task(retry(partial(greet, address), PeerFailure)) for address in code.addresses]
    refusal = None
    try:
        with suppress(TimeoutError):
            for greeting in asyncio.as_completed(tasks, timeout=CONTACT_SECONDS):
                try:
                    return await greeting
                except PulseError as error:
                    refusal = error
    finally:
        await cancel_all(tasks)
    where = ", ".join(str(address.of(None)) for address in code.addresses)
    hint = "this code works only on the organiser's machine" if code.is_loopback else "its port must be open"
    raise refusal or Unreachable(f"no bootstrap answers at {where}; check that it is running ({hint})")


@asynccontextmanager
async def join(
    code: JoinCode, home: Home, role: Role | None, options: Options | None = None
) -> AsyncIterator[Swarm]:
    """A first join needs a bootstrap to answer; a peer that has been in the run starts without one."""
    options = options or Options()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 8192 if hard < 0 else min(hard, 8192)), hard))
    async with AsyncExitStack() as stack:
        stack.enter_context(home.locked())
        peer, run = home.identity().id, home.run(code.run)
        daemon = await _start_daemon(stack, home, code, role, options)
        need: Grant | None = "trainer" if role == "trainer" else "inference" if role else None
        shown = code.invite.pass_for(code.run, peer) if code.invite else None
        client = Client(
            daemon.open_stream, Hello(protocol=PROTOCOL_NUMBER, run=code.run, shown=shown, need=need)
        )
        stack.callback(client.close)
        if run is None:
            run = await _first_contact(code, daemon, client)
            home.save("spec", run.signed)
        if (fork := home.load(FORK, ForkRecord)) and fork.given_up:
            home.set_log_aside()
            home.remove(FORK)
        history = History(home.log, run)
        stack.callback(history.close)
        swarm = Swarm(code, home, role, options, daemon, client, history)
        stack.push_async_callback(swarm.stop)
        try:
            await swarm.start()
            yield swarm
        except asyncio.CancelledError:
            if swarm.failure is None:
                raise
            if task := asyncio.current_task():
                task.uncancel()
            raise swarm.failure from None
