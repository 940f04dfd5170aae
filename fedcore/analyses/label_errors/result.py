"""The result of the search for label errors, which is only counts, and its form in summary.json."""

from typing import Self

import numpy as np
from pydantic import Field

from fedcore.analyses.label_errors.suspects import REFERENCE_ERROR, Comparison, compare_sites
from fedcore.analyses.label_errors.tasks import DoubtCounts
from fedcore.core.values import Json, Value
from fedcore.data.manifest import Split

MAX_PAIRS = 10


class Listed(Value):
    examples: int
    listed: int


class LabelErrors(Value):
    splits: list[Split]  # whose labels were checked
    total: DoubtCounts | None = None  # None if there were too few examples
    by_site: dict[str, Listed] = Field(default_factory=dict)
    comparison: Comparison | None = None  # None where secure aggregation hides each site's counts

    @classmethod
    def of(cls, splits: list[Split], total: DoubtCounts, by_site: dict[str, DoubtCounts] | None) -> Self:
        if by_site is None:
            return cls(splits=splits, total=total)
        listed = {site: Listed(examples=own.examples.sum(), listed=own.listed.sum()) for site, own in by_site.items()}
        comparison = compare_sites({site: own.margins for site, own in by_site.items()})
        return cls(splits=splits, total=total, by_site=listed, comparison=comparison)

    def as_written(self, classes: list[str]) -> Json:
        if (total := self.total) is None:
            return {"splits": self.splits, "examples": 0, "listed": 0, "agreement": None, "pairs": [], "bySite": {}}
        is_present, cells = total.examples > 0, np.argsort(-total.listed, axis=None, kind="stable")[:MAX_PAIRS]
        return {
            "splits": self.splits,
            "examples": int(total.examples.sum()),
            "listed": int(total.listed.sum()),
            "agreement": float(np.mean(total.agreed[is_present] / total.examples[is_present])),
            "pairs": [
                {"label": classes[label], "suggested": classes[other], "count": count, "of": int(total.examples[label])}
                for label, other in (divmod(int(cell), len(classes)) for cell in cells)
                if (count := int(total.listed[label, other]))
            ],
            "bySite": {site: own.model_dump() | self._verdict_on(site) for site, own in self.by_site.items()},
            "powerAgainst": REFERENCE_ERROR,
        }

    def suspects(self, classes: list[str]) -> list[Json]:
        return [
            {"site": one.site, "class": classes[one.truth], "takenFor": classes[one.label], "p": one.p}
            | {"share": one.share, "looksAlike": one.looks_alike}
            for one in (self.comparison.suspects if self.comparison else [])
        ]

    def _verdict_on(self, site: str) -> Json:
        assert self.comparison
        power, is_named = self.comparison.power[site], any(one.site == site for one in self.comparison.suspects)
        verdict = "found" if is_named else "not found" if power.with_power else "untested"
        return {"verdict": verdict, "classPairs": power.pairs, "withPower": power.with_power}
