"""`fedcore run --dry-run`: times each kind of work on a few examples, and multiplies by how often a run does it."""

import math
import resource
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedcore.analyses.census.geometry import agree_on_resampling, describe_rasters
from fedcore.analyses.drift import analysis as drift
from fedcore.analyses.patches import embedder
from fedcore.analyses.provenance.label_noise import MAX_PAIRS
from fedcore.data.cache import Cache
from fedcore.data.dataset import Dataset, freeze
from fedcore.data.manifest import Example, Manifest, Split, pooled
from fedcore.data.targets import labels_in
from fedcore.local.cores import usable_cores, workers_and_threads
from fedcore.models.classifier import Classifier, Upload
from fedcore.protocol.site import Site, State, seeded
from fedcore.spec.concepts import ConceptSpec
from fedcore.spec.experiment import Spec
from fedcore.spec.train import TrainSpec

SAMPLED, SEGMENTED = 48, 3  # examples that are timed
START_UP = 15.0  # seconds, for the programs and the report
PATH_POINTS = 20  # at which provenance takes a gradient: it needs 7 to 31
QUICK_POINTS, QUICK_FROM = 3, 96  # the same for a pretrained model, and the image size from which it tries so few
AUTO_CONCEPTS = 5  # of a class, as `perClass: auto` mostly chooses
HUB = 600 * 2**20  # the memory of the coordinator, the broker and the command, before any model


class Estimate(NamedTuple):
    seconds: dict[str, float]  # by stage
    memory: int
    disk: int


class Costs(NamedTuple):
    """The seconds that one example takes."""

    reading: float
    forward: float
    rough: float  # a forward pass in mixed precision
    gradient: float


def estimate(spec: Spec, sites: dict[str, Manifest], classes: list[str], upload: Upload | None) -> Estimate:
    """Estimates a run's time, memory and disk space, assuming that it finds nothing in the cache."""
    from fedcore.models.factory import starting_classifier

    everything = pooled(sites.values())
    rasters = {site: describe_rasters(own.examples, least=1) for site, own in sites.items() if own.examples}
    resampling = None if everything.has_texts else agree_on_resampling(rasters, spec.model, spec.task == "segmentation")
    model = starting_classifier(spec, classes, upload if upload and upload.weights else None, resampling=resampling)
    size = sum(array.nbytes for array in model.weights.values())
    workers, threads = workers_and_threads(len(sites), usable_cores(), spec)
    with tempfile.TemporaryDirectory() as folder:
        site = _trial_site(everything, Path(folder))
        costs, row = _costs(model, site, threads)
        seconds = _seconds(spec, sites, classes, model, site, costs, size)
    kept = len(sites) * (2 + 2 * spec.provenance.keep_rounds) if spec.provenance else 0  # copies of the model
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Estimate(
        seconds={"Starting and reporting": START_UP} | {stage: time / workers for stage, time in seconds.items()},
        memory=workers * peak + HUB + (10 + kept) * size,
        disk=len(everything.examples) * row + (6 + 2 * len(sites) + 2 * kept) * size,
    )


