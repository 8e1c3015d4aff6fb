"""A real Prometheus, and the dashboards' queries as Grafana would send them."""

import contextlib
import json
import time
from pathlib import Path
from string import Template

import httpx
import yaml

from benchmarks.server import Process
from tests.support.programs import program

CHART = Path(__file__).parents[2] / "charts/kvbaton"
PORT = 19090


def dashboards():
    return {path.stem: json.loads(path.read_text()) for path in CHART.glob("dashboards/*.json")}


def panel_queries():
    for board in dashboards().values():
        for panel in board["panels"]:
            yield from (target["expr"] for target in panel.get("targets", ()))


class Prometheus:
    def __init__(self, folder, job, interval_s, rules=()):
        config = {"global": {"scrape_interval": f"{interval_s}s"}, "rule_files": list(rules)}
        (path := folder / "prometheus.yaml").write_text(
            yaml.safe_dump(config | {"scrape_configs": [{"job_name": "kvbaton", **job}]})
        )
        self._started_at, self._interval_s = time.time(), interval_s
        flags = [f"--config.file={path}", f"--storage.tsdb.path={folder / 'data'}"]
        flags += [f"--web.listen-address=127.0.0.1:{PORT}"]
        self._process = Process([program("prometheus"), *flags], {})
        with contextlib.ExitStack() as stack:
            stack.callback(self.close)
            self._process.expect("ready to receive web requests")
            stack.pop_all()

    def get(self, path, **query):
        reply = httpx.get(f"http://127.0.0.1:{PORT}/api/v1/{path}", params=query, timeout=30).json()
        assert reply["status"] == "success", (query, reply)
        return reply["data"]

    def value(self, query):
        """Summed over the series."""
        return sum(float(each["value"][1]) for each in self.get("query", query=query)["result"])

    def empty_panels(self, namespace, release):
        """The queries that have had no number since the start. A misspelt name is no error."""
        # Counted back from now, so that the last step sees the last scrape.
        step, now = self._interval_s, time.time()
        span = {"start": now - (now - self._started_at) // step * step, "end": now, "step": step}
        values = {"namespace": namespace, "release": release, "model": ".*"}
        values["__rate_interval"] = f"{6 * self._interval_s}s"

        def has_numbers(query):
            series = self.get("query_range", query=Template(query).substitute(values), **span)
            return any(v != "NaN" for each in series["result"] for _, v in each["values"])

        return [query for query in panel_queries() if not has_numbers(query)]

    def close(self):
        self._process.close()
