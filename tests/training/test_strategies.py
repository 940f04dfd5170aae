import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import trim_mean

from fedcore.analyses.training.strategies import robust
from fedcore.analyses.training.strategies.base import Moments, check_enough_sites, strategy_of
from fedcore.analyses.training.strategies.fedopt import adam_step, momentum_step
from fedcore.analyses.training.tasks import Train
from fedcore.analyses.training.trainable import Trainable
from fedcore.analyses.training.update import Update, averaged
from fedcore.core.errors import InputError
from fedcore.pipeline.conduct import conduct
from fedcore.spec.experiment import ParticipationSpec
from fedcore.spec.train import ROBUST, TrainSpec
from tests.harness import asynchronous, experiment_of, federation
from tests.sites import write_splits

BOTH = {"cat": 8, "dog": 8}
PARTS = Trainable(parameters=["w"], statistics=["n.running_var"])


def test_fedavgm_is_sgd_with_momentum_on_the_negated_change():
    expected, weights, moments = torch.zeros(3), np.zeros(3), Moments()
    optimiser = torch.optim.SGD([expected], 0.7, momentum=0.9)
    for change in np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32):
        step, moments = momentum_step(moments, {"w": change}, 0.7, 0.9)
        weights += step["w"]
        expected.grad = -torch.tensor(change)
        optimiser.step()
    np.testing.assert_allclose(weights, expected, rtol=1e-5)


def test_fedadam_takes_the_steps_of_reddis_algorithm_2():
    first, moments = adam_step(Moments(), {"w": np.array([1.0, 0, -0.001])}, 2, 0.9)
    assert first["w"] == pytest.approx([2 * 0.1 / (0.01000099**0.5 + 0.001), 0, -2 * 0.0001 / 0.002])
    second, _ = adam_step(moments, {"w": np.zeros(3)}, 2, 0.9)
    assert second["w"][0] == pytest.approx(2 * 0.09 / ((0.99 * 0.01000099) ** 0.5 + 0.001))


@given(st.integers(0, 2**32), st.integers(1, 2), st.integers(0, 3))
def test_robust_strategies_equal_their_definitions_whatever_sizes_are_claimed(seed, faulty, spare):
    random, sites = np.random.default_rng(seed), 2 * faulty + 3 + spare
    start, ends = {"w": np.zeros(3), "n.running_var": np.ones(3)}, random.exponential(size=(sites, 3))
    updates = [
        Update.between(start, dict.fromkeys(start, end), PARTS, 2 ** int(random.integers(20)), 0) for end in ends
    ]
    found = {name: averaged(start, strategy_of(TrainSpec(strategy=name)).aggregate(updates, faulty)) for name in ROBUST}
    np.testing.assert_allclose(found["median"]["w"], np.median(ends, axis=0))
    np.testing.assert_allclose(found["trimmed-mean"]["w"], trim_mean(ends, (faulty + 0.01) / sites))

    def score(end):
        return sum(sorted(((end - other) ** 2).sum() for other in ends if (other != end).any())[: sites - faulty - 2])

    np.testing.assert_allclose(found["krum"]["w"], min(ends, key=score))
    np.testing.assert_allclose(found["krum"]["n.running_var"], found["krum"]["w"])


@pytest.mark.parametrize(("spoilt", "by"), [("w", -10), ("n.running_var", 10)])
def test_krum_sees_a_fault_in_one_part_whatever_the_scale_of_the_other(spoilt, by):
    start, random = {"w": np.zeros(9), "n.running_var": np.ones(9)}, np.random.default_rng(0)
    scales = {name: 1e-3 if name == spoilt else 1e3 for name in start}
    ends = [{name: scale * random.uniform(1, 2, 9) for name, scale in scales.items()} for _ in range(4)]
    central = {name: np.mean([end[name] for end in ends], axis=0) * (by if name == spoilt else 1) for name in start}
    assert robust.krum([Update.between(start, end, PARTS, 1, 0) for end in [central, *ends]], 1) != 0


@pytest.mark.parametrize(
    ("strategy", "participation", "sites", "needed"),
    [("krum", {}, 4, 5), ("median", {"quorum": 2}, 9, 3), ("trimmed-mean", {"fraction": 0.2}, 10, 3)],
)
def test_a_robust_strategy_refuses_rounds_that_could_be_too_small(strategy, participation, sites, needed):
    with pytest.raises(InputError, match=f"needs {needed} sites in every round"):
        check_enough_sites(TrainSpec(strategy=strategy), ParticipationSpec(**participation), sites)


async def run_of(server, folder, sites, **train):
    folders = {
        site: write_splits(folder / site, ord(site), train=BOTH, val={"cat": 2, "dog": 2}, test=BOTH) for site in sites
    }
    experiment = experiment_of(model={"name": "small_cnn"}, train=train).for_sites(len(sites))
    async with federation(server, folder, folders) as bed:
        return await conduct(bed.coordinator(experiment.spec), experiment)


@pytest.mark.parametrize("strategy", ["fedavg", "median", "krum"])
@asynchronous
async def test_one_site_that_flips_and_scales_its_update_breaks_only_fedavg(
    nats_server, tmp_path, monkeypatch, strategy
):
    honest = Train.run

    def run(self, site) -> Update:
        update = honest(self, site)
        flipped = {name: -10 * change for name, change in update.change.items()}
        return update.model_copy(update={"change": flipped}) if site.name == "c" else update

    monkeypatch.setattr(Train, "run", run)
    results = await run_of(nats_server, tmp_path, "abcde", strategy=strategy, rounds=2, localEpochs=3, batchSize=4)
    last = results.training.history.rounds[-1].val
    assert last.loss > np.log(2) if strategy == "fedavg" else (last.accuracy, last.loss < 0.3) == (1, True)


@asynchronous
async def test_fedadam_keeps_its_moments_and_its_large_step_bypasses_the_statistics(nats_server, tmp_path, monkeypatch):
    honest, rounds = Train.run, []

    def run(self, site) -> Update:
        rounds.append((self.model.weights, honest(self, site)))
        return rounds[-1][1]

    monkeypatch.setattr(Train, "run", run)
    final = (
        await run_of(nats_server, tmp_path, "a", strategy="fedadam", serverLearningRate=5, rounds=2)
    ).training.final
    _, moments = adam_step(Moments(), rounds[0][1].mean_change(), 5, 0.9)
    (start, update), name = rounds[1], "head.0.weight"
    np.testing.assert_allclose(final[name], start[name] + adam_step(moments, update.mean_change(), 5, 0.9)[0][name])
    assert update.variances
    for name, summed in update.variances.items():
        np.testing.assert_allclose(final[name], summed / 16)
        assert final[name].min() >= 0
