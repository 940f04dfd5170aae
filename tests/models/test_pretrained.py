"""A pretrained model's name gives the network and the preprocessing that its own library gives."""

import json
import subprocess
import sys

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from skimage import data
from torchvision import models

from fedcore.core.errors import InputError
from fedcore.models.download import PINNED, model_folder
from fedcore.models.factory import starting_classifier
from fedcore.models.networks import network_of
from fedcore.spec.concepts import ConceptModels
from fedcore.spec.loading import as_text, experiment_from
from fedcore.spec.model import BUILT_IN, is_transformer
from tests.harness import experiment_of
from tests.transformers_at_hand import saved

# Of four widths, so that the crop's offset is rounded in every way.
PHOTOS = [data.astronaut(), *(data.cat()[:, :width] for width in (451, 442, 433, 424)), data.coffee().swapaxes(0, 1)]


def start(name, train=None, classes=("tabby", "zebra"), **model):
    return starting_classifier(experiment_of(model={"name": name, **model}, train=train).spec, list(classes))


def framed(model):
    return np.stack([model.card.framing(photo) for photo in PHOTOS])


@torch.no_grad()
def assert_as_the_original(model, original, prepare):
    network, inputs = network_of(model), torch.stack([prepare(Image.fromarray(photo)) for photo in PHOTOS])
    np.testing.assert_allclose(network.inputs(framed(model)).cpu(), inputs, atol=1e-5, rtol=1e-5)
    np.testing.assert_allclose(network.logits(framed(model)[:2]), original(inputs[:2]), atol=1e-4, rtol=1e-3)


@pytest.fixture
def published(tmp_path, monkeypatch):
    """Publishes a timm network with random weights, as timm:NAME.ours."""

    def publish(name, arguments=None, **recipe):
        network = timm.create_model(name, pretrained_cfg_overlay=recipe, **arguments or {}).eval()
        (folder := tmp_path / f"timm/{name}.ours").mkdir(parents=True)
        timm.models._hub.save_for_hf(network, folder, safe_serialization=True)
        return network

    monkeypatch.setenv("FEDCORE_MODELS", str(tmp_path))
    return publish


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("test_convnext", {"input_size": (3, 96, 96), "crop_pct": 0.9}),
        ("test_convnext", {"crop_mode": "squash", "crop_pct": 1.0}),
        ("test_convnext", {"crop_mode": "squash", "crop_pct": 0.8, "interpolation": "bilinear"}),
        ("test_vit", {}),
    ],
)
def test_timms_size_and_crop_mode_are_followed(published, name, recipe):
    original = published(name, **recipe)
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(original))
    assert_as_the_original(start(f"timm:{name}.ours"), original, prepare)


def test_timms_own_list_prevails_over_a_published_config(published, tmp_path):
    published("test_convnext", crop_pct=0.5)
    (tmp_path / "timm/test_convnext.ours").rename(tmp_path / "timm/test_convnext.r160_in1k")
    resize = timm.data.create_transform(
        **timm.data.resolve_model_data_config(timm.create_model("test_convnext.r160_in1k"))
    ).transforms[0]
    assert start("timm:test_convnext.r160_in1k").card.framing.resize == (resize.size,)


def test_to_train_only_a_network_of_fixed_size_keeps_its_own(published):
    published("test_vit"), published("test_convnext")
    assert [start(f"timm:{name}.ours", {}).card.framing.size for name in ("test_vit", "test_convnext")] == [160, 224]


def test_a_vit_at_another_size_gets_timms_resampled_position_embeddings(published):
    source = {"state_dict": published("test_vit").state_dict()}
    expected = timm.create_model("test_vit", pretrained=True, pretrained_cfg_overlay=source, img_size=64).pos_embed
    weights = start("timm:test_vit.ours", {}, imageSize=64).weights
    np.testing.assert_array_equal(weights["backbone.pos_embed"], expected.detach())


def test_a_headless_model_can_be_trained_but_not_used_as_it_is(published):
    original = published("test_vit", {"num_classes": 0})
    with pytest.raises(InputError, match=r'a backbone with no classifier.*Add "train: {}"'):
        start("timm:test_vit.ours")
    network = network_of(model := start("timm:test_vit.ours", {}))
    inputs = network.inputs(framed(model)[:1])
    torch.testing.assert_close(network.backbone(inputs).cpu(), original(inputs.cpu()))


