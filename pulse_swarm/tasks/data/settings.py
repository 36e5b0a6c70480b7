"""How to read a task's source: the [data] table of run.toml."""

from typing import Any, Literal

from pydantic import Field

from pulse_swarm.protocol.wire import Message

Value = str | bool | int | float


class DataSettings(Message):
    prompt: str = Field(
        default="", description="The column of prompts or chat messages. Empty finds a usual name."
    )
    template: str = Field(
        default="", description="In place of prompt: a text in which {column} stands for the row's cell."
    )
    answer: str = Field(default="", description="The column of answers. Empty finds a usual name.")
    answer_pattern: str = Field(
        default="", description="A regular expression that picks the answer out of its cell."
    )
    tests: str = Field(default="", description="Code: the column of tests. Empty finds a usual name.")
    fuel: int = Field(
        default=10, ge=1, le=200, description="Code: the billions of instructions that a program may run."
    )
    labels: dict[str, str] = Field(
        default={}, description="The answer that each of the data's labels becomes."
    )
    keep: dict[str, Value | list[Value]] = Field(
        default={}, description="Only rows with these values, as in { level = [1, 2] }."
    )
    skip_bad_rows: bool = Field(
        default=False, description="Leave out rows that cannot be read, and count them."
    )
    system: str = Field(default="", description="A system message for prompts that have none.")
    instruction: str = Field(default="", description="A paragraph added after each prompt.")
    prefill: str = Field(default="", description="The start of the model's reply.")
    chat: bool = Field(
        default=True, description="Use the model's chat template. False gives it the bare text."
    )
    max_prompt_tokens: int = Field(default=1024, ge=1, description="Longer prompts are left out.")
    held_out: str = Field(
        default="", description="A file or split to measure on. Empty sets some prompts aside."
    )
    held_out_size: int = Field(
        default=0,
        ge=0,
        description="Its size. 0 is all of a named one, or else a tenth of the prompts up to 256.",
    )
    encoding: str = Field(
        default="utf-8", description="Of a text file with no byte order mark, such as cp1252."
    )
    decimal: Literal["", ".", ","] = Field(
        default="", description="The decimal mark of numeric answers, if in doubt."
    )
    subset: str = Field(default="", description="Datasets: the configuration.")
    split: str = Field(
        default="train", description="Datasets: the split to train on. JSON: the key that has the rows."
    )
    revision: str = Field(default="", description="Datasets: a branch, tag or commit on the hub.")
    size: int = Field(
        default=10_000, ge=2, le=1_000_000, description="reasoning-gym: how many problems to generate."
    )
    options: dict[str, Any] = Field(default={}, description="reasoning-gym: the generator's own settings.")
