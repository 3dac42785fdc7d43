"""The figures behind /metrics."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from rowmill.executors.executor import WorkerStatus
from rowmill.server.service import Service

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
RATE_SECONDS = 10
_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)

# A metric's name, the field of EngineStats that it reports, and its help.
_GAUGES = (
    ("queue_sequences", "waiting", "Sequences that wait for their turn."),
    ("running_sequences", "running", "Sequences that the steps advance."),
    ("cache_held_pages", "held_pages", "Pages that a request is using."),
    ("cache_idle_pages", "idle_pages", "Pages kept for reuse, and evicted when needed."),
    ("cache_capacity_pages", "total_pages", "All the pages of the cache."),
)
_COUNTERS = (
    ("steps", "steps", "Steps of the model."),
    ("prompt_tokens", "prompt_tokens", "Prompt tokens received."),
    ("cache_hit_tokens", "cached_prompt_tokens", "Prompt tokens found in the cache."),
    ("computed_prompt_tokens", "computed_prompt_tokens", "Prompt tokens computed."),
    ("output_tokens", "output_tokens", "Tokens generated."),
    ("preemptions", "preemptions", "Sequences sent back to the queue for want of pages."),
)


class Metrics(Collector):
    def __init__(self, service: Service) -> None:
        self._service = service
        self._registry = registry = CollectorRegistry()
        self._outputs: deque[tuple[float, list[int]]] = deque(maxlen=RATE_SECONDS)
        self.requests = Counter(
            "rowmill_requests",
            "Requests that have ended. Status 499 is a client that left.",
            ["route", "status"],
            registry=registry,
        )
        self.in_flight = Gauge(
            "rowmill_in_flight_sequences",
            "Sequences that count against --max-queue.",
            registry=registry,
        )
        self.connections = Gauge(
            "rowmill_connections", "Open connections.", ["front"], registry=registry
        )
        self.first_token_seconds = Histogram(
            "rowmill_time_to_first_token_seconds",
            "From a request's last byte to its first token.",
            buckets=_BUCKETS,
            registry=registry,
        )
        self.request_seconds = Histogram(
            "rowmill_request_seconds",
            "From a request's last byte to its last token.",
            buckets=_BUCKETS,
            registry=registry,
        )
        registry.register(self)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    async def keep_sampling(self) -> None:
        """Records the token counts each second, so that a scrape at any time finds a rate."""
        while True:
            counts = [worker.stats.output_tokens for worker in self._service.workers()]
            self._outputs.append((time.monotonic(), counts))
            await asyncio.sleep(1)

    def collect(self) -> Iterator[Metric]:
        workers = list(self._service.workers())
        stats = [worker.stats for worker in workers]
        for name, source, about in _GAUGES:
            yield _gauge(name, about, [getattr(s, source) for s in stats])
        for name, source, about in _COUNTERS:
            yield _counter(name, about, [getattr(s, source) for s in stats])
        batches = [s.last_batch if s.running else 0 for s in stats]
        yield _gauge("batch_size", "Sequences in the latest step, or 0 when idle.", batches)
        used = [s.held_pages / (s.total_pages or 1) for s in stats]
        yield _gauge("cache_usage_ratio", "The share of the cache that requests are using.", used)
        hits = [s.cached_prompt_tokens / (s.prompt_tokens or 1) for s in stats]
        yield _gauge("cache_hit_ratio", "The share of all prompt tokens found in the cache.", hits)
        about = f"Tokens generated a second, over the last {RATE_SECONDS} seconds."
        yield _gauge("output_tokens_per_second", about, self._rates(workers))
        yield _gauge("worker_up", "1 if it is ready.", [w.state == "ready" for w in workers])
        yield _counter("worker_restarts", "Restarts.", [w.restarts for w in workers])

    def _rates(self, workers: list[WorkerStatus]) -> list[float]:
        if not self._outputs:
            return [0.0] * len(workers)
        since, counts = self._outputs[0]
        seconds = max(time.monotonic() - since, 1.0)
        return [  # a restarted worker counts from zero again
            max(0, worker.stats.output_tokens - count) / seconds
            for worker, count in zip(workers, counts, strict=False)
        ]


def _gauge(name: str, about: str, values: Sequence[float]) -> Metric:
    return _by_worker(GaugeMetricFamily(f"rowmill_{name}", about, labels=["worker"]), values)


def _counter(name: str, about: str, values: Sequence[float]) -> Metric:
    return _by_worker(CounterMetricFamily(f"rowmill_{name}", about, labels=["worker"]), values)


def _by_worker(family: GaugeMetricFamily | CounterMetricFamily, values: Sequence[float]) -> Metric:
    for slot, value in enumerate(values):
        family.add_metric([str(slot)], float(value))
    return family