def _seconds(
    spec: Spec, sites: dict[str, Manifest], classes: list[str], model: Classifier, site: Site, costs: Costs, size: int
) -> dict[str, float]:
    def counts(split: Split, cap: float = math.inf) -> list[float]:
        return [min(cap, sum(example.split == split for example in own.examples)) for own in sites.values()]

    train, val, test = (sum(counts(split)) for split in ("train", "val", "test"))
    rounds, validating = spec.train.rounds if spec.train else 1, min(1, spec.participation.validators / len(sites))
    seconds = {"Reading": (train * bool(spec.train) + val + test) * costs.reading}
    exchange = 0.03 + size / 10**8 * (2 if spec.privacy.secure_aggregation else 1)  # of the model, with one site
    if spec.train:
        once, each = _training(model, site, spec, spec.train)
        validation = 0 if spec.train.freeze_backbone else val * costs.forward * validating
        per_round = spec.participation.fraction * (train * spec.train.local_epochs * each + 2 * len(sites) * exchange)
        seconds["Training"] = (train + val) * once + rounds * (per_round + validation)
        seconds["Baselines"] = len(spec.evaluation.baselines or []) * seconds["Training"]
        seconds["Cross-validation"] = (spec.evaluation.folds or 0) * seconds["Training"]
        seconds["Leaving sites out"] = bool(spec.evaluation.leave_one_site_out) * (len(sites) - 1) * seconds["Training"]
    if monitor := spec.monitor:
        per_image = (2 * monitor.deletion_steps + 1) * costs.forward
        seconds["Monitor"] = rounds * validating * sum(counts("val", monitor.probe_images)) * per_image
    seconds["Testing"] = (val + 2 * test) * costs.forward  # with the check for site confounding
    if spec.makes_drift_reference:
        seconds["Drift reference"] = min(drift.PATIENTS, train + val + test) * (costs.reading + costs.forward)
    if shortcuts := spec.shortcuts:
        tests = sum(min(shortcuts.test_images, sum(own)) for own in zip(counts("val"), counts("test"), strict=True))
        candidates = shortcuts.max_candidates * (1 + shortcuts.regions)
        seconds["Shortcuts"] = tests * (min(len(classes), candidates) * costs.forward + 3 * candidates * costs.rough)
        if shortcuts.regions:
            per_image = _per_image(embedder().patches, model, site)
            seconds["Shortcuts"] += sum(counts("train", shortcuts.images)) * (per_image + costs.forward)
    if labels := spec.label_errors:
        seconds["Label errors"] = (train + val + test) * _per_image(embedder(labels.embed_size), model, site)
    mistakes = len(classes) * (len(classes) - 1) if model.card.has_one_class else MAX_PAIRS  # kinds of them
    gradients = len(sites) * min(MAX_PAIRS, mistakes)
    traced = gradients  # examples
    if concepts := spec.concepts:
        images = [_capped(own, "train", concepts.images_per_class) for own in sites.values()]
        tested = sum(_capped(own, "test", concepts.tested_per_class) for own in sites.values())
        loading, per_image, segments, per_name = _segmenting(concepts, site)
        found = len(classes) * (AUTO_CONCEPTS if concepts.per_class == "auto" else concepts.per_class)
        models = 1 + len(concepts.more_layers or ()) + rounds // (concepts.follow_every or rounds + 1)
        named = min(found * len(sites) * concepts.named, sum(images) * segments)
        probing = sum(images) * segments * (1 + models) * costs.forward + models * (val + test) * costs.gradient
        seconds["Concepts"] = loading + (sum(images) + tested) * per_image + probing + named * per_name + 5 * models
        if spec.provenance:
            pairs = min(found * len(sites) * spec.provenance.sample_size, sum(images) * segments / 2)
            one_in = 4 if spec.provenance.least_effect else 1
            traced, gradients = traced + round(2 * pairs / one_in), gradients + found * len(sites) // one_in
    if spec.provenance and spec.train:
        is_quick = spec.model.pretrained and not model.card.reads_texts and min(model.card.imaging.shape) >= QUICK_FROM
        points = QUICK_POINTS if is_quick else PATH_POINTS
        tracing = traced * (costs.forward if spec.train.freeze_backbone else points * costs.gradient)
        exchanges = 0 if spec.train.freeze_backbone else gradients + rounds * len(sites)  # and the hub's contributions
        seconds["Provenance"] = val * costs.forward + tracing + exchanges * exchange
    return {stage: time for stage, time in seconds.items() if time}


def _per_image(embed: Callable[[list[np.ndarray]], object], model: Classifier, site: Site) -> float:
    few = [site.data.scaled(model.card.imaging.scale).image(site.data.examples("train")[0])] * 4
    return _timed(partial(embed, few)) / len(few)


def _trial_site(everything: Manifest, folder: Path) -> Site:
    sample = [example._replace(split="train") for example in everything.examples[:SAMPLED]]
    freeze(everything.model_copy(update={"examples": sample, "skipped": []}), folder)
    state = State(folder / "staged", "trial", [])
    return Site("trial", Dataset(folder), Cache(folder / "cache"), seeded(0), lambda done, total: None, {}, state)


