"""A LoRA adapter in the engines, against PEFT's own computation."""

from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file

from pulse_peers.inference.engine import Engine
from pulse_peers.inference.generation import generate
from pulse_peers.inference.interface import Sampling
from pulse_peers.inference.vllm.process import lora_options
from pulse_swarm import sync
from pulse_swarm.models import adapters
from tests.adapters import peft
from tests.inference.serving import Round, reference_model
from tests.rl.architectures import save_architecture

PROMPT = list(range(30, 70))


def make_adapter_rounds(model, folder, sizes, **settings):
    """Round n's lora_B has entries of about sizes[n], and PEFT saves it in folder/n."""
    torch.manual_seed(0)
    wrapped, rounds = peft.get_peft_model(reference_model(model), peft.LoraConfig(r=4, **settings)), []
    for number, size in enumerate(sizes):
        for name, parameter in wrapped.named_parameters():
            if ".lora_" in name:
                parameter.data = (
                    size * torch.randn_like(parameter) if "_B" in name else parameter
                ).bfloat16()
        wrapped.save_pretrained(folder / str(number), save_embedding_layers=False)
        weights, patch = (
            load_file(folder / str(number) / adapters.ADAPTER_WEIGHTS),
            folder / f"{number}.patch",
        )
        if rounds:
            patch.write_bytes(sync.diff(rounds[-1].weights, weights).data)
        rounds.append(Round(weights, sync.digest(weights), patch))
    return rounds


@torch.no_grad()
def peft_logprobs(model, adapter, following=PROMPT[1:]):
    """Of the token that follows each prefix of PROMPT."""
    logits = peft.PeftModel.from_pretrained(reference_model(model), adapter)(torch.tensor([PROMPT])).logits
    return logits[0, :-1].log_softmax(-1)[range(len(PROMPT) - 1), following]


def distance(found, expected):
    return (torch.tensor(found) - expected).abs().mean().item()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True, "rank_pattern": {"v_proj": 2}}),
        ("llama", {"target_modules": ["q_proj", "lm_head"]}),
        ("gpt2", {"fan_in_fan_out": True, "lora_alpha": 16}),
    ],
)
def test_changes_far_below_the_spacing_of_bf16_are_served(kind, settings, tmp_path):
    model = save_architecture(kind, tmp_path / "model")
    rounds = make_adapter_rounds(model, tmp_path, [0, 1e-4, 1e-4], **settings)
    base = peft_logprobs(model, tmp_path / "0")
    with closing(
        Engine(model, rounds[0].weights, "cpu", 0, rounds[0].digest, adapter=tmp_path / "0")
    ) as engine:
        for number in (1, 2):
            if number == 1:
                engine.apply([rounds[1].patch], 1, rounds[1].digest)
            else:
                engine.replace(rounds[2].anchor(tmp_path), 2, rounds[2].digest)
            [[echo]] = generate(engine.submit, [PROMPT], Sampling(0, logprobs=0, echo=True)).result(60)
            found = [token.logprob for token in echo.echoed[1:]]
            assert echo.version == (number, rounds[number].digest)
            assert distance(found, peft_logprobs(model, tmp_path / str(number))) < distance(found, base) / 50


def test_vllm_is_told_the_largest_rank_and_every_adapted_layer():
    shapes = {"base_model.model.lm_head.lora_A.weight": (17, 99), "m.0.v_proj.lora_B.weight": (99, 4)}
    assert lora_options(shapes)[1:] == ["--lora-target-modules", "lm_head", "v_proj", "--max-lora-rank=32"]
