import json

import numpy as np
import pytest
import torch
import transformers

from fedcore.analyses.attribution.base import saliency_maps
from fedcore.core.errors import InputError
from fedcore.models.checkpoint_files import upload_for
from fedcore.models.classifier import Classifier
from fedcore.models.factory import starting_classifier
from fedcore.models.hugging_face import FOR_IMAGES, FOR_TEXTS
from fedcore.models.networks import network_of
from fedcore.spec.experiment import MonitorSpec
from tests.harness import experiment_of
from tests.sites import model_of
from tests.transformers_at_hand import WORDS, saved

TEXTS = ["the cat purrs", "a dog barks the dog runs"]


def as_it_is(name, classes=("cat", "dog"), **model):
    return starting_classifier(experiment_of(model={"name": name, **model}).spec, list(classes))


def logits_of(model, contents):
    return network_of(model).logits(np.array([model.card.preparation(one) for one in contents]))


@pytest.mark.parametrize("kind", FOR_TEXTS)
def test_a_padded_batch_of_texts_gets_the_logits_that_transformers_gives_each_alone(kind, tmp_path, monkeypatch):
    original, model = saved(kind, tmp_path, monkeypatch), as_it_is(f"hf:ours/{kind}")
    with torch.no_grad():
        alone = [original(torch.tensor([list(map(WORDS.index, text.split()))])).logits[0] for text in TEXTS]
    np.testing.assert_allclose(logits_of(model, TEXTS), alone, atol=1e-5)
    assert model.card.outputs == [1, 0]

    to_train = model_of(f"hf:ours/{kind}", pretrained=True)
    np.testing.assert_allclose(logits_of(to_train, TEXTS)[:1], logits_of(to_train, TEXTS[:1]), atol=1e-5)
    name, weights = next(iter(original.base_model.named_parameters()))
    np.testing.assert_array_equal(to_train.weights[f"backbone.{name}"], weights.detach())


@pytest.mark.parametrize("kind", FOR_IMAGES)
def test_an_image_model_gives_transformers_logits_and_a_heatmap(kind, tmp_path, monkeypatch):
    original, photos = (
        saved(kind, tmp_path, monkeypatch),
        np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3), "u1"),
    )
    with torch.no_grad():
        expected = original(torch.tensor(photos).permute(0, 3, 1, 2) / 127.5 - 1).logits
    np.testing.assert_allclose(logits_of(as_it_is(f"hf:ours/{kind}", imageSize=32), photos), expected, atol=1e-4)
    network = network_of(model_of(f"hf:ours/{kind}", pretrained=True, imageSize=32))
    assert saliency_maps(network, photos, MonitorSpec()).maps.std() > 0


@pytest.mark.parametrize("kind", ["vit", "swin", "dinov2", "bert"])
def test_a_file_from_save_pretrained_gives_transformers_logits(kind, tmp_path, monkeypatch):
    tuned = saved(kind, tmp_path, monkeypatch).requires_grad_(False)
    for parameter in tuned.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    tuned.save_pretrained(tmp_path / "tuned")
    experiment = experiment_of(model={"name": f"hf:ours/{kind}", "weights": "tuned/model.safetensors"})
    upload = upload_for(experiment, tmp_path, print)
    model = starting_classifier(experiment.spec, ["cat", "dog"], upload)
    if kind in FOR_TEXTS:
        contents, inputs = TEXTS[:1], torch.tensor([list(map(WORDS.index, TEXTS[0].split()))])
    else:
        contents = np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3), "u1")
        inputs = torch.tensor(contents).permute(0, 3, 1, 2) / 127.5 - 1
    np.testing.assert_allclose(logits_of(model, contents), tuned(inputs).logits, atol=1e-4)

    del upload.weights["classifier.bias"]
    with pytest.raises(InputError, match=r"it lacks classifier\.bias"):
        starting_classifier(experiment.spec, ["cat", "dog"], upload)


def test_the_real_distilbert_reads_sentiment_from_its_saved_file_alone(tmp_path, monkeypatch):
    name, texts = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", ["A dull, wretched film.", "Superb!"]
    as_it_is(f"hf:{name}", ["negative", "positive"]).save(tmp_path / "model.safetensors")
    expected = transformers.pipeline("text-classification", name, device="cpu")(texts, function_to_apply="none")
    monkeypatch.setattr("fedcore.models.hugging_face.model_folder", None)
    logits = logits_of(Classifier.load(tmp_path / "model.safetensors"), texts)
    assert logits.argmax(axis=1).tolist() == [0, 1]
    assert logits.max(axis=1) == pytest.approx([row["score"] for row in expected], abs=1e-4)


def test_a_config_cannot_make_a_site_fetch_or_run_anything(tmp_path, monkeypatch):
    saved("bert", tmp_path, monkeypatch)
    model = as_it_is("hf:ours/bert")

    def configured(**settings):
        card = model.card.model_copy(update={"config": json.dumps(json.loads(model.card.config) | settings)})
        return network_of(Classifier(card=card, weights=model.weights)).backbone.config

    kernel = "ours/kernel"
    config = configured(attn_implementation=kernel, _attn_implementation=kernel, auto_map={"AutoModel": "ours.Code"})
    assert config._attn_implementation == "sdpa"
    assert not hasattr(config, "auto_map")
    with pytest.raises(InputError, match=r'of the kind "timm_wrapper". fedcore builds bert'):
        configured(model_type="timm_wrapper")


def test_a_model_with_no_trained_head_is_not_used_as_it_is(tmp_path, monkeypatch):
    saved("bert", tmp_path, monkeypatch).base_model.save_pretrained(tmp_path / "ours/bert")
    with pytest.raises(InputError, match=r'lack classifier.*add "train: {}"'):
        as_it_is("hf:ours/bert")
    with pytest.raises(InputError, match="maxTokens is 600, and hf:ours/bert takes 512"):
        model_of("hf:ours/bert", maxTokens=600)


@pytest.mark.parametrize(
    ("model", "train", "rate"),
    [
        ({}, {}, 5e-5),
        ({}, {"learningRate": 0.1}, 0.1),
        ({}, {"freezeBackbone": True}, 1e-3),
        ({"pretrained": False}, {}, 1e-3),
    ],
)
def test_only_fine_tuning_gets_the_gentle_rate(model, train, rate):
    assert experiment_of(model={"name": "hf:ours/bert", **model}, train=train).spec.train.learning_rate == rate
