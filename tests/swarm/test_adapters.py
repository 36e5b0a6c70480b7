"""A run on a LoRA adapter, from PEFT's folder to PEFT's folder."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import pulse_swarm
from pulse_peers.evaluation.subject import find_subject
from pulse_peers.organiser.config import load_config
from pulse_peers.organiser.exporting import export_from_home
from pulse_peers.organiser.founding import found_run
from pulse_swarm.storage.home import Home
from tests.adapters import peft
from tests.models.families import edit
from tests.swarm.inspection import http
from tests.swarm.test_evaluate import report
from tests.tiny import make_tiny_model

TEMPLATE = "{% for m in messages %}Q: {{ m.content }}{{ mark }}{% endfor %}A:"


def adapted(model, **settings):
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return peft.get_peft_model(base, peft.LoraConfig(**{"r": 2, "lora_alpha": 6} | settings))


def train(model, join, home):
    wrong = adapted(model, lora_alpha=2)
    with pytest.raises(pulse_swarm.PulseError, match="lora_alpha = 6"):
        pulse_swarm.SwarmOptimizer(wrong, torch.optim.SGD(wrong.parameters()), join, home=home)
    other = adapted(model)  # under the same name
    other.base_model.model.model.layers[1].mlp.up_proj.weight.data[3, 5] += 0.01
    with pytest.raises(pulse_swarm.PulseError, match=r"up_proj.weight differs"):
        pulse_swarm.SwarmOptimizer(other, torch.optim.SGD(other.parameters()), join, home=home)
    module, tokens = adapted(model), torch.arange(20)[None]
    module.config.name_or_path = "a copy"
    with pulse_swarm.SwarmOptimizer(
        module, torch.optim.AdamW(module.parameters(), 0.02), join, home=home
    ) as optimizer:
        while not optimizer.ended:
            module(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()


def test_an_adapter_is_trained_served_evaluated_and_exported_with_its_template(cluster, tmp_path):
    model, cluster.model = cluster.model, tmp_path / "adapter"
    adapted(model).save_pretrained(cluster.model)
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(cluster.model)
    cluster.init(rounds=3, min_round_seconds=0.0, lr=0.02, chat_template_kwargs={"mark": "!"})
    cluster.bootstrap()
    server = cluster.add("serve", "server")
    follower = cluster.add("follow", "follower", "--out", tmp_path / "followed")
    cluster.until(lambda: server.round == 0)
    trainer = cluster.call(train, model, cluster.join, tmp_path / "trainer")
    assert trainer.wait() == 0, trainer.log
    cluster.until(lambda: server.round == follower.round == 3)

    cluster.command("export", cluster.join, "--out", out := tmp_path / "out")
    assert json.loads((out / "adapter_config.json").read_text())["base_model_name_or_path"] == model.name
    assert AutoTokenizer.from_pretrained(out).chat_template == TEMPLATE
    run_id = Home(cluster.run).run().id.hex()
    for path in [*out.iterdir(), *(tmp_path / "followed").iterdir()]:
        assert run_id.encode() not in path.read_bytes(), path
    for name in ("adapter_model.safetensors", "adapter_config.json", "chat_template.jinja"):
        assert (tmp_path / "followed" / name).read_bytes() == (out / name).read_bytes()
    base, tokens = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), torch.arange(20)[None]
    before = base(tokens, labels=tokens).loss
    trained = peft.PeftModel.from_pretrained(base, out)
    assert trained(tokens, labels=tokens).loss < before - 0.1

    request = {"messages": [{"role": "user", "content": "Why"}], "temperature": 0, "logprobs": True}
    with http(server) as client:
        reply = client.post(
            "/v1/chat/completions", json=request | {"max_tokens": 1, "ignore_eos": True}
        ).json()
    assert reply["pulse"] == {"round": 3, "digest": cluster.status()["digest"]}
    prompt = tokenizer("Q: Why!A:", add_special_tokens=False, return_tensors="pt").input_ids
    expected = trained(prompt).logits[0, -1].log_softmax(-1).max().item()
    assert reply["choices"][0]["logprobs"]["content"][0]["logprob"] == pytest.approx(expected, abs=1e-4)

    flags = ("--task", "smaller-number", "--prompts", 4, "--samples", samples := tmp_path / "samples.jsonl")
    assert report(cluster, cluster.join, *flags)["model"] == "adapter at round 3"
    for line in map(json.loads, samples.read_text().splitlines()[:4]):
        text = f"Q: {line['prompt'][0]['content']}!A:{line['prefill']}"
        prompt = tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids
        written = trained.generate(input_ids=prompt, do_sample=False, max_new_tokens=2)[0, prompt.shape[1] :]
        assert line["completion"] == tokenizer.decode(written, skip_special_tokens=True)


def test_an_exported_adapter_knows_its_base_by_content(swarm_model, tmp_path):
    adapted(swarm_model).save_pretrained(tmp_path / "adapter")
    found_run(tmp_path / "run", load_config(None, {"model": str(tmp_path / "adapter")}))
    export_from_home(Home(tmp_path / "run"), out := tmp_path / "out", None)

    def subject(source):
        return find_subject(str(source), None, None, None, {"task": "smaller-number"}, tmp_path)

    assert subject(tmp_path / "run").adapter
    edit(out / "adapter_config.json", base_model_name_or_path=str(swarm_model))
    assert subject(out).adapter == out
    namesake = make_tiny_model(tmp_path / "other" / swarm_model.name, primed=False)
    edit(out / "adapter_config.json", base_model_name_or_path=str(namesake))
    with pytest.raises(pulse_swarm.PulseError, match="trained on other weights"):
        subject(out)
    with pytest.raises(pulse_swarm.PulseError, match="trained on other weights"):
        found_run(tmp_path / "second", load_config(None, {"model": str(out)}))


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
def test_init_refuses_an_adapter_that_could_not_be_applied(swarm_model, tmp_path, change, cause):
    adapted(swarm_model).save_pretrained(tmp_path / "adapter")
    edit(tmp_path / "adapter" / "adapter_config.json", **change)
    with pytest.raises(pulse_swarm.PulseError, match=cause):
        found_run(tmp_path / "run", load_config(None, {"model": str(tmp_path / "adapter")}))
