"""What a restarted bootstrap remembers, and what its owner can still do after revoking its code."""

from dataclasses import replace

import pytest

from pulse_peers.bootstrap_flags import recall, remember
from pulse_swarm.errors import PulseError
from pulse_swarm.net.options import Options
from pulse_swarm.node.config import read_join, read_join_to_look
from pulse_swarm.node.flags import network_options
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.joincode import JoinCode
from pulse_swarm.storage.home import Home
from tests.protocol.parts import invite, key, make_run

PUBLIC = network_options(["/ip4/0.0.0.0/tcp/4001"], ["/dns4/example.org/tcp/4001"], False, "1MB", None, False)
RUN = make_run()


@pytest.fixture
def home(tmp_path):
    with (home := Home(tmp_path)).locked():
        code = JoinCode(RUN.id, (PUBLIC.announce[0].of(home.identity().id),), invite(RUN))
        home.join_file.write_text(code.encode())
    return home


def test_a_restart_without_flags_keeps_a_public_bootstrap_public(home):
    with pytest.raises(PulseError, match="give --listen and --announce as before"):
        recall(home, Options())  # a folder with no record of its flags
    remember(home, PUBLIC)
    assert recall(home, Options()) == PUBLIC
    assert recall(home, Options(max_upload=5e4)) == replace(PUBLIC, max_upload=5e4)
    loopback = network_options(["/ip4/127.0.0.1/tcp/0"], None, False, None, None)
    assert recall(home, loopback) == loopback


@pytest.mark.parametrize("name", ["", "join.txt"])
def test_the_owner_can_look_after_revoking_the_folders_code(home, name):
    chain, looker, join = Chain(RUN), key("looker").id, str(home.path / name)
    chain.revoked.add(read_join(join).invite.ticket.key)

    def refusal():
        return chain.refusal(looker, read_join_to_look(join).invite.pass_for(RUN.id, looker), "inference")

    assert "revoked" in refusal()
    home.owner_key.write_bytes(key("owner").to_libp2p())
    assert refusal() is None
