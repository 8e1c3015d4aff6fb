import re
import subprocess
from string import Template

import pytest
import yaml

from monitoring.__main__ import BOARDS
from monitoring.grafana import FOLDER, render
from tests.monitoring.test_alerts import AT_FAULT, KV_PATH, MISMATCH, on_target
from tests.support.programs import program
from tests.support.prometheus import dashboards, panel_queries


def test_the_committed_files_are_what_the_code_generates():
    committed = {path.stem: path.read_text() for path in FOLDER.iterdir()}
    assert committed == {b.name: render(b) for b in BOARDS}, "run python -m monitoring"


def test_every_panel_is_described_and_keeps_to_the_chosen_source_and_release():
    for board in dashboards().values():
        variables = [each["name"] for each in board["templating"]["list"]]
        assert variables == ["datasource", "namespace", "release", "model"]
        assert len({panel["id"] for panel in board["panels"]}) == len(board["panels"])
        for panel in (each for each in board["panels"] if each["type"] != "row"):
            assert panel["description"]
            assert panel["fieldConfig"]["defaults"]["unit"]
            sources = {each["datasource"]["uid"] for each in (panel, *panel["targets"])}
            assert sources == {"${datasource}"}
    for query in panel_queries():
        scoped = query.count('{namespace="$namespace", release="$release", model=~"$model|"')
        assert scoped == len(re.findall("kvbaton_|process_", query)) > 0


def check_first_query(folder, title, series, expected):
    """Runs a panel of the cache's dashboard after two hours of series with a sample each minute."""
    (panel,) = (each for each in dashboards()["cache"]["panels"] if each["title"] == title)
    chosen = {"namespace": "llm", "release": "demo", "model": ".*", "__rate_interval": "4m"}
    query = Template(panel["targets"][0]["expr"]).substitute(chosen)
    inputs = [{"series": on_target(name), "values": values} for name, values in series.items()]
    case = {"expr": query, "eval_time": "2h", "exp_samples": [expected]}
    tests = [{"interval": "1m", "input_series": inputs, "promql_expr_test": [case]}]
    (path := folder / "test.yaml").write_text(yaml.safe_dump({"tests": tests}))
    command = [program("promtool"), "test", "rules", path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("fetched_each_second", "expected"),
    [({"peer": 1, "disk": 2}, 5), ({}, 8), ({"peer": 9}, 0)],
    ids=["from two tiers", "workers of an earlier release", "more than routers have counted"],
)
def test_the_local_pool_has_the_hits_that_were_not_fetched(tmp_path, fetched_each_second, expected):
    series = {"kvbaton_cached_prompt_tokens_total": f"0+{8 * 60}x120"}
    for tier, tokens in fetched_each_second.items():
        series[f'kvbaton_prefix_fetched_tokens_total{{tier="{tier}"}}'] = f"0+{tokens * 60}x120"
    check_first_query(tmp_path, "Hits by tier", series, {"labels": "{}", "value": expected})


def test_a_mismatch_is_still_listed_after_its_router_has_dropped_it(tmp_path):
    row = {"labels": f'{{at_fault="{AT_FAULT}", kv_path="{KV_PATH}"}}', "value": 1}
    check_first_query(tmp_path, "Recent mismatches", {MISMATCH: "1x60 stale"}, row)
