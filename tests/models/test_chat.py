"""Prompts and completions under the real chat templates, which TRL ships."""

import copy
import json
from datetime import datetime

import pytest
from transformers import AutoTokenizer

from pulse_swarm.errors import PulseError
from pulse_swarm.models.chat import ChatTokenizer
from pulse_swarm.tasks.task import Example
from tests.models.families import add_template, edit
from tests.rl.architectures import save_architecture
from tests.tiny import tiny_tokenizer

QUESTION = [{"role": "user", "content": "Why?"}]
QWEN = "<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n"
NO_THOUGHT = "<think>\n\n</think>\n\n"


@pytest.fixture
def chat(tmp_path):
    save_architecture("llama", tmp_path)
    return lambda template, **options: ChatTokenizer(add_template(tmp_path, template), options or None)


def prompt(tokenizer, prefill=""):
    return tokenizer.decode(tokenizer.encode_example(Example(QUESTION, "", prefill)))


@pytest.mark.parametrize(
    ("template", "options", "prefill", "ending"),
    [
        ("qwen3", {}, "", QWEN),
        ("qwen3", {"enable_thinking": False}, "", QWEN + NO_THOUGHT),
        ("qwen3", {}, "Answer: ", QWEN + NO_THOUGHT + "Answer: "),
        ("qwen3", {}, "<think>\n", QWEN + "<think>\n"),
        ("qwen3", {"enable_thinking": False}, "<think>\nSo", QWEN + "<think>\nSo"),
        ("qwen3_5_think", {}, "<think>\n", QWEN + "<think>\n"),
        ("qwen3_5_think", {}, "Answer: ", QWEN + NO_THOUGHT + "Answer: "),
        ("gemma3", {}, "Answer: ", "Why?<end_of_turn>\n<start_of_turn>model\nAnswer: "),
        ("gemma4", {}, "Answer:\n", "Why?<turn|>\n<|turn>model\nAnswer:\n"),
        ("deepseek_r1_distill", {}, "Answer: ", "Assistant\uff5c>Answer: "),
    ],
)
def test_the_prefill_follows_the_prompt(chat, template, options, prefill, ending):
    assert prompt(chat(template, **options), prefill).endswith(ending)


@pytest.mark.parametrize("template", ["smollm2", "qwen2_5", "qwen3", "phi3", "phi4", "gptoss", "llama3_1"])
def test_a_prompt_that_transformers_renders_rightly_is_unchanged(chat, tmp_path, template):
    ours, reference = chat(template), AutoTokenizer.from_pretrained(tmp_path)
    started = [*QUESTION, {"role": "assistant", "content": "Answer:"}]
    for messages, flag in ((QUESTION, "add_generation_prompt"), (started, "continue_final_message")):
        expected = reference.apply_chat_template(messages, return_dict=False, **{flag: True})
        assert ours.encode_chat(messages, messages is started) == expected


def test_only_a_served_chat_gets_the_date(chat):
    tokenizer = chat("llama3_2")
    assert "Today Date: 26 Jul 2024\n" in prompt(tokenizer)
    days = [datetime.now()]
    served = tokenizer.decode(tokenizer.encode_chat(QUESTION))
    assert any(f"Today Date: {day:%d %b %Y}\n" in served for day in [*days, datetime.now()])


def test_a_request_overrides_the_runs_options_and_nothing_else(chat, tmp_path):
    (tmp_path / "chat_template_kwargs.json").write_text(json.dumps({"enable_thinking": False}))
    tokenizer = chat("qwen3")
    assert tokenizer.decode(tokenizer.encode_chat(QUESTION)) == QWEN + NO_THOUGHT
    assert tokenizer.decode(tokenizer.encode_chat(QUESTION, False, {"enable_thinking": True})) == QWEN
    for name in ("chat_template", "tokenize", "messages", "tools", "max_length"):
        with pytest.raises(PulseError, match=f"'{name}' is not an option"):
            tokenizer.encode_chat(QUESTION, False, {name: "x"})
    tokenizer.require_known_options()
    with pytest.raises(PulseError, match="no option 'enable_think'"):
        chat("qwen3", enable_think=False).require_known_options()


def test_it_is_known_whether_the_model_will_think(chat):
    assert all(chat(name).thinks for name in ("qwen3", "qwen3_5_think", "deepseek_r1_distill"))
    assert not any(chat(name).thinks for name in ("qwen3_5_nothink", "gemma4", "smollm2"))
    assert chat("gemma4", enable_thinking=True).thinks
    assert not chat("qwen3", enable_thinking=False).thinks


@pytest.mark.parametrize(
    ("template", "prefill", "thought", "reply"),
    [
        ("qwen3", "", "<think>\n7?\n</think>\n\n", "8"),
        ("qwen3", "", "<think>\nIt is 7", ""),
        ("qwen3", "", "", "8, no <think> needed"),
        ("qwen3", "<think>\n", "It is 7", ""),
        ("qwen3_5_think", "", "7?\n</think>\n\n", "8"),
        ("qwen3_5_think", "", "It is 7", ""),
        ("qwen3_5_think", "Answer: ", "", "8"),
        ("gemma4", "", "<|channel>thought\n7?<channel|>", "8"),
        ("smollm2", "", "", "<think>7?</think>8"),
    ],
)
def test_rewards_see_what_follows_the_thought(chat, template, prefill, thought, reply):
    tokenizer = chat(template)
    tokens = tokenizer.encode(thought + reply + "<|end|>" * bool(reply))
    completion = tokenizer.completion(Example(QUESTION, "8", prefill), tokens)
    assert completion[:3] == (reply, tokens, thought)
    if "think>" in thought or not reply:
        assert (completion.opening + thought).startswith("<think>")


def with_tokens(folder, special, **settings):
    tokenizer = copy.deepcopy(tiny_tokenizer())
    tokenizer.add_special_tokens({"extra_special_tokens": special, **settings}, False)
    tokenizer.save_pretrained(save_architecture("llama", folder))
    edit(folder / "config.json", eos_token_id=tokenizer.eos_token_id)
    (folder / "generation_config.json").unlink(missing_ok=True)
    return ChatTokenizer(folder)


def test_special_tokens_that_mark_an_answer_reach_the_rewards(tmp_path):
    tokenizer = with_tokens(tmp_path, ["<answer>", "</answer>", "<|reserved_7|>"])
    tokens = tokenizer.encode("<answer>4</answer><|reserved_7|><|end|>")
    assert (
        len(tokens) == 5 and tokenizer.completion(Example(QUESTION, "4"), tokens).text == "<answer>4</answer>"
    )


def test_the_token_that_ends_a_turn_ends_a_reply_though_it_is_not_eos(tmp_path):
    tokenizer = with_tokens(tmp_path, ["<|eot|>"], eos_token="<|eot|>")
    assert tokenizer.end_tokens == set(tokenizer.encode("<|end|><|eot|>"))


def test_a_prompt_that_has_been_rendered_is_recognised(tmp_path):
    tokenizer = with_tokens(tmp_path, [])
    assert tokenizer.has_chat_marks("<|user|>Why?<|end|>") and not tokenizer.has_chat_marks("Why <|user|>?")
