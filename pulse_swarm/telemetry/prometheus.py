"""A peer's metrics in Prometheus's format. The names are kept for good; docs/guides/monitoring.md lists them."""

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self
from urllib.parse import urlsplit
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Info,
    ProcessCollector,
    make_wsgi_app,
    start_http_server,
)
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from pulse_swarm.listening import Listener, is_loopback, url_of
from pulse_swarm.protocol.identity import peer_name

if TYPE_CHECKING:
    from pulse_swarm.net.interfaces import Messaging
    from pulse_swarm.net.transport.rpc import Traffic

log = logging.getLogger(__name__)

PREFIX = "pulse_swarm"
# For each event, the key that a metric takes, the metric's name and its help.
_GAUGES = {
    "trained": [
        ("reward", "reward", "Mean reward in this trainer's last round."),
        ("signal", "signal_ratio", "Share of groups whose rewards differed in its last round."),
        ("length", "completion_tokens", "Mean length of that round's completions."),
        ("cut_off", "cut_off_ratio", "Share of them that reached max_new_tokens."),
        ("tool_calls", "tool_calls", "Mean number of tool calls in that round's episodes."),
        ("entropy", "entropy", "Of the sampled tokens, in nats."),
        ("kl", "kl", "From the base model, in nats a token."),
        ("grad_norm", "grad_norm", "Mean gradient norm, before clipping."),
        ("sent", "sent_ratio", "Share of entries in its last contribution."),
        ("seconds", "round_seconds", "Length of its last round."),
    ],
    "commit": [("patch_bytes", "patch_bytes", "Size of the last patch that this peer made.")],
    "evaluated": [("accuracy", "accuracy", "Held-out accuracy of the last version that this peer scored.")],
}
_COUNTERS = {
    "trained": [
        ("steps", "steps", "Local steps taken."),
        ("contribution_bytes", "contribution_bytes", "Bytes of the contributions made."),
    ],
    "commit": [("left_out", "left_out", "Contributions that screening left out.")],
}


class _TrafficCollector(Collector):
    def __init__(self, traffic: "Traffic") -> None:
        self._traffic = traffic

    def collect(self) -> list[CounterMetricFamily]:
        family = CounterMetricFamily(
            f"{PREFIX}_stream_bytes", "Bytes on request streams, payloads included.", labels=["direction"]
        )
        family.add_metric(["sent"], self._traffic.sent)
        family.add_metric(["received"], self._traffic.received)
        return [family]


def _refusing_web_sites(app: WSGIApplication) -> WSGIApplication:
    """A page in the user's browser could read the metrics by pointing a name of its own at 127.0.0.1."""

    def guarded(request: WSGIEnvironment, respond: StartResponse) -> Iterable[bytes]:
        with suppress(ValueError):
            if is_loopback(urlsplit(f"//{request.get('HTTP_HOST', 'localhost')}").hostname):
                return app(request, respond)
        respond("403 Forbidden", [("Content-Type", "text/plain")])
        return [b"This server answers only to localhost. Send that Host, or see --prometheus.\n"]

    return guarded


class Exporter:
    """A metric appears with its first value, so that an absent one is never read as zero."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._registry = CollectorRegistry()
        self._gauges: dict[str, Gauge] = {}
        self._counters: dict[str, Counter] = {}
        self._phases = Counter(
            f"{PREFIX}_phase_seconds", "Time in each part of a round.", ["phase"], registry=self._registry
        )
        self._rewards = Gauge(
            f"{PREFIX}_named_reward",
            "Each reward's mean, before its weight.",
            ["reward"],
            registry=self._registry,
        )
        ProcessCollector(registry=self._registry)

    def __enter__(self) -> Self:
        try:
            self._server, _ = start_http_server(self._listener.port, self._listener.host, self._registry)
        except (OSError, UnicodeError) as error:
            raise self._listener.refusal(error) from None
        if is_loopback(self._server.socket.getsockname()[0]):
            self._server.set_app(_refusing_web_sites(make_wsgi_app(self._registry)))
        log.info("Prometheus metrics are at %s/metrics", url_of(self._server.socket))
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()

    def watch(self, swarm: "Messaging") -> None:
        """A scrape runs on another thread, so it reads single values and walks nothing that can change."""
        chain, presence = swarm.chain, swarm.presence
        Info(f"{PREFIX}_peer", "Who this peer is.", registry=self._registry).info(
            {
                "run": swarm.run.id.hex()[:12],  # the whole id admits its reader to an open run
                "peer": peer_name(swarm.identity.id),
                "role": presence.current.role,
                "name": presence.current.name,
            }
        )
        readings: list[tuple[str, str, Callable[[], float]]] = [
            ("run_round", "The newest commit that this peer knows.", lambda: chain.round),
            ("sealed_round", "The newest sealed version that it knows.", lambda: chain.sealed_round),
            ("peer_round", "The round that it has reached.", lambda: presence.current.round),
            ("paused", "1 while no round can close.", lambda: bool(swarm.heartbeats.paused.text)),
            ("connections", "Peers that it is connected to.", lambda: len(swarm.mesh.connected)),
        ]
        for name, help, read in readings:
            Gauge(f"{PREFIX}_{name}", help, registry=self._registry).set_function(read)
        self._registry.register(_TrafficCollector(swarm.client.traffic))

    def record(self, event: str, values: dict[str, Any]) -> None:
        for key, name, help in _GAUGES.get(event, ()):
            if values.get(key) is not None:
                if name not in self._gauges:
                    self._gauges[name] = Gauge(f"{PREFIX}_{name}", help, registry=self._registry)
                self._gauges[name].set(values[key])
        for key, name, help in _COUNTERS.get(event, ()):
            if values.get(key) is not None:
                if name not in self._counters:
                    self._counters[name] = Counter(f"{PREFIX}_{name}", help, registry=self._registry)
                self._counters[name].inc(values[key])
        for name, mean in values.get("rewards", {}).items():
            self._rewards.labels(name).set(mean)
        for phase, seconds in values.get("phase_seconds", {}).items():
            self._phases.labels(phase).inc(seconds)
