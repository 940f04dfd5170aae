import json
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field, FiniteFloat

from fedcore.bus.values import Array, Value
from fedcore.concepts.collection import collection_of
from fedcore.concepts.curation import Centres
from fedcore.concepts.kmeans import ClusterSums
from fedcore.concepts.recipe import Recipe
from fedcore.concepts.segments import filled, isolated, thumbnail
from fedcore.concepts.tcav import CavSums, Sensitivities, fit_cav
from fedcore.data.framing import Framing
from fedcore.errors import InputError
from fedcore.federation.site import Site
from fedcore.federation.sums import Bounds
from fedcore.federation.tasks import Task, task
from fedcore.models.catalogue import weight_files
from fedcore.models.classifier import Classifier
from fedcore.models.weights import file_digest
from fedcore.spec.experiment import ConceptSpec

IMAGES_AT_ONCE = 16
PICTURES = 10  # of each concept


class Equipment(Value):
    digests: dict[str, str]  # by model
    features: int = Field(ge=1, le=2**16)


@task
class NameModels(Task[Equipment]):
    """The digests of the site's foundation models leave."""

    spec: ConceptSpec

    def run(self, site: Site) -> Equipment:
        files, embedder = weight_files(self.spec), self.spec.models.embedder
        config = json.loads(files[embedder].with_name("config.json").read_text())
        if config.get("model_type") != "dinov2":
            raise InputError(f"{embedder} is not a DINOv2 model. Check spec.concepts.models.embedder.")
        return Equipment(
            digests={name: file_digest(path) for name, path in files.items()}, features=config["hidden_size"]
        )


@task
class AssignSegments(Task[ClusterSums]):
    """One Lloyd step on this site's segments. Only per-cluster sums and counts leave."""

    recipe: Recipe
    centroids: Array  # (classes, restarts, K, features)
    live: Array

    def run(self, site: Site) -> ClusterSums:
        segments = collection_of(site, self.recipe)
        return ClusterSums.of(segments.embeddings, segments.classes, self.centroids, self.live)

    def zero(self) -> ClusterSums:
        return ClusterSums.zero(self.centroids)


@task
class FitCavs(Task[CavSums]):
    """This site's own CAV for each concept, times the number of its curated segments, leaves."""

    recipe: Recipe
    centres: Centres
    model: Classifier
    layer: str
    channels: int

    def run(self, site: Site) -> CavSums:
        from fedcore.concepts.probe import Probe
        from fedcore.models.networks import network_of

        spec, segments = self.recipe.spec, collection_of(site, self.recipe)
        curated = self.centres.curated(segments.embeddings, segments.classes, spec.curated)
        probe, whole = Probe(network_of(self.model), self.layer), Framing(size=self.model.card.framing.size)
        activations = np.zeros((len(segments.classes), self.channels))
        for rows, image, masks in segments.by_image(np.concatenate(curated)):
            activations[rows] = probe.activations(
                np.stack([whole(isolated(image, mask, spec.isolate)) for mask in masks])
            )

        sums = self.zero()
        for concept, rows in enumerate(curated):
            if len(negatives := self.centres.negatives(concept, curated, site.random)):
                sums.weighted[concept] = len(rows) * fit_cav(activations[rows], activations[negatives])
        return sums

    def zero(self) -> CavSums:
        return CavSums(weighted=np.zeros((len(self.centres), self.channels)))


@task
class ScoreCavs(Task[Sensitivities]):
    """For each concept, two counts and a sum of cosines over the held-out images leave."""

    model: Classifier
    layer: str
    cavs: Array  # (concepts, channels)
    classes: Array  # (concepts,)

    def run(self, site: Site) -> Sensitivities:
        from fedcore.concepts.probe import Probe
        from fedcore.models.networks import network_of

        card, probe, found = self.model.card, Probe(network_of(self.model), self.layer), self.zero()
        done, total = 0, len(site.data.examples("val", "test"))
        for label in np.unique(self.classes):
            examples = site.data.examples("val", "test", label=card.classes[label])
            for start in range(0, len(examples), IMAGES_AT_ONCE):
                framed = np.stack([card.framing(site.data.image(e)) for e in examples[start : start + IMAGES_AT_ONCE]])
                found.count(probe.gradients(framed, card.outputs[label]), self.cavs, self.classes == label)
                site.progress(done := done + len(framed), total)
        return found

    def zero(self) -> Sensitivities:
        return Sensitivities.zero(len(self.cavs))


class Effects(Value):
    """For each concept, summed over the images that have it."""

    images: Annotated[Array, Bounds(low=0)]
    fall: Array  # of the class's margin, when the concept's segments are filled in
    area: Annotated[Array, Bounds(low=0)]  # as a share of the image


@task
class MeasureEffects(Task[Effects]):
    """For each concept, a count of images and two sums over them leave."""

    recipe: Recipe
    centres: Centres
    model: Classifier

    def run(self, site: Site) -> Effects:
        from fedcore.models.networks import network_of

        card, network, effects = self.model.card, network_of(self.model), self.zero()
        segments = collection_of(site, self.recipe)
        owners = self.centres.owners(segments.embeddings, segments.classes)
        for rows, image, masks in segments.by_image(np.flatnonzero(owners >= 0)):
            concepts = np.unique(owners[rows])
            regions = [masks[owners[rows] == concept].any(axis=0) for concept in concepts]
            versions = [image, *(filled(image, region) for region in regions)]
            logits = network.logits(np.stack([card.framing(version) for version in versions]))
            margins = logits[:, card.outputs[segments.classes[rows[0]]]] - logits.mean(axis=1)
            effects.images[concepts] += 1
            effects.fall[concepts] += margins[0] - margins[1:]
            effects.area[concepts] += np.mean(regions, axis=(1, 2))
        return effects

    def zero(self) -> Effects:
        concepts = len(self.centres)
        return Effects(images=np.zeros(concepts, np.int64), fall=np.zeros(concepts), area=np.zeros(concepts))


class Picture(Value):
    concept: int
    typicality: FiniteFloat
    jpeg: bytes = Field(max_length=2**16)


class Pictures(Value):
    pictures: list[Picture]


@task
class ShowSegments(Task[Pictures]):
    """Thumbnails of each concept's most typical segments leave, where the site's policy allows it."""

    sends_pixels: ClassVar[bool] = True
    recipe: Recipe
    centres: Centres

    def run(self, site: Site) -> Pictures:
        segments = collection_of(site, self.recipe)
        chosen: dict[int, tuple[int, float]] = {}  # concept and typicality, by row
        for concept, rows in enumerate(
            self.centres.curated(segments.embeddings, segments.classes, self.recipe.spec.curated)
        ):
            typicality = self.centres.cosines(concept, segments.embeddings[rows]) + segments.chances[rows]
            order = np.argsort(-typicality, kind="stable")
            best_of_each_image = np.sort(np.unique(segments.images[rows[order]], return_index=True)[1])
            chosen |= {rows[index]: (concept, typicality[index]) for index in order[best_of_each_image][:PICTURES]}
        return Pictures(
            pictures=[
                Picture(concept=chosen[row][0], typicality=chosen[row][1], jpeg=thumbnail(image, mask))
                for rows, image, masks in segments.by_image(np.array(sorted(chosen), np.int64))
                for row, mask in zip(rows, masks, strict=True)
            ]
        )
