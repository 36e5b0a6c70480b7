"""`evaluate`, on each kind of source, against transformers' own generation."""

import json
from itertools import islice
from statistics import fmean

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from pulse_swarm.tasks.task import load_task
from tests.tiny import TINY_LR


def report(cluster, *arguments):
    said = cluster.command("evaluate", *arguments, "--json")
    return json.loads(said[said.index('{\n  "version"') :])


def greedy(folder, prompts):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for prompt in prompts:
        ids = tokenizer(f"<|user|>{prompt}<|end|><|assistant|>Answer: ", return_tensors="pt").input_ids
        written = model.generate(ids, do_sample=False, max_new_tokens=2)[0, ids.shape[1] :]
        yield tokenizer.decode(written, skip_special_tokens=True)


def test_the_figures_are_those_of_the_samples_and_steps_raise_the_accuracy(cluster, tmp_path):
    flags = ("--samples", tmp_path / "samples.jsonl", "--steps", 30, "--lr", TINY_LR, "--group-size", 4)
    found = report(cluster, cluster.model, *flags)
    lines = [json.loads(line) for line in (tmp_path / "samples.jsonl").read_text().splitlines()]

    held_out = load_task("smaller-number").held_out()
    expected = list(greedy(cluster.model, (example.messages[0]["content"] for example in held_out)))
    before = [line["completion"] for line in lines if (line["part"], line["steps"]) == ("held_out", 0)]
    assert before == expected
    assert found["held_out"]["accuracy"] == fmean(
        t == e.answer for t, e in zip(expected, held_out, strict=True)
    )

    right = [line["completion"] == line["answer"] for line in lines if line["part"] == "sampled"]
    signal = fmean(0 < sum(right[start : start + 4]) < 4 for start in range(0, 128, 4))
    assert len(right) == 128 and 0 < signal < 1
    assert (found["sampled"]["signal"], found["sampled"]["rewards"]) == (signal, {"correct": fmean(right)})
    assert len(found["steps"]) == 30 and not found["advice"]
    assert found["held_out_after"]["accuracy"] > found["held_out"]["accuracy"] + 0.1


def test_a_task_with_no_signal_gets_advice_and_its_text_stays_text(cluster, tmp_path):
    rows = [{"prompt": f"\x1b[2JSay {word}", "answer": word} for word in ("north", "south", "east", "")]
    (task := tmp_path / "t.json").write_text(json.dumps(rows))
    flags = (cluster.model, "--task", task, "--max-new-tokens", 2, "--prompts", 2)
    assert "--skip-bad-rows" in cluster.failure("evaluate", *flags)
    said = cluster.command("evaluate", *flags, "--skip-bad-rows")
    assert "Left out 1 bad rows" in said and "\\x1b[2JSay" in said and "\x1b" not in said
    assert "accuracy 0.000 on 1 prompts, greedy (95% interval 0.00 to 0.79)" in said
    assert "no learning signal" in said and "No completion earns a reward" in said
    assert "neither a model's folder nor a run's" in cluster.failure("evaluate", tmp_path)


def test_a_run_is_measured_at_its_newest_round_on_its_own_task(cluster, tmp_path):
    examples = islice(load_task("smaller-number").examples(0), 400)
    rows = [{"prompt": example.messages[0]["content"], "answer": example.answer} for example in examples]
    (tmp_path / "t.json").write_text(json.dumps(rows))
    cluster.init(task="t.json", max_new_tokens=2, data={"prefill": "Answer: "}, rounds=2, group_size=3)
    first = report(cluster, cluster.run)
    assert first["model"].endswith("at round 0") and first["sampled"]["group_size"] == 3
    cluster.bootstrap()
    assert cluster.add("train", "trainer").wait() == 0

    joined = report(cluster, cluster.join.read_text().strip())
    assert joined["model"].endswith("at round 2") and joined["sampled"] != first["sampled"]
    assert report(cluster, cluster.run, "--round", 0) == first  # while its bootstrap holds the folder
    cluster.command("export", cluster.join, "--out", tmp_path / "out")
    exported = report(cluster, tmp_path / "out", "--config", cluster.run / "run.toml")
    assert exported | {"model": ""} == joined | {"model": ""}
