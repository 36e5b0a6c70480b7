import pytest

from pulse_swarm import concurrency
from pulse_swarm.concurrency import retry


@pytest.fixture
def pauses(monkeypatch):
    async def sleep(seconds):
        slept.append(seconds)

    slept = []
    monkeypatch.setattr(concurrency.asyncio, "sleep", sleep)
    return slept


def scripted(*outcomes):
    left = list(outcomes)

    async def attempt():
        if isinstance(outcome := left.pop(0), Exception):
            raise outcome
        return outcome

    return attempt


async def test_pauses_double_up_to_the_longest_until_a_result_is_accepted(pauses):
    errors, attempt = [], scripted(OSError("a"), 0, OSError("b"), 0, 7)
    assert await retry(attempt, OSError, until=bool, seconds=1, longest=5, on_error=errors.append) == 7
    assert (pauses, list(map(str, errors))) == ([1, 2, 4, 5], ["a", "b"])


async def test_other_errors_and_the_last_attempts_are_raised(pauses):
    with pytest.raises(ValueError):
        await retry(scripted(OSError(), ValueError()), OSError)
    with pytest.raises(OSError, match="third"):
        await retry(scripted(OSError(), OSError(), OSError("third"), 1), OSError, attempts=3)
    assert pauses == [1, 1, 1]
