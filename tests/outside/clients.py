"""The real lm-eval and LangChain against the built-in server. scripts/check_clients runs this file."""

import json
from itertools import islice

import lm_eval
import pytest
from langchain_openai import ChatOpenAI
from lm_eval.tasks import TaskManager
from safetensors.torch import load_file

from pulse_peers.inference.app import create_app
from pulse_peers.inference.engine import Engine
from pulse_swarm import sync
from pulse_swarm.tasks.task import load_task
from tests.inference.serving import greedy, reference_model, serve
from tests.tiny import make_tiny_model, tiny_tokenizer

TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_text": "prompt",
        "doc_to_choice": "replies",
        "doc_to_target": "place",
        "target_delimiter": "",
        "metric_list": [{"metric": "acc"}],
    },
    "perplexity": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "essay",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "writing": {
        "output_type": "generate_until",
        "doc_to_text": "{{prompt}}Answer: ",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 2, "do_sample": False},
        "metric_list": [{"metric": "exact_match"}],
    },
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def url(folder):
    weights = load_file(folder / "model.safetensors")
    engine = Engine(folder, weights, "cpu", 0, sync.digest(weights))
    with serve(create_app(lambda: engine, lambda: 0, "m", None)) as client:
        yield str(client.base_url)
    engine.close()


def write_tasks(folder):
    with (folder / "rows.jsonl").open("w") as file:
        for example in islice(load_task("smaller-number").examples(0), 40):
            question = example.messages[0]["content"]
            numbers = [word.strip("?") for word in question.split() if word.strip("?").isdigit()]
            replies, place = [f"Answer: {number}" for number in numbers], numbers.index(example.answer)
            row = {"prompt": f"<|user|>{question}<|end|><|assistant|>", "replies": replies}
            row |= {"place": place, "answer": example.answer, "essay": question * 3}
            print(json.dumps(row), file=file)
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(folder / "rows.jsonl")}}}
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(
            json.dumps({"task": name, "test_split": "test", **source, **task})
        )
    return TaskManager(include_path=str(folder), include_defaults=False)


def flat(responses):
    if isinstance(responses, list | tuple):
        return [value for response in responses for value in flat(response)]
    return [responses]


def test_lm_eval_gets_what_its_transformers_backend_gets(url, folder, tmp_path):
    common = {
        "tasks": list(TASKS),
        "task_manager": write_tasks(tmp_path),
        "batch_size": 8,
        "bootstrap_iters": 0,
    }
    local = {"pretrained": str(folder), "dtype": "float32"}
    remote = {"model": "m", "base_url": f"{url}completions", "tokenizer": str(folder), "max_length": 512}
    expected = lm_eval.simple_evaluate("hf", local, device="cpu", **common)
    served = lm_eval.simple_evaluate(
        "local-completions", remote | {"tokenizer_backend": "huggingface"}, **common
    )
    for name, task in TASKS.items():
        ours, theirs = (flat([s["resps"] for s in run["samples"][name]]) for run in (served, expected))
        assert len(ours) >= 40 and ours == pytest.approx(theirs, abs=1e-3)
        key = f"{task['metric_list'][0]['metric']},none"
        print(name, key, served["results"][name][key], "against", expected["results"][name][key])
        assert served["results"][name][key] == pytest.approx(expected["results"][name][key], abs=1e-4)


def test_langchain_chats_and_streams(url, folder):
    chat = ChatOpenAI(base_url=url, api_key="none", model="m", temperature=0, max_tokens=8, stream_usage=True)
    prompt = tiny_tokenizer().encode("<|system|>Be brief<|end|><|user|>Hello<|end|><|assistant|>")
    expected = tiny_tokenizer().decode(greedy(reference_model(folder), prompt, 8), True)
    messages = [("system", "Be brief"), {"role": "user", "content": "Hello", "name": "someone"}]
    assert (
        chat.invoke(messages).content == "".join(part.content for part in chat.stream(messages)) == expected
    )