def _costs(model: Classifier, site: Site, threads: int) -> tuple[Costs, int]:
    """Returns the costs of one example, and the bytes that a site stores for it."""
    import torch

    from fedcore.models.devices import keep_depthwise_in_float32
    from fedcore.models.networks import network_of

    torch.set_num_threads(threads)
    card, network, examples = model.card, network_of(model), site.data.examples("train")
    site.data.prepared(examples[0], card.preparation)  # the first may load a whole .npz file
    began = time.perf_counter()
    rows = np.stack([site.data.prepared(example, card.preparation) for example in examples])
    reading, batch, few = time.perf_counter() - began, rows[: network.batch_size], rows[:8]
    forward = _timed(lambda: network.logits(batch))
    gradient = _timed(lambda: network(network.inputs(few)).sum().backward())
    keep_depthwise_in_float32(network)
    rough = _timed(lambda: network.rough_logits(batch))
    return Costs(reading / len(rows), forward / len(batch), rough / len(batch), gradient / len(few)), rows[0].nbytes


def _training(model: Classifier, site: Site, spec: Spec, recipe: TrainSpec) -> tuple[float, float]:
    """Returns an example's seconds once in the run, as for a frozen backbone's features, and in each epoch."""
    from fedcore.analyses.training.analysis import noise_on_training
    from fedcore.analyses.training.history import next_settings
    from fedcore.analyses.training.tasks import Train
    from fedcore.analyses.training.trainable import trainable_of

    noise, examples = noise_on_training(spec.privacy), len(site.data.examples("train"))
    parts, settings = trainable_of(model, recipe, is_noisy=bool(noise)), next_settings(recipe, [])

    def seconds_for(epochs: int) -> float:
        own = settings.model_copy(update={"local_epochs": epochs})
        return _timed(partial(Train(model=model, spec=recipe, settings=own, parts=parts, noise=noise).run, site), 1)

    first, one, three = map(seconds_for, (1, 1, 3))
    return max(0, first - one) / examples * parts.has_fixed_features, max(three - one, three / 3) / 2 / examples


def _segmenting(spec: ConceptSpec, site: Site) -> tuple[float, float, float, float]:
    """Returns the seconds to load the models, seconds and segments per image, and seconds to name one segment."""
    from fedcore.analyses.concepts.segmentation.extraction import Extractor

    extractor, data, cache = Extractor(spec), site.data, site.cache

    def embed(example: Example) -> tuple[float, int]:
        began, segments = time.perf_counter(), len(extractor.embeddings(example, data, cache))
        if segments and spec.reads_every_segment:
            extractor.image_text_vectors(example, data, cache)
        return time.perf_counter() - began, segments

    examples = data.examples("train")[: 1 + SEGMENTED]
    times, segments = zip(*map(embed, examples), strict=True)
    per_image, per_name, loading = float(np.median(times)), 0.0, times[0]
    if spec.named and (shown := [example for example, count in zip(examples, segments, strict=True) if count]):
        naming = [_timed(partial(extractor.box_vector, one, 0, data, cache), repeats=1) for one in shown]
        vocabulary = 10 * _timed(partial(extractor.text_vectors, ["a thing"] * 32, cache), repeats=1)
        per_name, loading = min(naming), loading + naming[0] + vocabulary
    return loading, per_image, float(np.mean(segments)), per_name


def _capped(manifest: Manifest, split: Split, cap: int) -> int:
    counts = Counter(
        name for one in manifest.examples if one.split == split for name in labels_in(one.label, manifest.task)
    )
    return sum(min(count, cap) for count in counts.values())


def _timed(work: Callable[[], object], repeats: int = 2) -> float:
    """Returns the seconds of the last repeat, as the first also warms up."""
    for _ in range(repeats):
        began = time.perf_counter()
        work()
    return time.perf_counter() - began
