"""A hook into transformers' Trainer, and so into TRL's."""

from collections.abc import Callable
from typing import Any

from transformers import TrainerCallback


class AfterEachStep(TrainerCallback):
    def __init__(self, after_step: Callable[[], object], at_end: Callable[[], object]) -> None:
        self._after_step, self._at_end = after_step, at_end

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._after_step()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._at_end()
