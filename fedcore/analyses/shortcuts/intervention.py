"""The test of a candidate: does its cue, given to held-out images, change more answers than a sham does?"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, Self

import numpy as np

from fedcore.analyses.edits import Cues, Editor
from fedcore.analyses.evaluation.intervals import Estimate, symmetric, variance_by_patient
from fedcore.core.values import Array, Value
from fedcore.data.manifest import Example
from fedcore.data.patients import patient_numbers
from fedcore.models.classifier import Classifier
from fedcore.models.predicting import problem_of
from fedcore.problems.cases import ClassCases
from fedcore.problems.patients import Moments, moments_of_ratio
from fedcore.protocol.site import Site
from fedcore.protocol.sums import Bounds
from fedcore.protocol.tasks import Task, task

if TYPE_CHECKING:
    from fedcore.models.networks import Network

NOTABLE_FLIPS = 0.1
MAX_HIDDEN = 0.2  # of the answers. If a cue and its shams all change more, the model is too brittle for the test.
ALPHA = 0.01  # over all of a run's candidates
MIN_PATIENTS = 10
SHAMS = 2
MAX_TRIALS_KEPT = 8  # for the cues of one class to share
ROUNDING_IMAGES = 8  # on which mixed precision's error is measured
ROUNDING_MARGIN = 2  # the multiple of that error that is allowed for
Verdict = Literal["found", "not found", "untested"]


class Flips(Value):
    """Among the images that the model rightly does not give a class, those that an edit makes it give that class."""

    edited: Annotated[int, Bounds(low=0)]
    by_shams: Annotated[int, Bounds(low=0)]  # added over the shams
    net: Array  # the Moments of the flips less the shams', in which each image is a trial for each sham

    @classmethod
    def of(cls, edited: np.ndarray, by_shams: np.ndarray, patients: np.ndarray) -> Self:
        net = moments_of_ratio(SHAMS * edited - by_shams, np.full(len(edited), SHAMS), patients)
        return cls(edited=edited.sum(), by_shams=by_shams.sum(), net=net)

    @classmethod
    def none(cls) -> Self:
        return cls.of(*np.zeros((3, 0), np.int64))

    @property
    def moments(self) -> Moments:
        return Moments(*self.net.tolist())

    @property
    def images(self) -> int:
        return self.moments.trials // SHAMS

    def estimate(self) -> Estimate | None:
        """By how much the share that flips exceeds that under a sham, with its 95% interval by patient."""
        if (moments := self.moments).patients < MIN_PATIENTS:
            return None
        found = symmetric(moments.hits / moments.trials, self._variance, moments.patients)
        return Estimate(*(min(1.0, max(0.0, share)) for share in found))

    def p_value(self, candidates: int) -> float | None:
        """One-sided, and corrected for the number of candidates."""
        from scipy.special import stdtr

        if not (found := self.estimate()):
            return None
        return min(1.0, candidates * float(stdtr(self.moments.patients - 1, -found.value / self._variance**0.5)))

    def verdict(self, candidates: int) -> Verdict:
        """A candidate is cleared if the interval rules out a notable effect, and no sham can have hidden one."""
        found, p = self.estimate(), self.p_value(candidates)
        if found and p is not None and found.value >= NOTABLE_FLIPS and p < ALPHA:
            return "found"
        is_cleared = found and found.high < NOTABLE_FLIPS and self.edited < MAX_HIDDEN * self.images
        return "not found" if is_cleared else "untested"

    @property
    def _variance(self) -> float:
        """It is at least that of one flip, as patients who all answer alike show no spread."""
        return max(variance_by_patient(self.moments), 1 / self.moments.patients**2)


@dataclass(frozen=True)
class Trial:
    """Held-out images that lack a class, and that the model rightly does not give it."""

    network: "Network"
    label: int
    examples: list[Example]
    images: np.ndarray
    probabilities: np.ndarray  # of that class

    @classmethod
    def of(cls, network: "Network", site: Site, label: int, limit: int) -> Self | None:
        """None if the site has too few for its policy."""
        card = network.card
        examples = site.data.examples("val", "test", classes=card.classes)
        is_positive, _ = problem_of(card).unanswered(examples, card.classes).against_rest()
        if not (examples := site.sample([examples[row] for row in np.flatnonzero(~is_positive[:, label])], limit)):
            return None
        images = np.stack([site.data.prepared(one, card.framing) for one in examples])
        is_called, probabilities = cls(network, label, examples, images, np.empty(0)).predictions(images)
        if not site.has_enough_patients(right := [examples[row] for row in np.flatnonzero(~is_called)]):
            return None
        return cls(network, label, right, images[~is_called], probabilities[~is_called])

    def predictions(self, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For a version of each image: whether the model gives it the class, and with what probability."""
        cases = self._cases(self.network.logits(images))
        return cases.is_called[:, self.label], cases.probabilities[:, self.label]

    def is_called(self, images: np.ndarray) -> np.ndarray:
        """The answers of `predictions`, from mixed precision. Those that rounding could turn are worked out again."""
        logits, card = self.network.rough_logits(images), self.network.card
        shift = self._rounding * (np.arange(logits.shape[1]) == card.outputs[self.label])
        lower, higher = (self._cases(moved).is_called[:, self.label] for moved in (logits - shift, logits + shift))
        logits[lower != higher] = self.network.logits(images[lower != higher])
        return self._cases(logits).is_called[:, self.label]

    def versions(self, editor: Editor) -> list[np.ndarray]:
        """The images with the cue, and then with each sham."""
        by_image = map(editor.versions, self.images, self.examples, np.roll(self.images, 1, axis=0))
        return [np.stack(images) for images in zip(*by_image, strict=True)]

    def flips(self, editor: Editor) -> Flips:
        edited, *shams = map(self.is_called, self.versions(editor))
        return Flips.of(1 * edited, np.sum(shams, axis=0), np.array(patient_numbers(self.examples)))

    @cached_property
    def _rounding(self) -> float:
        """How far mixed precision may move one logit against another."""
        few = self.images[:ROUNDING_IMAGES]
        return 2 * ROUNDING_MARGIN * float(np.abs(self.network.rough_logits(few) - self.network.logits(few)).max())

    def _cases(self, logits: np.ndarray) -> ClassCases:
        card = self.network.card
        cases = problem_of(card).cases(logits[:, card.outputs], self.examples, card.classes)
        assert isinstance(cases, ClassCases)
        return cases


