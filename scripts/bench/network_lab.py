"""A small internet in network namespaces: one server, and homes behind NATs on shaped links."""

import asyncio
import ctypes
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

from network_wire import Wire

from pulse_swarm.errors import PulseError

UP, DOWN, SERVER = 20, 100, 200  # Mbit/s
ROUND_TRIP = 0.1  # seconds, in the parts that have delay
SUBNET = "198.18.0"  # reserved for benchmarks
SERVER_IP = f"{SUBNET}.1"
SERVER_IP6 = "2001:db8::1"  # reserved for documentation
# What a router does to the port: keeps it, changes it alike for all destinations, or picks one for each.
NATS = {
    "keeping": "masquerade",
    "shifting": "meta l4proto udp masquerade to :40000; oifname wan masquerade",
    "random": "masquerade fully-random",
}
REPLY_SECONDS = 900
_TOOLS = {"ip": "iproute2", "tc": "iproute2", "nft": "nftables", "unshare": "util-linux", "mount": "mount"}
_UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
_CLONE_NEWNET = 0x40000000
Work = Callable[..., Coroutine[Any, Any, None]]
_ROUTER = """
table ip nat {{
    chain out {{ type nat hook postrouting priority 100; oifname wan {nat}; }}
}}
table inet firewall {{
    chain to {{ type filter hook input priority 0; iifname wan meta nfproto ipv4 ct state new,invalid drop; }}
    chain through {{ type filter hook forward priority 0; iifname wan ct state new,invalid drop; }}
}}
"""
_wires: list[Wire] = []


def check() -> None:
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    if missing := sorted({package for tool, package in _TOOLS.items() if not shutil.which(tool)}):
        raise PulseError(f"this benchmark needs Linux with {', '.join(missing)}; install what is missing")
    if subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode:
        raise PulseError("this user may not make namespaces; run the benchmark as root")


