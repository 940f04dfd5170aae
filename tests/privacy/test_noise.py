import numpy as np
import pytest
import torch
from opacus.accountants import RDPAccountant
from scipy.optimize import brentq
from scipy.stats import kstest, norm
from torch.nn.functional import cross_entropy

from fedcore.analyses.census.tasks import Holdings
from fedcore.analyses.census.workflow import Census
from fedcore.analyses.training.dp_sgd import Clipper
from fedcore.analyses.training.history import History, RoundRecord, next_settings
from fedcore.analyses.training.trainable import trainable_of
from fedcore.analyses.training.update import Update
from fedcore.bus.journal import Participation
from fedcore.bus.messages import Setbacks
from fedcore.data.dataset import freeze
from fedcore.models.factory import starting_classifier
from fedcore.models.networks import network_of
from fedcore.pipeline import privacy_budget
from fedcore.privacy.accountant import epsilon_of
from fedcore.privacy.csprng import Keystream
from fedcore.privacy.gaussian import clipped
from fedcore.protocol.tasks import Noise
from fedcore.spec.privacy import Spend
from tests.harness import experiment_of
from tests.sites import model_of, site_at, site_with, train_task
from tests.transformers_at_hand import saved

SGD = {"optimizer": "sgd", "momentum": 0, "weightDecay": 0, "learningRate": 1, "localEpochs": 1}


def test_a_parameter_of_no_dimensions_counts_in_the_clipping_norm():
    change = {"weight": np.array([3.0]), "temperature": np.array(4.0)}
    update = clipped(Update(change=change, means={}, variances={}, loss=100, examples=1), 1)
    assert (update.change["weight"][0], update.change["temperature"], update.loss) == pytest.approx((0.6, 0.8, 100))


def test_noise_is_normal_uncorrelated_and_never_the_same():
    drawn = Keystream().normal(200_001)
    assert kstest(drawn, "norm").pvalue > 1e-9
    assert abs(np.corrcoef(drawn[:100_000], drawn[100_001:])[0, 1]) < 0.02
    assert Keystream().normal(1) != Keystream().normal(1)


@pytest.mark.parametrize("history", [[(1.1, 0.01, 5000)], [(0.8, 0.05, 30), (4.0, 1.0, 10), (0.8, 0.05, 70)]])
def test_epsilon_is_the_accountants_own(history):
    (accountant := RDPAccountant()).history = history
    spends = [Spend(noise_multiplier=noise, sample_rate=rate, steps=steps) for noise, rate, steps in history]
    assert epsilon_of(spends, 1e-5) == pytest.approx(accountant.get_epsilon(1e-5), rel=1e-12)


@pytest.mark.parametrize(("multiplier", "steps"), [(0.003, 10), (1, 1), (5, 10), (50, 1)])
def test_epsilon_is_a_close_upper_bound_on_the_exact_one_of_a_gaussian(multiplier, steps):
    """Balle and Wang 2018. So many steps are one with a shift of √steps / multiplier deviations."""
    shift = steps**0.5 / multiplier

    def delta_at(epsilon):
        return norm.cdf(shift / 2 - epsilon / shift) - np.exp(epsilon + norm.logcdf(-shift / 2 - epsilon / shift))

    exact = brentq(lambda epsilon: delta_at(epsilon) - 1e-5, 0, 1e8)
    assert exact <= epsilon_of([Spend(noise_multiplier=multiplier, steps=steps)], 1e-5) <= 1.25 * exact


@pytest.mark.parametrize("can_vmap", [True, False])
@pytest.mark.parametrize("name", ["small_cnn", "bert"])
def test_each_examples_gradient_is_clipped_as_a_plain_loop_clips_it(name, can_vmap, tmp_path, monkeypatch):
    if name == "bert":
        saved(name, tmp_path, monkeypatch)
        model, contents = model_of("hf:ours/bert", pretrained=True), ["the cat purrs", "a dog", "the dog runs", "cat"]
    else:
        model, contents = model_of(), np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), np.uint8)
    network, labels = network_of(model), torch.tensor([0, 1, 1, 0])
    inputs, parameters = network.inputs(np.array([*map(model.card.preparation, contents)])), [*network.parameters()]

    def loss(inputs, labels):
        factor = 1 + labels.sum() if can_vmap else 1 + labels.item()  # so that the lengths differ
        return factor * cross_entropy(network(inputs), labels)

    singles = [
        torch.cat(
            [part.flatten() for part in torch.autograd.grad(loss(x[None], y[None]), parameters, materialize_grads=True)]
        )
        for x, y in zip(inputs, labels, strict=True)
    ]
    bound = float(np.median([single.norm() for single in singles]))
    expected = sum(single * min(1, bound / single.norm()) for single in singles)
    found = torch.cat([part.flatten() for part in Clipper(network, loss, bound).summed(inputs, labels)])
    assert (found - expected).norm() < 1e-4 * expected.norm()


def noisy_update(site, multiplier, bound, level="record", **train):
    plain = train_task(model := model_of(), **SGD | train)
    noise, parts = Noise(level=level, multiplier=multiplier, bound=bound), trainable_of(model, plain.spec, True)
    task = plain.model_copy(update={"noise": noise, "parts": parts})
    update = task.run(site)
    assert (update.loss, update.statistics) == (0, {})
    return np.concatenate([change.ravel() for change in update.mean_change().values()]), task.cost(site)


