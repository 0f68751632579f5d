"""Our Prometheus series. vLLM's own are in the same registry."""

from contextlib import suppress

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram

MOST_LABELS = 200
BASE, OTHER = "(base)", "(other)"
_SECONDS = (0.01, 0.05, 0.25, 1, 2.5, 5, 10, 30, 60, 240)


class Metrics:
    """lorahost's own series. Only the first `MOST_LABELS` adapters get a label of their own."""

    def __init__(self, registry: CollectorRegistry = REGISTRY) -> None:
        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, namespace="lorahost", registry=registry)

        def histogram(name: str, meaning: str, label: str) -> Histogram:
            return Histogram(
                name, meaning, [label], namespace="lorahost", registry=registry, buckets=_SECONDS
            )

        self._requests = counter("requests", "Requests", "adapter")
        self._errors = counter("errors", "Requests that failed or were abandoned", "adapter")
        self._prompt = counter("prompt_tokens", "Tokens read", "adapter")
        self._generated = counter("generated_tokens", "Tokens written", "adapter")
        self._latency = histogram("request_seconds", "From choosing the adapter to the last token", "adapter")
        self.replies = counter("replies", "Replies of every route but the probes", "status")
        self.lookups = counter("cache_lookups", "Adapters looked for in a tier", "tier", "result")
        self.load_seconds = histogram("load_seconds", "Bringing an adapter into a tier", "tier")
        self.held = Gauge("adapters", "Adapters in a tier", ["tier"], namespace="lorahost", registry=registry)
        self.disk_bytes = Gauge(
            "disk_bytes", "Size of the disk cache", namespace="lorahost", registry=registry
        )
        self.in_flight = Gauge(
            "in_flight", "Requests running or waiting", namespace="lorahost", registry=registry
        )
        self.tenants_failing = Gauge(
            "tenants_file_failing", "1 while its last read failed", namespace="lorahost", registry=registry
        )
        self.usage_lines = Gauge(
            "usage_lines",
            "Usage lines that are not stored",
            ["state"],
            namespace="lorahost",
            registry=registry,
        )
        self.registry_age = Gauge(
            "registry_age_seconds",
            "Since the registry last answered",
            namespace="lorahost",
            registry=registry,
        )
        self._labelled: set[str] = set()

    def looked_up(self, tier: str, *, hit: bool) -> None:
        self.lookups.labels(tier, "hit" if hit else "miss").inc()

    def finished(self, adapter: str | None, seconds: float, prompt: int, generated: int, *, ok: bool) -> None:
        if adapter and len(self._labelled) < MOST_LABELS:
            self._labelled.add(adapter)
        label = BASE if adapter is None else adapter if adapter in self._labelled else OTHER
        self._requests.labels(label).inc()
        self._errors.labels(label).inc(not ok)
        self._prompt.labels(label).inc(prompt)
        self._generated.labels(label).inc(generated)
        self._latency.labels(label).observe(seconds)

    def forget(self, adapter: str) -> None:
        self._labelled.discard(adapter)
        for series in (self._requests, self._errors, self._prompt, self._generated, self._latency):
            with suppress(KeyError):
                series.remove(adapter)
