from types import SimpleNamespace

from pulse_swarm.net.discovery import clock


async def test_the_offset_is_measured_again_after_a_slow_answer_and_after_the_clock_is_set(monkeypatch):
    world = SimpleNamespace(now=10_000.0, skew=-3600, delays=[8, 0, 0])

    async def attempt(*_):
        world.now += world.delays.pop(0)
        return SimpleNamespace(clock=world.now)

    ours = SimpleNamespace(time=lambda: world.now + world.skew, monotonic=lambda: world.now - 9000)
    monkeypatch.setattr(clock, "time", ours)
    measured, offsets = clock.Clock(SimpleNamespace(attempt=attempt, hello=None)), []
    for world.skew in (-3600, -3600, -3600, 0, 0):
        await measured.compare(b"bootstrap")
        offsets.append(measured.offset)
    assert offsets == [3604, 3600, 3600, 0, 0] and not world.delays
