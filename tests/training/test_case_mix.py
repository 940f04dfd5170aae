"""Training at sites whose classes differ: logit adjustment, and frozen BatchNorm."""

import numpy as np
import pytest
import torch
from pydantic import ValidationError
from scipy.special import softmax

from fedcore.analyses.shortcuts.erasure import last_layer
from fedcore.analyses.training.case_mix import are_skewed
from fedcore.analyses.training.history import next_settings
from fedcore.analyses.training.local_trainer import batch_loss
from fedcore.analyses.training.update import averaged
from fedcore.models.networks import network_of
from fedcore.pipeline.conduct import conduct
from fedcore.spec.train import TrainSpec
from tests.harness import asynchronous, experiment_of, federation
from tests.pictures import write_classes
from tests.sites import model_of, site_with, train_task


def test_with_adjusted_logits_knowing_the_site_earns_nothing():
    """The only input is the site, so the best logits are its log class shares, and with the adjustment they are 0."""
    labels = np.repeat([0, 1, 2], [800, 150, 50])
    network, best = network_of(model_of(classes="abc")).cpu(), {}
    for is_adjusted in (False, True):
        spec, logits = TrainSpec(logit_adjustment=is_adjusted), torch.zeros(3, requires_grad=True)
        loss, optimiser = batch_loss(network, spec, next_settings(spec, []), labels), torch.optim.SGD([logits], 2)
        for _ in range(300):
            optimiser.zero_grad()
            loss(logits.expand(len(labels), 3), torch.tensor(labels)).backward()
            optimiser.step()
        best[is_adjusted] = softmax(logits.detach().numpy())
    np.testing.assert_allclose(best[False], [0.8, 0.15, 0.05], atol=0.005)
    np.testing.assert_allclose(best[True], 1 / 3, atol=0.005)


@pytest.mark.parametrize(("held", "moved"), [({"cat": 8, "dog": 8}, [True, True, False]), ({"cat": 8}, [True] * 3)])
def test_a_site_does_not_unteach_a_class_that_it_lacks_unless_it_has_only_one(tmp_path, held, moved):
    model, site = model_of(classes=("cat", "dog", "fox")), site_with(tmp_path, train=held)
    update = train_task(model, localEpochs=3, logitAdjustment=True, weightDecay=0).run(site)
    bias = f"{last_layer(model).name}.bias"
    assert (averaged(model.weights, update)[bias] != model.weights[bias]).tolist() == moved


@pytest.mark.parametrize(("cats", "dogs", "weight"), [(6, 6, 6), (10, 2, 3), (12, 0, 1)])
def test_a_site_counts_by_how_mixed_its_classes_are(tmp_path, cats, dogs, weight):
    site = site_with(tmp_path, train={name: count for name, count in {"cat": cats, "dog": dogs}.items() if count})
    assert train_task(model_of(), localEpochs=1, logitAdjustment=True).run(site).examples == weight


def test_frozen_batchnorm_keeps_its_statistics_and_trains_its_scales(tmp_path):
    model, site = model_of(), site_with(tmp_path, train={"cat": 5, "dog": 3})
    for is_frozen in (False, True):
        trained = averaged(model.weights, train_task(model, localEpochs=1, freezeBatchNorm=is_frozen).run(site))
        changed = {name for name, array in model.weights.items() if (trained[name] != array).any()}
        assert ("backbone.block1.1.running_mean" in changed) is not is_frozen
        assert "backbone.block1.1.weight" in changed


@pytest.mark.parametrize(
    ("train", "privacy", "words"),
    [
        ({"logitAdjustment": True, "classWeights": True}, {}, "would balance the classes again"),
        ({"logitAdjustment": True}, {"noiseMultiplier": 1}, "lets one example change the loss of all the others"),
        ({"freezeBatchNorm": True, "personalize": "batchnorm"}, {}, "cannot be batchnorm with freezeBatchNorm"),
    ],
)
def test_settings_that_would_undo_them_are_refused(train, privacy, words):
    with pytest.raises(ValidationError, match=words):
        experiment_of(train=train, privacy=privacy)


@pytest.mark.parametrize(
    ("model", "train", "expected"),
    [
        ("resnet18", {}, (3e-4, 20, True)),
        ("resnet18", {"warmupSteps": 0}, (1e-4, 0, True)),
        ("resnet18", {"trainer": "ours"}, (1e-4, None, True)),
        ("resnet18", {"learningRate": 3e-4}, (3e-4, None, False)),
        ("resnet18", {"freezeBatchNorm": False}, (1e-3, None, False)),
        ("resnet18", {"personalize": "batchnorm"}, (1e-3, None, False)),
        ("resnet18", {"freezeBackbone": True}, (1e-3, None, False)),
        ("small_cnn", {}, (1e-3, None, False)),
    ],
)
def test_fine_tuning_freezes_batchnorm_only_together_with_gentler_steps(model, train, expected):
    experiment = experiment_of(model={"name": model}, train=train)
    for own in (experiment.spec.train, type(experiment).model_validate_json(experiment.as_json()).spec.train):
        assert (own.learning_rate, own.warmup_steps, own.freeze_batch_norm) == expected


def test_sites_that_draw_from_one_population_are_seldom_called_skewed():
    random = np.random.default_rng(0)
    drawn = [random.multinomial(size, [0.6, 0.3, 0.08, 0.02], 4) for size in (20, 100, 500) for _ in range(200)]
    assert np.mean([are_skewed(counts, counts.sum(axis=0)).any() for counts in drawn]) <= 0.05
    with_a_class_at_one = np.array([[90, 90, 40], [100, 100, 0], [100, 100, 0]])
    assert are_skewed(with_a_class_at_one, with_a_class_at_one.sum(axis=0)).tolist() == [True, True, True]
    too_rare_to_be_missed = np.array([[95, 95, 10], [100, 100, 0], [100, 100, 0], [100, 100, 0]])
    assert are_skewed(too_rare_to_be_missed, too_rare_to_be_missed.sum(axis=0)).tolist() == [True, False, False, False]


@pytest.mark.parametrize(
    ("cats", "spec", "is_adjusted"),
    [
        ((36, 4), {}, True),
        ((36, 4), {"privacy": {"secureAggregation": True}}, True),
        ((22, 17), {"privacy": {"secureAggregation": True}}, False),
        ((36, 4), {"train": {"rounds": 1, "logitAdjustment": False}}, False),
    ],
)
@asynchronous(seconds=120)
async def test_logits_are_adjusted_by_default_where_the_classes_differ(nats_server, tmp_path, cats, spec, is_adjusted):
    data = {f"site-{n}": write_classes(tmp_path / str(n), {"cat": n, "dog": 40 - n}, seed=n) for n in cats}
    usual = {"model": {"name": "small_cnn"}, "participation": {"sites": 2}, "train": {"rounds": 1}}
    experiment = experiment_of(**usual | spec)
    async with federation(nats_server, tmp_path, data) as bed:
        results = await conduct(bed.coordinator(experiment.spec), experiment)
    assert results.training.adjusted_logits is is_adjusted
