"""The census's tasks: a site counts its examples when a run begins."""

from collections import Counter
from typing import Annotated, ClassVar

from pydantic import Field, NonNegativeInt, PositiveInt

from fedcore.analyses.census.geometry import Rasters, describe_rasters
from fedcore.analyses.census.groups import MAX_COLUMNS, Column, End, describe, span_of
from fedcore.bus.messages import Sentence
from fedcore.core.values import IfSet, Nothing, Value
from fedcore.data.class_names import spelt_as
from fedcore.data.manifest import LEAK_REASONS, SPLITS, Split
from fedcore.data.patients import count_patients
from fedcore.data.small_groups import TOO_FEW
from fedcore.data.targets import BAR, SEVERAL, Labelling, labels_in
from fedcore.protocol.disclosures import RefusalError, lack_of_consent
from fedcore.protocol.site import Introduction, Site
from fedcore.protocol.tasks import Task, task


class Holdings(Value):
    """A site's reply to the census: its counts, and what its policy allows."""

    images: dict[Split, dict[str, NonNegativeInt]]  # by class
    empty_classes: list[str]
    skipped: NonNegativeInt
    # How many of those were skipped because their patient, or a copy, is in another split:
    leaked: Annotated[NonNegativeInt | None, IfSet] = None
    other_classes: list[str]  # that the run does not have
    has_texts: bool = False
    has_deep_images: Annotated[bool, IfSet] = False  # which need an intensity scale
    withholds: Annotated[bool, IfSet] = False  # are some examples skipped, as their groups are too small?
    withheld_splits: Annotated[list[Split] | None, IfSet] = None  # the splits that have such examples
    patients: Annotated[NonNegativeInt | None, IfSet] = None  # if it knows whose its examples are
    groups: Annotated[dict[Sentence, Column] | None, IfSet] = Field(None, max_length=MAX_COLUMNS)
    introduction: Annotated[Introduction | None, IfSet] = None  # None in a run that was not proposed
    data_seal: Annotated[Sentence | None, IfSet] = None
    least_group: PositiveInt = 1  # its policy's smallest group size
    consents: list[Sentence] = Field(default_factory=list)  # that its owner has given for this run
    labelling: Labelling = "multiclass"
    span: Annotated[tuple[End, End] | None, IfSet] = None  # of a number to predict, rounded
    trained_patients: Annotated[NonNegativeInt | None, IfSet] = None  # if they are fewer than its training examples
    # Each split's size, where the counts in `images` do not add up to it, as with several labels:
    totals: Annotated[dict[Split, NonNegativeInt] | None, IfSet] = None
    names: Annotated[list[str] | None, IfSet] = None  # under secure aggregation, in place of `images`
    rasters: Annotated[Rasters | None, IfSet] = None

    @property
    def classes(self) -> set[str]:
        return {*(self.names or ()), *(label for counts in self.images.values() for label in counts)}

    def spelt_as(self, classes: list[str]) -> "Holdings":
        names = {name: name for name in self.classes} | spelt_as(self.classes, classes)
        images = {split: {names[name]: n for name, n in counts.items()} for split, counts in self.images.items()}
        return self.model_copy(update={"images": images, "names": self.names and sorted(set(names.values()))})

    def count(self, split: Split) -> int:
        return self.totals.get(split, 0) if self.totals else sum(self.images.get(split, {}).values())

    def count_in(self, stratum: str, split: Split) -> int:
        """The number of examples in a stratum: those of a class or, for "|NAME", those that lack that label."""
        counts = self.images.get(split, {})
        lacks = stratum.startswith(BAR) and stratum not in counts
        return self.count(split) - counts.get(stratum[1:], 0) if lacks else counts.get(stratum, 0)

    @property
    def training_units(self) -> int:
        """How many patients train, each of whom differential privacy protects. An example with none counts as one."""
        return self.trained_patients or self.count("train")

    def withholds_in(self, *splits: Split) -> bool:
        return not set(splits).isdisjoint(self.withheld_splits or ())

    def declines(self, work: str) -> str | None:
        """Why the site's policy does not allow this kind of work, or None if it does."""
        return self.introduction.declines.get(work) if self.introduction else None


@task("CountImages")
class CountImages(Task[Holdings]):
    """Counts a site's examples by split and class.

    The counts leave, with the names of its classes and groups, the range of a number to predict, its volumes' usual
    size, its introduction and its data's seal.
    """

    work: ClassVar[str] = "census"
    classes: list[str] | None = None  # once they are agreed
    groups: list[str] | None = Field(default_factory=list)  # the columns to describe, or None for all

    def columns_read(self) -> list[str] | None:
        return self.groups

    def run(self, site: Site) -> Holdings:
        manifest, examples = site.data.manifest, site.data.examples(*SPLITS, classes=self.classes)
        by_split = {split: [example for example in examples if example.split == split] for split in SPLITS}
        images = {
            split: dict(Counter(name for example in own for name in labels_in(example.label, manifest.task)))
            for split, own in by_split.items()
        }
        totals, trained = {split: len(own) for split, own in by_split.items()}, count_patients(by_split["train"])
        # The range is stored with the model, so it rests on no example that differential privacy protects.
        values = [(one, one.value) for one in examples if one.split != "train" and one.value is not None]
        others = site.data.labels - spelt_as(site.data.labels, self.classes or site.data.labels).keys()
        return Holdings(
            images=images,
            empty_classes=manifest.empty_classes,
            skipped=len(manifest.skipped),
            leaked=sum(skipped.reason.startswith(LEAK_REASONS) for skipped in manifest.skipped) or None,
            other_classes=sorted(others),
            has_texts=manifest.has_texts,
            has_deep_images=manifest.has_deep_images,
            least_group=site.least_patients,
            consents=sorted(site.consents),
            withholds=any(skipped.reason == TOO_FEW for skipped in manifest.skipped),
            withheld_splits=sorted({example.split for example in manifest.withheld}) or None,
            patients=count_patients(examples) if any(example.patient for example in examples) else None,
            groups=describe(examples, self.groups, site.least_patients) or None,
            introduction=site.introduce(),
            data_seal=site.data_seal,
            labelling=manifest.task,
            span=span_of(values, site.least_patients),
            trained_patients=trained if trained < totals["train"] else None,
            totals=totals if manifest.task in SEVERAL else None,
            rasters=describe_rasters(examples, site.least_patients),
        )


@task("CountSplits")
class CountSplits(CountImages):
    """The census under strict secure aggregation. What `CountImages` sends leaves, without the counts by class.

    The classes' names and each split's size take their place.
    """

    allow_unmasked: ClassVar[bool] = True

    def run(self, site: Site) -> Holdings:
        held = super().run(site)
        totals = {split: held.count(split) for split in SPLITS}
        return held.model_copy(update={"images": {}, "patients": None, "totals": totals, "names": sorted(held.classes)})


@task("RequireConsent")
class RequireConsent(Task[Nothing]):
    """Nothing leaves. A site refuses it unless it consents to single updates, and a resumed run asks it again."""

    work: ClassVar[str] = "census"
    allow_unmasked: ClassVar[bool] = True
    reason: Sentence

    def run(self, site: Site) -> Nothing:
        if "updates" not in site.consents:
            raise RefusalError(f"{lack_of_consent('updates', site.run)} {self.reason}")
        return Nothing()
