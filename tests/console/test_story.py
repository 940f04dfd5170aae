"""The history that the console builds from a run's events, and its charts."""

import math

import pytest

from fedcore.bus.events import RoundClosed
from fedcore.console import charts
from fedcore.console.history import Part, RunHistory


def closed(number, counted=(), missing=(), rejected=(), loss=1.0, by_site=()):
    return RoundClosed(
        round=number,
        task="multiclass",
        scalars={"val/loss": loss},
        by_site={site: {"val/loss": own} for site, own in dict(by_site).items()},
        counted=list(counted),
        missing=dict.fromkeys(missing, "It was away."),
        rejected=dict.fromkeys(rejected, "It sent NaN."),
    )


def test_the_timeline_has_each_sites_part_in_each_round():
    history = RunHistory([closed(1, "ab"), closed(2, "a", missing="b"), closed(3, "ac", rejected="b"), closed(4, "ab")])
    b, a, c = history.participation()
    assert (list(a.parts), list(b.parts), list(c.parts)) == ([1, 1, 1, 1], [1, 2, 3, 1], [0, 0, 1])
    assert (b.site, b.counted, b.lapses, b.reason) == ("b", 2, 2, "Round 3: It sent NaN.")
    assert (a.spans(Part.COUNTED, each_apart=False), b.spans(Part.COUNTED, each_apart=False)) == (
        [(0, 4)],
        [(0, 1), (3, 1)],
    )
    assert history.turnout == {1: (2, 2), 2: (1, 2), 3: (2, 3), 4: (2, 2)}


def test_many_sites_are_a_band_until_some_are_sought():
    history = RunHistory([closed(1, by_site={f"site-{number}": number for number in range(101)})])
    (chart,) = charts.curves_by_site(history, "")
    assert ([one.name for one in chart.series], chart.band) == (["All sites"], ({1: 10}, {1: 90}))
    assert [one.name for one in charts.curves_by_site(history, "SITE-100")[0].series] == ["site-100", "All sites"]


@pytest.mark.parametrize("losses", [[0.0], [1e9, 1e9], [0.5, math.nan, 0.25], [1e-9, 2e-9], [-3.0, math.inf]])
def test_any_curve_lies_within_its_plot_and_has_ticks(losses):
    (chart,) = charts.curves_by_site(RunHistory(closed(at, loss=loss) for at, loss in enumerate(losses, 1)), "")
    points = chart.points(chart.series[0].curve)
    assert len(points) == sum(map(math.isfinite, losses))
    assert all(charts.LEFT <= x <= charts.RIGHT and charts.TOP <= y <= charts.BOTTOM for x, y in points)
    assert 2 <= len(set(chart.labels)) == len(chart.labels) <= 6
