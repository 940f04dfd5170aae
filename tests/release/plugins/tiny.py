"""A user's package, written against fedcore 0.1.0: a network, a segmenter, an embedder and an analysis.

The stored data was made with these plug-ins, so they must never be adapted to a later version.
"""

from typing import Annotated

import numpy as np
from torch import nn

from fedcore.plugin import (
    GROUPS,
    Analysis,
    Array,
    Bounds,
    Classifier,
    Federation,
    Site,
    Table,
    Task,
    Value,
    answers,
    task,
)


class Network(nn.Module):
    """Two convolutions of four channels, with the BatchNorm layers that personalisation needs."""

    def __init__(self, outputs):
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.Conv2d(inputs, 4, 2, stride=2), nn.BatchNorm2d(4), nn.Tanh()) for inputs in (3, 4)
        )
        self.head = nn.Linear(4, outputs)

    def forward(self, images):
        return self.head(self.second(self.first(images)).mean((2, 3)))


def quarters(image):
    rows, columns = np.indices(image.shape[:2])
    return 2 * (2 * rows // len(image)) + 2 * columns // image.shape[1] == np.arange(4)[:, None, None]


def mean_colour(views):
    return [view.mean(axis=(0, 1)) - 127.25 for view in views]


class HitCounts(Value):
    images: Annotated[Array, GROUPS]
    right: Annotated[Array, Bounds(0, 10**6)]


@task
class CountHits(Task[HitCounts]):
    """The number of test images leaves, and how many of them the model gets right."""

    model: Classifier

    def run(self, site: Site) -> HitCounts:
        hits = [logits.argmax() == label for _, label, logits in answers(self.model, site, splits=("test",))]
        assert site.name
        assert 0 <= site.random.random() < 1
        if len(hits) < site.least_group:
            return self.zero()
        return HitCounts(images=np.array([len(hits)], np.int64), right=np.array([sum(hits)], np.int64))

    def zero(self) -> HitCounts:
        return HitCounts(images=np.zeros(1, np.int64), right=np.zeros(1, np.int64))


class Hits(Analysis):
    title: str = "Hits"

    async def run(self, fed: Federation, model: Classifier) -> Table:
        total = await fed.sum("hits", CountHits(model=model))
        row = [len(model.card.classes), int(total.images[0]), int(total.right[0])]
        return Table(title=self.title, columns=["Classes", "Images", "Right"], rows=[row], findings=[])
