"""The run folder's `hosted` folder: the answers and the judges' settings, which never leave it.

It holds `host.key`, and for each task that the run has had, `ID.jsonl`, a task file with the same rows as the
public one, and `ID.json`. Whichever bootstrap has a copy of the folder can host the rewards.
"""

import io
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from blake3 import blake3
from pydantic import ValidationError

from pulse_swarm.disk import write_atomically
from pulse_swarm.errors import PulseError
from pulse_swarm.protocol.identity import Identity
from pulse_swarm.protocol.spec import Hosting, TaskSource
from pulse_swarm.protocol.wire import Message
from pulse_swarm.storage.home import PRIVATE, create_key, read_key
from pulse_swarm.tasks.assembly import split_by_source
from pulse_swarm.tasks.data.task_file import Examples, decode, encode
from pulse_swarm.tasks.rewards.judge import JUDGE, Judge, JudgeSettings
from pulse_swarm.tasks.rewards.scoring import ScoreFunction, load_scorers
from pulse_swarm.tasks.task import Completion, Example

ROW = "hosted_row"  # the column by which a public example names its private row


class PrivateSettings(Message):
    sources: tuple[TaskSource, ...]
    judges: tuple[JudgeSettings | None, ...]  # of each source
    per_minute: int


def public_examples(examples: Examples, with_answers: bool) -> Examples:
    """One source's rows, as volunteers get them."""

    def public(row: int, line: bytes) -> bytes:
        example = decode(line)
        if with_answers:
            return encode(replace(example, columns={**example.columns, ROW: row}))
        return encode(replace(example, answer="", columns={ROW: row}))

    lines = [public(row, line) for row, line in enumerate((*examples.held_out, *examples.training))]
    return Examples(lines[: len(examples.held_out)], lines[len(examples.held_out) :], examples.packages)


class PrivateFolder:
    def __init__(self, home: Path) -> None:
        self.path = home / "hosted"
        self._key = self.path / "host.key"

    def save(self, examples: Examples, settings: PrivateSettings) -> Hosting:
        self.path.mkdir(mode=0o700, exist_ok=True)
        key = self.key() if self._key.exists() else create_key(self._key)
        examples.write(rows := io.BytesIO())
        described = settings.model_dump_json(indent=2).encode()
        # With the secret key, since a plain hash would let anyone test a guess at the answers.
        task = blake3(key.to_libp2p() + described + rows.getvalue()).digest()
        write_atomically(self._file(task, "jsonl"), rows.getvalue(), PRIVATE)
        write_atomically(self._file(task, "json"), described, PRIVATE)
        return Hosting(key=key.id, task=task)

    def key(self) -> Identity:
        return read_key(self._key)

    def holds(self, task: bytes) -> bool:
        return self._file(task, "json").is_file()

    def open(self, task: bytes) -> "PrivateTask":
        try:
            settings = PrivateSettings.model_validate_json(self._file(task, "json").read_bytes())
            return PrivateTask(Examples.read(self._file(task, "jsonl")), settings)
        except (OSError, ValidationError) as error:
            cause = " ".join(str(error).split())[:200]
            raise PulseError(f"{self.path} is damaged ({cause}); restore it from a backup") from None

    def _file(self, task: bytes, suffix: str) -> Path:
        return self.path / f"{task.hex()}.{suffix}"


class PrivateTask:
    def __init__(self, examples: Examples, settings: PrivateSettings) -> None:
        self.settings = settings
        self._rows = [
            [*part.held_out, *part.training] for part in split_by_source(examples, settings.sources)
        ]
        self._scorers: dict[tuple[int, int], ScoreFunction] = {}
        for index, (source, judge) in enumerate(zip(settings.sources, settings.judges, strict=True)):
            own = {JUDGE: Judge(judge)} if judge else {}
            for place, reward in enumerate(source.rewards):
                if reward.hosted:
                    self._scorers[index, place] = load_scorers([reward], examples.packages, own)[0].score

    def hosts(self, source: int, reward: int) -> bool:
        return (source, reward) in self._scorers

    def score(
        self, source: int, reward: int, rows: Sequence[int], completions: Sequence[Completion]
    ) -> Sequence[float | None]:
        return self._scorers[source, reward]([decode(self._rows[source][row]) for row in rows], completions)

    def score_examples(
        self, source: int, reward: int, examples: Sequence[Example], completions: Sequence[Completion]
    ) -> Sequence[float | None]:
        """For public examples, in a process that has the folder itself."""
        return self.score(source, reward, [example.columns[ROW] for example in examples], completions)
