"""Where a peer's own HTTP pages listen: the inference API, the dashboard and the Prometheus metrics."""

import ipaddress
import re
import socket
from dataclasses import dataclass
from typing import Self

from pulse_swarm.errors import PulseError

LOOPBACK = "127.0.0.1"
_PATTERN = re.compile(r"(?:\[([0-9a-fA-F:.]+)\]:|([\w.-]+):)?(\d{1,5})", re.ASCII)


@dataclass(frozen=True)
class Listener:
    host: str
    port: int
    flag: str  # what the user changes to listen elsewhere

    @classmethod
    def parse(cls, text: str, flag: str) -> Self:
        match = _PATTERN.fullmatch(text)
        if match is None or int(match[3]) > 65535:
            raise PulseError(
                f"{flag} cannot be {text!r}; give a port or HOST:PORT, like 9100 or 0.0.0.0:9100"
            )
        return cls(match[1] or match[2] or LOOPBACK, int(match[3]), flag)

    def refusal(self, error: OSError | UnicodeError) -> PulseError:
        reason = getattr(error, "strerror", None) or "not a host name"
        return PulseError(f"cannot listen on {self.host}:{self.port} ({reason}); choose another {self.flag}")

    def bind(self) -> socket.socket:
        try:
            family, *_, address = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)[0]
            return socket.create_server(address, family=family)
        except (OSError, UnicodeError) as error:
            raise self.refusal(error) from None


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def url_of(listening: socket.socket) -> str:
    host, port = listening.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"
