"""A site's tasks in the search for label errors. Each reads the same embeddings of all of its examples."""

from typing import Annotated, ClassVar, NamedTuple, Self

import numpy as np

from fedcore.analyses.label_errors.confident_learning import ClassScores, doubts_in
from fedcore.analyses.label_errors.embeddings import embeddings
from fedcore.analyses.label_errors.margins import Margins
from fedcore.analyses.label_errors.review import MAX_PICTURES, Doubt, Review, picture_of
from fedcore.analyses.label_errors.ridge import PENALTIES, SCALES, LeftOut, Moments, Ridge
from fedcore.core.values import Array, Value
from fedcore.data.intensity import IntensityScale
from fedcore.data.manifest import SPLITS, Example, Split
from fedcore.data.patients import patient_numbers
from fedcore.models.classifier import ModelConfig
from fedcore.protocol.site import Site
from fedcore.protocol.sums import GROUPS, Bounds
from fedcore.protocol.tasks import R, Task, task
from fedcore.spec.experiment import Spec
from fedcore.spec.shortcuts import PATCH_MODEL, PATCH_WIDTH

Count = Annotated[Array, Bounds(0, 10**7)]


class Labelled(NamedTuple):
    features: np.ndarray  # (examples, features)
    labels: np.ndarray
    patients: np.ndarray


class Reading(Value):
    """Which of a site's examples are checked, and how they are embedded."""

    classes: list[str]
    splits: list[Split]
    size: int
    scale: IntensityScale | None

    @classmethod
    def of(cls, spec: Spec, card: ModelConfig) -> Self:
        """With differential privacy, the training examples are left out, as these sums have no noise."""
        assert spec.label_errors
        splits = SPLITS[1:] if spec.privacy.noise_multiplier else SPLITS
        return cls(classes=card.classes, splits=splits, size=spec.label_errors.embed_size, scale=card.framing.scale)

    @property
    def models_used(self) -> list[str]:
        return [PATCH_MODEL]

    def examples(self, site: Site) -> list[Example]:
        return site.data.examples(*self.splits, classes=self.classes)

    def labelled(self, site: Site) -> Labelled:
        examples, numbers = self.examples(site), {name: number for number, name in enumerate(self.classes)}
        rows = embeddings(site.data.scaled(self.scale), examples, self.size, site.cache, site.progress)
        features = site.data.stored(["embeddings", self], len(examples), rows).reshape(-1, PATCH_WIDTH).astype(float)
        labels = np.array([numbers[example.label] for example in examples], np.int64)
        return Labelled(features, labels, np.array(patient_numbers(examples), np.int64))


class LabelTask(Task[R]):
    work: ClassVar[str] = "labels"
    reading: Reading

    @property
    def classes(self) -> int:
        return len(self.reading.classes)


@task("SumMoments")
class SumMoments(LabelTask[Moments]):
    """Each class's count and summed embedding leave the site, with the sum of all embeddings' outer products."""

    def run(self, site: Site) -> Moments:
        features, labels, _ = self.reading.labelled(site)
        return Moments.of(features, labels, self.classes)

    def zero(self) -> Moments:
        return Moments.of(np.empty((0, PATCH_WIDTH)), np.empty(0, np.int64), self.classes)


class Losses(Value):
    losses: Annotated[Array, Bounds(low=0)]  # (PENALTIES, SCALES)


@task("TryPenalties")
class TryPenalties(LabelTask[Losses]):
    """Only the summed loss under each of the regression's settings leaves the site."""

    total: Moments

    def run(self, site: Site) -> Losses:
        return Losses(losses=LeftOut(self.total, *self.reading.labelled(site)).losses())

    def zero(self) -> Losses:
        return Losses(losses=np.zeros((len(PENALTIES), len(SCALES))))


@task("SumClassScores")
class SumClassScores(LabelTask[ClassScores]):
    """Only each class's count and summed probability leave the site."""

    ridge: Ridge

    def run(self, site: Site) -> ClassScores:
        own = self.reading.labelled(site)
        return ClassScores.of(self.ridge.logits(LeftOut(self.ridge.total, *own)), own.labels)

    def zero(self) -> ClassScores:
        return ClassScores.of(np.empty((0, self.classes)), np.empty(0, np.int64))


class DoubtCounts(Value):
    examples: Annotated[Array, GROUPS]  # (labels,)
    agreed: Count  # (labels,): those for which the label is the most probable class
    listed: Count  # (labels, suggested classes)
    margins: Margins


@task("ListDoubts")
class ListDoubts(LabelTask[DoubtCounts]):
    """Keeps the list of doubtful examples in the site's records. Counts and summed scores by class leave."""

    is_figure: ClassVar[bool] = True
    ridge: Ridge
    scores: ClassScores

    def run(self, site: Site) -> DoubtCounts:
        own, examples, names = self.reading.labelled(site), self.reading.examples(site), self.reading.classes
        left_out = LeftOut(self.ridge.total, *own)
        logits, data, found = self.ridge.logits(left_out), site.data.scaled(self.reading.scale), self.zero()
        doubts, reviewed = list[Doubt](), set(data.manifest.reviewed)
        for row, suggested, margin in zip(*doubts_in(logits, own.labels, self.scores.thresholds), strict=True):
            if (example := examples[row]).digest not in reviewed:
                site.progress(len(doubts), len(examples))
                found.listed[own.labels[row], suggested] += 1
                picture = picture_of(data.image(example)) if len(doubts) < MAX_PICTURES else None
                about = {"file": example.place, "label": example.label, "split": example.split}
                doubts.append(
                    Doubt(**about, suggested=names[suggested], score=margin, digest=example.digest, picture=picture)
                )
        Review(classes=names, examples=len(examples), doubts=doubts).save(site.records, site.run)
        np.add.at(found.examples, own.labels, 1)
        np.add.at(found.agreed, own.labels, logits.argmax(axis=1) == own.labels)
        margins = Margins.of(logits, own.labels, own.patients, left_out.strangeness(self.ridge.penalty))
        return found.model_copy(update={"margins": margins})

    def zero(self) -> DoubtCounts:
        (examples, agreed), none = np.zeros((2, self.classes), np.int64), np.empty(0, np.int64)
        margins = Margins.of(np.empty((0, self.classes)), none, none, np.zeros(self.classes))
        listed = np.zeros((self.classes, self.classes), np.int64)
        return DoubtCounts(examples=examples, agreed=agreed, listed=listed, margins=margins)
