"""A strategy and a trainer from another package."""

from statistics import fmean

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from fedcore.analyses.training.strategies.base import StrategyState, check_installed, strategy_of
from fedcore.analyses.training.strategies.fedavg import FedAvg, ServerStep
from fedcore.analyses.training.trainable import trainable_of
from fedcore.analyses.training.trainer import LocalTrainer, TrainStats
from fedcore.core.errors import FedcoreError, InputError
from fedcore.privacy.gaussian import l2_norm
from fedcore.protocol.tasks import Noise
from fedcore.spec.conflicts import needs_of_single_updates
from fedcore.spec.loading import as_text, experiment_from
from fedcore.spec.train import BUILT_IN_NEEDS, TrainSpec
from tests.sites import model_of, site_at, site_with, train_task

SGD = {"optimizer": "sgd", "learningRate": 0.05, "batchSize": 4, "mixedPrecision": False}
ENTRY_POINTS = """
[fedcore.strategies]
damped = tests.training.test_plugins:Damped
[fedcore.trainers]
plain = tests.training.test_plugins:Plain
hookless = tests.training.test_plugins:Hookless
"""


class Damped(FedAvg):
    needs = frozenset({"single updates"})
    step_size: float = 0.5

    def server_step(self, delta, round):
        return ServerStep({name: self.step_size * array for name, array in delta.items()}, StrategyState())


class Plain(LocalTrainer):
    """A loop as a tutorial would write it."""

    def fit(self, model, data, context):
        optimiser = torch.optim.SGD(model.parameters(), context.settings.learning_rate, 0.9, weight_decay=1e-4)
        losses = []
        model.train()
        for _ in range(context.settings.local_epochs):
            order = context.random.permutation(len(data)).tolist()
            # With a generator of its own, the loader leaves dropout's draws alone.
            for batch in DataLoader(data, context.spec.batch_size, sampler=order, generator=torch.Generator()):
                optimiser.zero_grad()
                (loss := context.loss(model(batch.input), batch.target)).backward()
                context.correct_gradients()
                optimiser.step()
                losses.append(loss.item())
        return TrainStats(loss=fmean(losses))


class Hookless(LocalTrainer):
    def fit(self, model, data, context):
        return TrainStats(loss=0)


def experiment_of(**spec):
    return experiment_from(as_text({"metadata": {"name": "test"}, "spec": {"dataset": "data", **spec}}))


@pytest.fixture
def installed(tmp_path, monkeypatch):
    (about := tmp_path / "packages" / "theirs-1.0.dist-info").mkdir(parents=True)
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: theirs\nVersion: 1.0\n")
    (about / "entry_points.txt").write_text(ENTRY_POINTS)
    monkeypatch.syspath_prepend(about.parent)


def test_a_strategy_takes_its_settings_and_its_conflicts_follow_from_its_needs(installed):
    spec = experiment_of(train={"strategy": "damped", "strategySettings": {"stepSize": 0.25}}).spec
    assert spec.train.strategy == "plugin:damped"
    assert strategy_of(spec.train).server_step({"w": np.array([4.0, 8, 0])}, None).step["w"].tolist() == [1, 2, 0]
    assert [field for field, _ in needs_of_single_updates(spec)] == ["train.strategy"]
    with pytest.raises(InputError, match=r"needs each site's own update, which privacy\.secureAggregation hides"):
        check_installed(experiment_of(train={"strategy": "damped"}, privacy={"secureAggregation": True}).spec)
    with pytest.raises(InputError, match=r'strategySettings\.stepSise is not a field\. Did you mean "stepSize"'):
        check_installed(experiment_of(train={"strategy": "damped", "strategySettings": {"stepSise": 1}}).spec)


def test_validation_knows_the_needs_that_the_built_in_strategies_have():
    """Some of them inherit their needs, and so could part from the table that validation reads."""
    assert {name: strategy_of(TrainSpec(strategy=name)).needs for name in BUILT_IN_NEEDS} == BUILT_IN_NEEDS


def test_a_misspelt_strategy_is_refused_at_once_and_an_absent_package_when_the_run_starts():
    with pytest.raises(InputError, match=r'spec\.train\.strategy cannot be "fedporx"\. Did you mean "fedprox"\?'):
        experiment_of(train={"strategy": "fedporx"})
    for train in ({"strategy": "plugin:absent"}, {"trainer": "absent"}):
        spec = experiment_of(train=train).spec
        with pytest.raises(InputError, match='No installed package offers "absent"'):
            check_installed(spec)


@pytest.mark.parametrize("recipe", [{}, {"strategy": "fedprox", "proximalMu": 3, "classWeights": True}])
def test_a_plain_torch_loop_sends_the_update_that_the_default_trainer_sends(installed, tmp_path, recipe):
    model, _ = model_of(), site_with(tmp_path, train={"cat": 5, "dog": 3})
    ours, theirs = (
        train_task(model, trainer=name, **SGD, **recipe).run(site_at(tmp_path)) for name in ("default", "plain")
    )
    assert (theirs.examples, theirs.loss) == (8, pytest.approx(ours.loss, rel=1e-4))
    for name, change in (ours.change | ours.statistics).items():
        np.testing.assert_allclose((theirs.change | theirs.statistics)[name], change, atol=1e-4, err_msg=name)
    assert np.abs(theirs.change["head.3.weight"]).max() > 0.01


def test_a_trainers_update_is_clipped_and_dp_sgd_or_an_ignored_hook_is_refused(installed, tmp_path):
    model, site = model_of(), site_with(tmp_path, train={"cat": 5, "dog": 3})
    task = train_task(model, trainer="plain", **SGD)
    task = task.model_copy(update={"parts": trainable_of(model, task.spec, is_noisy=True)})
    update = task.model_copy(update={"noise": Noise(level="site", multiplier=1, bound=1e-3)}).run(site)
    assert (l2_norm(update), update.loss, update.examples) == (pytest.approx(1e-3), 0, 1)
    with pytest.raises(FedcoreError, match="will not run DP-SGD"):
        task.model_copy(update={"noise": Noise(level="record", multiplier=1, bound=1)}).run(site)
    with pytest.raises(InputError, match=r"spec\.train\.trainer takes its own steps"):
        experiment_of(train={"trainer": "plain"}, privacy={"noiseMultiplier": 1})
    with pytest.raises(FedcoreError, match="never called context"):
        train_task(model, trainer="hookless", strategy="fedprox").run(site)
