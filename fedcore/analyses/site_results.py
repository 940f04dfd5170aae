"""A run's last round: each site that wants them gets the model and pooled metrics, and keeps its own figures."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from PIL import Image, ImageOps
from pydantic import Field

from fedcore.analyses.attribution import section as attribution
from fedcore.analyses.attribution.base import saliency_maps
from fedcore.analyses.attribution.tasks import hottest_plane, overlaid, probe_of
from fedcore.analyses.attribution.workflow import MonitorResult
from fedcore.analyses.base import RunContext
from fedcore.analyses.census import section as participation
from fedcore.analyses.census.groups import Grouping
from fedcore.analyses.census.workflow import Census
from fedcore.analyses.concepts import dictionary
from fedcore.analyses.concepts.findings import Findings
from fedcore.analyses.concepts.galleries import PICTURES
from fedcore.analyses.concepts.segmentation.collection import collection_of
from fedcore.analyses.concepts.segmentation.masks import thumbnail
from fedcore.analyses.drift.reference import FILE as DRIFT_REFERENCE
from fedcore.analyses.drift.reference import Reference
from fedcore.analyses.evaluation import summary as evaluation
from fedcore.analyses.evaluation.local import evaluate_locally
from fedcore.analyses.evaluation.overlays import overlays_at
from fedcore.analyses.evaluation.tasks import Evaluate
from fedcore.analyses.evaluation.workflow import Evaluation
from fedcore.analyses.provenance.workflow import Provenance
from fedcore.analyses.shortcuts.own_pictures import CueScore, Shown
from fedcore.analyses.shortcuts.workflow import Search, searchers
from fedcore.analyses.training.workflow import Outcome, Trained
from fedcore.bus.journal import Participation
from fedcore.bus.subjects import token
from fedcore.core.files import file_digest, json_with_digest, make_folder, write_private
from fedcore.core.values import Json, Nothing, Value
from fedcore.data.manifest import SPLITS, Example
from fedcore.data.readers.images import jpeg
from fedcore.models.classifier import Classifier
from fedcore.models.contributions import Contributions
from fedcore.protocol.federation import Federation
from fedcore.protocol.site import Site
from fedcore.protocol.tasks import Task, task
from fedcore.report.figures import leading_figures
from fedcore.spec.dataset import ProblemName
from fedcore.spec.experiment import Experiment
from fedcore.spec.loading import experiment_yaml

RESULTS, SITE_COPY = "results.d", "home.json"  # the dot keeps it apart from the runs' folders, whose names have none
HEATMAPS, SIDE = 12, 160


class ConceptScore(Value):
    id: str
    name: str | None
    images: int
    effect: float | None
    area: float | None
    tcav: float | None
    q: float | None


class Scores(Value):
    """The run's metrics, pooled over all sites, because every site can read them."""

    images: int = 0
    accuracy: float | None = None
    macro_f1: float | None = None
    concepts: list[ConceptScore]
    task: ProblemName = "multiclass"
    more: dict[str, float | None] = Field(default_factory=dict)  # the task's leading figures, by their written names

    def as_written(self) -> Json | None:
        written = {"task": self.task, "accuracy": self.accuracy, "macroF1": self.macro_f1, **self.more}
        return written if self.images else None


class OwnPicture(Value):
    """A picture that a site has made from its own data. The fields that are set say which kind it is."""

    number: int
    file: str | None = None  # the image that it was cut from
    concept: str | None = None
    label: str | None = None  # for a heatmap: the image's true label
    answer: str | None = None  # for a heatmap: the model's prediction
    cue: str | None = None  # the id of a candidate for a shortcut
    probability: float | None = None  # of that cue's class, in an image before or after its edit
    dice: float | None = None  # of an overlay


class SiteCopy(Value):
    """The content of home.json: what a site keeps of a run, beside its model and its pictures."""

    format: Literal[1] = 1
    run: str
    name: str
    scores: Scores
    pictures: list[OwnPicture]
    images: dict[str, int]  # how many of the site's images have each concept
    keepers: list[str] | None  # under secure aggregation, the sites that keep their own summed updates
    digests: dict[str, str] = Field(default_factory=dict)  # of the files beside it, by their paths
    own: Json | None = None  # the figures on the site's own examples, in the form of summary.json's `test`
    is_held_out: bool = False
    groupings: list[Grouping] = Field(default_factory=list)
    warnings: list[str] = Field(default_factory=list)  # the run's
    cues: list[CueScore] = Field(default_factory=list)