def isolated(command: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """The command and environment that run a program which calls `isolate`, without starting it twice."""
    return [*_UNSHARE, *command], os.environ | {"PULSE_NETWORK_LAB": "1"}


def isolate() -> None:
    """Start this program again as process 1 of new namespaces. They have no route out, and they end with
    it, however it ends."""
    if not (os.environ.get("PULSE_NETWORK_LAB") and os.getpid() == 1):
        os.execvpe("unshare", *isolated([sys.executable, *sys.argv]))
    _run("mount -t tmpfs tmpfs /run")  # where `ip netns` keeps its names


def _output(command: str, stdin: str | None = None) -> str:
    result = subprocess.run(command.split(), input=stdin, capture_output=True, text=True)
    if result.returncode:
        raise PulseError(f"`{command}` failed: {' '.join(result.stderr.split())}")
    return result.stdout


def _run(*commands: str) -> None:
    for command in commands:
        _output(command)


def _shape(device: str, megabits: int) -> str:
    return (
        f"qdisc add dev {device} root tbf rate {megabits}mbit burst {max(16, megabits // 2)}kb latency 50ms"
    )


def _attach(name: str, address: str, up: int, down: int) -> None:
    _run(f"ip netns add {name}")
    if _wires:
        _wires[0].plug(name, address)
        _run(f"ip link set {name} netns {name} name wan txqueuelen 10000")
    else:
        _run(f"ip link add {name} master internet up type veth peer name wan netns {name}")
        _run(f"tc {_shape(name, down)}")
    _run(
        f"ip -n {name} address add {address}/24 dev wan",
        f"ip -n {name} link set wan up",
        f"ip -n {name} link set lo up",
        f"tc -n {name} {_shape('wan', up)}",
    )


def _set(namespace: str, setting: str, value: object) -> None:
    _output(f"ip netns exec {namespace} tee /proc/sys/net/{setting}", str(value))


def _add_home(index: int, nat: str) -> str:
    home, router, lan = f"home{index}", f"router{index}", f"192.168.{index}"
    if nat == "none":
        _attach(home, f"{SUBNET}.{10 + index}", UP, DOWN)
        return home
    _attach(router, f"{SUBNET}.{10 + index}", UP, DOWN)
    _run(
        f"ip netns add {home}",
        f"ip -n {router} link add lan up type veth peer name eth0 netns {home}",
        f"ip -n {router} address add {lan}.1/24 dev lan",
        f"ip -n {home} address add {lan}.2/24 dev eth0",
        f"ip -n {home} link set eth0 up",
        f"ip -n {home} link set lo up",
        f"ip -n {home} route add default via {lan}.1",
    )
    if _wires:
        _run(f"tc -n {router} {_shape('lan', DOWN)}")
    _set(router, "ipv4/ip_forward", 1)
    _output(f"ip netns exec {router} nft -f -", _ROUTER.format(nat=NATS[nat]))
    return home


def build(nats: int | Sequence[str], round_trip: float = 0.0, loss: float = 0.0) -> list[str]:
    """Make the namespace `server` in place of any earlier network, and return the homes'.

    Given only a count, every second NAT picks random ports. A home whose NAT is "none" can be dialled. With delay,
    its downlink is not shaped, and nor is the server's.
    """
    while _wires:
        _wires.pop().stop()
    _run("ip -all netns delete")
    if ctypes.CDLL(None).unshare(_CLONE_NEWNET):
        raise PulseError("cannot make a network namespace")
    if round_trip or loss:
        _wires.append(Wire(round_trip / 2, loss))
    else:
        _run("ip link add internet up type bridge")
    _attach("server", SERVER_IP, SERVER, SERVER)
    kinds = [("keeping", "random")[index % 2] for index in range(nats)] if isinstance(nats, int) else nats
    homes = [_add_home(index, nat) for index, nat in enumerate(kinds)]
    for wire in _wires:
        wire.start()
    return homes


def add_ipv6(indexes: Sequence[int]) -> None:
    """Give the server and these homes IPv6, with a firewall in each router. Needs a network with no delay."""
    _run(f"ip -n server address add {SERVER_IP6}/64 dev wan nodad")
    for index in indexes:
        home, router, lan = f"home{index}", f"router{index}", f"2001:db8:{index + 1}:"
        _set(router, "ipv6/conf/all/forwarding", 1)
        _run(
            f"ip -n {router} address add 2001:db8::{10 + index}/64 dev wan nodad",
            f"ip -n {router} address add {lan}:1/64 dev lan nodad",
            f"ip -n {home} address add {lan}:2/64 dev eth0 nodad",
            f"ip -n {home} route add default via {lan}:1",
        )
    for index in indexes:
        for other in ["server", *(f"router{other}" for other in indexes if other != index)]:
            _run(f"ip -n {other} route add 2001:db8:{index + 1}::/64 via 2001:db8::{10 + index}")


def block_udp(index: int) -> None:
    """From now on the home's router drops all UDP, and tells no one."""
    _run(f"ip netns exec router{index} nft insert rule inet firewall through meta l4proto udp drop")


def limit_downlink(index: int, bytes_per_second: float) -> None:
    _run(
        f"tc -n router{index} qdisc replace dev lan root tbf rate {bytes_per_second:.0f}bps burst 16kb latency 200ms"
    )


def use_reno(home: str) -> None:
    """Of TCP's ways to pace itself, the one that loss slows most."""
    _set(home, "ipv4/tcp_congestion_control", "reno")


def enter(namespace: str) -> None:
    with open(f"/run/netns/{namespace}") as file:
        if ctypes.CDLL(None).setns(file.fileno(), _CLONE_NEWNET):
            raise PulseError(f"cannot enter the namespace {namespace}")


def _traffic(namespace: str, device: str) -> tuple[int, int]:
    counts = json.loads(_output(f"ip -n {namespace} -json -statistics link show {device}"))[0]["stats64"]
    return counts["tx"]["bytes"], counts["rx"]["bytes"]


def server_traffic() -> tuple[int, int]:
    """Bytes that the server's interface has sent and received, headers included."""
    return _traffic("server", "wan")


def received(home: str) -> int:
    return _traffic(home, "eth0")[1]


def judge(claim: str, met: bool) -> bool:
    print(f"{'met' if met else 'MISSED':<8}{claim}", flush=True)
    return met


class Orders:
    """A driver's end of the pipe to the benchmark."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self.reply = pipe.send

    async def __aiter__(self) -> AsyncIterator[Any]:
        while (order := await asyncio.to_thread(self._pipe.recv)) is not None:
            yield order


class Driver:
    """A process in a namespace. It is forked, so that Hivemind is imported once and not by each."""

    def __init__(self, namespace: str, work: Work, *args: object) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        self._name = f"the {work.__name__} in {namespace}"

        def main() -> None:
            enter(namespace)
            asyncio.run(work(Orders(theirs), *args))

        self._process = multiprocessing.get_context("fork").Process(target=main)
        self._process.start()
        theirs.close()

    def tell(self, order: object) -> None:
        self._pipe.send(order)

    def reply(self) -> Any:
        deadline = time.monotonic() + REPLY_SECONDS
        while not self._pipe.poll(0.5):
            if not self._process.is_alive() or time.monotonic() > deadline:
                raise PulseError(f"{self._name} has died or hangs")
        return self._pipe.recv()

    def dismiss(self) -> None:
        with suppress(BrokenPipeError):  # it has ended by itself
            self.tell(None)

    def wait(self) -> None:
        self._process.join(10)
        self._process.kill()


def ask(drivers: Sequence[Driver], order: object) -> list[Any]:
    for driver in drivers:
        driver.tell(order)
    return [driver.reply() for driver in drivers]


@contextmanager
def crew() -> Iterator[Callable[..., Driver]]:
    """Starts drivers, and stops them all at the end."""
    drivers: list[Driver] = []

    def start(namespace: str, work: Work, *args: object) -> Driver:
        drivers.append(Driver(namespace, work, *args))
        return drivers[-1]

    try:
        yield start
    finally:
        for driver in reversed(drivers):
            driver.dismiss()
        for driver in drivers:
            driver.wait()
