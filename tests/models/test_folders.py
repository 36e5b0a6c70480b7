import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from pulse_swarm.errors import PulseError
from pulse_swarm.models import hub
from pulse_swarm.models.chat import ChatTokenizer
from pulse_swarm.models.devices import pick_device
from pulse_swarm.models.loading import load_model
from tests.models.families import edit
from tests.rl.architectures import save_architecture

CPU = torch.device("cpu")


@pytest.fixture
def folder(tmp_path):
    return save_architecture("llama", tmp_path / "model")


def assert_canonical(folder, cache):
    model = AutoModelForCausalLM.from_pretrained(folder, use_kernels=False)
    expected = {name: parameter.detach().bfloat16() for name, parameter in model.named_parameters()}
    torch.testing.assert_close(dict(hub.base_weights(folder, cache)), expected, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "gpt2"])
def test_a_checkpoint_that_fits_is_only_mapped(kind, tmp_path):
    assert_canonical(save_architecture(kind, tmp_path / kind), tmp_path / "cache")
    assert not (tmp_path / "cache").exists()


def test_shards_and_a_tied_head_that_was_saved_twice(folder, tmp_path):
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()
    shard_of = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(weights)}
    for shard in set(shard_of.values()):
        save_file({name: weights[name] for name in weights if shard_of[name] == shard}, folder / shard)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shard_of}))
    edit(folder / "config.json", tie_word_embeddings=True)
    assert_canonical(folder, tmp_path / "cache")
    assert "lm_head.weight" not in hub.base_weights(folder, tmp_path / "cache")


@pytest.mark.parametrize(
    ("kind", "dtype"), [("gpt2", "bfloat16"), ("llama", "float32"), ("mixtral", "float16")]
)
def test_other_names_and_dtypes_are_converted_once(kind, dtype, tmp_path, monkeypatch):
    folder = save_architecture(kind, tmp_path / kind, getattr(torch, dtype))
    weights = load_file(folder / "model.safetensors")
    save_file({k.removeprefix("transformer."): v.clone() for k, v in weights.items()}, folder / "renamed")
    (folder / "renamed").replace(folder / "model.safetensors")
    assert_canonical(folder, tmp_path / "cache")
    assert len(list((tmp_path / "cache").iterdir())) == 1
    monkeypatch.delattr("pulse_swarm.models.loading.load_model")
    assert_canonical(folder, tmp_path / "cache")


def test_a_folder_can_bring_no_code_and_name_no_kernel(folder, tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    (folder / "custom_generate").mkdir()
    for name in ("code.py", "custom_generate/generate.py", "pytorch_model.bin", "adapter_config.json"):
        (folder / name).write_text(code)
    edit(
        folder / "config.json",
        auto_map={"AutoConfig": "code.Config", "AutoModelForCausalLM": "code.Model"},
        attn_implementation="someone/kernel",
        _attn_implementation_internal="someone/kernel",
        experts_implementation="someone/kernel",
        transformers_weights="pytorch_model.bin",
    )
    edit(
        folder / "tokenizer_config.json",
        auto_map={"AutoTokenizer": ["code.T", None]},
        tokenizer_class="AutoModel",
    )
    assert load_model(folder, CPU, torch.float32).config._attn_implementation == "sdpa"
    assert ChatTokenizer(folder).encode("hi")
    assert {path.suffix for path in hub.model_files(folder)} == {".json", ".jinja", ".safetensors"}
    assert folder / "adapter_config.json" not in hub.model_files(folder)

    (folder / "chat_template.jinja").write_text("{{ messages.__class__.__mro__[1].__subclasses__() }}")
    with pytest.raises(PulseError, match="unsafe"):
        ChatTokenizer(folder).encode_chat([{"role": "user", "content": "hi"}])
    edit(folder / "config.json", model_type="home-made")
    with pytest.raises(PulseError, match="never run"):
        hub.base_weights(folder, tmp_path / "cache")
    assert not (tmp_path / "ran").exists()


def escaping_index(folder):
    (folder / "model.safetensors").rename(folder.parent / "outside.safetensors")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../outside.safetensors"}}')


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "no config.json"),
        (lambda f: (f / "config.json").write_text("{"), "Can't read"),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "pickles are not read"),
        (lambda f: (f / "model.safetensors").write_bytes(b"short"), "Can't read"),
        (lambda f: (f / "tokenizer.json").unlink(), "no tokenizer"),
        (lambda f: edit(f / "config.json", model_type="t5"), "not a causal language model"),
        (lambda f: edit(f / "config.json", quantization_config={"bits": 4}), "quantized"),
        (lambda f: edit(f / "config.json", num_hidden_layers=3), "lacks model.layers.2"),
        (lambda f: edit(f / "config.json", hidden_size="wide"), "Can't load"),
        (escaping_index, "beside it"),
    ],
)
def test_a_bad_folder_gets_one_line(folder, tmp_path, damage, message):
    damage(folder)
    with pytest.raises(PulseError, match=message) as error:
        hub.base_weights(folder, tmp_path / "cache")
        load_model(folder, CPU, torch.float32)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("name", ["gpu", "meta", "cuda:99"])
def test_a_bad_device_gets_a_remedy(name):
    with pytest.raises(PulseError, match="cpu"):
        pick_device(name)
