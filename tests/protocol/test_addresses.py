import pytest

from pulse_swarm.protocol.addresses import Address

HERE = (
    "ip4/127.0.0.9 ip4/0.0.0.0 ip4/169.254.0.1 ip6/:: ip6/::1 ip6/::ffff:127.0.0.1 ip6/fe80::1 ip4/224.0.0.1"
)
HERE += " dns4/LOCALHOST dns/localhost. dns/a.localhost dns4/127.0.0.1 dns4/127.1 dns4/0x7f000001 dns/."
ELSEWHERE = (
    "ip4/203.0.113.7 ip4/192.168.1.2 ip6/2001:db8::1 dns4/example.org dns/localhost.example.org. dns/pc1"
)


@pytest.mark.parametrize("host", HERE.split() + ELSEWHERE.split())
def test_no_spelling_of_the_own_machine_is_elsewhere(host):
    assert Address.parse(f"/{host}/tcp/4001").is_elsewhere == (host in ELSEWHERE.split())
