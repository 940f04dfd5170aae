"""The answer to "who taught the model this prediction?". It is part of the Python interface."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SiteScore:
    site: str
    score: float
    share: float
    layers: dict[str, float] | None  # the score's parts, in the network's order
    added: float | None = None  # logits, by the site's updates over the whole run, with what all sites taught alike


@dataclass(frozen=True)
class Trace:
    input: str
    label: str
    sites: list[SiteScore]  # the most responsible first
    conclusive: bool
    change: float | None = None  # of the label's margin over the whole run
    remainder: float | None = None  # the part of it that is no site's
