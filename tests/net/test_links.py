import asyncio

from pulse_swarm.net.transfer.links import FIRST_WINDOW, MAX_WINDOW, Link
from tests.net.swarms import CHUNK


def settled_window(bytes_per_second, round_trip):
    link = Link()
    for _ in range(100):
        link.record(max(round_trip + CHUNK / bytes_per_second, link.window * CHUNK / bytes_per_second), True)
    return link.window


def test_a_far_donor_is_kept_busy_and_a_slow_one_is_not_buried():
    assert settled_window(12_500_000, round_trip=0.3) == MAX_WINDOW
    assert settled_window(125_000, round_trip=0.05) == 2
    assert 3 <= settled_window(2_500_000, round_trip=0.05) <= 10


async def test_a_round_goes_before_a_snapshot_and_a_cancelled_wait_loses_no_place():
    link, order = Link(), []

    async def take(name, background):
        await link.acquire(background)
        order.append(name)
        link.release()

    for _ in range(FIRST_WINDOW):
        await link.acquire(False)
    tasks = [
        asyncio.create_task(take(*args)) for args in [("snapshot", True), ("gone", False), ("round", False)]
    ]
    await asyncio.sleep(0)
    tasks[1].cancel()
    link.release()
    await asyncio.wait(tasks, timeout=60)
    assert order == ["round", "snapshot"]
