"""The tasks of training, which run at a site.

`Train.run` is the only way by which a trained weight leaves. A local trainer and a strategy's site half work inside
it, and it takes the difference and clips it. The site's egress then checks, masks and logs the reply.
"""

from typing import Annotated, ClassVar

import numpy as np

from fedcore.analyses.edits import Cues
from fedcore.analyses.evaluation.tasks import Personal, personalised
from fedcore.analyses.training.compression import Compressed, Residual
from fedcore.analyses.training.contributions import stage_contribution
from fedcore.analyses.training.history import Settings, spend_of_round
from fedcore.analyses.training.strategies.base import SiteState, strategy_of
from fedcore.analyses.training.trainable import Trainable
from fedcore.analyses.training.update import Update
from fedcore.core.errors import FedcoreError
from fedcore.core.values import IfSet
from fedcore.data.patients import count_patients
from fedcore.models.classifier import Classifier, Weights
from fedcore.privacy.gaussian import clipped
from fedcore.protocol.site import Site
from fedcore.protocol.tasks import Noise, Task, task
from fedcore.spec.privacy import Spend
from fedcore.spec.train import Compression, TrainSpec


@task("Train")
class Train(Task[Update]):
    """One round of local training. The weighted delta of the weights, the loss and the number of examples leave.

    So do the extras that the strategy has declared, such as the change of a control variate.
    """

    work: ClassVar[str] = "train"
    adds_its_own_noise: ClassVar[bool] = True
    model: Classifier
    spec: TrainSpec
    settings: Settings
    parts: Trainable
    noise: Annotated[Noise | None, IfSet] = None  # with it, no loss leaves
    divisors: Annotated[list[float] | None, IfSet] = None  # of the earlier rounds, if the site tracks its contribution
    broadcast: Annotated[Weights | None, IfSet] = None  # from the strategy to its site half
    cues: Annotated[Cues | None, IfSet] = None  # that a repair gives the images at random

    def run(self, site: Site) -> Update:
        from fedcore.analyses.training.dp_sgd import train_with_noise
        from fedcore.analyses.training.local_trainer import train_locally
        from fedcore.models.networks import network_of

        network = network_of(personalised(self.model, site) if self.parts.personal else self.model)
        before, noise, strategy = self.model.weights, self.noise, strategy_of(self.spec)
        if noise and (self.parts.statistics or not self.parts.has_fixed_statistics):
            raise FedcoreError("It will not send BatchNorm's statistics beside a noisy update.")
        if noise and strategy.zero_extras(self) is not None:
            raise FedcoreError("It will not send a strategy's extras beside a noisy update.")
        if noise and noise.level == "record" and self.spec.own_code:
            raise FedcoreError(
                f"It will not run DP-SGD with train.{min(self.spec.own_code)}, whose work it cannot clip."
            )

        has_state = "site state" in strategy.needs
        recalled = site.state.recall(SiteState) if has_state else None
        half = strategy.site_half(self, recalled.arrays if recalled else {})
        if noise and noise.level == "record":
            examples = train_with_noise(network, site, self.spec, self.settings, self.parts, noise, half, self.cues)
            loss = 0.0
        else:
            loss, examples = train_locally(network, site, self.spec, self.settings, self.parts, half, self.cues)
        after = network.weights()
        state, extras = half.finish(after) if half else ({}, None)
        if has_state:
            site.state.stage(SiteState(arrays=state))
        if self.parts.personal:
            site.state.stage(Personal(weights={name: after[name] for name in self.parts.personal}))

        if noise and noise.level == "site":
            update = clipped(Update.between(before, after, self.parts, examples=1, loss=0), noise.bound)
        else:
            update = Update.between(before, after, self.parts, examples if strategy.weighs_by_examples else 1, loss)
        if extras is not None and not noise:
            update = update.model_copy(update={"extras": extras})
        if self.divisors is not None:
            stage_contribution(site, update, before, self.parts.layout(before), self.divisors)
        return _compressed(update, self.spec.compression, site) if self.spec.compression else update

    def expanded(self, reply: Update) -> Update:
        if not (reply.compressed and self.spec.compression):
            return reply
        change = reply.compressed.expanded(self.zero().change, self.spec.compression)
        return reply.model_copy(update={"change": change, "compressed": None})

    def zero(self) -> Update:
        extras = strategy_of(self.spec).zero_extras(self)
        return Update.zero(self.model.weights, self.parts).model_copy(update={"extras": extras})

    def noise_asked(self) -> Noise | None:
        return self.noise

    def cost(self, site: Site) -> Spend | None:
        if self.noise is None or self.noise.level != "record":
            return None
        patients = count_patients(site.data.examples("train", classes=self.model.card.classes))
        return spend_of_round(self.noise.multiplier, self.spec, self.settings, patients)


@task("SendPersonal")
class SendPersonal(Task[Personal]):
    """Fetches a site's personalised layers. They leave, as they already did within its updates."""

    work: ClassVar[str] = "train"
    shared: Weights  # the global model's, for a site that has none

    def run(self, site: Site) -> Personal:
        return site.state.recall(Personal) or self.zero()

    def zero(self) -> Personal:
        return Personal(weights=self.shared)


def _compressed(update: Update, how: Compression, site: Site) -> Update:
    delta, has_feedback = update.change, how == "int8"
    if has_feedback and (residual := site.state.recall(Residual)):
        delta = {name: np.asarray(delta[name] + residual.change[name]) for name in delta}
    compressed = Compressed.of(delta, how)
    if has_feedback:
        sent = compressed.expanded(delta, how)
        site.state.stage(Residual(change={name: np.asarray(delta[name] - sent[name]) for name in delta}))
    return update.model_copy(update={"change": {}, "compressed": compressed})
