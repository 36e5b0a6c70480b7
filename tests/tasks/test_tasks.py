import re
import shutil
import subprocess
import sys
from itertools import islice

import pytest

from pulse_swarm.errors import PulseError
from pulse_swarm.models.chat import ChatTokenizer
from pulse_swarm.tasks.task import Example, load_task

TASK = load_task("smaller-number")


def numbers(example):
    return tuple(
        map(
            int,
            re.fullmatch(r"Which is smaller, (\d\d) or (\d\d)\?", example.messages[0]["content"]).groups(),
        )
    )


def test_training_never_meets_a_held_out_pair_in_either_order():
    held_out, training = TASK.held_out(), list(islice(TASK.examples(0), 20_000))
    pairs = {frozenset(numbers(example)) for example in held_out}
    assert len(pairs) == 128
    assert not pairs & {frozenset(numbers(example)) for example in training}
    assert all(int(e.answer) == min(numbers(e)) < max(numbers(e)) for e in held_out + training)
    assert sum(int(example.answer) == numbers(example)[0] for example in held_out) == 64


def test_a_seed_picks_the_stream():
    first, again, other = (list(islice(TASK.examples(seed), 8)) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("text", "reward"), [("27", 1), (" 27.", 1), ("2", 0), ("278", 0), ("82 27", 0), ("", 0)]
)
def test_reward(text, reward):
    assert TASK.reward(Example([], "27"), text) == reward


def test_an_unknown_task_lists_the_known_ones():
    with pytest.raises(PulseError, match="smaller-number"):
        load_task("bigger-number")


def test_tasks_and_hub_import_neither_torch_nor_transformers():
    imports = "import sys, pulse_swarm.tasks.task, pulse_swarm.models.hub"
    program = imports + "; assert not {'torch', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_model_with_no_chat_template_gets_plain_turns(primed_model, tmp_path):
    folder = shutil.copytree(primed_model, tmp_path / "plain")
    (folder / "chat_template.jinja").unlink()
    tokenizer, question = ChatTokenizer(folder), [{"role": "user", "content": "Why?"}]
    assert tokenizer.decode(tokenizer.encode_example(Example(question, ""))) == "User: Why?\nAssistant:"
    assert (
        tokenizer.decode(tokenizer.encode_example(Example(question, "", "As ")))
        == "User: Why?\nAssistant: As "
    )
