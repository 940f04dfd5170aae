"""The sites' data and their participation in each step, in summary.json and in the report."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from fedcore.bus.journal import Participation
from fedcore.bus.messages import RETRY
from fedcore.core.errors import listing
from fedcore.core.values import Json
from fedcore.report.charts import BLUE, ORANGE, Svg, as_svg, legend, panel
from fedcore.report.section import Finding, ReportSection, Rows, rows_from

# What rests on each step, by its key, in the words of a warning that the step lacked a site.
RESULTS = {
    "test": "The test figures",
    "personalised": "The personalised figures",
    "external": "The held-out figures",
    "fold.census": "Some folds' figures",
    "fold.test": "Some folds' figures",
    "concepts.cavs": "The CAVs",
    "concepts.scores": "The TCAV scores",
    "concepts.effects": "The concepts' effects",
}
# How a site that allows thumbnails begins the details of an error, or else any absolute path.
DETAILS = re.compile(r"It cannot read its data: |It failed with \w+ \(|(?<![\w.:/~])/[^\s/]+/")
WITHHELD = "The details may name a file, and are in the site's own log."

# What it means that a site lost a kind of staged state. None is for a kind that it rebuilds exactly.
LOSSES = {
    "Personal": "lost its own layers in step {step} and began them again from the shared model, so its personalised "
    "figures differ from an undisturbed run's",
    "Running": "lost its provenance account in step {step}, so its share of what the model learnt is understated",
    "Dropped": "lost what compression had rounded away from its updates in step {step}, so the model differs a "
    "little from an undisturbed run's",
    "Maps": "lost its earlier heatmaps in step {step}, so its drift and strips have a gap",
    "Probed": None,
}
OTHER_LOSS = (
    "lost working files in step {step} and went on without them, so the results may differ from an undisturbed run's"
)
MAX_ROWS = 40  # of the timeline
MARKS = {"sites": ("counted", "o", BLUE), "missing": ("missing", "x", ORANGE), "rejected": ("rejected", "^", "black")}


@dataclass
class Record:
    """How often a site's replies counted, were missing or were rejected."""

    counted: int = 0
    missing: int = 0
    rejected: int = 0
    last_lapse: tuple[str, str] | None = None  # the step, and why
    trained: Counter[bool] = field(default_factory=Counter)  # training rounds, by whether it counted


def without_details(reason: str) -> str:
    """A site's reason, cut where it begins to quote a path or a library's message, which may name a patient."""
    if not (found := DETAILS.search(reason)):
        return reason
    if found[0].startswith("It "):
        return f"{reason[: found.end() - 2]}. {WITHHELD}"
    return f"It failed on a file. {WITHHELD}"


def by_site(steps: list[Json]) -> dict[str, Record]:
    """Each site's record over these steps."""
    records: dict[str, Record] = {}
    for step in steps:
        for site in _asked_in(step):
            record, has_counted = records.setdefault(site, Record()), site not in step["reasons"]
            record.counted += has_counted
            record.missing += site in step["missing"]
            record.rejected += site in step["rejected"]
            if not has_counted:
                record.last_lapse = step["step"], step["reasons"][site]
    for key, step in _last_tries(steps).items():
        if key.startswith("train.") and key.endswith(".fit"):
            for site in _asked_in(step):
                records[site].trained[site not in step["reasons"]] += 1
    return records


def _asked_in(step: Json) -> list[str]:
    return [*step["sites"], *step["missing"], *step["rejected"]]


def _last_tries(steps: list[Json]) -> dict[str, Json]:
    """The steps by key. Of a step that was started afresh, only the last try is kept, under the first one's key."""
    return {RETRY.sub("", step["step"]): step for step in steps}


def losses(steps: list[Json]) -> list[tuple[str, bool]]:
    """A sentence for the first time that a site lost each kind of state, and whether that changes a result."""
    found: dict[tuple[str, str], tuple[str, bool]] = {}
    for step in steps:
        for site, kinds in step.get("lost", {}).items():
            for kind in kinds:
                if words := LOSSES.get(kind, OTHER_LOSS):
                    found.setdefault((site, words), (f"{site} {words.format(step=step['step'])}.", kind != "Maps"))
    return list(found.values())


