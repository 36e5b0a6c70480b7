"""Cards that torch lists, but that cannot train."""

import pytest
import torch

from pulse_peers.monitor.doctor.machine import check_gpu
from pulse_swarm.errors import PulseError
from pulse_swarm.node.memory import choose_device
from pulse_swarm.rl import eight_bit


def test_bitsandbytes_without_its_library_fails_a_trainer_only(monkeypatch):
    assert check_gpu(None)[0].verdict != "FAIL"
    package = eight_bit.bitsandbytes()
    unloaded = package.cextension.ErrorHandlerMockBNBNativeLibrary("libcudart.so.13: cannot open it")
    monkeypatch.setattr(
        package.functional, "optimizer_update_8bit_blockwise", unloaded.cadam_8bit_blockwise_grad_fp32
    )
    finding, _ = check_gpu(None)
    assert finding.verdict == "FAIL" and finding.remedy.startswith("reinstall bitsandbytes")
    assert check_gpu(None, training=False)[0].verdict != "FAIL"


def test_a_card_that_the_build_has_dropped_is_refused_before_any_download(monkeypatch):
    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nMore.")

    monkeypatch.setattr(torch, "ones", no_kernel)
    finding, _ = check_gpu(None)
    assert finding.verdict == "FAIL" and "no kernel image" in finding.text and "pip install" in finding.remedy
    with pytest.raises(PulseError, match=r"no kernel image .*pip install"):
        choose_device(None, None, 10**6)
