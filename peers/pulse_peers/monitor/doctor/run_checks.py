"""Checks of the run itself: that it is going on, that its verifiers are up, and that we have its model and rewards."""

from pulse_peers.monitor.doctor.findings import Finding
from pulse_peers.monitor.planning.costs import should_slice
from pulse_peers.monitor.planning.report import make_setup
from pulse_swarm.errors import PulseError
from pulse_swarm.net.discovery.roster import Members
from pulse_swarm.net.transport.rpc import Client, PeerFailure, printable
from pulse_swarm.node.process import compute
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.forks import FORKED
from pulse_swarm.protocol.requests import Chunk, GetChunk, GetLog, GetRoster, Head, Heartbeat, LogPage, Roster
from pulse_swarm.protocol.spec import Run, TaskSpec
from pulse_swarm.protocol.wire import BadMessage
from pulse_swarm.tasks.data.task_file import packages_in
from pulse_swarm.tasks.rewards.scoring import is_installed, load_scorers
from pulse_swarm.tasks.tools.loading import ENVIRONMENT, PYTHON, load_toolbox


async def check_run(run: Run, server: bytes, client: Client) -> Finding:
    text = (
        f"{run.id.hex()[:12]} on {printable(run.spec.model.name)} ({run.spec.model.parameters:,} parameters)"
    )
    head = await client.attempt(server, Heartbeat(presence=None), Head)
    if head and (trouble := head.trouble or head.paused):
        text, remedy = f"{text}, but: {printable(trouble)}", "tell the organiser; a peer that joins now waits"
        return Finding("FAIL" if trouble.startswith(FORKED) else "warn", "run", text, remedy)
    return Finding("ok", "run", text + (f", at round {head.round}" if head else ""))


def check_model_access(name: str, revision: str) -> Finding:
    from pulse_swarm.models.downloads import UnreachableError, require_access

    try:
        require_access(name, revision)
    except PulseError as error:
        return Finding("warn" if isinstance(error, UnreachableError) else "FAIL", "model", str(error))
    return Finding("ok", "model", f"you have {name}, or may download it")


async def check_rewards(task: TaskSpec, server: bytes, client: Client) -> Finding:
    all_rewards = dict.fromkeys(reward for part in task.parts for reward in part.rewards)
    rewards = [reward for reward in all_rewards if not reward.hosted and reward.name != ENVIRONMENT]
    tools = dict.fromkeys(name for part in task.parts for name in (*part.tools, part.environment) if name)
    packages = {}
    if tools.keys() - {PYTHON} or not all(
        map(is_installed, rewards)
    ):  # the task file's first line names their packages
        start = await client.attempt(server, GetChunk(payload=task.examples, index=0, insist=True), Chunk)
        packages = packages_in(start.data) if start else {}
    try:
        await compute(load_scorers, rewards, packages)
        for part in task.parts:
            await compute(load_toolbox, part.tools, part.environment, part.max_turns, packages)
    except PulseError as error:
        return Finding("FAIL", "rewards", str(error))
    names = dict.fromkeys([*(reward.name for reward in rewards), *tools])
    return Finding(
        "ok", "rewards", "you have " + printable(", ".join(names)) if names else "the organiser hosts them"
    )


async def check_verifiers(run: Run, server: bytes, client: Client, own: bytes) -> tuple[Finding, bool]:
    """Whether enough are up to seal a round and keep up with the crowd, and whether the peer `own` is one of them."""
    try:
        chain = await _read_log(run, server, client)
        roster = await client.call(server, GetRoster(), Roster)
        paused = (await client.call(server, Heartbeat(presence=None), Head)).paused or ""
    except (PeerFailure, BadMessage) as error:
        text = f"the bootstrap did not say which are up: {printable(str(error))}"
        return Finding("skip", "verifiers", text), own in run.spec.verifiers
    if chain.slices:
        return _check_holders(chain), False
    members, named = Members(chain), set(chain.verifiers) - chain.revoked
    for signed in roster.peers:
        members.add(signed)
    up = named.intersection(signed.signer for signed in members.present())
    needed = len(named) // 2 + 1
    # A roster lists a peer for 30 s after it has died, and a voter that waits for a seal notices sooner.
    overdue = "verifiers are up" in paused
    text = f"{len(up)} of {len(named)} verifiers are up, and a seal needs {needed}"
    text = printable(paused) if overdue else text
    text += "; this peer is one" if own in named else ""
    if not chain.ended and len(up) >= needed and not overdue and _should_slice(chain):
        text += f", but {len(chain.contributors)} trainers' contributions would slow rounds even on a link of 1 Gbit/s"
        remedy = "the organiser can check with `pulse-swarm plan`, and run `pulse-swarm amend --verifiers trainers`"
        return Finding("warn", "verifiers", text, remedy), own in named
    if chain.ended or (len(up) >= needed and not overdue):
        return Finding("ok", "verifiers", text), own in named
    remedy = "start this peer" if own in named - up else "tell the organiser; no round is sealed meanwhile"
    return Finding("warn", "verifiers", text, remedy), own in named


def _should_slice(chain: Chain) -> bool:
    """By what `plan` assumes of links and steps."""
    spec = chain.run.spec
    known = {"parameters": spec.model.parameters, "inner_steps": spec.settings.inner_steps}
    return spec.can_be_sliced and should_slice(
        make_setup(known | {"trainers": max(1, len(chain.contributors))})
    )


def _check_holders(chain: Chain) -> Finding:
    version = chain.base
    text = f"{len(version.holders) if version else 0} trainers hold the outer step, in {chain.slices} slices"
    if (
        version
        and chain.contributors
        and chain.slices == len(version.missed) > 0
        and version.round > chain.fresh.round + 1
    ):
        remedy = "if that lasts, the holders cannot reach each other or differ; their logs say which"
        return Finding("warn", "verifiers", f"{text}, and all missed round {version.round}", remedy)
    return Finding("ok", "verifiers", text)


async def _read_log(run: Run, server: bytes, client: Client) -> Chain:
    """The owner may have named other verifiers in any round."""
    chain = Chain(run)
    while True:
        page = await client.call(server, GetLog(after=chain.round), LogPage, 30)
        for certificate in page.certificates:
            chain.check(certificate)
            chain.extend(certificate.commit)
        if not (page.more and page.certificates):
            return chain
