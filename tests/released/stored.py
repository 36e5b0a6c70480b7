"""The corpus: files that each release stored, and what it said of them. write_corpus.py tells how they were made."""

import base64
import json
import tarfile
from pathlib import Path

from blake3 import blake3

from pulse_swarm.protocol.joincode import JoinCode
from tests.ports import free_port

FIRST, SECOND = RELEASES = "2e3239c", "26552b9"


class Stored:
    """A release's files, unpacked in `folder`."""

    def __init__(self, release, folder):
        source = Path(__file__).with_name("corpus") / release
        self.folder, self.patch = folder, source / "last.patch"
        self.reported = json.loads((source / "reported.json").read_text())
        self.codes = self.reported["codes"]
        self.digests = _by_round(self.reported["digests"])
        self.exported = _by_round(json.loads((source / "exported.json").read_text()))
        with tarfile.open(source / "folders.tar.xz") as archive:
            archive.extractall(folder, filter="data")

    def move_to_a_free_port(self):
        """The bootstrap's port may be taken on this machine. Only its digits change, and the checksums."""
        old, new = JoinCode.parse(self.codes["trainer"]).addresses[0].port, free_port()

        def moved(data, checksum_size):
            body = data[:-checksum_size].replace(b"/tcp/%d" % old, b"/tcp/%d" % new)
            body = body.replace(b"port\xcd" + old.to_bytes(2), b"port\xcd" + new.to_bytes(2))
            return body + blake3(body).digest(checksum_size)

        def moved_code(code):
            data = base64.urlsafe_b64decode(code.strip().removeprefix("pulse1-") + "==")
            return "pulse1-" + base64.urlsafe_b64encode(moved(data, 4)).decode().rstrip("=")

        for record in [*self.folder.glob("*/peers"), *self.folder.glob("*/port")]:
            record.write_bytes(moved(record.read_bytes(), 32))
        for path in self.folder.glob("*/join.txt"):
            path.write_text(moved_code(path.read_text()) + "\n")
        self.codes = {role: moved_code(code) for role, code in self.codes.items()}


def _by_round(values):
    return {int(round): value for round, value in values.items()}
