"""Whether this volunteer has the run's rewards."""

from pulse_peers.monitor.doctor.findings import Finding
from pulse_swarm.errors import PulseError
from pulse_swarm.net.transport.rpc import Client, printable
from pulse_swarm.node.process import compute
from pulse_swarm.protocol.requests import Chunk, GetChunk
from pulse_swarm.protocol.spec import TaskSpec
from pulse_swarm.tasks.data.task_file import packages_in
from pulse_swarm.tasks.rewards.scoring import is_installed, load_scorers


async def check_rewards(task: TaskSpec, hub: bytes, client: Client) -> Finding:
    packages = {}
    if not all(map(is_installed, task.rewards)):  # the task file's first line names their packages
        start = await client.attempt(hub, GetChunk(payload=task.examples, index=0, insist=True), Chunk)
        packages = packages_in(start.data) if start else {}
    try:
        await compute(load_scorers, task.rewards, packages)
    except PulseError as error:
        return Finding("FAIL", "rewards", str(error))
    return Finding("ok", "rewards", "you have " + printable(", ".join(one.name for one in task.rewards)))
