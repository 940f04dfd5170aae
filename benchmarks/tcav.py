"""A CAV and a TCAV score for 45 concepts, each against 20 sets of negatives, on ResNet-18: against Captum's TCAV.

Both get the same resized photos. Captum fits on a layer's whole map, and we on its mean over space. A run of fedcore
draws one set of negatives for each concept and tests it by shuffling, so here its parts are combined in Captum's way.
"""

import tempfile
import time
import warnings
from collections.abc import Iterator
from itertools import product

import numpy as np
import torch
from captum.concept import TCAV, Concept

from benchmarks.data import real_data
from benchmarks.rows import Row, cost
from benchmarks.runs import experiment_of
from fedcore.analyses.concepts.tcav.activations import Probe
from fedcore.analyses.concepts.tcav.cav import Sensitivities, fit_cav
from fedcore.data.readers.images import read_image
from fedcore.models.classifier import Classifier
from fedcore.models.factory import starting_classifier
from fedcore.models.networks import network_of
from fedcore.spec.experiment import Experiment

CONCEPTS, NEGATIVES, EACH, SCORED, LAYER = 45, 20, 10, 30, "layer3"


def measure() -> Iterator[Row]:
    def resized(folder: str, count: int) -> np.ndarray:
        files = sorted(real_data(folder).glob("**/*.jpg"))
        return np.stack([model.card.framing(read_image(file).pixels) for file in files[:: len(files) // count][:count]])

    model = starting_classifier(Experiment.model_validate(experiment_of(concepts={})).spec, ["zebra", "church"])
    photos = np.concatenate(
        [resized("imagenet-nette5", CONCEPTS * EACH), resized("tcav-zebra/random", NEGATIVES * EACH)]
    )
    sets, zebras, seconds = np.split(photos, CONCEPTS + NEGATIVES), resized("tcav-zebra/zebra", SCORED), []
    for side in (_ours, _captum):
        began = time.monotonic()
        assert len(side(model, sets, zebras)) == CONCEPTS * NEGATIVES
        seconds.append(time.monotonic() - began)
    yield cost("tcav", seconds[0], seconds[1], "s")


def _ours(model: Classifier, sets: list[np.ndarray], zebras: np.ndarray) -> list[float]:
    probe = Probe(network_of(model), LAYER)
    activations = list(map(probe.activations, sets))
    cavs = np.array([fit_cav(*pair) for pair in product(activations[:CONCEPTS], activations[CONCEPTS:])])
    found = Sensitivities.zero(len(cavs))
    found.count(probe.gradients(zebras, model.card.outputs[0]), cavs, np.ones(len(cavs), bool))
    return (found.positive / found.images).tolist()


def _captum(model: Classifier, sets: list[np.ndarray], zebras: np.ndarray) -> list[float]:
    network = network_of(model).to(memory_format=torch.contiguous_format)
    concepts = [Concept(n, str(n), [network.inputs(own).contiguous()]) for n, own in enumerate(sets)]
    pairs, layer = list(map(list, product(concepts[:CONCEPTS], concepts[CONCEPTS:]))), f"backbone.{LAYER}"
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        theirs = TCAV(network, layer, save_path=folder)
        theirs.compute_cavs(pairs, force_train=True)  # or it would compute the activations anew for each pair
        scores = theirs.interpret(network.inputs(zebras).contiguous(), pairs, target=model.card.outputs[0])
    return [by_layer[layer]["sign_count"][0].item() for by_layer in scores.values()]
