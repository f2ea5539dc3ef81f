"""Prometheus metrics. The loop publishes a fresh set each second, and scrapes only read it."""

import time
from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    Metric,
    SummaryMetricFamily,
)
from prometheus_client.registry import Collector

from shardfeed.daemon.build.health import Health
from shardfeed.daemon.build.scheduler import Scheduler
from shardfeed.daemon.config.schema import Config, parse_host_and_port
from shardfeed.daemon.problems import ConfigError
from shardfeed.daemon.supervisor.runs import Run, runs_of
from shardfeed.daemon.supervisor.status import Traffic
from shardfeed.protocol.text import distinct_labels

_RUN_GAUGES = {
    "ranks": ("shardfeed_run_ranks", "Ranks that are connected"),
    "tokens": ("shardfeed_run_tokens", "Tokens served to all ranks, resumes included"),
    "samples": ("shardfeed_run_samples", "Samples served to all ranks, resumes included"),
    "tokens_per_second": ("shardfeed_run_tokens_per_second", "The recent rate of all ranks"),
    "samples_per_second": ("shardfeed_run_samples_per_second", "The recent rate of all ranks"),
    "epoch": ("shardfeed_run_epoch", "The current epoch, from 0"),
    "epoch_share": ("shardfeed_run_epoch_ratio", "Share of the epoch that has been served"),
    "waiting": ("shardfeed_run_waiting_ratio", "Share of its time that the slowest rank waits"),
}
"""For each key of a run in `status`, its metric's name and meaning."""


class Metrics(Collector):
    def __init__(self, config: Config) -> None:
        self.address = str(config.server.metrics)
        self._families: list[Metric] = []
        registry = CollectorRegistry()
        registry.register(self)
        host, port = parse_host_and_port(self.address)
        try:
            self._server: Any = start_http_server(port, host, registry)[0]
        except OSError as failure:
            cause = f"cannot listen on {self.address} ({failure.strerror})"
            raise ConfigError(config.file, cause, "Choose a free port", "server.metrics") from None

    def collect(self) -> list[Metric]:
        return self._families

    def update(self, scheduler: Scheduler, health: Health, traffic: Traffic) -> None:
        self._families = [
            *_serving_metrics(scheduler, traffic),
            *_run_metrics(runs_of(traffic.trainers())),
            *_build_metrics(scheduler, health),
        ]

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()


def _serving_metrics(scheduler: Scheduler, traffic: Traffic) -> Iterator[Metric]:
    trainers = traffic.trainers()
    waiting = sum(trainer.waiting for trainer in trainers)
    yield CounterMetricFamily("shardfeed_served_samples", "Rows given to trainers", traffic.samples)
    yield CounterMetricFamily("shardfeed_served_bytes", "Bytes given to trainers", traffic.bytes)
    yield GaugeMetricFamily("shardfeed_subscribers", "Open streams", len(trainers))
    yield GaugeMetricFamily("shardfeed_subscribers_waiting", "Streams that wait for data", waiting)
    yield GaugeMetricFamily(
        "shardfeed_store_bytes", "Size of the store", scheduler.context.inventory.size
    )


def _run_metrics(runs: dict[str, Run]) -> Iterator[Metric]:
    labels = distinct_labels(runs)
    for key, (name, meaning) in _RUN_GAUGES.items():
        gauge = GaugeMetricFamily(name, meaning, labels=["run"])
        for run, values in runs.items():
            if key in values:
                gauge.add_metric([labels[run]], values[key])
        yield gauge
    passes = GaugeMetricFamily(
        "shardfeed_run_passes", "Times that a source was read through", labels=["run", "source"]
    )
    for run, values in runs.items():
        for source, label in distinct_labels(values["passes"]).items():
            passes.add_metric([labels[run], label], values["passes"][source])
    yield passes


def _build_metrics(scheduler: Scheduler, health: Health) -> Iterator[Metric]:
    seconds = SummaryMetricFamily("shardfeed_build_seconds", "Builder tasks", labels=["task"])
    failures = CounterMetricFamily("shardfeed_build_failures", "Failed builds", labels=["task"])
    for name, runner in scheduler.runners.items():
        seconds.add_metric([name], runner.builds, runner.build_seconds)
        failures.add_metric([name], runner.job.failures)
    ages = GaugeMetricFamily(
        "shardfeed_output_age_seconds", "Time since an output changed", labels=["kind", "name"]
    )
    labels = distinct_labels([version.name for version in health.versions])
    for version in health.versions:
        ages.add_metric([version.kind, labels[version.name]], time.time() - version.built)
    problems = GaugeMetricFamily("shardfeed_problems", "Problems that stand", labels=["level"])
    for level in ("error", "warning"):
        problems.add_metric([level], health.count(level))
    yield from (seconds, failures, ages, problems)
