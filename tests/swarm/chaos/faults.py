"""The faults. Each holds for the length of its `with` block, and asserts that it struck."""

import os
import signal
from contextlib import contextmanager

import psutil


@contextmanager
def sigkill(scene, peer):
    assert peer.stop(signal.SIGKILL) == -signal.SIGKILL
    yield
    peer.start()


@contextmanager
def clean_stop(scene, peer):
    assert peer.stop() == 0, peer.log[-2000:]
    yield
    peer.start()


@contextmanager
def sigstop(scene, peer):
    """As when a laptop sleeps: the daemon stops too."""
    frozen = [psutil.Process(peer.process.pid), *peer.daemons()]
    for process in frozen:
        process.suspend()
    scene.cluster.until(lambda: frozen[0].status() == psutil.STATUS_STOPPED)
    yield
    for process in frozen:
        process.resume()


@contextmanager
def killed_daemon(scene, peer):
    before = scene.cluster.until(peer.daemons)  # a bootstrap may have a reflector too
    scene.random.choice(before).kill()
    yield
    scene.cluster.until(lambda: set(peer.daemons()).difference(before))


@contextmanager
def forgetful_router(scene, peer):
    """As when a router restarts: every connection through it dies without a word, direct links included."""
    scene.cluster.until(lambda: "direct links to other peers work" in peer.log)
    router = scene.hosts[peer.name].router
    router.forget()
    yield
    scene.cluster.until(router.turned_away)


@contextmanager
def partition(scene, peer):
    others = [other for other in scene.peers if other is not peer]
    hosts = [
        scene.hosts[member.name]
        for member in (peer, *scene.random.sample(others, scene.random.randint(0, 3)))
    ]
    for host in hosts:
        host.plug_into("aside")
    yield
    for host in hosts:
        host.plug_into("main")


@contextmanager
def full_disk(scene, peer):
    host = scene.hosts[peer.name]
    host.fill_disk()
    yield
    host.free_disk()


@contextmanager
def damaged_files(scene, peer):
    """A crash, after which some payloads and one of the records are not what was written."""
    peer.kill()
    payloads = sorted((peer.home / "payloads").iterdir(), key=os.path.getmtime)[-12:]
    record = scene.random.choice(["votes", "log.sqlite", "log.sqlite-wal", "peers"])
    victims = [*scene.random.sample(payloads, min(3, len(payloads))), peer.home / record]
    victims = [path for path in victims if path.exists() and path.stat().st_size]
    assert victims
    for path in victims:
        with path.open("r+b") as file:
            middle = scene.random.randrange(path.stat().st_size)
            if scene.random.random() < 0.5:
                file.truncate(middle)
            else:
                file.seek(middle)
                file.write(bytes(byte ^ 0xFF for byte in os.pread(file.fileno(), 200, middle)))
    yield
    peer.start()


KEEP_THE_PROCESS = [sigstop, killed_daemon, partition, forgetful_router, full_disk]
ALL = [sigkill, *KEEP_THE_PROCESS, damaged_files, clean_stop]
