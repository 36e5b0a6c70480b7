"""Whether enough of a run's verifiers are up to seal its rounds."""

from pulse_peers.monitor.doctor.findings import Finding
from pulse_swarm.net.discovery.roster import Members
from pulse_swarm.net.transport.rpc import Client, PeerFailure, printable
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.requests import GetLog, GetRoster, Head, Heartbeat, LogPage, Roster
from pulse_swarm.protocol.spec import Run
from pulse_swarm.protocol.wire import BadMessage


async def check_verifiers(run: Run, hub: bytes, client: Client, own: bytes) -> tuple[Finding, bool]:
    """Also says whether the run names the peer `own` as one."""
    try:
        chain = await _read_log(run, hub, client)
        roster = await client.call(hub, GetRoster(), Roster)
        paused = (await client.call(hub, Heartbeat(presence=None), Head)).paused or ""
    except (PeerFailure, BadMessage) as error:
        text = f"the bootstrap did not say which are up: {printable(str(error))}"
        return Finding("skip", "verifiers", text), own in run.spec.verifiers
    members, named = Members(chain), set(chain.verifiers) - chain.revoked
    for signed in roster.peers:
        members.add(signed)
    up = named.intersection(signed.signer for signed in members.present())
    needed = len(named) // 2 + 1
    # A roster lists a peer for 30 s after it has died, and a voter that waits for a seal notices sooner.
    overdue = "verifiers are up" in paused
    text = (
        printable(paused)
        if overdue
        else f"{len(up)} of {len(named)} verifiers are up, and a seal needs {needed}"
    )
    text += "; this peer is one" if own in named else ""
    if chain.ended or (len(up) >= needed and not overdue):
        return Finding("ok", "verifiers", text), own in named
    remedy = "start this peer" if own in named - up else "tell the organiser; no round is sealed meanwhile"
    return Finding("warn", "verifiers", text, remedy), own in named


async def _read_log(run: Run, hub: bytes, client: Client) -> Chain:
    """The owner may have named other verifiers in any round."""
    chain = Chain(run)
    while True:
        page = await client.call(hub, GetLog(after=chain.round), LogPage, 30)
        for certificate in page.certificates:
            chain.check(certificate)
            chain.extend(certificate.commit)
        if not (page.more and page.certificates):
            return chain
