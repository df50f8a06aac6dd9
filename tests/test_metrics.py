"""A running job's figures: in a real Prometheus, over OTLP, inside the job, and in the frameworks' trackers."""

import http.server
import json
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
import urllib.parse
import urllib.request
from pathlib import Path

import forked
import pytest
from clusters import Cluster
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from servers import free_port, running

import marey

ROOT = Path(__file__).parent.parent
MONITORING = ROOT / "examples/monitoring"
# Where .ci/install-programs unpacks them, or else where they are installed.
PROMETHEUS, PROMTOOL = (
    shutil.which(name, path=ROOT / "target/prometheus/usr/bin") or shutil.which(name)
    for name in ("prometheus", "promtool")
)
needs_prometheus = pytest.mark.skipif(not (PROMETHEUS and PROMTOOL), reason="Prometheus is not installed")


def query(port, expression):
    address = f"http://127.0.0.1:{port}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address) as answer:
            return json.load(answer)["data"]["result"]
    except OSError:  # it is still starting
        return []


def loading_slowly_on_rank_1(folder):
    import torch

    with marey.record(folder, batch_size=8):
        while True:
            with marey.span("load", kind="data_loading"):
                time.sleep(0.15 if torch.distributed.get_rank() == 1 else 0.001)
            torch.distributed.all_reduce(torch.ones(4))
            marey.step()


@needs_prometheus
def test_prometheus_scrapes_a_live_job_and_the_dashboards_queries_find_it(tmp_path):
    ours, theirs, file = free_port(), free_port(), tmp_path / "marey.prom"
    scrape = {"job_name": "marey", "scrape_interval": "1s", "static_configs": [{"targets": [f"127.0.0.1:{ours}"]}]}
    (tmp_path / "config.yml").write_text(json.dumps({"scrape_configs": [scrape]}))
    flags = f"--config.file={tmp_path}/config.yml", f"--storage.tsdb.path={tmp_path}/data"
    with (
        forked.Job(loading_slowly_on_rank_1, tmp_path / "run a", ranks=2),
        running(
            sys.executable, "-m", "marey", "watch", tmp_path / "run a", "--metrics-port", ours, "--metrics-file", file
        ),
        running(PROMETHEUS, *flags, f"--web.listen-address=127.0.0.1:{theirs}"),
    ):
        [culprit] = forked.wait_until(lambda: time.sleep(0.3) or query(theirs, "marey_straggler"), seconds=120)
        assert (culprit["metric"]["rank"], culprit["metric"]["run"]) == ("1", "run a")
        panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
        expressions = [target["expr"].replace("$run", "run a") for panel in panels for target in panel["targets"]]
        empty = {expression.partition("{")[0] for expression in expressions if not query(theirs, expression)}
        [straggling] = re.findall(r"expr: (marey_straggler_gain.*)", (MONITORING / "alerts.yml").read_text())
        [alert] = query(theirs, straggling)
        exposed = file.read_text()
        # Other addresses of this machine are not served.
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.2", ours))
    of_gpus = {"marey_mfu_ratio", "marey_device_memory_bytes", "marey_device_peak_memory_bytes"}
    assert of_gpus <= empty <= of_gpus | {"marey_bottleneck_gain_seconds"}
    assert alert["metric"]["cause"] == "data_loading"
    assert subprocess.run([PROMTOOL, "check", "metrics"], input=exposed, text=True).returncode == 0
    named = re.findall(r"marey_\w+", "".join(path.read_text() for path in MONITORING.iterdir()))
    declared = re.findall(r"# TYPE marey_(\w+)", exposed)
    assert {name.removeprefix("marey_") for name in named} <= set(declared)
    assert [name for name in declared if f"`marey_{name}`" not in (ROOT / "docs/dashboards.md").read_text()] == []


@needs_prometheus
def test_promtool_accepts_the_alerts():
    assert subprocess.run([PROMTOOL, "check", "rules", MONITORING / "alerts.yml"]).returncode == 0


def test_a_job_that_has_ended_is_pushed_over_otlp_with_no_stale_figures(tmp_path):
    requests = []

    class Collector(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(
                ExportMetricsServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
            )
            self.send_response(200)
            self.end_headers()

    Cluster(2, 30).write(tmp_path / "a")
    with http.server.HTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        list(marey.watch(tmp_path / "a", wait=0, otlp=f"http://127.0.0.1:{server.server_port}/v1/metrics"))
        server.shutdown()
    metrics = requests[-1].resource_metrics[0].scope_metrics[0].metrics
    values = {metric.name: metric.gauge.data_points[0].as_double for metric in metrics}
    assert (values["marey_recording"], values["marey_step"], "marey_step_seconds" in values) == (0, 29, False)


def test_bad_outlets_and_missing_packages_get_a_message(tmp_path, monkeypatch):
    Cluster(2, 8).write(tmp_path / "a")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for options, message in [
            ({"metrics_port": "http"}, "is no port"),
            ({"metrics_port": taken.getsockname()[1]}, "choose another port"),
            ({"otlp": "collector:4318"}, "must be a URL"),
        ]:
            with pytest.raises(marey.Error, match=message):
                list(marey.watch(tmp_path / "a", wait=0, **options))
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    with pytest.raises(marey.Error, match=r"pip install 'marey\[prometheus\]'"):
        list(marey.watch(tmp_path / "a", wait=0, metrics_file=tmp_path / "a.prom"))


def test_a_job_reads_its_own_figures(tmp_path):
    with marey.record(tmp_path, batch_size=4) as recording:
        assert recording.metrics() == {}
        while "marey/host_memory_bytes" not in (metrics := recording.metrics()):
            with marey.span("load", kind="data_loading"):
                time.sleep(0.02)
            marey.step()
    assert metrics["marey/step_seconds"] >= 0.02
    assert metrics["marey/samples_per_second"] == pytest.approx(4 / metrics["marey/step_seconds"])
    assert 0.5 < metrics["marey/data_loading_share"] <= 1
    assert recording.metrics() == {}
