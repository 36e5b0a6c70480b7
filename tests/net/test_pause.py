"""When a peer reports that its run is paused."""

import asyncio
import time
from types import SimpleNamespace

from pulse_swarm.net.discovery import heartbeat
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.requests import Head
from tests.protocol.parts import key, make_run

TICK, LIVE = 0.02, 0.1


async def test_a_saturated_machine_reports_no_pause_and_a_silent_voter_does(monkeypatch, caplog):
    async def answer_late(self, voter):
        for _ in range(5):
            self._heads[voter] = Head(round=0, sealed=0), time.monotonic()
            time.sleep(1.5 * LIVE)  # as when the process gets no CPU
            await asyncio.sleep(1.5 * TICK)
        said_meanwhile.append(caplog.text)
        await asyncio.Future()

    monkeypatch.setattr(heartbeat, "TICK_SECONDS", TICK)
    monkeypatch.setattr(heartbeat, "LIVE_SECONDS", LIVE)
    monkeypatch.setattr(heartbeat.Heartbeats, "_keep_telling", answer_late)
    client, said_meanwhile = SimpleNamespace(mismatch=lambda voters: None), []
    beats = heartbeat.Heartbeats(key("a"), None, Chain(make_run("A")), client, *[None] * 5)
    running = asyncio.create_task(beats.run())
    async with asyncio.timeout(60):
        while not (said_meanwhile and beats.paused.text):
            await asyncio.sleep(TICK)
    running.cancel()
    await asyncio.wait([running])
    assert said_meanwhile == [""] and "0 of 1 voters answer" in beats.paused.text
