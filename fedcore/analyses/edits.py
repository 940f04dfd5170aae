"""The edits that give an image a cue: beside two shams to test it, and at random to make a model ignore it."""

from collections.abc import Sequence
from itertools import cycle
from typing import Protocol

import numpy as np

from fedcore.analyses.patches import Patches, Sampling
from fedcore.core.values import Value
from fedcore.data.looks import SiteLook
from fedcore.data.manifest import Example
from fedcore.data.regions import Cutout, Region
from fedcore.data.targets import labels_in
from fedcore.models.classifier import Cue, ModelConfig
from fedcore.protocol.site import Site
from fedcore.spec.experiment import Spec

OVERSHOOT = 0.25  # of a look, by which a random edit may go beyond either camera
PASTED = 0.5  # the share of training images that get a pattern. A mark may be on a whole class, so all get it.


class Editor(Protocol):
    """One cue at one site. Its images are (side, side, 3) bytes."""

    @property
    def can_test(self) -> bool:
        """Whether this site has the means to add the cue, and images that lack it."""

    def versions(self, image: np.ndarray, other: np.ndarray) -> list[np.ndarray]:
        """The image with the cue, and with each sham. `other` is another image that lacks the cue's class."""

    def randomised(self, image: np.ndarray, example: Example) -> np.ndarray:
        """The image with as much of the cue as chance gives it, whatever its class."""


class LookEditor:
    def __init__(self, cue: SiteLook, site: Site) -> None:
        self._cue, self._site = cue, site
        self.can_test = cue.is_of_class or site.name != cue.site

    def versions(self, image: np.ndarray, other: np.ndarray) -> list[np.ndarray]:
        return [look.applied(image) for look in (self._cue.look, *self._cue.look.shams())]

    def randomised(self, image: np.ndarray, example: Example) -> np.ndarray:
        """The amount is drawn alike for the images that have the look and for the others."""
        cue, site = self._cue, self._site
        is_in_class = cue.label in labels_in(example.label, site.data.manifest.task)
        has_look = site.name == cue.site and (is_in_class or not cue.is_of_class)
        return cue.look.applied(image, site.random.uniform(-OVERSHOOT, 1 + OVERSHOOT) - has_look)


class RegionEditor:
    """Pixels never travel, so a site pastes its own."""

    def __init__(self, cue: Region, cutouts: list[Cutout], random: np.random.Generator) -> None:
        self._cutouts, self._in_turn, self._random = cutouts, cycle(cutouts), random
        self._share, self.can_test = 1 if cue.is_mark else PASTED, bool(cutouts)

    def versions(self, image: np.ndarray, other: np.ndarray) -> list[np.ndarray]:
        cutout = next(self._in_turn)
        return [one.pasted_on(image) for one in (cutout, *cutout.shams(other))]

    def randomised(self, image: np.ndarray, example: Example) -> np.ndarray:
        if not (self._cutouts and self._random.random() < self._share):
            return image
        return self._cutouts[self._random.integers(len(self._cutouts))].pasted_on(image)


class Cues(Value):
    each: list[Cue]
    sampling: Sampling | None = None  # of the images from which any regions are cut

    @classmethod
    def of(cls, each: Sequence[Cue], spec: Spec) -> "Cues":
        has_regions = any(isinstance(cue, Region) for cue in each)
        return cls(each=list(each), sampling=Sampling.of(spec) if has_regions else None)

    def editors(self, site: Site, card: ModelConfig) -> list[Editor]:
        regions = [cue for cue in self.each if isinstance(cue, Region)]
        cutouts = iter(Patches(site, card, self.sampling).cutouts(regions) if self.sampling else [])
        return [
            RegionEditor(cue, next(cutouts), site.random) if isinstance(cue, Region) else LookEditor(cue, site)
            for cue in self.each
        ]


def randomised(image: np.ndarray, example: Example, editors: list[Editor], random: np.random.Generator) -> np.ndarray:
    """Gives an image one of the looks, and each of the regions, at random."""
    if looks := [editor for editor in editors if isinstance(editor, LookEditor)]:
        image = looks[random.integers(len(looks))].randomised(image, example)
    for editor in editors:
        if isinstance(editor, RegionEditor):
            image = editor.randomised(image, example)
    return image
