"""What a site does for training: local epochs, validation and testing."""

from typing import Annotated, ClassVar

import numpy as np

from fedcore.analyses.evaluation.tasks import Personal, personalised
from fedcore.analyses.training import contributions
from fedcore.analyses.training.compression import Compressed, Dropped
from fedcore.analyses.training.history import Settings, spend_of_round
from fedcore.analyses.training.trainable import Trainable
from fedcore.analyses.training.update import Update
from fedcore.core.errors import FedcoreError
from fedcore.core.values import IfSet
from fedcore.models.classifier import Classifier, Weights
from fedcore.privacy.gaussian import clipped
from fedcore.protocol.site import Site
from fedcore.protocol.tasks import Noise, Task, task
from fedcore.spec.privacy import Spend
from fedcore.spec.train import Compression, TrainSpec


@task("Train")
class Train(Task[Update]):
    """Local epochs. The weighted change of the weights, the loss and the number of examples leave."""

    work: ClassVar[str] = "train"
    adds_its_own_noise: ClassVar[bool] = True
    model: Classifier
    spec: TrainSpec
    settings: Settings
    parts: Trainable
    noise: Annotated[Noise | None, IfSet] = None  # with it, no loss leaves
    divisors: Annotated[list[float] | None, IfSet] = None  # of the earlier rounds, if the site keeps its own account

    def run(self, site: Site) -> Update:
        from fedcore.analyses.training.dp_sgd import train_with_noise
        from fedcore.analyses.training.local_trainer import train_epochs
        from fedcore.models.networks import network_of

        network = network_of(personalised(self.model, site) if self.parts.personal else self.model)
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
            contributions.enter(site, update, before, self.parts.layout(before), self.divisors)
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


@task("SendPersonal")
class SendPersonal(Task[Personal]):
    """The site's own layers leave, as they did within its updates."""

    work: ClassVar[str] = "train"
    shared: Weights  # the global model's, for a site that has none

    def run(self, site: Site) -> Personal:
        return site.state.recall(Personal) or self.zero()

    def zero(self) -> Personal:
        return Personal(weights=self.shared)


def _compressed(update: Update, how: Compression, site: Site) -> Update:
    change, has_feedback = update.change, how == "int8"
    if has_feedback and (dropped := site.state.recall(Dropped)):
        change = {name: np.asarray(change[name] + dropped.change[name]) for name in change}
    compressed = Compressed.of(change, how)
    if has_feedback:
        sent = compressed.expanded(change, how)
        site.state.stage(Dropped(change={name: np.asarray(change[name] - sent[name]) for name in change}))
    return update.model_copy(update={"change": {}, "compressed": compressed})
