"""One round's provenance in closed form, against running each layer again for each site, on ResNet-18 at 224 px.

The updates are random, which costs the same as real ones. Each side's time includes building its network.
The two take turns, and each one's median counts.
"""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from benchmarks.data import real_data
from benchmarks.runs import published, resnet_at
from fedcore.analyses.provenance.tracefl import TraceFL
from fedcore.analyses.training.contributions import ContributionTracker
from fedcore.analyses.training.trainable import trainable_of
from fedcore.data.readers.folders import files_below
from fedcore.data.readers.images import read_image
from fedcore.models.contributions import Contributions
from fedcore.models.factory import starting_classifier
from fedcore.models.networks import network_of
from fedcore.spec.experiment import Experiment, ProvenanceSpec
from tests.provenance.oracle import site_by_site

IMAGES, SITES, TURNS = 20, (10, 50), 5


def measure() -> Iterator[dict[str, Any]]:
    spec, folder = Experiment.model_validate(published(resnet_at(224))).spec, real_data("fundus")
    assert spec.train
    model = starting_classifier(spec, sorted(path.name for path in folder.iterdir() if path.is_dir()))
    layout = ContributionTracker.of(model.weights, trainable_of(model, spec.train), spec.train, ProvenanceSpec()).layout
    images = np.array(
        [model.card.framing(read_image(path)[1]) for path in sorted(files_below(folder / "normal"))[:IMAGES]]
    )
    weights, labels = layout.vector(model.weights), network_of(model).logits(images).argmax(axis=1)
    for sites in SITES:
        by_site = 0.01 * np.random.default_rng(0).standard_normal((sites, layout.size), np.float32)
        updates = Contributions(layout=layout, weights=weights, sites=list(map(str, range(sites))), by_site=by_site)
        own = [{name: _as_the_network_has_it(a) for name, a in layout.weights(weights + u).items()} for u in by_site]

        turns = []
        for _ in range(TURNS):
            began = time.monotonic()
            ours = TraceFL(model, updates, images[0]).scores(images, labels)
            between, network = time.monotonic(), network_of(model)
            peer = np.array(
                [site_by_site(network, own, network.inputs(x[None]), y) for x, y in zip(images, labels, strict=True)]
            )
            turns.append([(between - began) / IMAGES, (time.monotonic() - between) / IMAGES])
        seconds, peer_seconds = np.median(turns, axis=0).tolist()

        found, expected = (scores - scores.mean(axis=1, keepdims=True) for scores in (ours, peer.sum(axis=2)))
        yield {
            "name": f"trace/{sites}",
            "ours": seconds,
            "peer": peer_seconds,
            "unit": "s an image",
            "ratio": peer_seconds / seconds,
            "ratios": [theirs / own for own, theirs in turns],
            "difference": float(np.abs(found - expected).max() / np.abs(expected).max()),
        }


def _as_the_network_has_it(array: np.ndarray) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor
