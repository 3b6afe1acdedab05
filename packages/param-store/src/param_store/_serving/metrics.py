"""Prometheus metrics, read from the engine when they are scraped."""

import bisect
import collections
import contextlib
import itertools
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from param_store._base.errors import BusyError
from param_store._shard.engine import Engine

if TYPE_CHECKING:
    from prometheus_client import Metric

_PATIENCE_S = 0.25
_BUCKETS_S = [float(f"{digits}e{power}") for power in range(-4, 2) for digits in (1, 2.5, 5)]


class _Latencies:
    def __init__(self) -> None:
        self.counts = [0] * (len(_BUCKETS_S) + 1)
        self.total_s = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect.bisect_left(_BUCKETS_S, seconds)] += 1
        self.total_s += seconds

    def buckets(self) -> list[tuple[str, float]]:
        bounds = [*map(str, _BUCKETS_S), "+Inf"]
        return list(zip(bounds, itertools.accumulate(self.counts), strict=True))


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._calls: collections.Counter[tuple[str, str]] = collections.Counter()
        self._latencies: dict[str, _Latencies] = collections.defaultdict(_Latencies)
        self._lock = threading.Lock()
        self.failed_saves = 0

    def count(self, method: str, code: str) -> None:
        with self._lock:
            self._calls[method, code] += 1

    def observe(self, operation: str, seconds: float) -> None:
        with self._lock:
            self._latencies[operation].add(seconds)

    def serve(self, host: str, port: int) -> int:
        """Answers HTTP from a daemon thread, and returns the port."""
        import prometheus_client  # here, because most shards never need it and it is slow

        registry = prometheus_client.CollectorRegistry()
        registry.register(self)
        prometheus_client.ProcessCollector(registry=registry)
        try:
            return prometheus_client.start_http_server(port, host, registry)[0].server_port
        except OSError as error:
            raise OSError(f"cannot serve metrics on {host}:{port}: {error}") from None

    def collect(self) -> Iterator["Metric"]:
        """Shows the changes that were acknowledged, but a busy engine cannot stall a scrape."""
        with contextlib.suppress(BusyError, MemoryError):
            self._engine.await_lanes(_PATIENCE_S)
        return itertools.chain(self._of_tables(), self._of_calls(), self._of_files())

    def _of_tables(self) -> list["Metric"]:
        from prometheus_client.core import CounterMetricFamily as Counter
        from prometheus_client.core import GaugeMetricFamily as Gauge

        rows = Gauge("param_store_rows", "Stored rows.", labels=["table"])
        size = Gauge("param_store_table_bytes", "Memory that the records fill.", labels=["table"])
        waiting = Gauge("param_store_waiting_ids", "Ids not admitted yet.", labels=["table"])
        step = Gauge("param_store_step", "Pushes applied.", labels=["table"])
        evicted = Counter("param_store_evicted_rows", "Evicted rows.", labels=["table", "reason"])
        for name, table in list(self._engine.state.tables.items()):
            parts = [part for part in (table, table.waiting) if part is not None]
            rows.add_metric([name], len(table))
            size.add_metric([name], sum(len(p) * p.settings.record.itemsize for p in parts))
            waiting.add_metric([name], len(table.waiting or ()))
            step.add_metric([name], table.step)
            evicted.add_metric([name, "idle"], table.evicted_idle)
            evicted.add_metric([name, "full"], table.evicted_full)
        return [rows, size, waiting, step, evicted]

    def _of_calls(self) -> list["Metric"]:
        from prometheus_client.core import CounterMetricFamily as Counter
        from prometheus_client.core import HistogramMetricFamily as Histogram

        calls = Counter("param_store_calls", "Finished calls.", labels=["method", "code"])
        seconds = Histogram("param_store_call_seconds", "Time to answer.", labels=["operation"])
        with self._lock:
            for labels, count in self._calls.items():
                calls.add_metric(labels, count)
            for operation, latencies in self._latencies.items():
                seconds.add_metric([operation], latencies.buckets(), latencies.total_s)
        return [calls, seconds]

    def _of_files(self) -> Iterator["Metric"]:
        from prometheus_client.core import CounterMetricFamily as Counter
        from prometheus_client.core import GaugeMetricFamily as Gauge

        log, saved_at = self._engine.log, self._engine.last_save_time
        yield Gauge("param_store_log_bytes", "Size of the log.", 0 if log is None else log.size)
        yield Counter("param_store_failed_saves", "Periodic saves that failed.", self.failed_saves)
        if saved_at is not None:
            age_s = max(0.0, time.time() - saved_at)
            yield Gauge("param_store_last_save_age_seconds", "Age of the last save.", age_s)
            unsaved = self._engine.unsaved_changes
            yield Gauge("param_store_unsaved_changes", "Changes since the last save.", unsaved)
