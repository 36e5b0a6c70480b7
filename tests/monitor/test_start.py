"""What happens before a command gets to its work."""

import socket
import subprocess
import sys

import httpx
import pytest

from pulse_peers.cli.options import reporting
from pulse_swarm.errors import PulseError
from pulse_swarm.listening import Listener, url_of
from pulse_swarm.telemetry.prometheus import Exporter
from pulse_swarm.telemetry.trackers import Trackers

MAIN = "from pulse_peers.cli.main import main; main()"


def python(code, *arguments):
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True)


def test_help_loads_no_library_that_is_slow_to_import():
    slow = ["torch", "hivemind", "transformers", "numpy", "pydantic", "fastapi", "httpx", "asyncio"]
    done = python(f"import sys; sys.modules.update(dict.fromkeys({slow})); {MAIN}", "--help")
    assert done.returncode == 0 and all(name in done.stdout for name in ("dashboard", "doctor", "plan"))


def test_windows_is_pointed_to_wsl():
    absent = "sys.modules.update(fcntl=None, resource=None, hivemind=None)"
    done = python(f"import sys, typer; {absent}; sys.platform = 'win32'; {MAIN}", "demo")
    assert done.returncode == 1 and done.stderr.startswith("error: ") and "WSL" in done.stderr


def test_a_bare_port_means_loopback():
    parsed = [Listener.parse(text, "") for text in ("9100", "0.0.0.0:1", "[::]:2")]
    assert [(each.host, each.port) for each in parsed] == [("127.0.0.1", 9100), ("0.0.0.0", 1), ("::", 2)]


@pytest.mark.parametrize(
    ("name", "port"),
    [("x" * 33, None), ("a\nb", None), ("a\u202eb", None), ("", "70000"), ("", "host"), ("", "")],
)
def test_bad_reporting_flags(name, port):
    with pytest.raises(PulseError, match="--name" if name else "--prometheus") as error:
        reporting(name, None, port)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("name", ["می\u200cشود", "山田\u3000太郎", "👩\u200d🔬 lab", "\U0001fae8"])
def test_names_that_people_have_are_taken(name):
    assert reporting(name).name == name


def test_an_unknown_tracker_is_refused_before_the_join():
    with pytest.raises(PulseError, match="--report-to cannot be 'mlflow'; give tensorboard or wandb"):
        Trackers(["mlflow"]).check()


def test_a_port_in_use_names_the_flag():
    with socket.create_server(("127.0.0.1", 0)) as held:
        port = held.getsockname()[1]
        with (
            pytest.raises(PulseError, match=r"in use.*--prometheus"),
            reporting("", None, str(port)).opened(),
        ):
            pass
        with pytest.raises(PulseError, match=r"in use.*--port"):
            Listener("127.0.0.1", port, "--port").bind()


def test_prometheus_on_loopback_answers_no_web_site():
    with Exporter(Listener.parse("0", "--prometheus")) as exporter:
        url = url_of(exporter._server.socket)
        hosts = ("localhost:9100", "[::1]", "127.0.0.1", "example.org", "[")
        found = [httpx.get(url, headers={"Host": host}, trust_env=False).status_code for host in hosts]
    assert found == [200, 200, 200, 403, 403]
