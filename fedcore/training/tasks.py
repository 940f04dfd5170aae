from typing import Annotated

import numpy as np

from fedcore.bus.values import Array, Value
from fedcore.data.manifest import Split
from fedcore.errors import FedcoreError
from fedcore.federation.site import Site
from fedcore.federation.sums import Bounds
from fedcore.federation.tasks import Task, task
from fedcore.models.classifier import Classifier
from fedcore.spec.experiment import TrainSpec
from fedcore.training.fedavg import Update
from fedcore.training.metrics import Tally

MOST_CHECKED = 50  # images of each class: enough to tell a right output from a wrong one


@task
class Train(Task[Update]):
    """Local epochs. The weighted change of the weights, the loss and the number of examples leave."""

    model: Classifier
    spec: TrainSpec

    def run(self, site: Site) -> Update:
        from fedcore.models.networks import network_of
        from fedcore.training.epochs import train_epochs

        card, network = self.model.card, network_of(self.model)
        images, labels = site.data.labelled("train", card.classes, card.framing)
        loss = train_epochs(network, images, labels, self.spec, site.random, site.progress)
        return Update.between(self.model.weights, network.weights(), len(labels), loss)

    def zero(self) -> Update:
        return Update.zero(self.model.weights)


@task
class Evaluate(Task[Tally]):
    """A confusion matrix and a summed loss leave."""

    model: Classifier
    split: Split

    def run(self, site: Site) -> Tally:
        from fedcore.models.networks import network_of

        card = self.model.card
        images, labels = site.data.labelled(self.split, card.classes, card.framing)
        logits = network_of(self.model).logits(images)
        if not np.isfinite(logits).all():
            raise FedcoreError("The model has diverged: its outputs are not finite. Lower train.learningRate.")
        return Tally.of(logits[:, card.outputs], labels)

    def zero(self) -> Tally:
        return Tally.zero(len(self.model.card.classes))


class Answers(Value):
    counts: Annotated[Array, Bounds(0, MOST_CHECKED)]  # (classes, all of the model's outputs)


@task
class CountAnswers(Task[Answers]):
    """For a sample of each class, how often each output comes first. Only those counts leave."""

    model: Classifier

    def run(self, site: Site) -> Answers:
        from fedcore.models.networks import network_of

        card, network, counts = self.model.card, network_of(self.model), self.zero().counts
        for index, name in enumerate(card.classes):
            site.progress(index, len(card.classes))
            sample = site.data.examples("train", "val", label=name)[:MOST_CHECKED]
            logits = network.logits(np.array([card.framing(site.data.image(example)) for example in sample]))
            np.add.at(counts[index], logits.argmax(axis=1), 1)
        return Answers(counts=counts)

    def zero(self) -> Answers:
        return Answers(counts=np.zeros((len(self.model.card.classes), self.model.card.width), np.int64))
