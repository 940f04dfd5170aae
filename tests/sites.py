"""A site with no bus, for calling its tasks directly."""

import numpy as np

from fedcore.analyses.training.history import next_settings
from fedcore.analyses.training.tasks import Train
from fedcore.analyses.training.trainable import trainable_of
from fedcore.analyses.training.workflow import NO_OBSERVER, Training
from fedcore.core.files import cache_folder
from fedcore.data.cache import Cache
from fedcore.data.dataset import Dataset, freeze
from fedcore.data.scanning import scan
from fedcore.models.factory import starting_classifier
from fedcore.protocol.site import Site, State
from tests.harness import experiment_of
from tests.pictures import write_classes


def site_at(folder, random=None, progress=lambda done, total: None):
    """The site whose frozen manifest is in `folder`."""
    state = State(folder / "staged", "step", [])
    return Site("site", Dataset(folder), Cache(cache_folder()), random or np.random.default_rng(0), progress, {}, state)


def write_splits(folder, seed=0, **splits):
    """Writes a folder for each split, with exactly the given number of images of each class."""
    for number, split in enumerate(("train", "val", "test")):
        (folder / split).mkdir(parents=True)
        write_classes(folder / split, splits.get(split, {}), seed=3 * seed + number)
    return folder


def site_with(folder, **splits):
    freeze(scan(write_splits(folder / "images", **splits)), folder)
    return site_at(folder)


def training_arrays(site, card):
    images, examples = site.data.labelled("train", card.classes, card.framing)
    return images, np.array([card.classes.index(example.label) for example in examples])


def model_of(name="small_cnn", classes=("cat", "dog"), **model):
    spec = experiment_of(model={"name": name, "pretrained": False, **model}, train={}).spec
    return starting_classifier(spec, list(classes))


def with_one_output(model):
    """The model of two classes with a single sigmoid output, which is the second's logit."""
    weights = {name: array[1:] if array.shape[:1] == (2,) else array for name, array in model.weights.items()}
    return model.model_copy(update={"card": model.card.model_copy(update={"width": 1}), "weights": weights})


def train_task(model, **train):
    spec = experiment_of(train={"learningRate": 1e-3} | train).spec.train
    return Train(model=model, spec=spec, settings=next_settings(spec, []), parts=trainable_of(model, spec))


async def train(fed, census, start, spec):
    return await Training(start, spec, trainable_of(start, spec), NO_OBSERVER).run(fed, census)
