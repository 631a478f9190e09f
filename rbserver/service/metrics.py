"""Prometheus metrics, read from the tables' headers at each scrape."""

import contextlib
import socket
import socketserver
import threading
import time
from collections.abc import Iterator
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

from prometheus_client import CollectorRegistry, make_wsgi_app
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from rbserver.errors import StorageError
from rbserver.service.connections import IDLE_S
from rbserver.service.hosting import Hosted
from rbserver.wire.address import Endpoint

_MOST_CONNECTIONS = 32

_Gauge, _Counter = GaugeMetricFamily, CounterMetricFamily
_Kind = type[GaugeMetricFamily] | type[CounterMetricFamily]

# A reading's key, and the metric's kind, name and help.
_TABLE: list[tuple[str, _Kind, str, str]] = [
    ("rows", _Gauge, "rows", "Rows held."),
    ("capacity", _Gauge, "capacity_rows", "The most rows held."),
    ("bytes", _Gauge, "bytes", "The size of the table's data."),
    ("finished", _Gauge, "finished", "1 after finish()."),
    ("write_count", _Counter, "written_rows", "Rows written."),
    ("sample_count", _Counter, "sampled_rows", "Rows sampled."),
    ("stale_updates", _Counter, "stale_updates", "Updates for rows that had gone."),
    ("dropped", _Counter, "dropped_rows", "Rows that a queue dropped."),
    ("writers_blocked_s", _Counter, "writers_blocked_seconds", "Time that writers have waited."),
    ("samplers_blocked_s", _Counter, "samplers_blocked_seconds", "Time that samplers have waited."),
    ("age_sum", _Counter, "sample_age_rows", "The ages of sampled rows, in rows written since."),
    ("aged_rows", _Counter, "aged_rows", "The sampled rows whose ages were summed."),
]
_CLIENT: list[tuple[str, _Kind, str, str]] = [
    ("write_count", _Counter, "written_rows", "Rows that the client has written."),
    ("sample_count", _Counter, "sampled_rows", "Rows that the client has sampled."),
    ("blocked_s", _Counter, "blocked_seconds", "Time that the client has waited."),
    ("stalled", _Gauge, "stalled", "1 if the client has fallen silent."),
]
_TASK: list[tuple[str, _Kind, str, str]] = [
    ("backlog", _Gauge, "backlog_rows", "Rows that the task has yet to finish."),
    ("leased", _Gauge, "leased_rows", "Those of them that are leased."),
    ("age_s", _Gauge, "age_seconds", "Time since the oldest of them was written."),
    ("finished", _Counter, "finished_rows", "Rows that the task has finished."),
    ("failed", _Counter, "failed_rows", "Rows of leases that failed, each time."),
    ("dropped", _Counter, "dropped_rows", "Rows that were removed or put aside unfinished."),
]


class _Tables(Collector):
    def __init__(self, hosted: Hosted) -> None:
        self._hosted = hosted

    def collect(self) -> Iterator[Metric]:
        tables = self._hosted.readings()
        for key, kind, name, text in _TABLE:
            family = kind(f"rbserver_{name}", text, labels=["table"])
            for table, reading in tables.items():
                family.add_metric([table], reading[key])
            yield family
        for key, kind, name, text in _CLIENT:
            family = kind(f"rbserver_client_{name}", text, labels=["table", "number", "client"])
            for table, reading in tables.items():
                for client in reading["clients"]:
                    family.add_metric([table, str(client["number"]), client["name"]], client[key])
            yield family
        for key, kind, name, text in _TASK:
            family = kind(f"rbserver_task_{name}", text, labels=["table", "task"])
            for table, reading in tables.items():
                for task, figures in reading.get("tasks", {}).items():
                    family.add_metric([table, task], figures[key])
            yield family
        for name, text, troubled in (
            ("snapshot_failed", "1 if the last timed snapshot failed.", self._hosted.failed_saves),
            ("files_removed", "1 if the table's files have been deleted.", self._hosted.removed()),
        ):
            family = _Gauge(f"rbserver_{name}", text, labels=["table"])
            for table in tables:
                family.add_metric([table], table in troubled)
            yield family


class _Quiet(WSGIRequestHandler):
    def log_message(self, format: str, *args: Any) -> None:
        """Scrapes are not logged."""


class _Page(socketserver.ThreadingMixIn, WSGIServer):
    """A connection is cut when it has lasted too long, or to make room for a newer one."""

    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, wanted: Endpoint) -> None:
        self.address_family, *_, place = wanted.resolve()[0]
        self._since: dict[socket.socket, float] = {}  # Oldest first.
        self._changing = threading.Lock()
        super().__init__(place, _Quiet)

    def process_request(self, request: Any, client_address: Any) -> None:
        with self._changing:
            self._since[request] = time.monotonic()
        super().process_request(request, client_address)

    def shutdown_request(self, request: Any) -> None:
        with self._changing:
            self._since.pop(request, None)
        super().shutdown_request(request)

    def service_actions(self) -> None:
        with self._changing:
            for connection, since in list(self._since.items()):
                if len(self._since) > _MOST_CONNECTIONS or time.monotonic() - since > IDLE_S:
                    del self._since[connection]
                    with contextlib.suppress(OSError):
                        connection.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def serving(wanted: Endpoint, hosted: Hosted) -> Iterator[Endpoint]:
    registry = CollectorRegistry()
    registry.register(_Tables(hosted))
    try:
        server = _Page(wanted)
    except OSError as error:
        raise StorageError(
            f"Cannot serve metrics at {wanted.host}:{wanted.port}: {error.strerror}. Choose a free "
            "port, on one of this machine's addresses."
        ) from None
    server.set_app(make_wsgi_app(registry))
    thread = threading.Thread(target=server.serve_forever, name="metrics")
    thread.start()
    try:
        yield wanted._replace(port=server.server_port)
    finally:
        server.shutdown()
        server.server_close()
        thread.join()