def test_the_steps_have_the_noise_that_is_charged_for(tmp_path):
    site = site_with(tmp_path, train={"cat": 10, "dog": 10})
    change, spend = noisy_update(site, 100, 1e-4, batchSize=5, localEpochs=2)
    assert spend == Spend(noise_multiplier=100, sample_rate=0.25, steps=8)
    assert change.std() == pytest.approx(8**0.5 * 100 * 1e-4 / 5, rel=0.02)
    assert abs(np.corrcoef(change, noisy_update(site, 100, 1e-4, batchSize=5, localEpochs=2)[0])[0, 1]) < 0.03


def with_patients(site, folder, images):
    """The site, with every so many of its examples given to one patient."""
    examples = [one._replace(patient=f"p{number // images}") for number, one in enumerate(site.data.manifest.examples)]
    freeze(site.data.manifest.model_copy(update={"examples": examples}), folder)
    return site_at(folder)


def test_a_patient_with_many_images_moves_the_weights_no_further_than_the_bound_and_is_charged_once(tmp_path):
    site = with_patients(site_with(tmp_path, train={"cat": 12, "dog": 12}), tmp_path, images=24)
    change, spend = noisy_update(site, 1e-6, 0.01, batchSize=4)
    assert spend == Spend(noise_multiplier=1e-6, sample_rate=1, steps=1)
    assert np.linalg.norm(change) == pytest.approx(0.01, rel=1e-2)


def test_a_patients_gradient_is_the_mean_over_their_images_however_they_are_batched():
    network = network_of(model_of())
    inputs, labels = (
        torch.randn(5, 3, 32, 32, generator=torch.Generator().manual_seed(0)),
        torch.tensor([0, 1, 1, 0, 1]),
    )
    expected = torch.autograd.grad(cross_entropy(network(inputs), labels), list(network.parameters()))
    clipper = Clipper(network, lambda x, y: cross_entropy(network(x), y), 1e6)
    found = clipper.of_patient([(inputs[:4], labels[:4]), (inputs[4:], labels[4:])])
    torch.testing.assert_close(found, list(expected), atol=1e-6, rtol=1e-4)


def test_batches_are_poisson_samples(tmp_path, monkeypatch):
    sizes, summed = [], Clipper.summed
    monkeypatch.setattr(Clipper, "summed", lambda self, x, y: sizes.append(len(y)) or summed(self, x[:1], y[:1]))
    noisy_update(
        site_with(tmp_path, train={"cat": 30, "dog": 30}), 1, 1, batchSize=30, localEpochs=60, learningRate=1e-6
    )
    assert len(sizes) == 120
    assert np.mean(sizes) == pytest.approx(30, abs=2)  # binomial, with a variance of 15
    assert 6 < np.var(sizes) < 30


def test_neither_one_step_nor_a_whole_site_can_move_the_weights_further_than_the_bound(tmp_path):
    site = site_with(tmp_path, train={"cat": 4, "dog": 1})
    assert 0.002 < np.linalg.norm(noisy_update(site, 1e-6, 0.01, batchSize=5)[0]) <= 0.01001
    assert np.linalg.norm(noisy_update(site, 1, 0.01, level="site")[0]) == pytest.approx(0.01, rel=1e-4)


def test_an_untrained_network_gets_statistics_that_keep_its_signal_alive():
    def spread(**privacy):
        spec = experiment_of(model={"name": "small_cnn"}, train={}, privacy=privacy).spec
        network = network_of(starting_classifier(spec, ["cat", "dog"]))
        greys = np.arange(0, 256, 32, np.uint8)[:, None, None, None] * np.ones((32, 32, 3), np.uint8)
        return network.backbone(network.inputs(greys)).std(dim=0).mean()

    assert spread(noiseMultiplier=1) > 0.1 > 10 * spread()


def test_a_repair_adds_to_what_the_earlier_run_spent_and_a_late_reply_counts():
    spec = experiment_of(train={"localEpochs": 1}, privacy={"noiseMultiplier": 2}).spec
    held = Holdings(images={"train": {"cat": 32}}, empty_classes=[], skipped=0, other_classes=[])
    heard = Participation(counted=["a"], missing={"b": "late"}, rejected={})
    record = RoundRecord(
        attendance=heard, settings=next_settings(spec.train, []), train_loss=None, val=None, validators=0
    )
    earlier, a_round = Spend(noise_multiplier=1), Spend(noise_multiplier=2, sample_rate=0.25, steps=4)
    census = Census(classes=["cat"], sites=dict.fromkeys("abc", held))
    spent = privacy_budget.spent(census, spec, History(rounds=[record]), {"a": [earlier], "gone": [earlier]})
    assert spent == {"a": [earlier, a_round], "b": [a_round], "c": [], "gone": [earlier]}


def test_a_noisy_step_that_a_site_computed_again_is_spent_again():
    def attended(repeats):
        return Participation(counted=["a", "b"], missing={}, rejected={}, setbacks={"a": Setbacks(repeats=repeats)})

    spec = experiment_of(train={"rounds": 1}, concepts={"perClass": 2}, privacy={"noiseMultiplier": 1}).spec
    held = Holdings(images={"train": {"cat": 8}}, empty_classes=[], skipped=0, other_classes=[])
    record = RoundRecord(
        attendance=attended(1), settings=next_settings(spec.train, []), train_loss=None, val=None, validators=0
    )
    step = "concepts.noisy-kmeans.1.assign"
    steps = {step: attended(1), f"{step}.again-2": attended(2), "concepts.noisy-kmeans.2.assign": attended(1)}
    spent = privacy_budget.spent(
        Census(classes=["cat"], sites=dict.fromkeys("ab", held)), spec, History(rounds=[record]), None, steps
    )
    # A round is 2 epochs of one batch, and k-means for 2 clusters takes 4 steps.
    assert {site: [spend.steps for spend in own] for site, own in spent.items()} == {"a": [2, 2, 4 + 3], "b": [2, 4]}
