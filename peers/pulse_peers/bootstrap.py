"""The bootstrap, through which others join. It passes on payloads, and by default also votes and verifies."""

import logging
from contextlib import nullcontext, suppress
from pathlib import Path

from pulse_peers import bootstrap_flags
from pulse_swarm.concurrency import Notice
from pulse_swarm.disk import write_atomically
from pulse_swarm.errors import PulseError
from pulse_swarm.net.options import Options
from pulse_swarm.node.config import PeerConfig, read_join
from pulse_swarm.protocol.addresses import Address
from pulse_swarm.protocol.identity import peer_name
from pulse_swarm.protocol.invites import Invite
from pulse_swarm.protocol.joincode import JoinCode
from pulse_swarm.storage.home import PRIVATE, Home
from pulse_swarm.telemetry.metrics import Metrics

log = logging.getLogger(__name__)

OPEN_UP = "--listen /ip4/0.0.0.0/tcp/4001 --announce /ip4/YOUR_PUBLIC_IP/tcp/4001"
UNNAMED = (
    "peers use this bootstrap only once the organiser has run: pulse-swarm amend RUN_DIR --bootstraps {}"
)


def _starting_code(home: Home, join: JoinCode | None, options: Options) -> JoinCode:
    """The founding bootstrap makes its own code; a further one keeps the code that it joined with."""
    listen = options.listen or (Address("ip4", "127.0.0.1", 0),)
    loopback = all(address.is_loopback for address in listen)
    if options.listen == ():
        raise PulseError("a bootstrap has to listen; give --listen an address")
    if any(not address.port or address.is_loopback != loopback for address in options.announce):
        raise PulseError(f"--announce needs a port, and a --listen that it can reach, as in: {OPEN_UP}")
    run = home.run() if home.exists() else None
    invite = home.load("invite", Invite)
    if join is None and run and invite:
        return JoinCode(run.id, tuple(address.of(home.identity().id) for address in listen), invite)
    if join is None and not home.join_file.exists():
        raise PulseError(
            f"{home.path} is not a run folder; make one with `pulse-swarm init`, or give --join to add a "
            "bootstrap to a run"
        )
    if join is None and run is None and home.owner_key.exists():
        raise PulseError(
            f"{home.path} is a backup, with no log; rebuild the voter with `pulse-swarm recover {home.path}`"
        )
    code = join or read_join(str(home.join_file))
    if code.is_loopback != loopback:
        remedy = "leave --listen out" if code.is_loopback else f"give {OPEN_UP}"
        raise PulseError(f"a further bootstrap must listen where the run's peers can reach it; {remedy}")
    return code


async def bootstrap(folder: Path, join: JoinCode | None, options: Options, metrics: Metrics) -> None:
    home = Home(folder)
    given, options = options, bootstrap_flags.recall(home, options)
    code = _starting_code(home, join, options)
    from pulse_swarm.hosting.host import RewardHost
    from pulse_swarm.net.rollouts import pass_requests_on
    from pulse_swarm.node.averager import SparseAverager

    async with PeerConfig(code, folder, options, metrics).join("bootstrap") as swarm:
        chain, mesh, me = swarm.chain, swarm.mesh, swarm.identity.id
        SparseAverager(swarm).overhear_offers()
        pass_requests_on(swarm)
        swarm.spawn(RewardHost(swarm).open_present_task())
        if not mesh.own_addresses():
            raise PulseError("this machine has no address but loopback; name the public one with --announce")
        log.info("bootstrap %s of run %s, at round %d", peer_name(me), swarm.run.id.hex()[:12], chain.round)
        if code.is_loopback:
            log.info("only this machine can join; to let others in, add: %s", OPEN_UP)
        elif options.direct_links:
            log.info(
                "for peers behind NAT to link directly, open port %d for UDP too",
                mesh.own_addresses()[0].port,
            )
        if options != given:
            log.info("listening as at the last start; give --listen to change that")
        bootstrap_flags.remember(home, options)
        unnamed = Notice("the organiser has named this bootstrap")
        written, round = None, chain.round
        while True:
            unnamed.set(None if mesh.is_server(me) else UNNAMED.format(peer_name(me)))
            addresses = [address.of(me) for address in mesh.own_addresses()] + mesh.entry_addresses()
            text = JoinCode(code.run, tuple(addresses), code.invite).encode()
            if text != written and addresses:
                with suppress(OSError) if written else nullcontext():  # a full disk must not stop a voter
                    write_atomically(home.join_file, f"{text}\n".encode(), PRIVATE)
                    log.info("the join code is in %s", home.join_file)
                    written = text
            for commit in swarm.history.commits(max(round, chain.round - 16)):
                size = sum(entry.payload.size for entry in commit.entries)
                log.info("round %d: %d contributions, %.2f MB", commit.round, len(commit.entries), size / 1e6)
                traffic = swarm.client.traffic
                metrics.write(
                    "commit", round=commit.round, sent_bytes=traffic.sent, received_bytes=traffic.received
                )
            round = chain.round
            swarm.presence.update(state="ready", round=round)
            await swarm.changed.wait(1)
