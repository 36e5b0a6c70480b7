"""A network namespace and a small disk for each peer. Runs inside namespaces of its own, with no way out."""

import ctypes
import os
import re
import subprocess
from functools import partial
from pathlib import Path

CLONE_NEWNET = 0x40000000
DISK = "size=200m"
# Each era has its own connection table (the zone) and its own ports.
ROUTER = """
flush ruleset
table ip home {{
    chain era {{ type filter hook prerouting priority -300; ct zone set {era}; }}
    chain out {{
        type nat hook postrouting priority 100
        oifname eth0 meta l4proto udp masquerade to :{port}
        oifname eth0 meta l4proto tcp masquerade to :{port}-{last}
    }}
    chain to {{
        type filter hook input priority 0
        iifname eth0 th dport 33000-{forgotten} counter drop
        iifname eth0 drop
    }}
}}
"""


def run(command):
    subprocess.run(command.split(), check=True)


def _enter(name):
    with open(f"/run/netns/{name}") as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "setns")


def build_switches():
    assert os.getpid() == 1, "run this through scripts/chaos, which makes the namespaces"
    run("mount -t tmpfs none /run")
    run("ip link set lo up")
    for switch in ("main", "aside"):
        run(f"ip link add {switch} type bridge")
        run(f"ip link set {switch} up")
    run("ip address add 10.77.0.254/24 dev main")


class Router:
    """A NAT in the namespace `name`, with the new namespace `inside` behind it."""

    def __init__(self, name, number):
        self._name, self._era, self.inside = name, 0, f"{name}-inside"
        run(f"ip netns add {self.inside}")
        run(f"ip -n {name} link add lan up type veth peer name eth0 netns {self.inside}")
        run(f"ip -n {name} address add 192.168.{number}.1/24 dev lan")
        run(f"ip -n {self.inside} address add 192.168.{number}.2/24 dev eth0")
        run(f"ip -n {self.inside} link set eth0 up")
        run(f"ip -n {self.inside} link set lo up")
        run(f"ip -n {self.inside} route add default via 192.168.{number}.1")
        self._run("tee /proc/sys/net/ipv4/ip_forward", "1")
        self.forget()

    def _run(self, command, text=None):
        words = ["ip", "netns", "exec", self._name, *command.split()]
        return subprocess.run(words, input=text, text=True, check=True, stdout=subprocess.PIPE).stdout

    def forget(self):
        self._era = self._era % 300 + 1
        port = 33000 + 100 * self._era
        self._run("nft -f -", ROUTER.format(era=self._era, port=port, last=port + 99, forgotten=port - 1))

    def turned_away(self):
        """Packets that have come for a mapping that it has forgotten."""
        return int(re.search(r"packets (\d+)", self._run("nft list ruleset"))[1])


class Host:
    def __init__(self, name, number, home: Path, behind_nat):
        self.name, self.home = name, home
        self._port = f"port{number}"
        run(f"ip netns add {name}")
        run(f"ip link add {self._port} type veth peer name eth0 netns {name}")
        run(f"ip -n {name} address add 10.77.0.{number}/24 dev eth0")
        run(f"ip -n {name} link set eth0 up")
        run(f"ip -n {name} link set lo up")
        self.plug_into("main")
        self.router = Router(name, number) if behind_nat else None
        self.listen = () if behind_nat else ("--listen", f"/ip4/10.77.0.{number}/tcp/4001")
        self.enter = partial(_enter, self.router.inside if behind_nat else name)
        home.mkdir()
        run(f"mount -t tmpfs -o {DISK} none {home}")

    def plug_into(self, switch):
        run(f"ip link set {self._port} master {switch} up")

    def fill_disk(self):
        """Leaves no free block, however much the peer has stored."""
        usage = os.statvfs(self.home)
        used = (usage.f_blocks - usage.f_bfree) * usage.f_frsize
        shrinking = subprocess.run(["mount", "-o", f"remount,size={used}", self.home], capture_output=True)
        if shrinking.returncode:  # the peer wrote in between
            self.fill_disk()

    def free_disk(self):
        run(f"mount -o remount,{DISK} {self.home}")

    def stored_bytes(self):
        usage = os.statvfs(self.home)
        return (usage.f_blocks - usage.f_bfree) * usage.f_frsize
