"""A task's tools and environment, which are called as TRL's GRPOTrainer calls them."""

import asyncio
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from pulse_swarm.errors import PulseError
from pulse_swarm.tasks.task import Example, RewardFailed

Tool = Callable[..., Any]

ASYNC_SECONDS = 120.0
_NOT_TOOLS = ("reset", "get_reward")


class Toolbox:
    """`environment` makes an object with `reset`, perhaps `get_reward`, and public methods that are tools.

    Making one may be slow, so each is used again once nothing refers to its last episode.
    """

    def __init__(self, tools: Sequence[Tool], environment: Callable[[], Any] | None, max_turns: int) -> None:
        self.max_turns, self._tools, self._make = max_turns, tools, environment
        self._idle: list[Any] = []
        first = self._take()
        self._idle.append(first)
        if environment and not callable(getattr(first, "reset", None)):
            raise PulseError(f"the environment {type(first).__name__} has no reset method; tell its author")
        self.has_environment = environment is not None
        self.has_reward = hasattr(first, "get_reward")
        self.functions = [*tools, *_methods(first)]
        """Their signatures and docstrings tell the model what it may call."""
        names = [function.__name__ for function in self.functions]
        if repeated := {name for name in names if names.count(name) > 1}:
            raise PulseError(f"two tools are called {min(repeated)!r}; leave one out")

    def open(self, example: Example) -> "Session":
        environment = self._take()
        session = Session([*self._tools, *_methods(environment)], environment, example)
        if environment is not None:
            weakref.finalize(session, self._idle.append, environment)
        return session

    def _take(self) -> Any:
        if self._make is None:
            return None
        with _reporting("could not be made"):
            return self._idle.pop() if self._idle else self._make()


class Session:
    """The tools of one episode."""

    def __init__(self, tools: Sequence[Tool], environment: Any, example: Example) -> None:
        self._tools, self.environment = {tool.__name__: tool for tool in tools}, environment
        self.observation = ""
        if environment is not None:
            row = {**example.columns, "prompt": list(example.messages), "answer": example.answer}
            with _reporting("failed in reset"):
                observation = _start(environment.reset, row).result()
                if not isinstance(observation, str | None):
                    raise TypeError(f"it gave a {type(observation).__name__}, and only text is supported")
            self.observation = observation or ""

    def call(self, name: str, arguments: Mapping[str, Any]) -> Callable[[], str]:
        """Start a call, and return the function that waits for its result. The model is shown any error."""
        if name not in self._tools:
            return lambda: str({"error": f"Tool {name} not found."})
        call = _start(self._tools[name], arguments)

        def result() -> str:
            error = call.exception()
            return str({"error": str(error) or type(error).__name__} if error else call.result())

        return result

    def reward(self) -> float | None:
        if not hasattr(self.environment, "get_reward"):
            return None
        with _reporting("failed in get_reward"):
            reward = _start(self.environment.get_reward, {}).result()
            return None if reward is None else float(reward)


def _methods(environment: object) -> list[Tool]:
    """Listed on the class, since listing an object evaluates its properties."""
    names = (name for name, _ in inspect.getmembers(type(environment), inspect.isfunction))
    return [getattr(environment, n) for n in names if not n.startswith("_") and n not in _NOT_TOOLS]


def _start(function: Tool, arguments: Mapping[str, Any]) -> Future[Any]:
    """A plain function runs here and now. Coroutines run side by side."""
    done: Future[Any] = Future()
    try:
        result = function(**arguments)
    except Exception as error:
        done.set_exception(error)
        return done
    if inspect.iscoroutine(result):
        return asyncio.run_coroutine_threadsafe(asyncio.wait_for(result, ASYNC_SECONDS), _tool_loop())
    done.set_result(result)
    return done


@functools.cache
def _tool_loop() -> asyncio.AbstractEventLoop:
    """One loop for all calls, since a tool's network client is bound to the loop that first used it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="tools", daemon=True).start()
    return loop


@contextmanager
def _reporting(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        raise RewardFailed(f"the environment {what} ({cause})") from None
