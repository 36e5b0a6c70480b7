import json

from pulse_peers.organiser.config import load_config
from pulse_peers.organiser.task import read_task
from pulse_swarm.models.chat import ChatTokenizer
from tests.tiny import make_tiny_model


def test_the_limit_is_exact_though_few_prompts_are_tokenized(tmp_path, monkeypatch):
    folder = make_tiny_model(tmp_path / "model", primed=False)
    config = json.loads((folder / "config.json").read_text())
    # A model that also sees images has its own context in text_config.
    config |= {"text_config": {"max_position_embeddings": 108}}
    (folder / "config.json").write_text(json.dumps(config))
    sizes = [*range(1, 121), 10**6]  # the tiny tokenizer has a token for each byte, and its template adds 3
    (tmp_path / "t.csv").write_text("prompt,answer\n" + "".join(f"{'x' * size},{size}\n" for size in sizes))
    seen, encode = [], ChatTokenizer.encode_example
    monkeypatch.setattr(ChatTokenizer, "encode_example", lambda *a: seen.append(a[1].answer) or encode(*a))

    _, said = read_task(load_config(None, {"task": str(tmp_path / "t.csv"), "max_new_tokens": 8}), folder)
    assert "88 prompts, 9 held out" in said and "Left out 24 prompts of over 100 tokens" in said
    assert seen == ["1", *map(str, range(97, 121))]
