"""Who took part in a run's steps, by site, from summary.json's list of steps."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Record:
    counted: int = 0
    missing: int = 0
    rejected: int = 0
    last_lapse: tuple[str, str] | None = None  # the step, and why
    trained: Counter[bool] = field(default_factory=Counter)  # training rounds, by whether it counted


def by_site(steps: list[dict[str, Any]]) -> dict[str, Record]:
    records: dict[str, Record] = {}
    for step in steps:
        for site in (*step["sites"], *step["missing"], *step["rejected"]):
            record, has_counted = records.setdefault(site, Record()), site not in step["reasons"]
            record.counted += has_counted
            record.missing += site in step["missing"]
            record.rejected += site in step["rejected"]
            record.trained[has_counted] += step["step"].endswith(".fit")
            if not has_counted:
                record.last_lapse = step["step"], step["reasons"][site]
    return records


def never_trained(steps: list[dict[str, Any]]) -> list[str]:
    """Sites that were asked to train, and never counted."""
    return sorted(site for site, record in by_site(steps).items() if record.trained[False] and not record.trained[True])
