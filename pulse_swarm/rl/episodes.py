"""Episodes: the model writes a turn, its tool calls are answered, and it writes again.

An episode is one growing list of tokens. Nothing that the model sampled is ever decoded and encoded again, so
the loss sees exactly the tokens and the context that it was sampled with.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from pulse_swarm.models.chat import ChatTokenizer
from pulse_swarm.models.tool_calls import Call, ToolChat
from pulse_swarm.rl.rollouts import Rollout
from pulse_swarm.tasks.task import Completion, Episode, Example, RewardFailed, Task
from pulse_swarm.tasks.tools.toolbox import Toolbox

Generate = Callable[[Sequence[Sequence[int]], Sequence[int]], Sequence[Rollout]]
"""Samples one turn after each prompt, of at most that prompt's number of tokens."""

MAX_CALLS_PER_TURN = 8

_chats: WeakKeyDictionary[Toolbox, tuple[ChatTokenizer, ToolChat]] = WeakKeyDictionary()


def play(
    task: Task, tokenizer: ChatTokenizer, examples: Sequence[Example], size: int, generate: Generate
) -> list[Rollout]:
    """`size` rollouts of each example in turn. All that are still going sample their next turn together."""
    rollouts: list[Rollout] = []
    games: dict[int, _Game] = {}
    for example in examples:
        if toolbox := task.sources[example.source].toolbox:
            for _ in range(size):
                games[len(rollouts)] = game = _Game(toolbox, tokenizer, example, task.max_new_tokens)
                rollouts.append(game.rollout)
        else:
            prompt = tokenizer.encode_example(example)
            rollouts += [Rollout(prompt) for _ in range(size)]
    going = list(range(len(rollouts)))
    while going:
        limits = [games[i].tokens_left if i in games else task.max_new_tokens for i in going]
        for i, turn in zip(going, generate([rollouts[i].sequence() for i in going], limits), strict=True):
            rollouts[i].tokens += turn.tokens
            rollouts[i].logprobs += turn.logprobs
            if i in games:
                games[i].start_calls(turn.tokens)
        going = [i for i in going if i in games and games[i].add_results()]
    for game in games.values():
        game.finish()
    return rollouts


def completion_of(tokenizer: ChatTokenizer, example: Example, rollout: Rollout) -> Completion:
    """What the rewards are shown."""
    return rollout.completion or tokenizer.completion(example, rollout.tokens)


class _Game:
    """One episode under way."""

    def __init__(self, toolbox: Toolbox, tokenizer: ChatTokenizer, example: Example, max_tokens: int) -> None:
        if toolbox not in _chats or _chats[toolbox][0] is not tokenizer:
            _chats[toolbox] = tokenizer, ToolChat(tokenizer, toolbox.functions)
        self._tokenizer, self._chat, self._session = tokenizer, _chats[toolbox][1], toolbox.open(example)
        *earlier, last = example.messages
        asked = {**last, "content": last["content"] + self._session.observation}
        self._example = replace(example, messages=[*earlier, asked])
        self.rollout = Rollout(self._chat.prompt(self._example), session=self._session)
        self.tokens_left, self._turns_left = max_tokens, toolbox.max_turns
        if self._session.observation:  # `init` has checked the length of all other prompts
            self.tokens_left = min(max_tokens, tokenizer.context - len(self.rollout.prompt))
            if self.tokens_left < 1:
                raise RewardFailed("the environment's reset gave a prompt that is too long for the model")
        self._messages: list[dict[str, Any]] = []
        self._transcript: list[str] = []
        self._reply = Completion("")
        self._calls: list[Call] = []
        self._running: list[Callable[[], str]] = []

    def start_calls(self, tokens: Sequence[int]) -> None:
        """Take the model's turn, and start its calls if it may have another turn."""
        tokenizer, example = self._tokenizer, self._example
        self.tokens_left -= len(tokens)
        self._turns_left -= 1
        self._reply = tokenizer.completion(example, tokens)
        self._example = replace(example, prefill="")
        ended = tokens[-1] in tokenizer.end_tokens
        written = tokenizer.written(tokens[:-1] if ended else tokens)
        self._transcript.append(written.strip("\n"))
        # A call that the model only thinks about is not made.
        thought = self._reply.thought
        said = written[len(thought) :] if thought else example.prefill + written
        self._calls = self._chat.calls(said) if ended else []
        message: dict[str, Any] = {"role": "assistant", "content": self._reply.text}
        if thought:
            message["reasoning_content"] = thought
        if (words := self._chat.before_calls(said)) != said.rstrip():
            # A call is no answer, even one that is malformed or cut off: a reward might find a number in it.
            self._reply = self._reply._replace(text="")
        if self._calls:
            message |= {"content": words, "tool_calls": [call.as_dict() for call in self._calls]}
        self._messages.append(message)
        if self._turns_left and self.tokens_left:
            self._running = [self._session.call(*call) for call in self._calls[:MAX_CALLS_PER_TURN]]

    def add_results(self) -> bool:
        """Whether the episode goes on. Results that leave the model no token to answer with are left out."""
        running, self._running = self._running, []
        if not running:
            return False
        skipped = json.dumps({"error": f"Only {MAX_CALLS_PER_TURN} calls are made in a turn."})
        texts = [wait() for wait in running] + [skipped] * (len(self._calls) - len(running))
        results = [
            {"role": "tool", "name": call.name, "content": text}
            for call, text in zip(self._calls, texts, strict=True)
        ]
        tokens = self._chat.results(results)
        if len(tokens) >= self.tokens_left:
            return False
        self.tokens_left -= len(tokens)
        self.rollout.given[len(self.rollout.tokens)] = tokens
        self._messages += results
        self._transcript += [f"[{result['name']}] {result['content']}" for result in results]
        return True

    def finish(self) -> None:
        session = self._session
        episode = Episode(
            self._messages,
            "\n".join(self._transcript),
            session.observation,
            bool(self._calls),
            session.environment,
            session.reward(),
        )
        self.rollout.completion = self._reply._replace(tokens=self.rollout.tokens, episode=episode)