def trials(site: Site, model: Classifier, cues: Cues, limit: int) -> Iterator[tuple[Trial | None, Editor]]:
    """For each cue, its trial on at most `limit` images, unless the site cannot test it."""
    from fedcore.models.devices import keep_depthwise_in_float32
    from fedcore.models.networks import network_of

    card, editors, network = model.card, cues.editors(site, model.card), network_of(model)
    keep_depthwise_in_float32(network)
    trial_for = lru_cache(MAX_TRIALS_KEPT)(partial(Trial.of, network, site, limit=limit))
    for done, (cue, editor) in enumerate(zip(cues.each, editors, strict=True)):
        site.progress(done, len(editors))
        yield trial_for(card.classes.index(cue.label)) if editor.can_test else None, editor


class FlipCounts(Value):
    each: list[Flips]


@task("CountFlips")
class CountFlips(Task[FlipCounts]):
    """Counts of the answers that each cue and its shams change leave, with their squares by patient."""

    work: ClassVar[str] = "shortcuts"
    model: Classifier
    cues: Cues
    images: int  # at most

    def run(self, site: Site) -> FlipCounts:
        each = trials(site, self.model, self.cues, self.images)
        return FlipCounts(each=[trial.flips(editor) if trial else Flips.none() for trial, editor in each])

    def zero(self) -> FlipCounts:
        return FlipCounts(each=[Flips.none()] * len(self.cues.each))
