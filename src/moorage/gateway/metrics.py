"""The /metrics page. Every label is a name from the config or the cluster, or one of a fixed few words."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import accumulate

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from moorage.gateway.exchange import Exchange
from moorage.gateway.tally import NO_MODEL, Histogram, Tallies, Tally
from moorage.runtime.routes import Routes
from moorage.spec.findings import Severity
from moorage.spec.status import State, Status

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Samples = Iterable[tuple[tuple[object, ...], float | None]]

_TOTALS: dict[str, tuple[str, Callable[[Tally], float]]] = {
    "retries": ("Times a request went to an engine again", lambda tally: tally.retries),
    "streams_resumed": ("Times a broken stream was taken up", lambda tally: tally.resumed),
    "prompt_tokens": ("Prompt tokens, as the engines count them", lambda tally: tally.prompt_tokens),
    "generation_tokens": ("Generated tokens, as the engines count them", lambda tally: tally.generation_tokens),
}
_TIMES: dict[str, tuple[str, Callable[[Tally], Histogram]]] = {
    "request_duration": ("From a request's arrival to its end", lambda tally: tally.duration),
    "queue_wait": ("A request's wait for a replica", lambda tally: tally.queue_wait),
    "time_to_first_token": ("From a stream's arrival to its first event", lambda tally: tally.first_token),
    "time_between_tokens": ("From one chunk of a stream to the next", lambda tally: tally.between_tokens),
}


class Metrics:
    def __init__(self, routes: Routes, tallies: Tallies, status: Callable[[], Status]) -> None:
        self._routes, self._tallies, self._status = routes, tallies, status
        self._registry = CollectorRegistry(auto_describe=False)
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    async def page(self, exchange: Exchange) -> web.Response:
        return web.Response(body=generate_latest(self._registry), headers={"Content-Type": CONTENT_TYPE})

    def collect(self) -> Iterator[Metric]:
        self._tallies.catch_up()
        status = self._status()
        yield from _traffic({name: self._tallies.by_model[name] for name in (*self._routes.models, NO_MODEL)})
        yield from _load(self._routes)
        yield from _health(status)
        yield from _memory(status)


def _traffic(tallies: Mapping[str, Tally]) -> Iterator[Metric]:
    statuses = (
        ((model, code), n) for model, tally in tallies.items() for code, n in ({200: 0} | tally.statuses).items()
    )
    yield _counter("requests", "Inference requests that have ended", "model status", statuses)
    errors = (((model, code), n) for model, tally in tallies.items() for code, n in tally.errors.items())
    yield _counter("errors", "Requests that ended in an error, within a stream too", "model code", errors)
    named = {model: tally for model, tally in tallies.items() if model != NO_MODEL}
    for name, (meaning, total) in _TOTALS.items():
        yield _counter(name, meaning, "model", (((model,), total(tally)) for model, tally in named.items()))
    for name, (meaning, histogram_of) in _TIMES.items():
        family = HistogramMetricFamily(f"moorage_{name}_seconds", meaning, labels=["model"])
        for model, tally in named.items():
            histogram = histogram_of(tally)
            buckets = zip((*map(str, histogram.bounds), "+Inf"), accumulate(histogram.counts), strict=True)
            family.add_metric([model], list(buckets), histogram.total)
        yield family


def _load(routes: Routes) -> Iterator[Metric]:
    models = routes.models.items()
    yield _gauge("requests_ongoing", "Requests on engines", "model", (((name,), r.ongoing) for name, r in models))
    yield _gauge("requests_queued", "Requests that wait", "model", (((name,), r.queued) for name, r in models))
    usage = (((name, each.name), each.metrics.cache_usage) for name, route in models for each in route.endpoints)
    yield _gauge("kv_cache_usage_ratio", "The part of the KV cache in use", "model replica", usage)


def _health(status: Status) -> Iterator[Metric]:
    yield _gauge("replicas_wanted", "Replicas that should run", "model", (((m.name,), m.wanted) for m in status.models))
    states = Counter((replica.model, replica.state) for replica in status.replicas)
    counts = (((m.name, state), states[m.name, state]) for m in status.models for state in State)
    yield _gauge("replicas", "Replicas in each state", "model state", counts)
    yield _gauge(
        "replicas_ready", "Replicas that take requests", "model", (((m.name,), m.ready) for m in status.models)
    )
    restarts = (((each.model, f"{each.model}/{each.index}"), each.restarts) for each in status.replicas)
    yield _counter("replica_restarts", "Restarts after a fault", "model replica", restarts)
    severities = Counter(finding.severity for finding in status.findings)
    yield _gauge("findings", "What `moorage status` reports", "severity", (((s,), severities[s]) for s in Severity))


def _memory(status: Status) -> Iterator[Metric]:
    placed = [(each.planned, each.measured_kv_cache_tokens) for each in status.replicas if each.planned]
    planned = (((plan.model, plan.name), plan.kv_cache_tokens) for plan, _ in placed)
    yield _gauge("kv_cache_planned_tokens", "The KV cache in the plan", "model replica", planned)
    measured = (((plan.model, plan.name), tokens) for plan, tokens in placed)
    yield _gauge("kv_cache_measured_tokens", "The KV cache that the engine reports", "model replica", measured)
    parts: Counter[tuple[object, ...]] = Counter()
    for plan, _ in placed:
        for rank in plan.ranks:
            where = (plan.model, plan.name, rank.node, "" if rank.gpu is None else rank.gpu)
            parts[*where, "weights"] += rank.weights_bytes
            parts[*where, "overhead"] += rank.overhead_bytes + rank.context_bytes
            parts[*where, "kv_cache"] += rank.kv_cache_bytes
    yield _gauge("memory_planned_bytes", "Memory in the plan", "model replica node gpu part", parts.items())
    cards = (((node.name, gpu.index), gpu.card.total_bytes) for node in status.cluster.nodes for gpu in node.gpus)
    yield _gauge("gpu_memory_bytes", "The size of each card", "node gpu", cards)


def _gauge(name: str, meaning: str, labels: str, samples: Samples) -> Metric:
    return _filled(GaugeMetricFamily(f"moorage_{name}", meaning, labels=labels.split()), samples)


def _counter(name: str, meaning: str, labels: str, samples: Samples) -> Metric:
    return _filled(CounterMetricFamily(f"moorage_{name}", meaning, labels=labels.split()), samples)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, samples: Samples) -> Metric:
    # While a replica is rolled there are two of its name, and Prometheus takes each series once.
    for labels, value in {labels: value for labels, value in samples if value is not None}.items():
        family.add_metric(list(map(str, labels)), value)
    return family
