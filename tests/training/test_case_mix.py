"""Training at sites whose classes differ: logit adjustment, and frozen BatchNorm."""

import numpy as np
import pytest
import torch
from pydantic import ValidationError
from scipy.special import softmax

from fedcore.analyses.training.history import next_settings
from fedcore.analyses.training.local_trainer import batch_loss
from fedcore.analyses.training.update import averaged
from fedcore.models.networks import network_of
from fedcore.spec.train import TrainSpec
from tests.harness import experiment_of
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
