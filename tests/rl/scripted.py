"""Tasks with tools, real chat templates on a byte tokenizer, and a model that says what it is told to."""

import re
from itertools import repeat
from pathlib import Path

import trl
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from pulse_swarm.rl.rollouts import Rollout
from pulse_swarm.tasks.task import Example, Task
from pulse_swarm.tasks.tools.toolbox import Toolbox
from tests.rl.architectures import save_architecture
from tests.tiny import tiny_tokenizer

QUESTION = Example([{"role": "user", "content": "What is 6 times 7?"}], "42")


def multiply(a: int, b: int) -> int:
    """Multiply two numbers.

    Args:
        a: One.
        b: The other.
    """
    return a * b


def echo(text: str) -> str:
    """Repeat a text.

    Args:
        text: The text.
    """
    return text


class ToolTask(Task):
    name = "tools"

    def __init__(self, tools=(multiply, echo), environment=None, max_turns=4, max_new_tokens=1000):
        self.toolbox, self.max_new_tokens = Toolbox(tools, environment, max_turns), max_new_tokens

    def examples(self, seed):
        return repeat(QUESTION)

    def reward(self, example, text):
        return float(sum(text.encode()) % 5)


def save_template(name, end, folder):
    """A tiny model with one of TRL's copies of real models' templates, whose marks become special tokens."""
    save_architecture("qwen2", folder)
    template = (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text()
    tokenizer = Tokenizer.from_str(tiny_tokenizer().backend_tokenizer.to_str())
    marks = re.findall(r'<\|[\w"]+\|?>|<\w+\|>|\[TOOL_CALLS\]|\[ARGS\]', template)
    tokenizer.add_special_tokens(sorted({*marks, end}))
    wrapped = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=end, pad_token=end, bos_token="<s>", chat_template=template
    )
    wrapped.save_pretrained(folder)
    return wrapped


def saying(tokenizer, *scripts):
    """A sampler that gives each episode the turns of its script."""
    turns = iter(range(max(map(len, scripts))))

    def generate(prompts, limits):
        turn = next(turns)
        texts = [script[turn] for script in scripts if len(script) > turn]
        said = [tokenizer.encode(t, add_special_tokens=False)[:n] for t, n in zip(texts, limits, strict=True)]
        return [Rollout(prompt, own, [-1.0] * len(own)) for prompt, own in zip(prompts, said, strict=True)]

    return generate


def hermes(name, arguments, end="<|im_end|>"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>{end}'
