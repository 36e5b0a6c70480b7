"""What every joining command is given: a join code, a home and network options."""

import os
import secrets
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import platformdirs

from pulse_swarm.errors import PulseError
from pulse_swarm.net.options import Options
from pulse_swarm.protocol.invites import Grant, Invite
from pulse_swarm.protocol.joincode import JoinCode
from pulse_swarm.protocol.presence import Role
from pulse_swarm.storage.home import Home, read_key
from pulse_swarm.telemetry.metrics import Metrics
from pulse_swarm.text import decode_text

if TYPE_CHECKING:
    from pulse_swarm.node.swarm import Swarm

MAX_CODE_BYTES = 1 << 16


def read_join(text: str) -> JoinCode:
    """JOIN is a code, a file that holds one, or a run folder."""
    path = Path(text).expanduser() if text.startswith("~/") else Path(text)
    try:
        exists = bool(text) and path.exists()
    except (OSError, ValueError):  # a code is too long for a file name
        exists = False
    if not exists:
        return JoinCode.parse(text)
    if path.is_dir():
        path = Home(path).join_file
        if not path.exists():
            raise PulseError(f"{path} does not exist yet; `pulse-swarm bootstrap {text}` writes it")
    with path.open("rb") as file:
        data = file.read(MAX_CODE_BYTES)
    try:
        return JoinCode.parse(decode_text(data, errors="replace"))
    except PulseError as error:
        raise PulseError(f"{path}: {error}") from None


def named_home(text: str) -> Home | None:
    """A bootstrap's folder, if JOIN is one or the join.txt in one."""
    path = Path(os.path.expanduser(text))
    home = Home(path if os.path.isdir(path) else path.parent)
    return home if path in (home.path, home.join_file) and home.exists() else None


def read_join_to_look(text: str, grant: Grant = "inference") -> JoinCode:
    """Beside the owner's key it makes an invite of its own, since the one in join.txt may have been revoked."""
    code, home = read_join(text), named_home(text)
    if home is None or not os.access(home.owner_key, os.R_OK):
        return code
    invite = Invite.issue(read_key(home.owner_key), code.run, secrets.token_bytes(16), grant, 1)
    return replace(code, invite=invite)


def default_home(code: JoinCode, name: str) -> Path:
    return platformdirs.user_data_path("pulse-swarm") / code.run.hex()[:12] / name


@dataclass(frozen=True)
class PeerConfig:
    code: JoinCode
    home: Path | None  # None is a throwaway identity
    options: Options = field(default_factory=Options)
    metrics: Metrics = field(default_factory=Metrics)

    @asynccontextmanager
    async def join(self, role: Role | None) -> AsyncIterator["Swarm"]:
        with ExitStack() as stack:
            stack.enter_context(self.metrics.opened())
            # Hivemind takes seconds to import, and bad input should fail before that.
            from pulse_swarm.node.duties import start_duties
            from pulse_swarm.node.joining import join
            from pulse_swarm.node.way_in import keep_join_file

            home = self.home or Path(stack.enter_context(TemporaryDirectory(prefix="pulse-swarm-")))
            async with join(self.code, Home(home), role, self.options) as swarm:
                if role:
                    start_duties(swarm, self.metrics)
                if role and role != "bootstrap":
                    swarm.spawn(keep_join_file(swarm, self.code))
                yield swarm


def peer_config(join: str, home: Path | None, name: str, options: Options, metrics: Metrics) -> PeerConfig:
    code = read_join(join)
    if code.is_loopback and (
        options.upnp or not all(address.is_loopback for address in options.listen or ())
    ):
        raise PulseError(
            "this join code is for one machine only, so the peer stays on loopback; drop --listen and --upnp"
        )
    return PeerConfig(code, home or default_home(code, name), options, metrics)
