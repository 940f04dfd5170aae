"""What a site does for training: local epochs, validation and testing."""

from typing import Annotated, ClassVar

import numpy as np

from fedcore.data.manifest import Split
from fedcore.errors import FedcoreError
from fedcore.federation.noise import Noise, clipped
from fedcore.federation.site import Site
from fedcore.federation.state import staged
from fedcore.federation.sums import Bounds
from fedcore.federation.tasks import Task, task
from fedcore.models.classifier import Classifier, Weights
from fedcore.spec.privacy import Spend
from fedcore.spec.train import Compression, TrainSpec
from fedcore.training import own_accounts
from fedcore.training.compression import Compressed, Dropped
from fedcore.training.fedavg import Update
from fedcore.training.metrics import Tally
from fedcore.training.parts import Parts
from fedcore.training.schedule import Settings
from fedcore.training.scores import Scores
from fedcore.training.spending import spend_of_round
from fedcore.values import Array, IfSet, Value

MOST_CHECKED = 50  # images of each class: enough to tell a right output from a wrong one


@staged("Personal")
class Personal(Value):
    weights: Weights


@task("Train")
class Train(Task[Update]):
    """Local epochs. The weighted change of the weights, the loss and the number of examples leave."""

    work: ClassVar[str] = "train"
    adds_its_own_noise: ClassVar[bool] = True
    model: Classifier
    spec: TrainSpec
    settings: Settings
    parts: Parts
    noise: Annotated[Noise | None, IfSet] = None  # with it, no loss leaves
    divisors: Annotated[list[float] | None, IfSet] = None  # of the earlier rounds, if the site keeps its own account

    def run(self, site: Site) -> Update:
        from fedcore.models.networks import network_of
        from fedcore.training.dp_sgd import train_with_noise
        from fedcore.training.epochs import train_epochs

        network = network_of(_personalised(self.model, site) if self.parts.personal else self.model)
        before, noise = self.model.weights, self.noise
        if noise and (self.parts.statistics or not self.parts.has_fixed_statistics):
            raise FedcoreError("It will not send BatchNorm's statistics beside a noisy update.")
        if noise and noise.level == "record":
            loss, examples = 0.0, train_with_noise(network, site, self.spec, self.settings, self.parts, noise)
        else:
            loss, examples = train_epochs(network, site, self.spec, self.settings, self.parts)
        after = network.weights()
        if self.parts.personal:
            site.state.stage(Personal(weights={name: after[name] for name in self.parts.personal}))
        if noise and noise.level == "site":
            update = clipped(Update.between(before, after, self.parts, examples=1, loss=0), noise.bound)
        else:
            update = Update.between(before, after, self.parts, examples, loss)
        if self.divisors is not None:
            own_accounts.enter(site, update, before, self.parts.layout(before), self.divisors)
        return _compressed(update, self.spec.compression, site) if self.spec.compression else update

    def expanded(self, reply: Update) -> Update:
        if not (reply.compressed and self.spec.compression):
            return reply
        change = reply.compressed.expanded(self.zero().change, self.spec.compression)
        return reply.model_copy(update={"change": change, "compressed": None})

    def zero(self) -> Update:
        return Update.zero(self.model.weights, self.parts)

    def noise_asked(self) -> Noise | None:
        return self.noise

    def cost(self, site: Site) -> Spend | None:
        if self.noise is None or self.noise.level != "record":
            return None
        examples = len(site.data.examples("train", classes=self.model.card.classes))
        return spend_of_round(self.noise.multiplier, self.spec, self.settings, examples)


@task("Validate")
class Validate(Task[Tally]):
    """A confusion matrix and a summed loss leave."""

    work: ClassVar[str] = "evaluate"
    model: Classifier
    has_fixed_features: bool

    def run(self, site: Site) -> Tally:
        return Tally.of(*_answers(self.model, site, "val", self.has_fixed_features))

    def zero(self) -> Tally:
        return Tally.zero(len(self.model.card.classes))


@task("Examine")
class Examine(Task[Scores]):
    """A confusion matrix, a summed loss and histograms of the model's scores leave."""

    work: ClassVar[str] = "evaluate"
    model: Classifier
    splits: list[Split]

    def run(self, site: Site) -> Scores:
        logits, labels = zip(*(_answers(self.model, site, split) for split in self.splits), strict=True)
        return Scores.of(np.concatenate(logits), np.concatenate(labels))

    def zero(self) -> Scores:
        return Scores.zero(len(self.model.card.classes))


@task("SendPersonal")
class SendPersonal(Task[Personal]):
    """The site's own layers leave, as they did within its updates."""

    work: ClassVar[str] = "train"
    shared: Weights  # the global model's, for a site that has none

    def run(self, site: Site) -> Personal:
        return site.state.recall(Personal) or self.zero()

    def zero(self) -> Personal:
        return Personal(weights=self.shared)


class Answers(Value):
    counts: Annotated[Array, Bounds(0, MOST_CHECKED)]  # (classes, all of the model's outputs)


@task("CountAnswers")
class CountAnswers(Task[Answers]):
    """For a sample of each class, how often each output comes first. Only those counts leave."""

    work: ClassVar[str] = "evaluate"
    model: Classifier

    def run(self, site: Site) -> Answers:
        from fedcore.models.networks import network_of

        card, network, counts = self.model.card, network_of(self.model), self.zero().counts
        for index, name in enumerate(card.classes):
            site.progress(index, len(card.classes))
            sample = site.data.examples("train", "val", classes=[name])[:MOST_CHECKED]
            if not site.has_enough_patients(sample):
                continue
            logits = network.logits(np.array([site.data.prepared(example, card.preparation) for example in sample]))
            np.add.at(counts[index], logits.argmax(axis=1), 1)
        return Answers(counts=counts)

    def zero(self) -> Answers:
        return Answers(counts=np.zeros((len(self.model.card.classes), self.model.card.logits), np.int64))


def _compressed(update: Update, how: Compression, site: Site) -> Update:
    change, has_feedback = update.change, how == "int8"
    if has_feedback and (dropped := site.state.recall(Dropped)):
        change = {name: np.asarray(change[name] + dropped.change[name]) for name in change}
    compressed = Compressed.of(change, how)
    if has_feedback:
        sent = compressed.expanded(change, how)
        site.state.stage(Dropped(change={name: np.asarray(change[name] - sent[name]) for name in change}))
    return update.model_copy(update={"change": {}, "compressed": compressed})


def _personalised(model: Classifier, site: Site) -> Classifier:
    """With the site's own layers, if the hub has named a step in which it staged some."""
    own = site.state.recall(Personal)
    return model.with_weights(model.weights | own.weights) if own else model


def _answers(
    model: Classifier, site: Site, split: Split, has_fixed_features: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    from fedcore.models.networks import network_of
    from fedcore.training.feeding import logits_of

    logits, labels = logits_of(network_of(_personalised(model, site)), site, split, has_fixed_features)
    if not np.isfinite(logits).all():
        raise FedcoreError("The model has diverged: its outputs are not finite. Lower train.learningRate.")
    return logits, labels
