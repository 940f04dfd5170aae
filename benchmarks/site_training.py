"""A site's training against the loop that PyTorch's tutorials teach, and against that loop tuned by hand.

All train for one round of the published recipe on one site's fundus photographs, on all cores. Ours is the whole of a
first task: it also builds the network and makes the update. The tutorial has float32, ImageFolder and torchvision's
transforms. Tuned, it decodes each image once, and has channels-last, a fused optimiser and bfloat16 where we have it.

A later round of ours, whose images are decoded, is also set against a loop that holds them all on the device, and
augments a batch there. That loop gives all of a batch the same crop and colours, which is less work than ours does.

Each has a fresh process, and ours sets its allocator as a worker does. They take turns, as the machine's speed drifts.
"""

import tempfile
import time
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import chain, islice, repeat
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from types import ModuleType

import numpy as np
import torch
from torchvision import datasets, transforms
from torchvision.transforms import v2

from benchmarks.data import real_data
from benchmarks.rows import Row, merit
from benchmarks.runs import published, resnet_at
from fedcore.analyses.training.history import next_settings
from fedcore.analyses.training.tasks import Train
from fedcore.analyses.training.trainable import trainable_of
from fedcore.core.process import keep_freed_memory
from fedcore.data.cache import Cache
from fedcore.data.dataset import Dataset, freeze, temporary_dataset
from fedcore.data.manifest import Manifest
from fedcore.data.partition import Sharding
from fedcore.data.scanning import scan
from fedcore.models.devices import best_device, mixed_type
from fedcore.models.factory import starting_classifier
from fedcore.models.networks import Network
from fedcore.protocol.site import Site, State
from fedcore.spec.experiment import Experiment

SIZE, SITES, TURNS = 128, 4, 3
Seconds = dict[str, float]  # by the name of what was timed
Loop = Callable[[Train, Manifest], Seconds]


def measure() -> Iterator[Row]:
    shard = Sharding().partition(whole := scan(real_data("fundus")), SITES, seed=0)[0]
    manifest = shard.model_copy(
        update={"examples": [example for example in shard.examples if example.split == "train"]}
    )
    for name in ("resnet18", "mobilenetv3_large"):  # untrained, which takes as long
        spec = Experiment.model_validate(published(resnet_at(SIZE) | {"name": name, "pretrained": False})).spec
        recipe = spec.train
        assert recipe
        model = starting_classifier(spec, sorted({example.label for example in whole.examples}))
        task = Train(model=model, spec=recipe, settings=next_settings(recipe, []), parts=trainable_of(model, recipe))
        images = len(manifest.examples) // recipe.batch_size * recipe.batch_size * recipe.local_epochs
        loops: list[Loop] = [_ours, partial(_tutorial, is_tuned=False), partial(_tutorial, is_tuned=True), _on_device]
        turns = [ChainMap(*(_in_a_fresh_process(loop, task, manifest) for loop in loops)) for _ in range(TURNS)]
        speeds = {loop: images / median(turn[loop] for turn in turns) for loop in turns[0]}
        for ours, peer in [("first", "tutorial"), ("first", "tuned"), ("later", "on-device")]:
            row = merit(f"site-training/{name}/{peer}", speeds[ours], speeds[peer], "images/s")
            yield row | {"numbers": str(mixed_type(best_device())), "turns": [t[peer] / t[ours] for t in turns]}


def _in_a_fresh_process(work: Loop, task: Train, manifest: Manifest) -> Seconds:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(work, task, manifest).result()


def _ours(task: Train, manifest: Manifest) -> Seconds:
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as scratch:
        freeze(manifest, folder := Path(scratch))
        random, state = np.random.default_rng(0), State(folder, "step", [])
        site, seconds = Site("site", Dataset(folder), Cache(folder), random, lambda *_: None, {}, state), {}
        for name in ("first", "later"):
            began = time.monotonic()
            task.run(site)
            seconds[name] = time.monotonic() - began
        return seconds


def _tutorial(task: Train, manifest: Manifest, is_tuned: bool) -> Seconds:
    card, spec, root, device = task.model.card, task.spec, Path(manifest.origins[0].root), best_device()
    layout, dtype = (torch.channels_last, mixed_type(device)) if is_tuned else (torch.contiguous_format, torch.float32)
    network = Network(card).to(device, memory_format=layout)  # type: ignore[call-overload]
    steps = [*_augmentations(transforms), transforms.ToTensor(), transforms.Normalize(card.mean, card.std)]
    files, read = {str(root / example.file) for example in manifest.examples}, datasets.folder.default_loader
    images = datasets.ImageFolder(
        root, transforms.Compose(steps), loader=cache(read) if is_tuned else read, is_valid_file=files.__contains__
    )
    loader = torch.utils.data.DataLoader(images, spec.batch_size, shuffle=True, drop_last=True)
    optimiser = torch.optim.AdamW(network.parameters(), spec.learning_rate, fused=is_tuned or None)
    epochs = chain.from_iterable(repeat(loader, spec.local_epochs))
    return {"tuned" if is_tuned else "tutorial": _seconds_to_train(network, optimiser, epochs, layout, dtype)}


def _on_device(task: Train, manifest: Manifest) -> Seconds:
    card, spec, device, layout = task.model.card, task.spec, best_device(), torch.channels_last
    network = Network(card).to(device, memory_format=layout)  # type: ignore[call-overload]
    optimiser = torch.optim.AdamW(network.parameters(), spec.learning_rate, fused=True)
    with temporary_dataset(manifest) as data:
        pixels = np.stack([data.prepared(example, card.framing) for example in manifest.examples])
    images = torch.tensor(pixels, device=device).permute(0, 3, 1, 2)
    labels = torch.tensor([card.classes.index(example.label) for example in manifest.examples], device=device)
    augment = v2.Compose(
        [v2.ToDtype(torch.float32, scale=True), *_augmentations(v2), v2.Normalize(card.mean, card.std)]
    )

    def batches(epochs: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        for _ in range(epochs):
            order = torch.randperm(len(images), device=device)[: len(images) // spec.batch_size * spec.batch_size]
            yield from ((augment(images[rows]), labels[rows]) for rows in order.split(spec.batch_size))

    train = partial(_seconds_to_train, network, optimiser, layout=layout, dtype=mixed_type(device))
    train(islice(batches(1), 3))  # which chooses the kernels, as our first round does
    return {"on-device": train(batches(spec.local_epochs))}


def _augmentations(library: ModuleType) -> list[torch.nn.Module]:
    return [
        library.RandomResizedCrop(SIZE, scale=(0.8, 1)),
        library.RandomHorizontalFlip(),
        library.RandomAffine(10, translate=(0.05, 0.05)),
        library.ColorJitter(0.2, 0.2, 0.2),
    ]


def _seconds_to_train(
    network: Network,
    optimiser: torch.optim.Optimizer,
    batches: Iterable[tuple[torch.Tensor, torch.Tensor]],
    layout: torch.memory_format,
    dtype: torch.dtype,
) -> float:
    device, began = network.device, time.monotonic()
    for inputs, labels in batches:
        optimiser.zero_grad()
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            logits = network(inputs.to(device, memory_format=layout))
        (loss := torch.nn.functional.cross_entropy(logits.float(), labels.to(device))).backward()
        optimiser.step()
    assert loss.isfinite()  # which also waits for a GPU
    return time.monotonic() - began
