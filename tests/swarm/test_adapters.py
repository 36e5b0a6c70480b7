"""A run on a LoRA adapter, from PEFT's folder to PEFT's folder."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

import pulse_swarm
from pulse_peers.organiser.config import load_config
from pulse_peers.organiser.founding import found_run
from tests.adapters import peft
from tests.models.families import edit
from tests.swarm.inspection import http


def adapted(model, **settings):
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return peft.get_peft_model(base, peft.LoraConfig(**{"r": 2, "lora_alpha": 6} | settings))


def train(model, join, home):
    wrong = adapted(model, lora_alpha=2)
    with pytest.raises(pulse_swarm.PulseError, match="lora_alpha = 6"):
        pulse_swarm.SwarmOptimizer(wrong, torch.optim.SGD(wrong.parameters()), join, home=home)
    module, tokens = adapted(model), torch.arange(20)[None]
    module.config.name_or_path = "a copy"
    with pulse_swarm.SwarmOptimizer(
        module, torch.optim.AdamW(module.parameters(), 0.02), join, home=home
    ) as optimizer:
        while not optimizer.ended:
            module(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()


def test_an_adapter_is_trained_served_merged_and_exported_for_peft(cluster, tmp_path):
    model, cluster.model = cluster.model, tmp_path / "adapter"
    adapted(model).save_pretrained(cluster.model)
    cluster.init(rounds=3, min_round_seconds=0.0)
    cluster.bootstrap()
    server = cluster.add("serve", "server")
    cluster.until(lambda: server.round == 0)
    trainer = cluster.call(train, model, cluster.join, tmp_path / "trainer")
    assert trainer.wait() == 0, trainer.log
    assert trainer.log.count("but this model is 'a copy'") == 1
    cluster.until(lambda: server.round == 3)
    assert cluster.digests()[3] == cluster.status()["digest"]

    cluster.command("export", cluster.join, "--out", tmp_path / "out")
    settings = json.loads((tmp_path / "out" / "adapter_config.json").read_text())
    assert settings["base_model_name_or_path"] == model.name
    base, tokens = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), torch.arange(20)[None]
    before = base(tokens, labels=tokens).loss
    merged = peft.PeftModel.from_pretrained(base, tmp_path / "out").merge_and_unload()
    assert merged(tokens, labels=tokens).loss < before - 0.1
    with http(server) as client:
        reply = client.post("/v1/completions", json={"prompt": "Why", "max_tokens": 1}).json()
    weights = {name: parameter.detach().bfloat16() for name, parameter in merged.named_parameters()}
    assert reply["pulse"] == {"round": 3, "digest": pulse_swarm.digest(weights).hex()}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"use_dora": True}, "sets use_dora"),
        ({"init_lora_weights": "pissa"}, "sets init_lora_weights"),
        ({"peft_type": "IA3"}, "Use LoRA"),
        ({"fan_in_fan_out": True}, "does not fit its base model"),
        ({"base_model_name_or_path": "./gone/from/here"}, "has the base model './gone/from/here'"),
    ],
)
def test_init_refuses_an_adapter_that_could_not_be_merged(swarm_model, tmp_path, change, cause):
    adapted(swarm_model).save_pretrained(tmp_path / "adapter")
    edit(tmp_path / "adapter" / "adapter_config.json", **change)
    with pytest.raises(pulse_swarm.PulseError, match=cause):
        found_run(tmp_path / "run", load_config(None, {"model": str(tmp_path / "adapter")}))
