"""Cross-validation and leave-one-site-out in the report."""

from collections.abc import Iterator
from statistics import fmean, stdev

from fedcore.analyses.evaluation.findings import is_clearly_worse
from fedcore.analyses.evaluation.section import metric_columns
from fedcore.core.errors import listing
from fedcore.core.values import Json
from fedcore.report.figures import FIGURES, by_group_figure, leading_figures
from fedcore.report.section import Finding, ReportSection, Rows, rows_from


def with_means(name: str, repeats: list[Json]) -> Json | None:
    """Adds each figure's mean and standard deviation. A figure that some repeat lacks has neither."""
    if not repeats:
        return None
    tests = [repeat["test"] for repeat in repeats if repeat["test"]]
    values = {key: [test[key] for test in tests] for key in FIGURES if tests and key in tests[0]}
    return {
        name: repeats,
        "mean": {key: None if None in own else fmean(own) for key, own in values.items()},
        "std": {key: None if None in own or len(own) < 2 else stdev(own) for key, own in values.items()},
    }


def _findings(run: Json) -> Iterator[Finding]:
    main = leading_figures(run)[0]
    if (folds := run.get("crossValidation")) and folds["std"].get(main.key) is not None:
        spread = f"with a standard deviation of {main.of(folds['std'])} between them"
        mean = f"{main.name} is {main.of(folds['mean'])} on average"
        yield Finding(f"In {len(folds['folds'])} folds by patient, {mean}, {spread}.", "folds")
    sites = {one["site"]: one["test"] for one in (run.get("leaveOneSiteOut") or {}).get("sites", ()) if one["test"]}
    if rated := {site: test[main.key] for site, test in sites.items() if test[main.key] is not None}:
        worst, best = (sorted(rated, key=rated.__getitem__, reverse=main.is_error)[end] for end in (0, -1))
        span = f"from {main.of(sites[best])} at {best} to {main.of(sites[worst])} at {worst}"
        sentence = f"At a site that the model was not trained on, {main.name} is {span}."
        own = (run["test"] or {}).get("bySite") or {}
        if drops := [site for site in rated if site in own and is_clearly_worse(sites[site], main, own[site])]:
            site = max(drops, key=lambda site: abs(own[site][main.key] - rated[site]))
            with_it = f"the {main.of(own[site])} of the model that it helped to train"
            sentence += f" At {site} it is {main.of(sites[site])}, which is clearly worse than {with_it}."
        yield Finding(sentence, "left-out", bool(drops))
    yield from _worth(run)


def _worth(run: Json) -> Iterator[Finding]:
    figure = by_group_figure(run)
    rows = (run.get("leaveOneSiteOut") or {}).get("sites", ())
    ends = {row["site"]: own["interval"] for row in rows if (own := row["changeWithout"].get(figure.key))}
    if not (ends := {site: interval for site, interval in ends.items() if interval}):
        return
    rises, falls = ([site for site in ends if sign * ends[site][sign < 0] > 0] for sign in (1, -1))
    harmful, useful = (falls, rises) if figure.is_error else (rises, falls)
    parts = [f"{word} without {listing(sites)}" for word, sites in (("worse", useful), ("better", harmful)) if sites]
    if parts:
        sentence = f"Leaving out one site at a time, the test {figure.name} is {', and '.join(parts)}."
    else:
        most = format(max(abs(end) for interval in ends.values() for end in interval), figure.style)
        sentence = f"No one site was found to change the test {figure.name}. A change of up to {most} is not ruled out."
    yield Finding(sentence, "worth", sites=[*useful, *harmful])


def _tables(run: Json) -> Iterator[tuple[str, Rows]]:
    for file, part, name, key in [
        ("folds", "crossValidation", "folds", "fold"),
        ("left-out", "leaveOneSiteOut", "sites", "site"),
    ]:
        flat = (repeat | (repeat["test"] or {}) for repeat in (run.get(part) or {}).get(name, ()))
        yield file, rows_from([key, "bestRound", *metric_columns(run), "patients"], flat)


SECTION = ReportSection(
    "analyses/training/resampling.html.jinja", position=35, findings_position=25, findings=_findings, tables=_tables
)
