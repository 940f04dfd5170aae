import numpy as np
import pytest
import torch

from fedcore.analyses.training.trainable import trainable_of
from fedcore.core.errors import InputError
from fedcore.models.classifier import Classifier, Upload
from fedcore.models.factory import starting_classifier
from fedcore.models.networks import network_of
from fedcore.protocol.tasks import Noise
from fedcore.runs.export import export
from tests.harness import experiment_of
from tests.sites import site_with, train_task
from tests.transformers_at_hand import OF_TEXTS, saved

PHOTOS = np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3), np.uint8)
CLASSES = ["cat", "dog"]


def started(model, upload=None, **train):
    return starting_classifier(experiment_of(model=model, train=train).spec, CLASSES, upload)


def from_timm(name, **train):
    """It starts from an earlier run's model, as LoRA is refused on random weights."""
    model = {"name": f"timm:{name}", "imageSize": 32}
    return continued(started(model | {"pretrained": False}), **train)


def continued(earlier, **train):
    model = {"name": earlier.card.architecture, "weights": "model.safetensors"}
    model |= {} if earlier.card.reads_texts else {"imageSize": earlier.card.framing.size}
    return started(model, Upload(weights=earlier.weights, card=earlier.card), **train)


def as_if_trained(model):
    random = np.random.default_rng(1)
    ups = {name: random.normal(0, 0.3, array.shape) for name, array in model.weights.items() if "lora_b" in name}
    return model.with_weights(model.weights | {name: np.float32(array) for name, array in ups.items()})


def logits_of(model):
    contents = ["the cat purrs", "a dog runs"] if model.card.reads_texts else PHOTOS
    return network_of(model).logits(np.array([model.card.preparation(one) for one in contents]))


@pytest.mark.parametrize("kind", [*OF_TEXTS, "vit", "dinov2", "swin"])
def test_adapters_start_without_effect_and_act_as_a_sum_of_weights_would(kind, tmp_path, monkeypatch):
    saved(kind, tmp_path, monkeypatch)
    model = {"name": f"hf:ours/{kind}"} | ({} if kind in OF_TEXTS else {"imageSize": 32})
    plain, adapted = started(model), started(model, lora={"rank": 2})
    np.testing.assert_array_equal(logits_of(adapted), logits_of(plain))

    weights, summed = (trained := as_if_trained(adapted)).weights, {}
    for layer in trained.card.adapters.layers:
        product = weights[f"{layer}.lora_b.weight"] @ weights[f"{layer}.lora_a.weight"]
        summed[f"{layer}.weight"] = weights[f"{layer}.weight"] + (product.T if kind == "gpt2" else product)
    expected = logits_of(plain.with_weights(plain.weights | summed))
    assert np.abs(expected - logits_of(plain)).max() > 1e-3
    np.testing.assert_allclose(logits_of(trained), expected, atol=1e-4)

    tuned_in_full = continued(trained)
    assert (tuned_in_full.card.adapters, tuned_in_full.weights.keys()) == (None, plain.weights.keys())
    np.testing.assert_allclose(logits_of(tuned_in_full), expected, atol=1e-4)


@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "eva02_tiny_patch14_224"])
def test_only_the_head_and_adapters_that_get_a_gradient_are_trained(name):
    model = as_if_trained(from_timm(name, lora={}))
    spec = experiment_of(model={"name": f"timm:{name}"}, train={"lora": {}}).spec
    parts, network = trainable_of(model, spec.train), network_of(model)
    assert {name for name in model.weights if "lora_" in name or name.startswith("head.")} == set(parts.parameters)
    assert not parts.has_fixed_features
    network(network.inputs(PHOTOS)).sum().backward()
    assert all(network.get_parameter(name).grad.any() for name in parts.parameters)


def test_dp_sgd_moves_the_adapters_and_sends_nothing_else_of_the_backbone(tmp_path):
    task = train_task(from_timm("vit_tiny_patch16_224", lora={}), lora={}, localEpochs=1, batchSize=4)
    parts, noise = trainable_of(task.model, task.spec, is_noisy=True), Noise(level="record", multiplier=1e-9, bound=1)
    update = task.model_copy(update={"parts": parts, "noise": noise}).run(
        site_with(tmp_path, train={"cat": 4, "dog": 4})
    )
    assert {"lora_" in name for name in update.change if name.startswith("backbone.")} == {True}
    assert all(np.abs(change).max() > 1e-4 for name, change in update.change.items() if "lora_b" in name)


def test_an_earlier_runs_adapters_go_on_at_their_rank_and_are_merged_at_another():
    earlier = as_if_trained(from_timm("vit_tiny_patch16_224", lora={"rank": 2}))
    same, other = continued(earlier, lora={"rank": 2}), continued(earlier, lora={"rank": 3})
    np.testing.assert_equal(same.weights, earlier.weights)
    assert other.card.adapters.rank == 3
    np.testing.assert_allclose(logits_of(other), logits_of(earlier), atol=1e-4)


def test_the_adapters_are_saved_and_exported(tmp_path):
    (model := as_if_trained(from_timm("vit_tiny_patch16_224", lora={}))).save(tmp_path / "model.safetensors")
    export(Classifier.load(tmp_path / "model.safetensors"), tmp_path / "model.pt2")
    exported = torch.export.load(tmp_path / "model.pt2").module()
    pixels = torch.tensor(np.array([model.card.preparation(one) for one in PHOTOS])).permute(0, 3, 1, 2) / 255
    np.testing.assert_allclose(exported(pixels).detach(), logits_of(model), atol=1e-4)


def test_a_network_without_attention_is_refused():
    with pytest.raises(InputError, match="small_cnn has no attention layer"):
        continued(started({"name": "small_cnn"}), lora={})


@pytest.mark.parametrize(
    ("model", "train", "words"),
    [({"pretrained": False}, {}, "would freeze random weights"), ({}, {"freezeBackbone": True}, "adapters")],
)
def test_settings_that_would_train_nothing_useful_are_refused(model, train, words):
    with pytest.raises(ValueError, match=words):
        experiment_of(model={"name": "timm:vit_tiny_patch16_224", **model}, train={"lora": {}, **train})
