"""Hooks into transformers' Trainer, and so into TRL's."""

import math
import secrets
from collections.abc import Callable
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import nn
from transformers import TrainerCallback, TrainerControl, set_seed

from pulse_swarm.errors import PulseError
from pulse_swarm.integrations.background import PathLike
from pulse_swarm.integrations.optimizer import SwarmOptimizer
from pulse_swarm.node.memory import Place


class AfterEachStep(TrainerCallback):
    def __init__(
        self, module: nn.Module, after_step: Callable[[], object], at_end: Callable[[], object]
    ) -> None:
        self._module, self._after_step, self._at_end = module, after_step, at_end

    def on_train_begin(self, *_: Any, model: nn.Module | None = None, **__: Any) -> None:
        # Prompt tuning freezes the module, and trains parameters that only PEFT's wrapper has.
        trained = (
            {parameter for parameter in model.parameters() if parameter.requires_grad} if model else set()
        )
        if not trained <= set(self._module.parameters()):
            raise PulseError(
                "the trainer trains another model than the Publisher's; give that `trainer.model`"
            )

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._after_step()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._at_end()


class SwarmCallback(TrainerCallback):
    """Makes a transformers Trainer, such as TRL's GRPOTrainer, a trainer of a run. It stops when the run ends.

    The arguments are `SwarmOptimizer`'s. It joins as training begins, since only then has the Trainer wrapped or
    sharded its model and made its optimizer. It replaces the Trainer's seed by a random one, because trainers with
    the same seed would draw the same prompts and completions.
    """

    def __init__(
        self,
        join: PathLike,
        *,
        home: PathLike | None = None,
        listen: str | None = None,
        max_upload: str | None = None,
        outer_state: Place = "device",
    ) -> None:
        self._wrap = partial(
            SwarmOptimizer,
            join=join,
            home=home,
            listen=listen,
            max_upload=max_upload,
            outer_state=outer_state,
        )
        self._optimizer: SwarmOptimizer | None = None

    def on_init_end(self, args: Any, *_: Any, **__: Any) -> None:
        args.seed = _job_seed()  # a streamed dataset is shuffled by this before training begins

    def on_train_begin(self, args: Any, state: Any, control: TrainerControl, **given: Any) -> None:
        # Both step the optimizer by a path of their own, which would go around ours.
        if args.deepspeed or args.fp16:
            cause, remedy = ("DeepSpeed", "FSDP2 or DDP") if args.deepspeed else ("fp16", "bf16 or FP32")
            raise PulseError(f"SwarmCallback does not support {cause}; use {remedy}")
        accelerated = given["optimizer"]
        if isinstance(accelerated.optimizer, SwarmOptimizer):
            raise PulseError("this Trainer has joined a run already; make a new one, with one SwarmCallback")
        _reseed(args, given["train_dataloader"])
        self._optimizer = accelerated.optimizer = self._wrap(given["model"], accelerated.optimizer)
        if self._optimizer.ended:
            self._optimizer.close()
            raise PulseError("this run has ended; extend it with `pulse-swarm amend --rounds`")

    def on_step_end(self, args: Any, state: Any, control: TrainerControl, **_: Any) -> None:
        if self._optimizer and self._optimizer.ended:
            control.should_training_stop = True

    def on_log(self, args: Any, state: Any, control: TrainerControl, **given: Any) -> None:
        reward = given["logs"].get("reward")
        if self._optimizer and isinstance(reward, float) and math.isfinite(reward):
            self._optimizer._reward = reward

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self._optimizer:
            self._optimizer.close()


def _job_seed() -> int:
    """A random seed. All ranks of a job get the same, since they split one shuffled order between them."""
    seed = [secrets.randbits(31)]
    if dist.is_available() and dist.is_initialized():
        dist.broadcast_object_list(seed)
    return seed[0]


def _reseed(args: Any, loader: Any) -> None:
    """The Trainer has seeded torch and made its sampler already, so both are seeded again."""
    args.seed = _job_seed()
    set_seed(args.seed + args.process_index)
    sampler: Any = loader.get_sampler() if hasattr(loader, "get_sampler") else None
    if hasattr(sampler, "initial_seed"):  # Accelerate's seeds its generator from this at each epoch
        sampler.initial_seed = args.seed
    if generator := getattr(sampler, "generator", None):
        generator.manual_seed(args.seed)
