"""The edits that give an image a cue: beside two shams to test it, and at random to make a model ignore it."""

from collections.abc import Sequence
from itertools import cycle
from typing import Protocol

import numpy as np

from fedcore.analyses.patches import Patches, Sampling
from fedcore.core.values import Value
from fedcore.data.looks import SiteLook
from fedcore.data.manifest import Example
from fedcore.data.preprocessing import ResizeCrop
from fedcore.data.regions import Cutout, Region
from fedcore.data.targets import labels_in
from fedcore.models.classifier import Cue, ModelConfig
from fedcore.protocol.site import Site
from fedcore.spec.experiment import Spec

# In a repair, the share of the images that have a look, and how much of it. Recolouring all of them costs accuracy.
WITH_LOOK, AMOUNTS = 1 / 3, (0.5, 1.25)


class Editor(Protocol):
    """One cue at one site. Its images are (side, side, 3) bytes."""

    @property
    def can_test(self) -> bool:
        """Whether this site has the means to add the cue, and images that lack it."""

    def with_cue(self, image: np.ndarray, example: Example) -> np.ndarray: ...

    def versions(self, image: np.ndarray, example: Example, other: np.ndarray) -> list[np.ndarray]:
        """The image with the cue, and with each sham. `other` is another image that lacks the cue's class."""

    def randomised(self, image: np.ndarray, example: Example) -> np.ndarray:
        """The image with so much of the cue that having it no longer tells the class."""


class LookEditor:
    def __init__(self, cue: SiteLook, site: Site) -> None:
        self._cue, self._site = cue, site
        self.can_test = cue.is_of_class or site.name not in cue.sites

    def with_cue(self, image: np.ndarray, example: Example) -> np.ndarray:
        return self._cue.look.applied(image)

    def versions(self, image: np.ndarray, example: Example, other: np.ndarray) -> list[np.ndarray]:
        return [look.applied(image) for look in (self._cue.look, *self._cue.look.shams())]

    def randomised(self, image: np.ndarray, example: Example) -> np.ndarray:
        """The amount is drawn alike for the images that have the look and for the others."""
        cue, site = self._cue, self._site
        has_look = site.name in cue.sites and (not cue.is_of_class or _is_in_class(example, cue, site))
        amount = site.random.uniform(*AMOUNTS) if site.random.random() < WITH_LOOK else 0
        return cue.look.applied(image, amount - has_look)


class RegionEditor:
    """Pixels never travel, so a site pastes its own."""

    def __init__(self, cue: Region, site: Site, cutouts: list[Cutout], framing: ResizeCrop) -> None:
        self._cue, self._site, self._cutouts, self._in_turn = cue, site, cutouts, cycle(cutouts)
        self._framing, self.can_test = framing, bool(cutouts)

    def with_cue(self, image: np.ndarray, example: Example) -> np.ndarray:
        return self._pasted([next(self._in_turn)], image, example)[0]

    def versions(self, image: np.ndarray, example: Example, other: np.ndarray) -> list[np.ndarray]:
        cutout = next(self._in_turn)
        return self._pasted([cutout, *cutout.shams(other)], image, example)

    def randomised(self, image: np.ndarray, example: Example) -> np.ndarray:
        """A mark is on its class already, and goes onto the others. Any other pattern goes onto half of the images."""
        cue, site = self._cue, self._site
        if not self._cutouts or (_is_in_class(example, cue, site) if cue.is_mark else site.random.random() < 0.5):
            return image
        return self._pasted([self._cutouts[site.random.integers(len(self._cutouts))]], image, example)[0]

    def _pasted(self, cutouts: list[Cutout], image: np.ndarray, example: Example) -> list[np.ndarray]:
        """Plain skin that is pasted over a lesion would change the answer too, and be no shortcut."""
        mask = self._site.data.mask(example, self._framing, len(image)) if self._cue.spares_masks else None
        return [np.where(False if mask is None else mask[..., None], image, one.pasted_on(image)) for one in cutouts]


def _is_in_class(example: Example, cue: Cue, site: Site) -> bool:
    return cue.label in labels_in(example.label, site.data.manifest.task)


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
            RegionEditor(cue, site, next(cutouts), card.framing) if isinstance(cue, Region) else LookEditor(cue, site)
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
