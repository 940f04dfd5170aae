"""A site's training against the loop that PyTorch's tutorials teach: float32, ImageFolder and torchvision's transforms.

Both train ResNet-18 for one round of the published recipe on one site's fundus photographs, on all cores. Ours is the
whole of a first task: it also builds the network, decodes the images and makes the update.
"""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchvision import datasets, transforms

from benchmarks.data import real_data
from benchmarks.runs import published, resnet_at
from fedcore.data.dataset import Dataset, freeze, scan
from fedcore.data.manifest import Manifest
from fedcore.data.shards import Sharding
from fedcore.federation.cache import Cache
from fedcore.federation.site import Site
from fedcore.federation.state import State
from fedcore.models.networks import Network
from fedcore.models.starting import starting_classifier
from fedcore.spec.experiment import Experiment
from fedcore.training.parts import parts_of
from fedcore.training.schedule import next_settings
from fedcore.training.tasks import Train

SIZE, SITES = 128, 4


def measure() -> Iterator[dict[str, Any]]:
    spec, whole = Experiment.model_validate(published(resnet_at(SIZE))).spec, scan(real_data("fundus"))
    assert spec.train
    hand = Sharding().deal(whole, SITES, seed=0)[0]
    manifest = hand.model_copy(update={"examples": [example for example in hand.examples if example.split == "train"]})
    model = starting_classifier(spec, sorted({example.label for example in whole.examples}))
    task = Train(
        model=model, spec=spec.train, settings=next_settings(spec.train, []), parts=parts_of(model, spec.train)
    )
    in_float32 = task.model_copy(update={"spec": spec.train.model_copy(update={"mixed_precision": False})})
    seconds = np.array([_tutorial(task, manifest), _ours(task, manifest), _ours(in_float32, manifest)])
    peer, *speeds = (
        len(manifest.examples) // spec.train.batch_size * spec.train.batch_size * spec.train.local_epochs / seconds
    )
    for name, ours in zip(("throughput/mixed", "throughput/float32"), speeds, strict=True):
        yield {"name": name, "ours": ours, "peer": peer, "unit": "images/s", "ratio": ours / peer}


def _ours(task: Train, manifest: Manifest) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        freeze(manifest, folder := Path(scratch))
        random, state = np.random.default_rng(0), State(folder, "step", [])
        site, began = Site("site", Dataset(folder), Cache(folder), random, lambda *_: None, {}, state), time.monotonic()
        task.run(site)
        return time.monotonic() - began


def _tutorial(task: Train, manifest: Manifest) -> float:
    card, spec, root = task.model.card, task.spec, Path(manifest.origins[0].root)
    network = Network(card)
    network.load_state_dict({name: torch.tensor(array) for name, array in task.model.weights.items()})
    steps = [
        transforms.RandomResizedCrop(SIZE, scale=(0.8, 1)),
        transforms.RandomHorizontalFlip(),
        transforms.RandomAffine(10, translate=(0.05, 0.05)),
        transforms.ColorJitter(0.2, 0.2, 0.2),
        transforms.ToTensor(),
        transforms.Normalize(card.mean, card.std),
    ]
    files = {str(root / example.file) for example in manifest.examples}
    images = datasets.ImageFolder(root, transforms.Compose(steps), is_valid_file=files.__contains__)
    loader = torch.utils.data.DataLoader(images, spec.batch_size, shuffle=True, drop_last=True)
    optimiser, began = torch.optim.AdamW(network.parameters(), spec.learning_rate), time.monotonic()
    for _ in range(spec.local_epochs):
        for inputs, labels in loader:
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(network(inputs), labels).backward()
            optimiser.step()
    return time.monotonic() - began
