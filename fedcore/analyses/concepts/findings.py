"""The results of concept discovery: the dictionary, and each concept's support, effect and TCAV score."""

from collections.abc import Collection
from typing import Literal

from pydantic import Field

from fedcore.analyses.concepts.changes import Change
from fedcore.analyses.concepts.clustering import Curves
from fedcore.analyses.concepts.completeness import Completeness
from fedcore.analyses.concepts.dictionary import Dictionary
from fedcore.analyses.concepts.naming import Naming
from fedcore.analyses.concepts.projection import Projection
from fedcore.analyses.concepts.tcav.uncertainty import Interval
from fedcore.analyses.concepts.tcav.workflow import Tcav
from fedcore.core.values import Value
from fedcore.spec.concepts import ConceptSpec

Flag = Literal["one site", "few sites", "few images", "unstable", "whole image"]
DISQUALIFYING: frozenset[Flag] = frozenset({"unstable", "whole image"})  # concepts with these flags yield no finding


class Concept(Value):
    """All that was measured of one concept for one class."""

    id: str
    label: str
    source: Literal["found", "examples", "prompt"] = "found"
    support: dict[str, int]  # the number of images that contain it, by site
    hidden_support: int | None = None  # their total, where secure aggregation leaves `support` empty
    flags: list[Flag] = Field(default_factory=list)
    naming: Naming | None = None
    description: str | None = None  # of its typical size, colour and place
    silhouette: float | None = None
    stability: float | None = None
    effect: float | None = None
    effect_interval: Interval | None = None
    area: float | None = None
    tcav: Tcav
    by_layer: dict[str, Tcav] = Field(default_factory=dict)  # at the layers of `moreLayers`
    by_round: list[tuple[int, Tcav]] = Field(default_factory=list)
    gallery: list[tuple[str, bytes]] = Field(default_factory=list)  # site and JPEG
    named_at: dict[str, str] = Field(default_factory=dict)  # the names that people gave it, by their site

    @property
    def images(self) -> int:
        return self.hidden_support or sum(self.support.values())


class Findings(Value):
    dictionary: Dictionary
    concepts: list[Concept]  # in the dictionary's order, followed by the user-defined ones
    warnings: list[str]
    changes: list[Change] | None = None  # since the dictionary that the run started from
    completeness: Completeness | None = None
    curves: dict[str, Curves] = Field(default_factory=dict)
    atlas: Projection | None = None  # the report's map of the segments


def flags_of(support: dict[str, int], eligible_sites: Collection[str], spec: ConceptSpec) -> list[Flag]:
    """Flags a concept with little support. Only `eligible_sites`, which hold its class, count as evidence."""
    sites, flags = sum(map(bool, support.values())), list[Flag]()
    if 0 < sites < min(spec.least_sites, len(eligible_sites)):
        flags.append("one site" if sites == 1 else "few sites")
    if sum(support.values()) < spec.least_images:
        flags.append("few images")
    return flags
