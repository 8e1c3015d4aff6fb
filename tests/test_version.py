import yaml

from kvbaton import __version__
from tests.support.releases import RELEASES, REPOSITORY


def test_the_chart_names_the_image_of_this_version():
    chart = yaml.safe_load((REPOSITORY / "charts/kvbaton/Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == __version__


def test_no_release_has_this_version():
    """Or an upgrade would keep that release's image, which the nodes already have."""
    assert __version__ not in RELEASES
