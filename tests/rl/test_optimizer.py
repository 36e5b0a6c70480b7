import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from pulse_swarm.errors import PulseError
from pulse_swarm.rl import eight_bit
from pulse_swarm.rl.optimizer import InnerOptimizer

BETAS, LR = (0.9, 0.95), 1e-3


def gradient(seed, length):
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(length, generator=generator) * torch.randn(length, generator=generator).exp()
    values[256:512] = 0
    return values


def after_two_steps_of_bitsandbytes(length, path):
    """Its weights, its optimizer, and its state in a file of version 1."""
    weight = torch.zeros(length)
    optimizer = eight_bit.bitsandbytes().optim.AdamW8bit([weight], LR, BETAS, weight_decay=0)
    for seed in range(2):
        weight.grad = gradient(seed, length)
        optimizer.step()
    state = {f"w:{key}": optimizer.state[weight][key] for key in ("state1", "state2", "absmax1", "absmax2")}
    save_file(state, path, {"format": "pulse-optimizer", "version": "1", "kind": "adamw8bit", "steps": "2"})
    return weight, optimizer


@pytest.mark.parametrize("embeddings", [[], ["w"]])
def test_a_step_from_bitsandbytes_state_is_bitsandbytes_step(embeddings, tmp_path):
    length, path = 300_001, tmp_path / "state"
    expected, theirs = after_two_steps_of_bitsandbytes(length, path)
    weight = expected.clone()
    ours = InnerOptimizer({"w": weight}, "adamw8bit", BETAS, embeddings)
    ours.load(path)
    expected.grad = gradient(2, length)
    ours.step(LR, [("w", 0, expected.grad[:1024]), ("w", 1024, expected.grad[1024:])])
    exact = {
        key: beta * eight_bit.expand(load_file(path)[f"w:state{key}"], load_file(path)[f"w:absmax{key}"], key)
        + (1 - beta) * expected.grad**key
        for key, beta in enumerate(BETAS, 1)
    }
    theirs.step()
    torch.testing.assert_close(weight, expected, rtol=1e-4, atol=LR * 1e-5)
    with open(path, "wb") as file:
        ours.save(file)
    saved, state = load_file(path), theirs.state[expected]
    for key, moment in exact.items():
        if embeddings:
            torch.testing.assert_close(saved[f"w:state{key}"], moment)
            continue
        torch.testing.assert_close(saved[f"w:absmax{key}"], state[f"absmax{key}"])
        scales, levels = saved[f"w:absmax{key}"].repeat_interleave(256)[:length], state[f"qmap{key}"]
        wanted = (moment / scales).nan_to_num()[::7]
        least = (wanted[:, None] - levels).abs().amin(1)
        assert ((levels[saved[f"w:state{key}"][::7].int()] - wanted).abs() <= least * 1.001 + 1e-6).all()


def test_a_library_that_does_not_load_is_named_before_training(monkeypatch):
    def unloaded(*_):
        raise RuntimeError("\nlibcudart.so.13: cannot open shared object file\nmore")

    monkeypatch.setattr(eight_bit, "update", unloaded)
    with pytest.raises(
        PulseError, match=r"\(libcudart.so.13: cannot open shared object file\).*--optimizer adamw"
    ):
        InnerOptimizer({"w": torch.zeros(1)}, "adamw8bit", BETAS)


def test_bitsandbytes_is_imported_with_no_way_to_the_hub(tmp_path):
    (tmp_path / "kernels.py").write_text("print('imported')")
    (tmp_path / "bitsandbytes.py").write_text("try:\n import kernels\nexcept ImportError:\n print('hidden')")
    program = "from pulse_swarm.rl.eight_bit import bitsandbytes; bitsandbytes(); import kernels"
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == ["hidden", "imported"], done.stderr
