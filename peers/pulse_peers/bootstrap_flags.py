"""A bootstrap remembers its network flags, so that a restart without them does not take the run off the internet."""

from dataclasses import replace

from pulse_swarm.errors import PulseError
from pulse_swarm.net.options import Options
from pulse_swarm.node.config import read_join
from pulse_swarm.protocol.addresses import Address
from pulse_swarm.protocol.wire import Count, Message, Text
from pulse_swarm.storage.home import Home

RECORD = "flags"
ON_LOOPBACK = "--listen /ip4/127.0.0.1/tcp/0"


class BootstrapFlags(Message):
    listen: tuple[Text, ...]
    announce: tuple[Text, ...] = ()
    upnp: bool = False
    direct_links: bool = True
    max_upload: float | None = None
    max_disk: Count | None = None


def remember(home: Home, options: Options) -> None:
    if options.listen:
        addresses = {name: tuple(map(str, getattr(options, name))) for name in ("listen", "announce")}
        flags = BootstrapFlags.model_validate(vars(options) | addresses)
        if flags != home.load(RECORD, BootstrapFlags):
            home.save(RECORD, flags)


def recall(home: Home, given: Options) -> Options:
    """With --listen, just the flags that are given. Without, those of the last start fill in for the rest."""
    if given.listen is not None or not home.exists():
        return given
    flags = home.load(RECORD, BootstrapFlags)
    if flags is None:
        if _was_public(home):
            raise PulseError(
                f"{home.join_file} has public addresses, which a start without --listen would replace; give "
                f"--listen and --announce as before, and they are remembered (or, for this machine only, {ON_LOOPBACK})"
            )
        return given
    return replace(
        given,
        listen=tuple(map(Address.parse, flags.listen)),
        announce=given.announce or tuple(map(Address.parse, flags.announce)),
        upnp=given.upnp or flags.upnp,
        direct_links=given.direct_links and flags.direct_links,
        max_upload=given.max_upload or flags.max_upload,
        max_disk=given.max_disk or flags.max_disk,
    )


def _was_public(home: Home) -> bool:
    try:
        return not read_join(str(home.path)).is_loopback
    except PulseError:  # there is no code yet, or a damaged one
        return False
