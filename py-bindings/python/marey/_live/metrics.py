"""Where `watch` sends a job's latest figures: to Prometheus, to a file for its node exporter, or over OTLP."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from marey._common import outputs
from marey._common.extras import import_extra
from marey._common.paths import local_path
from marey._native import Error

# Each has a `name`, a `help` and `samples`, which have `labels` and a `value`.
Gauges = list[dict[str, Any]]
Publish = Callable[[Gauges], None]

_PREFIX = "marey_"
_OTLP_INTERVAL_SECONDS = 10
_OTLP_TIMEOUT_SECONDS = 5


class Outlets(NamedTuple):
    # The value of the label `run`, which tells one job from another.
    run: str
    address: tuple[str, int] | None
    file: str | None
    otlp: str | None

    @classmethod
    def checked(
        cls, folder: str, port: int | str | None, file: str | os.PathLike[str] | None, otlp: str | None
    ) -> Outlets:
        if otlp is not None and not (isinstance(otlp, str) and re.match(r"https?://[^/]", otlp)):
            raise Error("the address for OTLP must be a URL, such as http://localhost:4318/v1/metrics")
        return cls(
            run=os.fsencode(os.path.basename(os.path.abspath(folder))).decode(errors="replace"),
            address=None if port is None else _address(str(port)),
            file=None if file is None else outputs.checked_file(local_path(file), outputs.Inputs([folder], [])),
            otlp=otlp,
        )

    def are_wanted(self) -> bool:
        return (self.address, self.file, self.otlp) != (None, None, None)


def _address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not (port.isascii() and port.isdecimal() and 0 < int(port[:6]) < 2**16):
        raise Error(f"{text!r} is no port; write it like 9400, or 0.0.0.0:9400 to serve other machines too")
    return host.strip("[]") or "127.0.0.1", int(port)


@contextlib.contextmanager
def publishing(outlets: Outlets) -> Iterator[Publish]:
    """Gives a function that takes the latest gauges, in place of all earlier ones."""
    latest = _Latest(outlets.run)
    with contextlib.ExitStack() as stack:
        writers = []
        if outlets.address is not None:
            stack.enter_context(_serving(latest, *outlets.address))
        if outlets.file is not None:
            writers.append(_file_writer(latest, outlets.file))
        if outlets.otlp is not None:
            writers.append(stack.enter_context(_pushing(latest, outlets.otlp)))

        def publish(gauges: Gauges) -> None:
            latest.gauges = gauges
            for write in writers:
                write()

        yield publish


class _Latest:
    """A collector, as Prometheus's client calls it. Other threads read it, so its list is only ever replaced."""

    def __init__(self, run: str) -> None:
        self.run = run
        self.gauges: Gauges = []

    def samples(self, name: str) -> list[tuple[dict[str, str], float]]:
        samples = (sample for gauge in self.gauges if gauge["name"] == name for sample in gauge["samples"])
        return [({"run": self.run, **sample["labels"]}, sample["value"]) for sample in samples]

    def collect(self) -> Iterator[Any]:
        from prometheus_client import Metric

        for gauge in self.gauges:
            family = Metric(_PREFIX + gauge["name"], gauge["help"], "gauge")
            for labels, value in self.samples(gauge["name"]):
                family.add_sample(family.name, labels, value)
            yield family


@contextlib.contextmanager
def _serving(latest: _Latest, host: str, port: int) -> Iterator[None]:
    client = import_extra("prometheus_client", "prometheus", "serving metrics")
    registry = client.CollectorRegistry()
    registry.register(latest)
    try:
        server, _ = client.start_http_server(port, host, registry)
    except OSError as error:
        raise Error(f"metrics cannot be served at {host}:{port}: {error.strerror}; choose another port") from None
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()


def _file_writer(latest: _Latest, file: str) -> Callable[[], None]:
    client = import_extra("prometheus_client", "prometheus", "a file of metrics")

    def write() -> None:
        with outputs.replacing(file) as out:
            out.write(client.generate_latest(latest))

    return write


@contextlib.contextmanager
def _pushing(latest: _Latest, url: str) -> Iterator[Callable[[], None]]:
    """The SDK's own thread pushes, so a collector that is slow or gone holds nothing up."""
    exporting = import_extra("opentelemetry.exporter.otlp.proto.http.metric_exporter", "otlp", "pushing metrics")
    from opentelemetry.metrics import Observation
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
    from opentelemetry.sdk.resources import Resource

    exporter = exporting.OTLPMetricExporter(endpoint=url, timeout=_OTLP_TIMEOUT_SECONDS)
    reader = PeriodicExportingMetricReader(exporter, export_interval_millis=_OTLP_INTERVAL_SECONDS * 1000)
    provider = MeterProvider([reader], Resource.create({"service.name": "marey"}), shutdown_on_exit=False)
    meter = provider.get_meter("marey")
    declared: set[str] = set()

    def observer(name: str) -> Callable[[Any], list[Observation]]:
        return lambda _: [Observation(value, labels) for labels, value in latest.samples(name)]

    def declare_new() -> None:
        for gauge in latest.gauges:
            if gauge["name"] not in declared:
                declared.add(gauge["name"])
                meter.create_observable_gauge(
                    _PREFIX + gauge["name"], [observer(gauge["name"])], description=gauge["help"]
                )

    try:
        yield declare_new
    finally:
        provider.shutdown()
