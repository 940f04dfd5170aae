"""Who took part in a run's steps, by site, from summary.json's list of steps."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from fedcore.core.errors import listing

RESULTS = {
    "test": "The test figures",
    "personalised": "The personalised figures",
    "external": "The held-out figures",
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


@dataclass
class Record:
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


def by_site(steps: list[dict[str, Any]]) -> dict[str, Record]:
    records: dict[str, Record] = {}
    for step in steps:
        for site in (*step["sites"], *step["missing"], *step["rejected"]):
            record, has_counted = records.setdefault(site, Record()), site not in step["reasons"]
            record.counted += has_counted
            record.missing += site in step["missing"]
            record.rejected += site in step["rejected"]
            record.trained[has_counted] += step["step"].startswith("train.") and step["step"].endswith(".fit")
            if not has_counted:
                record.last_lapse = step["step"], step["reasons"][site]
    return records


def losses(steps: list[dict[str, Any]]) -> list[tuple[str, bool]]:
    """A sentence for the first time that a site lost each kind of state, and whether that changes a result."""
    found: dict[tuple[str, str], tuple[str, bool]] = {}
    for step in steps:
        for site, kinds in step.get("lost", {}).items():
            for kind in kinds:
                if words := LOSSES.get(kind, OTHER_LOSS):
                    found.setdefault((site, words), (f"{site} {words.format(step=step['step'])}.", kind != "Maps"))
    return list(found.values())


def warnings(steps: list[dict[str, Any]]) -> list[str]:
    """Where a result rests on fewer sites than the run had."""
    unheard = sorted(
        site for site, record in by_site(steps).items() if record.trained[False] and not record.trained[True]
    )
    gaps = [
        f"{RESULTS[step['step']]} leave out {listing(sorted(step['reasons']))}, from which no reply counted."
        for step in steps
        if step["step"] in RESULTS and step["reasons"]
    ]
    gaps += [sentence for sentence, _ in losses(steps)]
    return ([f"No update from {listing(unheard)} counted in any round of training."] if unheard else []) + gaps