def warnings(steps: list[Json]) -> list[str]:
    """A sentence for each result that rests on fewer sites than the run had."""
    unheard = sorted(site for site, own in by_site(steps).items() if own.trained[False] and not own.trained[True])
    left_out = {key: step["reasons"] for key, step in _last_tries(steps).items()}
    gaps = [
        f"{RESULTS[result]} leave out {listing(sorted(sites))}, from which no reply counted."
        for key, sites in left_out.items()
        if sites and (result := re.sub(r"(?<=^fold)-\d+|\.(patients|pooled|pooled\.rest)$", "", key)) in RESULTS
    ]
    gaps = list(dict.fromkeys(gaps)) + [sentence for sentence, _ in losses(steps)]
    return ([f"No update from {listing(unheard)} counted in any round of training."] if unheard else []) + gaps


def of_participation(participation: Participation) -> Json:
    """One step's participation as summary.json gives it."""
    setbacks = participation.setbacks or {}
    reasons = participation.missing | participation.rejected
    if_any = {
        "staleness": participation.staleness,
        "lost": {site: own.lost for site, own in setbacks.items() if own.lost},
        "repeats": {site: own.repeats for site, own in setbacks.items() if own.repeats},
    }
    return {
        "sites": participation.counted,
        "missing": list(participation.missing),
        "rejected": list(participation.rejected),
        "reasons": {site: without_details(why) for site, why in reasons.items()},
        **{name: values for name, values in if_any.items() if values},
    }


def _findings(run: Json) -> Iterator[Finding]:
    yield from (Finding(sentence, "participation", True) for sentence, matters in losses(run["steps"]) if matters)
    trained = {site: record.trained for site, record in sorted(by_site(run["steps"]).items()) if record.trained[False]}
    if lapses := [f"{site} in {rounds[False]} of {rounds.total()}" for site, rounds in trained.items()]:
        yield Finding(f"Some rounds of training went ahead without a site: {listing(lapses, 3)}.", "participation")


def _tables(run: Json) -> Iterator[tuple[str, Rows]]:
    yield "sites", _sites(run)
    yield "data-by-group", _groups(run)
    records = ({"site": site, **vars(record)} for site, record in sorted(by_site(run["steps"]).items()))
    yield "participation", rows_from(["site", "counted", "missing", "rejected"], records)


def _sites(run: Json) -> Rows:
    splits, labels = ["train", "val", "test", "skipped"], run["labels"] or {}
    patients = ["patients"] * any(counts.get("patients") for counts in run["sites"].values())
    yield ["site", *splits, *(f"train: {name}" for name in run["classes"] if labels), *patients]
    for site, counts in run["sites"].items():
        by_class = (labels[site][name] for name in run["classes"] if labels)
        yield [site, *(counts[split] for split in splits), *by_class, *map(counts.get, patients)]


def _groups(run: Json) -> Rows:
    yield ["column", "group", "site", "images"]
    for column, pooled in (run.get("groups") or {}).items():
        for site, counts in [(None, pooled["images"]), *(pooled["bySite"] or {}).items()]:
            yield from ([column, group, site, count] for group, count in counts.items())


def _timeline(rounds: list[Json]) -> Svg:
    """Each site's outcome in each round. Of many sites, it shows those that failed most often."""
    lapses = Counter(site for record in rounds for site in record["reasons"])
    asked = {site for record in rounds for outcome in MARKS for site in record[outcome]}
    shown = sorted(sorted(asked, key=lambda site: (-lapses[site], site))[:MAX_ROWS], key=lambda site: (len(site), site))
    rows, title = {site: row for row, site in enumerate(shown)}, "Each site's update in each round of training"
    heading = title if len(shown) == len(asked) else f"{len(shown)} of the {len(asked):,} sites"
    axes = panel(heading, size=(4.6, 1.1 + 0.22 * len(rows)))
    for outcome, (_, marker, colour) in MARKS.items():
        places = [(record["round"], rows[site]) for record in rounds for site in record[outcome] if site in rows]
        size = 6 if outcome != "sites" else max(1.5, min(6, 150 / len(rounds)))
        axes.plot([x for x, _ in places], [y for _, y in places], marker, color=colour, ms=size)
    axes.set_yticks(list(rows.values()), [site[:16] for site in rows], parse_math=False)
    axes.set(xlim=(0.5, len(rounds) + 0.5), ylim=(len(rows) - 0.5, -0.5))
    legend(axes, [name for name, _, _ in MARKS.values()])
    return as_svg(axes, title)


SECTION = ReportSection(
    "analyses/census/section.html.jinja",
    position=100,
    findings_position=90,
    findings=_findings,
    tables=_tables,
    charts=lambda run: {"timeline": run["train"] and [_timeline(run["train"]["rounds"])]},
    variables=lambda run, _: {"records": {site: Record() for site in run["sites"]} | by_site(run["steps"])},
    links=lambda run: ({} if run["provenance"] else {"sites": "Sites"}) | {"participation": "Who took part"},
)
