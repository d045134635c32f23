"""What `/metrics` shows, for Prometheus."""

from collections.abc import Iterator
from itertools import pairwise

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from lamina.api import Engine

SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 6)]
# By the field of `engine.stats`:
GAUGES = {
    "running_requests": ("running_requests", "Texts that have a slot in the cache"),
    "waiting_requests": ("waiting_requests", "Texts in the queue for a slot"),
    "cache_pages": ("cache_pages", "Pages of the KV cache"),
    "used_pages": ("cache_used_pages", "Pages that running requests hold"),
    "cache_bytes": ("cache_bytes", "Size of the KV cache"),
}
COUNTERS = {
    "prompt_tokens": ("prompt_tokens", "Tokens of the prompts that have started"),
    "cached_tokens": ("prefix_cache_hit_tokens", "Prompt tokens that were found in the cache"),
    "preemptions": ("preemptions", "Times that a request gave up its slot"),
}


class Metrics(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.requests = Counter("lamina_http_requests", "Requests", ["route", "status"], registry=self.registry)
        self.in_flight = Gauge("lamina_http_requests_in_flight", "POSTs being answered", registry=self.registry)
        self.generated_tokens = Counter("lamina_generated_tokens", "Tokens sent in answers", registry=self.registry)
        self._first_token = self._histogram("time_to_first_token", "From a request's arrival to a text's first token")
        self._between_tokens = self._histogram("time_between_output_tokens", "From one token of a text to the next")
        self._total = self._histogram("request_latency", "From a request's arrival to a text's last token")

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats
        for field, (name, description) in GAUGES.items():
            yield GaugeMetricFamily(f"lamina_{name}", description, getattr(stats, field))
        for field, (name, description) in COUNTERS.items():
            yield CounterMetricFamily(f"lamina_{name}", description, getattr(stats, field))

    def record_latencies(self, token_times: list[float]) -> None:
        """Of one finished text, in seconds since its request arrived."""
        self._first_token.observe(token_times[0])
        self._total.observe(token_times[-1])
        for earlier, later in pairwise(token_times):
            self._between_tokens.observe(later - earlier)

    def _histogram(self, name: str, description: str) -> Histogram:
        return Histogram(f"lamina_{name}_seconds", description, buckets=SECONDS, registry=self.registry)
