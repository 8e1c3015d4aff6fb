"""From a plain description of a dashboard to Grafana's JSON, by Grafana's own SDK."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as common_models
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

FOLDER = Path(__file__).parents[1] / "charts/kvbaton/dashboards"

_SOURCE = common_models.DataSourceRef(type_val="prometheus", uid="${datasource}")
# A series that belongs to no model, or to a release's only one, has no such label.
_SCOPE = 'namespace="$namespace", release="$release", model=~"$model|"'
_SELECTOR = re.compile(r"\b(kvbaton_\w+|process_\w+)(?:\{(.*?)\})?(\[\])?")


class Graph(NamedTuple):
    """In a query, each metric is narrowed to the release and the model.

    `[]` is Grafana's rate interval.
    """

    title: str
    description: str
    unit: str
    queries: Mapping[str, str]  # by legend


class Figure(NamedTuple):
    title: str
    description: str
    unit: str
    query: str
    colours: Mapping[float | None, str] = {None: "text"}  # each from its value up


class Table(NamedTuple):
    """A row for each series that the query has now, and a column for each of its labels."""

    title: str
    description: str
    query: str
    headings: Mapping[str, str]  # by label


class Board(NamedTuple):
    name: str
    title: str
    description: str
    figures: Sequence[Figure]
    rows: Mapping[str, Sequence[Graph | Table]]


def render(board: Board) -> str:
    made = (
        dashboard.Dashboard(f"kvbaton: {board.title}")
        .uid(f"kvbaton-{board.name}")
        .description(board.description)
        .tags(["kvbaton"])
        .time("now-30m", "now")
        .refresh("10s")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .link(_link_to_the_others())
        .with_variable(
            dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
        )
        .with_variable(_variable("namespace", "kvbaton_router_requests"))
        .with_variable(_variable("release", 'kvbaton_router_requests{namespace="$namespace"}'))
        .with_variable(_model_variable())
    )
    for figure in board.figures:
        made.with_panel(_figure(figure).span(24 // len(board.figures)).height(4))
    for title, row in board.rows.items():
        made.with_row(dashboard.Row(title))
        for each in row:
            drawn = _table(each) if isinstance(each, Table) else _graph(each)
            made.with_panel(drawn.span(24 // len(row)).height(8))
    built = made.build()
    for number, panel in enumerate(built.panels or (), 1):
        panel.id_val = number
    return JSONEncoder(sort_keys=True, indent=1).encode(built) + "\n"


def _link_to_the_others() -> dashboard.DashboardLink:
    link = dashboard.DashboardLink("kvbaton").type(models.DashboardLinkType.DASHBOARDS)
    return link.tags(["kvbaton"]).include_vars(True).keep_time(True)


def _variable(label: str, among: str) -> dashboard.QueryVariable:
    variable = dashboard.QueryVariable(label).label(label.title()).datasource(_SOURCE)
    variable.refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
    return variable.query(f"label_values({among}, {label})")


def _model_variable() -> dashboard.QueryVariable:
    among = 'kvbaton_router_sequences{namespace="$namespace", release="$release"}'
    everything = models.VariableOption(text="All", value="$__all")
    return _variable("model", among).include_all(True).all_value(".*").current(everything)


def _figure(figure: Figure) -> Any:
    steps = [models.Threshold(value, colour) for value, colour in figure.colours.items()]
    thresholds = dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(steps)
    latest = common.ReduceDataOptions().calcs(["last"])
    panel = stat.Panel().thresholds(thresholds).reduce_options(latest).no_value("none")
    # Over a range, the last value of a series that has stopped would stay on show.
    return _described(panel, figure).with_target(_query(figure.query, figure.title, 0).instant())


def _graph(graph: Graph) -> Any:
    legend = common.VizLegendOptions().show_legend(True)
    tooltip = common.VizTooltipOptions().mode(common_models.TooltipDisplayMode.MULTI)
    panel = timeseries.Panel().min(0).fill_opacity(8).legend(legend).tooltip(tooltip)
    for number, (name, query) in enumerate(graph.queries.items()):
        panel.with_target(_query(query, name, number))
    return _described(panel, graph)


def _table(listing: Table) -> Any:
    query = _query(listing.query, listing.title, 0).instant().format(PromQueryFormat.TABLE)
    columns = {"excludeByName": {"Time": True, "Value": True}, "renameByName": listing.headings}
    organize = models.DataTransformerConfig(id_val="organize", options=columns)
    panel = table.Panel().title(listing.title).description(listing.description).unit("string")
    return panel.datasource(_SOURCE).with_target(query).with_transformation(organize)


def _described(panel: Any, by: Figure | Graph) -> Any:
    return panel.title(by.title).description(by.description).unit(by.unit).datasource(_SOURCE)


def _query(expression: str, legend: str, number: int) -> prometheus.Dataquery:
    def narrow(found: re.Match[str]) -> str:
        labels = ", ".join(filter(None, (_SCOPE, found[2])))
        return f"{found[1]}{{{labels}}}{'[$__rate_interval]' if found[3] else ''}"

    query = prometheus.Dataquery().expr(_SELECTOR.sub(narrow, expression)).datasource(_SOURCE)
    return query.legend_format(legend).ref_id(chr(ord("A") + number))
