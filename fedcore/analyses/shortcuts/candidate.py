"""A candidate for a shortcut, with all that the search has learnt of it."""

from typing import Literal

from pydantic import Field

from fedcore.analyses.shortcuts.intervention import Flips, Verdict
from fedcore.analyses.shortcuts.pictures import Pair
from fedcore.analyses.shortcuts.presence import Sign
from fedcore.core.values import Jpeg, Value
from fedcore.models.classifier import Cue


class Candidate(Value):
    cue: Cue
    signs: list[Sign]  # that it is no part of its class. With none, the model may be right to rely on it.
    sites: list[str] = Field(default_factory=list)  # that have it. A local region's are asked for once it is confirmed.
    flips: Flips | None = None  # if it was tested
    verdict: Verdict | Literal["not tried"] = "not tried"
    pictures: dict[str, Pair] = Field(default_factory=dict)  # by the site that they are from
    # Of a region:
    concept: str | None = None  # the id of SAM2's concept that is the same thing
    is_local: bool = False  # is it a mark that other sites lack, or of a class that they lack?
    is_common: bool = False  # was it found among all classes together?
    link: float | None = None  # the AUROC with which its presence tells its class from the others, within a site
    share: float | None = None  # of the images, that have it
    gallery: dict[str, Jpeg] = Field(default_factory=dict)

    @property
    def is_confirmed(self) -> bool:
        return self.verdict == "found"

    @property
    def is_shortcut(self) -> bool:
        return self.is_confirmed and bool(self.signs)

    @property
    def rank(self) -> tuple[bool, bool, float]:
        """The shortcuts come first, then what is relied on, then the others that were tested, each by their flips."""
        estimate = self.flips and self.flips.estimate()
        return not self.is_confirmed, not self.is_shortcut, -estimate.value if estimate else 2 - bool(self.flips)
