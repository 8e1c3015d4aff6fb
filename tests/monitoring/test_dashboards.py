import re

from monitoring.__main__ import BOARDS
from monitoring.grafana import FOLDER, render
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
