"""The pictures of the search: a gallery of each region, and an image before and after each confirmed cue.

They come only from the sites whose policy allows thumbnails. `own_pictures` draws the same for a site's own report.
"""

from typing import ClassVar

import numpy as np
from PIL import Image
from pydantic import Field

from fedcore.analyses.edits import Cues, Editor
from fedcore.analyses.shortcuts.discovery import PatchTask
from fedcore.analyses.shortcuts.intervention import Trial, trials
from fedcore.core.values import Jpeg, Value
from fedcore.data.readers.images import jpeg
from fedcore.data.regions import Cutout, Region, at_size
from fedcore.models.classifier import Classifier
from fedcore.protocol.site import Site
from fedcore.protocol.tasks import Task, task

SHOWN_SIDE, SEARCHED = 160, 32  # a picture's pixels, and the images among which the clearest flip is sought
IN_A_STRIP, STRIP_SIDE, DIMMED = 3, 128, 0.55


class ScoredPicture(Value):
    picture: Jpeg
    probability: float = Field(ge=0, le=1)  # of the cue's class


Pair = tuple[ScoredPicture, ScoredPicture]  # before and after


class Pairs(Value):
    found: list[Pair | None]  # for each cue


@task("ShowFlips")
class ShowFlips(Task[Pairs]):
    """For each cue, an image whose answer it changes leaves, before and after the edit."""

    work: ClassVar[str] = "thumbnails"
    allow_unmasked: ClassVar[bool] = True
    model: Classifier
    cues: Cues

    def run(self, site: Site) -> Pairs:
        each = trials(site, self.model, self.cues, SEARCHED)
        return Pairs(found=[_clearest(trial, editor) if trial else None for trial, editor in each])


def _clearest(trial: Trial, editor: Editor) -> Pair | None:
    edited = np.stack(list(map(editor.with_cue, trial.images, trial.examples)))
    is_called, probabilities = trial.predictions(edited)
    if not is_called[row := int(np.where(is_called, probabilities - trial.probabilities, -1).argmax())]:
        return None
    before, after = (
        ScoredPicture(
            picture=jpeg(Image.fromarray(images[row]).resize((SHOWN_SIDE, SHOWN_SIDE))), probability=scores[row]
        )
        for images, scores in ((trial.images, trial.probabilities), (edited, probabilities))
    )
    return before, after


class Strip(Value):
    picture: Jpeg  # a few images side by side, dimmed outside the region
    images: int = Field(ge=1)  # that have it clearly at the site, up to a limit


class Strips(Value):
    found: list[Strip | None]  # for each region


@task("ShowRegions")
class ShowRegions(PatchTask[Strips]):
    """For each region, the three images that have it most clearly leave."""

    work: ClassVar[str] = "thumbnails"
    allow_unmasked: ClassVar[bool] = True
    regions: list[Region]

    def run(self, site: Site) -> Strips:
        patches, found = self.patches(site), []
        for region, rows in patches.clearest(self.regions):
            shown = [_dimmed(patches.cutout(region, row)) for row in rows[:IN_A_STRIP]]
            found.append(Strip(picture=jpeg(Image.fromarray(np.hstack(shown))), images=len(rows)) if shown else None)
        return Strips(found=found)


def _dimmed(cutout: Cutout) -> np.ndarray:
    pixels = np.asarray(Image.fromarray(cutout.image).resize((STRIP_SIDE, STRIP_SIDE)))
    return np.where(at_size(cutout.patches, STRIP_SIDE), pixels, DIMMED * pixels).astype(np.uint8)