@pytest.mark.parametrize(
    ("recipe", "cause", "consent"),
    [
        ({"crop_mode": "border"}, "pads images", {"resize": [160, 160]}),
        ({"crop_pct": 1.15}, "pads images", {"resize": [160, 160]}),
        ({"input_size": (3, 160, 128)}, "160 by 128 px", {"resize": [160, 160]}),
        ({"interpolation": "lanczos"}, "lanczos interpolation", {"interpolation": "bicubic"}),
    ],
)
def test_preprocessing_that_cannot_be_followed_is_refused_until_another_is_chosen(published, recipe, cause, consent):
    published("test_convnext", **recipe)
    with pytest.raises(InputError, match=f"{cause}.*{next(iter(consent))}"):
        start("timm:test_convnext.ours")
    assert start("timm:test_convnext.ours", preprocessing=consent).card.framing.size == 160


def test_a_copy_that_is_another_network_is_refused(published, tmp_path):
    published("test_convnext", {"act_layer": "relu"})
    with pytest.raises(InputError, match="changes act_layer"):
        start("timm:test_convnext.ours")
    published("test_resnet", {"global_pool": "max"})
    with pytest.raises(InputError, match="changes global_pool"):
        start("timm:test_resnet.ours")
    published("test_vit")
    save_file({"other": torch.ones(1)}, tmp_path / "timm/test_vit.ours/model.safetensors")
    with pytest.raises(InputError, match="does not hold the weights"):
        start("timm:test_vit.ours", {})


@pytest.mark.parametrize(
    ("name", "revision"), [("googlenet", None), ("efficientnet_b1", None), ("efficientnet_b1", "IMAGENET1K_V1")]
)
def test_torchvisions_version_size_and_transform_input_are_followed(tmp_path, monkeypatch, name, revision):
    version = models.get_model_weights(name)[revision or "DEFAULT"]
    state = models.get_model(name, **({"init_weights": False} if name == "googlenet" else {})).state_dict()
    (folder := tmp_path / "torchvision" / name).mkdir(parents=True)
    torch.save(state, folder / version.url.rpartition("/")[2])
    monkeypatch.setenv("FEDCORE_MODELS", str(tmp_path))
    monkeypatch.setattr(type(version), "get_state_dict", lambda *_, **__: state)
    original = models.get_model(name, weights=version).eval()
    rescale = getattr(original, "_transform_input", lambda inputs: inputs)
    network = network_of(model := start(f"torchvision:{name}", revision=revision))
    inputs = torch.stack([version.transforms()(Image.fromarray(photo)) for photo in PHOTOS])
    np.testing.assert_allclose(network.inputs(framed(model)).cpu(), rescale(inputs), atol=1e-5)
    np.testing.assert_allclose(network.logits(framed(model)[:1]), original(inputs[:1]).detach(), atol=1e-5)


CROPPED = {"size": {"shortest_edge": 41}, "crop_size": {"height": 32, "width": 32}}


@pytest.mark.parametrize(
    ("processor", "settings"),
    [
        ("ViTImageProcessor", {"size": 40}),
        ("ViTImageProcessor", {"size": 40, "do_normalize": False, "resample": 3}),
        ("ViTImageProcessor", {"size": 40, "do_rescale": False, "image_mean": [120, 110, 100], "image_std": 60}),
        ("ViTImageProcessor", {"size": 40, "rescale_factor": 1 / 127.5, "image_mean": 1, "image_std": 1}),
        ("BitImageProcessor", CROPPED),
        ("DeiTImageProcessor", {"size": 43, "crop_size": 32}),
        ("DeiTImageProcessor", {"size": 43, "crop_size": 32, "do_center_crop": False}),
        ("ConvNextFeatureExtractor", {"size": 36, "crop_pct": 0.875}),
        ("ConvNextImageProcessor", {"size": 384, "crop_pct": 0.875}),
    ],
)
def test_a_hugging_face_processors_switches_are_followed(tmp_path, monkeypatch, processor, settings):
    original, folder = saved("resnet", tmp_path, monkeypatch), tmp_path / "ours/resnet"
    field = "feature_extractor_type" if "Extractor" in processor else "image_processor_type"
    (folder / "preprocessor_config.json").write_text(json.dumps({field: processor, **settings}))
    theirs = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    assert_as_the_original(
        start("hf:ours/resnet", classes=["cat", "dog"]),
        lambda inputs: original(inputs).logits,
        lambda image: theirs(image, return_tensors="pt").pixel_values[0].float(),
    )


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (CROPPED | {"do_resize": False}, "at their own size"),
        (CROPPED | {"do_center_crop": False}, "aspect ratio"),
        (CROPPED | {"resample": 0}, "nearest interpolation"),
        (CROPPED | {"crop_size": {"height": 32, "width": 16}}, "oblong"),
        ({"image_processor_type": "EfficientNetImageProcessor"}, "EfficientNet's processor"),
        ({"size": "large"}, "does not load"),
    ],
)
def test_a_processor_that_cannot_be_followed_is_refused(tmp_path, monkeypatch, settings, cause):
    saved("resnet", tmp_path, monkeypatch)
    settings = {"image_processor_type": "BitImageProcessor"} | settings
    (tmp_path / "ours/resnet/preprocessor_config.json").write_text(json.dumps(settings))
    with pytest.raises(InputError, match=cause):
        start("hf:ours/resnet", classes=["cat", "dog"])


