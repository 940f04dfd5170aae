"""The site check for masks: whether one site draws its outlines larger or smaller than the others.

One model outlines all sites' test examples. So where its size bias differs from that elsewhere, either the site's way
of drawing differs or its images do. Each site is compared with the others together, by a z-test.
Where the sites' images look different, none is blamed: on HAM10000 the bias differs, though no site drew its masks.
"""

import math
from collections.abc import Iterator
from statistics import NormalDist
from typing import NamedTuple

from fedcore.analyses.evaluation.intervals import Z
from fedcore.core.values import Json
from fedcore.report.section import Finding

ALPHA = 0.01  # over all sites together
NOTABLE = 0.1  # the smallest gap in size bias that is worth a finding


class Gap(NamedTuple):
    site: str
    own: float
    others: float
    error: float  # the standard error of their difference

    @property
    def size(self) -> float:
        return abs(self.own - self.others)


def outline_findings(test: Json, sites: int, look_different: bool) -> Iterator[Finding]:
    if sites < 2:
        return
    by_site = {site: own for site, own in (test["bySite"] or {}).items() if "sizeBias" in own["intervals"]}
    if len(by_site) < 2:
        sentence = "Whether a site draws its outlines differently could not be tested: too few sites have a size bias."
        yield Finding(sentence, "test", kind="outlines-untested")
        return
    gaps, critical = [_gap(site, by_site) for site in by_site], NormalDist().inv_cdf(1 - ALPHA / 2 / len(by_site))
    if not (found := [gap for gap in gaps if gap.size >= max(NOTABLE, critical * gap.error)]):
        widest = max(gaps, key=lambda gap: gap.size + Z * gap.error)
        sentence = (
            "No site was shown to draw its outlines larger or smaller than the others. The test does not rule out a "
            f"difference in size of {widest.size + Z * widest.error:.0%} at {widest.site}."
        )
        yield Finding(sentence, "test", kind="outlines-not-found")
        return
    gap = max(found, key=lambda gap: gap.size)  # one site that is off also shifts the others' gaps
    pair = [site for site in by_site if site != gap.site] if len(by_site) == 2 else []
    elsewhere = pair[0] if pair else "the others"
    fact = f"The model's size bias is {gap.own:+.0%} at {gap.site}, and {gap.others:+.0%} at {elsewhere}."
    if look_different:
        reason = "The sites' images look different, which can cause that even where all draw their outlines alike."
    else:
        reason = (
            f"So {gap.site} draws its outlines {'larger' if gap.own < gap.others else 'smaller'} than that, or its "
            "images differ in a way that misleads the model. Compare some of the masks."
        )
    kind = "size-bias" if look_different else "outlines"
    yield Finding(f"{fact} {reason}", "test", True, kind=kind, sites=[gap.site, *pair])


def _gap(site: str, by_site: Json) -> Gap:
    def error_of(own: Json) -> float:
        low, high = own["intervals"]["sizeBias"]
        return (high - low) / 2 / Z

    others = [own for name, own in by_site.items() if name != site]
    patients = sum(own["patients"] for own in others)
    mean = sum(own["sizeBias"] * own["patients"] for own in others) / patients
    error = math.hypot(error_of(by_site[site]), *(error_of(own) * own["patients"] / patients for own in others))
    return Gap(site, by_site[site]["sizeBias"], mean, error)
