import subprocess
import sys

import pytest

from pulse_peers.organiser.config import Config, load_config, render
from pulse_swarm.errors import PulseError
from pulse_swarm.node.config import read_join
from pulse_swarm.node.flags import parse_bytes
from pulse_swarm.protocol.addresses import Address
from pulse_swarm.protocol.joincode import JoinCode
from tests.protocol.parts import invite, key, make_run

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16"]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_join_code_survives_mail_and_notepad(tmp_path, encoding):
    run = make_run()
    code = JoinCode(run.id, (Address("ip4", "127.0.0.1", 4001, key("A").id),), invite(run))
    text = code.encode()
    (tmp_path / "join.txt").write_text(f'"{text[:70]}\r\n{text[70:]}"\r\n\r\n', encoding=encoding)
    assert read_join(text) == read_join(str(tmp_path / "join.txt")) == read_join(str(tmp_path)) == code


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_written_config_reads_back(tmp_path, encoding):
    config = load_config(None, {"lr": 2e-6, "exchange": "dense", "voters": ["a", "b", "c"]})
    (tmp_path / "run.toml").write_text(render(config), encoding=encoding, newline="\r\n")
    assert load_config(tmp_path / "run.toml", {"lr": None}) == config != Config()
    assert load_config(tmp_path / "run.toml", {"lr": 3e-6}).lr == 3e-6


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("learning_rate = 1e-6", "did you mean lr?"),
        ("lr = '1e-6'", "lr cannot be '1e-6'"),
        ("lr = nan", "lr cannot be nan"),
        ("inner_steps = 0", "greater than or equal to 1"),
        ("exchange = 'sparse'", "'pulse-fp32'"),
        ("lr = ", "line 1"),
        ("[trainer]", "trainer is not a setting"),
    ],
)
def test_a_bad_config_names_the_cause(tmp_path, line, expected):
    (tmp_path / "run.toml").write_text(line + "\n")
    with pytest.raises(PulseError) as error:
        load_config(tmp_path / "run.toml", {})
    assert expected in str(error.value) and "\n" not in str(error.value)


def test_sizes_need_their_unit():
    sizes = {"20Mbit": 2_500_000, "20 Mbit/s": 2_500_000, "8Mbps": 10**6, "1.5GB": 15 * 10**8, "1GiB": 2**30}
    assert {text: parse_bytes(text, "--flag", "") for text in sizes} == sizes
    for text in ("20", "20M", "20mb", "-1GB", "1kB"):
        with pytest.raises(PulseError, match="--flag"):
            parse_bytes(text, "--flag", "")


def test_the_command_line_starts_without_the_heavy_libraries():
    code = "import sys, pulse_peers.cli.main; print({'torch', 'hivemind', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