@task("KeepResults")
class KeepResults(Task[Nothing]):
    """Writes the model, the pooled metrics, and the site's own figures and pictures to its records. Nothing leaves."""

    work: ClassVar[str] = "results"
    allow_unmasked: ClassVar[bool] = True
    experiment: str  # JSON
    model: Classifier
    concepts: dictionary.Dictionary | None
    scores: Scores
    start: Contributions | None  # only the starting weights, which a provenance query needs
    keepers: list[str] | None
    groupings: list[Grouping] = Field(default_factory=list)
    warnings: list[str] = Field(default_factory=list)
    searched: Shown | None = None
    reference: Reference | None = None

    def run(self, site: Site) -> Nothing:
        experiment, folder = Experiment.model_validate_json(self.experiment), results_folder(site.records, site.run)
        make_folder(folder.parent, 0o700)
        make_folder(folder, 0o700)
        self.model.save(folder / "model.safetensors")
        write_private(folder / "experiment.yaml", experiment_yaml(experiment))
        if self.reference:
            self.reference.save(folder / DRIFT_REFERENCE)
        if self.start:
            self.start.save(folder / "provenance" / "whole-run.safetensors")
        pictures, images = list[OwnPicture](), dict[str, int]()

        def keep(content: bytes, **about: Any) -> None:
            pictures.append(OwnPicture(number=len(pictures) + 1, **about))
            write_private(picture_path(folder, len(pictures)), content)

        if concepts := self.concepts:
            concepts.save(folder / dictionary.FILE)
            segments = collection_of(site, concepts.recipe)
            owners = concepts.centres.owners(segments.embeddings, segments.classes)
            for index, (rows, _) in enumerate(segments.typical(concepts.centres, PICTURES)):
                images[concept := concepts.ids[index]] = len(set(segments.images[owners == index]))
                for n in range(len(rows)):  # one at a time, to keep their order
                    (row,), image, (mask,) = next(segments.by_image(rows[n : n + 1]))
                    keep(thumbnail(image, mask), file=segments.examples[segments.images[row]].place, concept=concept)
        for example, picture, prediction in self._heatmaps(site, experiment):
            keep(jpeg(picture), file=example.place, label=example.label, answer=prediction)
        for example, one in overlays_at(site, self.model) if self.model.card.segments else ():
            keep(one.picture, file=example.place, dice=one.dice)
        for cue, content, probability in self.searched.pictures(site, self.model) if self.searched else ():
            keep(content, cue=cue, probability=probability)
        about = {"run": site.run, "name": experiment.metadata.name, "keepers": self.keepers}
        files = (path for path in sorted(folder.rglob("[!.]*")) if path.is_file() and path.name != SITE_COPY)
        digests = {path.relative_to(folder).as_posix(): file_digest(path) for path in files}
        is_held_out = site.name in (experiment.spec.evaluation.held_out_sites or ())
        figures = {"scores": self.scores, "own": self._own_figures(site, is_held_out), "is_held_out": is_held_out}
        cues = self.searched.scores if self.searched else []
        of_run = {"groupings": self.groupings, "warnings": self.warnings, "cues": cues}
        home = SiteCopy(**about, **figures, **of_run, pictures=pictures, images=images, digests=digests)
        write_private(folder / SITE_COPY, json_with_digest(home.model_dump()))
        return Nothing()

    def _own_figures(self, site: Site, is_held_out: bool) -> Json | None:
        """The model's metrics on this site's examples. They never leave, so they include the withheld classes."""
        card, splits = self.model.card, list(SPLITS) if is_held_out else ["test"]
        examples, cases = Evaluate(model=self.model, splits=splits, small_classes=card.classes).cases(site)
        if not examples:
            return None
        return evaluation.of_result(evaluate_locally(examples, cases, card.positive, self.groupings), card.classes)

    def _heatmaps(self, site: Site, experiment: Experiment) -> Iterator[tuple[Example, Image.Image, str]]:
        """Each probe image beside its heatmap. Only a monitored model is known to work with an attribution method."""
        from fedcore.models.networks import network_of

        monitor, card = experiment.spec.monitor, self.model.card
        if not (monitor and (examples := probe_of(site, card, HEATMAPS))):
            return
        images = np.stack([site.data.prepared(example, card.imaging) for example in examples])
        found = saliency_maps(network_of(self.model), images, monitor)
        for example, image, heat, label in zip(examples, images, found.maps, found.labels, strict=True):
            plane, heat = hottest_plane(image, heat)
            shown = np.asarray(ImageOps.contain(Image.fromarray(plane), (SIDE, SIDE)))
            yield example, Image.fromarray(np.hstack([shown, np.asarray(overlaid(shown, heat))])), card.classes[label]


