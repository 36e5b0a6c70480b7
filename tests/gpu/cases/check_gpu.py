"""scripts/check_gpu, on a tiny shape."""

import sys
from unittest import mock

from pulse_kernels import backend, triton_outer
from scripts.gpu_check.__main__ import main

NOT_NUMERIC = "base58 blake3 cryptography fastapi hivemind msgpack platformdirs psutil pydantic tomlkit"
TINY = (
    "--layers 1 --width 48 --vocabulary 300 --prompts 1 --group 2 --new-tokens 4 --trained-tokens 8 "
    "--block 2048 --blocks 1"
)


def check(folder, *parts):
    return main([*TINY.split(), "--scratch", str(folder), *(["--only", *parts] if parts else [])])


def test_every_part_passes(card, tmp_path, capfd):
    code, page = check(tmp_path), capfd.readouterr().out
    assert code == 0 and page.count(": passed") == 6 and page.count("apply a patch") == 4, page
    assert "Simulated GPU" in page and "| 2 | " in page and not list(tmp_path.iterdir())


def test_a_wrong_kernel_fails(card, tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(triton_outer, "checksum", lambda *_: 0)
    monkeypatch.setattr(backend, "_checked", backend._checked.__wrapped__)
    assert check(tmp_path, "kernels") == 1 and "do not give the reference's bits" in capfd.readouterr().out


def test_steps_are_taken_with_only_the_numeric_packages(card, tmp_path, capfd):
    with mock.patch.dict(sys.modules, dict.fromkeys(NOT_NUMERIC.split())):
        for name in [name for name in sys.modules if name.startswith(("pulse_swarm.", "pulse_peers"))]:
            del sys.modules[name]
        code, page = check(tmp_path, "host"), capfd.readouterr().out
    assert code == 0 and "host: skipped" in page, page
    assert "the exchange, which needs blake3 and pydantic. The steps passed" in page
