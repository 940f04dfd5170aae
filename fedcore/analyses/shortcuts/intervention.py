"""The test of a candidate: does a site's look, given to held-out images, change more answers than a sham does?"""

from collections.abc import Iterator, Sequence
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from PIL import Image
from pydantic import Field

from fedcore.analyses.evaluation.intervals import Estimate, symmetric, variance_by_patient
from fedcore.core.values import Array, Jpeg, Value
from fedcore.data.looks import SiteLook
from fedcore.data.manifest import Example
from fedcore.data.readers.images import jpeg
from fedcore.models.classifier import Classifier
from fedcore.models.predicting import problem_of
from fedcore.problems.cases import ClassCases
from fedcore.problems.patients import Moments, moments_of_ratio
from fedcore.protocol.site import Site
from fedcore.protocol.sums import Bounds
from fedcore.protocol.tasks import R, Task, task

NOTABLE_FLIPS = 0.1
MAX_HIDDEN = 0.2  # of the answers. If a look and its shams all change more, the model is too brittle for the test.
ALPHA = 0.01  # over all of a run's candidates
MIN_PATIENTS = 10
SHAMS = 2
SHOWN_SIDE, SEARCHED = 160, 32  # a picture's pixels, and the images among which the clearest flip is sought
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


class Intervention(Task[R]):
    """Edits the validation and test images that lack a candidate's class, at a site that lacks its look."""

    model: Classifier
    candidate: SiteLook
    images: int  # at most

    @property
    def label(self) -> int:
        return self.model.card.classes.index(self.candidate.label)

    def _negatives(self, site: Site) -> list[Example]:
        card = self.model.card
        examples = site.data.examples("val", "test", classes=card.classes)
        is_positive, _ = problem_of(card).unanswered(examples, card.classes).against_rest()
        return site.sample([examples[row] for row in np.flatnonzero(~is_positive[:, self.label])], self.images)

    def _cases(self, logits: np.ndarray, examples: Sequence[Example]) -> ClassCases:
        cases = problem_of(self.model.card).cases(logits, examples, self.model.card.classes)
        assert isinstance(cases, ClassCases)
        return cases

    def _answers(self, site: Site, examples: Sequence[Example], with_shams: bool) -> list[ClassCases]:
        """The model's answers for the images as they are, with the look, and with each sham."""
        from fedcore.models.networks import network_of

        card, network, look = self.model.card, network_of(self.model), self.candidate.look
        edits = [look, *(look.shams() if with_shams else ())]

        def batches() -> Iterator[list[np.ndarray]]:
            for start in range(0, len(examples), network.batch_size):
                site.progress(start, len(examples))
                plain = [site.data.prepared(one, card.framing) for one in examples[start : start + network.batch_size]]
                versions = [plain, *([edit.applied(image) for image in plain] for edit in edits)]
                yield [network.logits(np.stack(images))[:, card.outputs] for images in versions]

        return [self._cases(np.concatenate(parts), examples) for parts in zip(*batches(), strict=True)]


@task("CountFlips")
class CountFlips(Intervention[Flips]):
    """Counts of the answers that the look and its shams change leave, with their squares by patient."""

    work: ClassVar[str] = "shortcuts"

    def run(self, site: Site) -> Flips:
        if site.name == self.candidate.site or not (examples := self._negatives(site)):
            return self.zero()
        answers = self._answers(site, examples, with_shams=True)
        before, edited, *shams = (cases.is_called[:, self.label] for cases in answers)
        if not site.has_enough_patients(examples[row] for row in np.flatnonzero(~before)):
            return self.zero()
        return Flips.of(1 * edited[~before], np.sum(shams, axis=0)[~before], answers[0].patients[~before])

    def zero(self) -> Flips:
        return Flips.of(*np.zeros((3, 0), np.int64))


class Answered(Value):
    picture: Jpeg
    probability: float = Field(ge=0, le=1)  # of the candidate's class


class Pairs(Value):
    found: list[tuple[Answered, Answered]] = Field(max_length=1)  # before and after


@task("ShowFlip")
class ShowFlip(Intervention[Pairs]):
    """An image whose answer the look changes leaves, before and after the edit, where the site's policy allows it."""

    work: ClassVar[str] = "thumbnails"
    allow_unmasked: ClassVar[bool] = True

    def run(self, site: Site) -> Pairs:
        if not (examples := self._negatives(site)[:SEARCHED]):
            return Pairs(found=[])
        answers = self._answers(site, examples, with_shams=False)
        before, after = (cases.probabilities[:, self.label] for cases in answers)
        flips = answers[1].is_called[:, self.label] & ~answers[0].is_called[:, self.label]
        if not flips[row := int(np.where(flips, after - before, -1).argmax())]:
            return Pairs(found=[])
        image = site.data.prepared(examples[row], self.model.card.framing)
        plain, edited = (
            Answered(picture=jpeg(Image.fromarray(pixels).resize((SHOWN_SIDE, SHOWN_SIDE))), probability=scores[row])
            for pixels, scores in ((image, before), (self.candidate.look.applied(image), after))
        )
        return Pairs(found=[(plain, edited)])
