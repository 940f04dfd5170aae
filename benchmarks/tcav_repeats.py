"""Whether TCAV's intervals cover repeats with other negatives and images, and its test passes random gradients.

The concepts are k-means clusters of superpixels in five ImageNet classes, and the model is the pretrained ResNet-18.
The CAVs are fitted by scikit-learn, which gives what the sites' exact fit does.
"""

from collections.abc import Iterator, Sequence
from itertools import permutations

import numpy as np
from sklearn.cluster import KMeans

from benchmarks.data import real_data
from benchmarks.rows import Row
from benchmarks.runs import experiment_of
from fedcore.analyses.concepts.segmentation.masks import isolated, of_usable_size
from fedcore.analyses.concepts.tcav import uncertainty
from fedcore.analyses.concepts.tcav.activations import Probe
from fedcore.analyses.concepts.tcav.cav import fit_cav, unit
from fedcore.analyses.concepts.tcav.uncertainty import Test
from fedcore.analyses.patches import embedder
from fedcore.data.preprocessing import ResizeCrop
from fedcore.data.readers.images import read_image
from fedcore.models.factory import starting_classifier
from fedcore.models.foundation.slic import superpixels
from fedcore.models.networks import network_of
from fedcore.spec.experiment import Experiment

SIZE, SEGMENTED, PER_IMAGE, PER_CLASS, CURATED = 128, 25, 12, 6, 40
REPEATS, TESTED, RANDOM_GRADIENTS = 4, 30, 20  # each repeat has images of its own


def measure() -> Iterator[Row]:
    random = np.random.default_rng(0)
    activations, images, concepts, gradients = _probed(random)
    covered, by_images_alone, widths, tests = [], [], [], []
    for label, positives in concepts:
        others, scores, intervals = np.flatnonzero(~np.isin(images, images[positives])), [], []
        for tested in np.split(unit(gradients[label]), REPEATS):
            rows = np.concatenate([positives, random.choice(others, CURATED, replace=False)])
            is_concept, halves = (
                np.arange(len(rows)) < len(positives),
                random.random((uncertainty.HALVES, images.max() + 1)) < 0.5,
            )
            samples = [np.ones(len(rows), bool), *halves[:, images[rows]]]
            cavs = np.array(
                [fit_cav(activations[rows[own & is_concept]], activations[rows[own & ~is_concept]]) for own in samples]
            )
            positive = (tested @ cavs.T > 0).sum(axis=0)
            scores.append(positive[0] / TESTED)
            intervals.append([uncertainty.score_interval(own, TESTED) for own in (positive, np.full(2, positive[0]))])
        for first, second in permutations(range(REPEATS), 2):
            inside = [low - 1e-9 <= scores[second] <= high + 1e-9 for low, high in np.array(intervals[first])]
            covered.append(inside[0])
            by_images_alone.append(inside[1])
        widths += np.diff(np.array(intervals)[:, 0]).ravel().tolist()
        directions = [tested.sum(axis=0), *random.normal(size=(RANDOM_GRADIENTS, tested.shape[1]))]
        tests.append([_tests(activations[rows], is_concept, images[rows], one, random) for one in directions])
    yield _row("covered", np.mean(covered), np.mean(by_images_alone), "share, and without the refitted CAVs")
    yield {"name": "tcav-repeats/width", "ours": round(float(np.median(widths)), 2), "unit": "median"}
    real, *by_chance = (_significant(*zip(*of_direction, strict=True)) for of_direction in zip(*tests, strict=True))
    for name, (both, shuffling) in {"real-gradient": real, "random-gradient": np.mean(by_chance, axis=0)}.items():
        yield _row(name, both, shuffling, f"share of {len(concepts)} that is significant, and by shuffling alone")


def _row(name: str, ours: float, peer: float, unit: str) -> Row:
    return {"name": f"tcav-repeats/{name}", "ours": round(ours, 3), "peer": round(peer, 3), "unit": unit}


def _significant(shuffled: Sequence[Test | None], directed: Sequence[Test | None]) -> np.ndarray:
    """The shares that are significant by both tests, and by the first alone."""
    both = [one.q for one in uncertainty.combine_tests(list(shuffled), list(directed), len(shuffled))]
    first = uncertainty.benjamini_hochberg([test[0] if test else None for test in shuffled])
    return np.mean(np.array([both, first], float) <= uncertainty.FALSE_DISCOVERY_RATE, axis=1)


def _tests(
    activations: np.ndarray,
    is_concept: np.ndarray,
    images: np.ndarray,
    gradient: np.ndarray,
    random: np.random.Generator,
) -> tuple[Test | None, Test | None]:
    shuffled = uncertainty.permutation_test(uncertainty.contrasts(activations @ gradient, is_concept, images, random))
    contrast = activations[is_concept].mean(axis=0) - activations[~is_concept].mean(axis=0)
    return shuffled, uncertainty.against_random_directions(contrast, gradient)


def _probed(
    random: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray, list[tuple[int, np.ndarray]], list[np.ndarray]]:
    """The segments' activations and images, each concept's class and rows, and each class's gradients."""
    folders = sorted(path for path in real_data("imagenet-nette5").iterdir() if path.is_dir())
    spec = Experiment.model_validate(experiment_of(model={"name": "resnet18", "imageSize": SIZE})).spec
    card = (model := starting_classifier(spec, [folder.name for folder in folders])).card
    probe, views, images, concepts, gradients = Probe(network_of(model), "layer3"), list[np.ndarray](), [], [], []
    for label, folder in enumerate(folders):
        photos = [
            card.framing(read_image(file)[1]) for file in sorted(folder.iterdir())[: SEGMENTED + REPEATS * TESTED]
        ]
        first = len(views)
        for number, photo in enumerate(photos[:SEGMENTED], label * SEGMENTED):
            for mask in random.permutation(of_usable_size(superpixels(photo)))[:PER_IMAGE]:
                views.append(isolated(photo, mask, "crop"))
                images.append(number)
        clusters = KMeans(PER_CLASS, n_init=3, random_state=0).fit(embeddings := embedder(112)(views[first:]))
        for number, distances in enumerate(clusters.transform(embeddings).T):
            members = np.flatnonzero(clusters.labels_ == number)
            concepts.append((label, first + members[np.argsort(distances[members])[:CURATED]]))
        gradients.append(probe.gradients(np.stack(photos[SEGMENTED:]), card.outputs[label]))
    resize = ResizeCrop(size=SIZE)
    return probe.activations(np.stack(list(map(resize, views)))), np.array(images), concepts, gradients