async def send_results(fed: Federation, context: RunContext) -> None:
    """Sends the results to the sites whose policy keeps them. It does not wait for a site that is away."""
    if keeping := context.census.keeping_results:
        fed.announce("Handing the results to the sites")
        findings, provenance = context.get(Findings), context.get(Provenance)
        tested, trained, steps = context.require(Evaluation), context.get(Trained), await fed.participation_by_step()
        analysed = context.get(MonitorResult), findings, provenance
        warnings = run_warnings(context.census, steps, trained.outcome if trained else None, tested, *analysed)
        test, kept_at = tested.test, provenance.kept_at if provenance else None
        metrics = test.model_dump(include={"images", "accuracy", "macro_f1"}) if test else {}
        if written := evaluation.of_pooled(test, context.model.card.classes):
            metrics["more"] = {figure.key: written[figure.key] for figure in leading_figures(written)}
        keep = KeepResults(
            experiment=context.experiment.as_json(),
            model=context.model,
            concepts=findings.dictionary if findings else None,
            scores=Scores(
                concepts=_concept_scores(findings) if findings else [], task=context.model.card.task, **metrics
            ),
            start=provenance.whole_run if provenance and kept_at else None,
            keepers=kept_at.sites if kept_at else None,
            groupings=tested.groups.groupings if tested.groups else [],
            reference=context.get(Reference),
            warnings=await fed.compute("warnings", list[str], lambda: warnings),  # a replay would see later steps too
        )
        search = context.get(Search)
        searching = set(keeping) & set(searchers(fed, context).sites) if search else set()
        if others := set(keeping) - searching:
            await fed.among(others).collect("hand-back", keep, wait_for="those present")
        if search and searching:
            keep = keep.model_copy(update={"searched": Shown.of(search, context.spec)})
            await fed.among(searching).collect("hand-back-with-cues", keep, wait_for="those present")


def run_warnings(
    census: Census,
    steps: Mapping[str, Participation],
    training: Outcome | None,
    tested: Evaluation,
    monitored: MonitorResult | None,
    findings: Findings | None,
    provenance: Provenance | None,
) -> list[str]:
    """The warnings of the run's report, which each site's own report repeats."""
    refused = {site: participation.without_details(why) for site, why in census.refused.items()}
    left_out = training and training.left_out
    return [
        *census.model_copy(update={"refused": refused}).warnings(),
        *participation.warnings([{"step": key, **participation.of_participation(one)} for key, one in steps.items()]),
        *([f"The validation figures, which chose the best round, lack some examples. {left_out}"] if left_out else []),
        *evaluation.warnings(tested),
        *(attribution.warnings(monitored) if monitored else []),
        *(findings.warnings if findings else []),
        *(provenance.not_traced if provenance else []),
    ]


def _concept_scores(findings: Findings) -> list[ConceptScore]:
    return [
        ConceptScore(
            id=one.id,
            name=findings.dictionary.name_of(one.id),
            images=one.images,
            effect=one.effect,
            area=one.area,
            tcav=one.tcav.score,
            q=one.tcav.q,
        )
        for one in findings.concepts
        if one.source == "found"
    ]


def results_folder(records: Path, run: str) -> Path:
    return records / RESULTS / token(run)


def picture_path(folder: Path, number: int) -> Path:
    return folder / "pictures" / f"{number}.jpg"