def test_every_model_that_fedcore_names_on_the_hub_is_pinned():
    named = {one.weights for one in BUILT_IN.values() if one.weights and one.weights.startswith("timm/")}
    assert named | set(ConceptModels().model_dump().values()) == set(PINNED)


@pytest.mark.parametrize(
    ("model", "revision", "asked"),
    [("facebook/dinov2-small", None, PINNED["facebook/dinov2-small"]), ("a/b", "v2", "v2"), ("a/b", None, None)],
)
def test_a_models_files_come_from_one_commit(tmp_path, monkeypatch, model, revision, asked):
    def download(_model, name, revision):
        requests.append(revision)
        return tmp_path / "commit" / name

    requests = []
    monkeypatch.delenv("FEDCORE_MODELS", raising=False)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert model_folder(model, revision=revision) == tmp_path / "commit"
    assert requests == [asked, "commit"]


@pytest.mark.parametrize("name", ["resnet18", "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english"])
def test_a_revision_that_is_not_at_hand_is_not_replaced_by_another(monkeypatch, name):
    monkeypatch.delenv("FEDCORE_MODELS", raising=False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="is not available"):
        start(name, {}, revision="0" * 40)


def test_transformers_are_told_from_convolutional_networks():
    families = ["vision_transformer", "vision_transformer_hybrid", "deit", "beit", "eva", "swin_transformer", "cait"]
    families += ["swin_transformer_v2", "xcit", "davit", "pvt_v2", "tiny_vit", "hiera", "twins", "mvitv2", "volo"]
    assert [name for name in timm.list_models(module=families) if not is_transformer(f"timm:{name}")] == []
    families = ["resnet", "resnest", "convnext", "efficientnet", "densenet", "regnet", "repvit", "mobilenetv3", "vgg"]
    assert [name for name in timm.list_models(module=families) if is_transformer(f"timm:{name}")] == []
    for name in models.list_models(models):
        family = models.get_model_builder(name).__module__
        assert is_transformer(f"torchvision:{name}") == family.endswith(("_transformer", "maxvit")), name
    program = "import sys, fedcore.spec.model as m; assert m.is_transformer('timm:vit') and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("model", "train", "rate"),
    [
        ({}, {}, 5e-5),
        ({"name": "torchvision:swin_t"}, {"freezeBackbone": False}, 5e-5),
        ({"weights": "ours.pt"}, {}, 5e-5),
        ({"pretrained": False}, {}, 1e-3),
        ({}, {"freezeBackbone": True}, 1e-3),
        ({}, {"optimizer": "sgd"}, 1e-3),
        ({}, {"learningRate": 1e-3}, 1e-3),
        ({"name": "timm:convnext_tiny"}, {}, 3e-4),
    ],
)
def test_a_file_that_fine_tunes_a_vision_transformer_gets_the_small_rate(model, train, rate):
    spec = {"dataset": "d", "model": {"name": "timm:vit_tiny_patch16_224", **model}, "train": train}
    assert experiment_from(as_text({"metadata": {"name": "a"}, "spec": spec})).spec.train.learning_rate == rate
